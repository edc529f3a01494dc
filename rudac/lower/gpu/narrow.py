"""Gives a product its operands in a narrower type, if that holds their values and the GPU has an instruction for it.

So `x.astype(i32) @ w.astype(i32)` on bytes, and `x.astype(f32) @ w.astype(f32)` on 16-bit floats, use matrix units.
"""

from collections.abc import Iterator
from dataclasses import replace

from rudac.ir.accessors import launches
from rudac.ir.core import Program, Value
from rudac.ir.dtypes import BF16, F16, F32, I8, I32, U8, DType
from rudac.ir.rewriter import Rewriter, rewrite
from rudac.targets.capabilities import Capability, MatrixShape
from rudac.targets.machine import Machine


def matrix_shape(machine: Machine, dtype: DType) -> MatrixShape | None:
    """The largest of a machine's cooperative matrices for operands of a type."""
    shapes = (shape for shape in machine.matrix_shapes if shape.dtype == dtype.name)
    return max(shapes, key=lambda shape: shape.rows * shape.columns * shape.depth, default=None)


def _instructions(machine: Machine, sums: DType) -> Iterator[tuple[DType, DType]]:
    """The pairs of operand types that a machine has an instruction for."""
    has_mma = machine.has(Capability.MMA)
    if sums is F32:
        yield from ((half, half) for half in (F16, BF16) if has_mma or matrix_shape(machine, half))
    if sums is I32 and machine.has(Capability.DP4A):
        yield from ((I8, I8), (U8, U8))
    if sums is I32 and has_mma:
        yield from ((I8, U8), (U8, I8))


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of one type is also one of the other."""
    if wide.is_float:
        return wide is narrow or wide.bits > narrow.bits
    return narrow.is_integer and wide.min <= narrow.min and narrow.max <= wide.max


def _widened_from(operand: Value) -> Value | None:
    """The tile under a transpose, or under a cast that changes no value."""
    op = operand.defined_by("cast", "transpose")
    if op is None:
        return None
    (source,) = op.args
    return source if _holds(operand.dtype, source.dtype) else None


def _narrowest(operand: Value) -> DType:
    source = _widened_from(operand)
    return operand.dtype if source is None else _narrowest(source)


def _converted(operand: Value, dtype: DType, rewriter: Rewriter) -> Value:
    if operand.dtype is dtype:
        return operand
    source, wanted = _widened_from(operand), replace(operand.type, dtype=dtype)
    if source is None:
        return rewriter.shared("cast", [operand], wanted)
    converted = _converted(source, dtype, rewriter)
    transpose = operand.defined_by("transpose")
    return rewriter.shared("transpose", [converted], wanted, **transpose.attrs) if transpose else converted


def narrow_products(program: Program, machine: Machine) -> None:
    for launch in launches(program):
        for op, rewriter in rewrite(launch.body):
            if op.name != "dot" or op.args[0].dtype in (F16, BF16):
                continue
            left, right = op.args
            for left_type, right_type in _instructions(machine, op.result.dtype):
                if _holds(left_type, _narrowest(left)) and _holds(right_type, _narrowest(right)):
                    op.args = [_converted(left, left_type, rewriter), _converted(right, right_type, rewriter)]
                    break
