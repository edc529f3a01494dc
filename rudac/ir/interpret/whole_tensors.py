"""Runs the ops on whole tensors. Each function takes the op, and the arrays of its views."""

import numpy as np

from rudac.errors import KernelFault
from rudac.ir import arithmetic
from rudac.ir.accessors import TensorMap, TensorMatmul, TensorReduce, TensorScan
from rudac.ir.arithmetic import Array
from rudac.ir.core import Block, Op
from rudac.ir.dtypes import F64, DType, accumulator
from rudac.ir.interpret.sequential import ArrayView, SequentialInterpreter
from rudac.ir.interpret.state import State
from rudac.ir.ops import CONTROL_FLOW


def _first(failed: Array, *operands: Array) -> list[Array]:
    """What each operand holds at the first element that failed."""
    flags, *arrays = np.broadcast_arrays(failed, *operands)
    place = np.unravel_index(flags.argmax(), flags.shape)
    return [array[place] for array in arrays]


class ElementInterpreter(SequentialInterpreter):
    """Runs the region of a map. Its scalars are those of one element, or arrays that hold those of all."""

    def fault(self, op: Op, problem: str) -> None:
        if self.state.strict:
            raise KernelFault(problem, location=op.location)
        self.state.faults.setdefault(op.location, problem)

    def run_check(self, op: Op, *operands: Array) -> None:
        condition = operands[0]
        if not condition.all():
            super().run_check(op, *_first(~condition, *operands))

    def run_print(self, op: Op, *values: Array) -> None:
        print(op.attrs["text"].format(*values), end="")

    def run_read(self, op: Op, view: ArrayView, *indices: Array) -> Array:
        shape = view.array.shape
        is_inside = np.asarray(view.valid)
        for index, size in zip(indices, shape, strict=True):
            is_inside = is_inside & (index >= 0) & (index < size)
        if not view.valid:
            self.fault(op, "access through a view whose index is out of range")
        elif not is_inside.all():
            position = tuple(map(int, _first(~is_inside, *indices)))
            self.fault(op, f"index {position} is out of range for shape {shape}")
        zero = op.result.dtype(0)
        if not is_inside.any():
            return zero
        return np.where(is_inside, view.array[tuple(np.where(is_inside, index, 0) for index in indices)], zero)


def _is_uniform(body: Block) -> bool:
    """Whether every element runs the same ops on the same views, so that all can go at once."""
    varying = body.definitions()
    for op in body.ops:
        if op.name in CONTROL_FLOW or op.name == "print" or (op.name == "view" and not varying.isdisjoint(op.args)):
            return False
    return True


def map_elements(state: State, op: Op, out: Array, *inputs: Array) -> None:
    body = TensorMap(op).body
    interpreter = ElementInterpreter(state)
    if _is_uniform(body):
        (out[...],) = interpreter.block(body, [*np.indices(out.shape, np.int64, sparse=True), *inputs])
    else:
        stretched = [np.broadcast_to(array, out.shape) for array in inputs]
        for place in np.ndindex(out.shape):
            (out[place],) = interpreter.block(body, [*map(np.int64, place), *(array[place] for array in stretched)])
    # These are as large as the tensors.
    for value in body.definitions():
        state.values.pop(value, None)


def _total_dtype(kind: str, dtype: DType) -> DType:
    """Floats are summed in f64, so that the error of the oracle does not grow with an axis."""
    return F64 if kind == "add" and dtype.is_float else dtype


def reduce(op: Op, out: Array, source: Array) -> None:
    reduction = TensorReduce(op)
    kind, dtype = reduction.kind, reduction.source.dtype
    if reduction.gives_index:
        (axis,) = reduction.axes
        out[...] = (np.argmin if kind == "argmin" else np.argmax)(source, axis, keepdims=True)
        return
    total, initial = _total_dtype(kind, dtype), arithmetic.identity(kind, dtype)
    out[...] = arithmetic.COMBINERS[kind].reduce(source, reduction.axes, total.numpy, keepdims=True, initial=initial)


def scan(op: Op, out: Array, source: Array) -> None:
    scan = TensorScan(op)
    total = _total_dtype(scan.kind, scan.source.dtype)
    out[...] = arithmetic.COMBINERS[scan.kind].accumulate(source, scan.axis, total.numpy)


def matmul(op: Op, out: Array, left: Array, right: Array) -> None:
    dtype = TensorMatmul(op).out.dtype
    total = _total_dtype("add", dtype)
    a, b = (arithmetic.cast(operand, accumulator(dtype)).astype(total.numpy) for operand in (left, right))
    out[...] = arithmetic.cast(a @ b, dtype)
