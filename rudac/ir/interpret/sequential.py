"""What host code and tile kernels have in common: one thread of control, arithmetic, and views that are arrays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rudac.ir import arithmetic
from rudac.ir.accessors import Branch, Loop
from rudac.ir.arithmetic import Array
from rudac.ir.core import Block, Op
from rudac.ir.dtypes import I64
from rudac.ir.faults import TRIPS_AFTER_FAULT, with_values
from rudac.ir.interpret.state import Datum, State
from rudac.ir.ops import DIVISION_BY_ZERO, DIVISIONS, ELEMENTWISE


class ArrayView(NamedTuple):
    """A view's elements, and where they lie in their buffer. The offset and the strides count elements."""

    array: Array
    valid: bool
    buffer: Array
    offset: int
    strides: tuple[int, ...]


class SequentialInterpreter(ABC):
    """An op that is not element-wise is run by the method `run_<name>`, which takes the op and then its operands.

    That returns the op's result, or a list of results if the op has regions or is a call.
    """

    def __init__(self, state: State) -> None:
        self.state = state

    @abstractmethod
    def fault(self, op: Op, problem: str) -> None:
        """Raise, or note the problem and let the op go on."""

    def block(self, block: Block, params: Sequence[Datum]) -> list[Datum]:
        """Run a block, and return what it yields."""
        values, get = self.state.values, self.state.get
        values.update(zip(block.params, params, strict=True))
        for op in block.statements:
            result = self.execute(op, [get(arg) for arg in op.args])
            if op.regions or op.name == "call":
                values.update(zip(op.results, result, strict=True))
            elif op.results:
                values[op.result] = result
        return [get(value) for value in block.yields]

    def execute(self, op: Op, args: list[Datum]) -> Datum:
        if op.name not in ELEMENTWISE:
            return getattr(self, f"run_{op.name}")(op, *args)
        if op.name in DIVISIONS and op.result.dtype.is_integer and not np.all(args[1]):
            self.fault(op, DIVISION_BY_ZERO)
        return arithmetic.evaluate(op.name, args, op.result.dtype)

    def run_for(self, op: Op, start: Array, stop: Array, step: Array, *inits: Datum) -> list[Datum]:
        values = list(inits)
        for index in range(int(start), int(stop), int(step)):
            goes_on, *values = self.block(Loop(op).body, [np.int64(index), *values])
            gives_up = self.state.faults and stop == I64.max and index >= TRIPS_AFTER_FAULT
            if not goes_on or gives_up:
                break
        return values

    def run_if(self, op: Op, condition: Array) -> list[Datum]:
        branch = Branch(op)
        return self.block(branch.then if condition else branch.otherwise, [])

    def run_check(self, op: Op, condition: Array, *values: Array) -> None:
        if not condition:
            self.fault(op, with_values(op.attrs["problem"], values))

    def run_view(self, op: Op, buffer: Array, valid: Array, offset: Array, *layout: Array) -> ArrayView:
        rank = len(op.result.shape)
        sizes = [int(size) for size in layout[:rank]]
        if not valid or 0 in sizes:
            zeros = np.broadcast_to(np.zeros((), buffer.dtype), sizes)
            return ArrayView(zeros, bool(valid), buffer, 0, (0,) * rank)
        # An axis of one element may have a stride too long for NumPy, as after x[::2**62].
        strides = tuple(int(stride) if size > 1 else 0 for size, stride in zip(sizes, layout[rank:], strict=True))
        # NumPy's stride tricks do not carry bfloat16, so they are applied to the raw elements.
        raw = buffer[int(offset) :].view(f"u{buffer.itemsize}")
        array = as_strided(raw, sizes, [stride * raw.itemsize for stride in strides]).view(buffer.dtype)
        return ArrayView(array, True, buffer, int(offset), strides)
