"""Converts a product's operands to the types that it multiplies once, and not each time that the inner loop reads them.

Those are the types of a dot instruction if the CPU has one for them, and otherwise the result's type.
"""

from dataclasses import replace

from rudac.ir.accessors import Dot, launches
from rudac.ir.core import Op, Program, Value
from rudac.ir.dtypes import DType, by_name
from rudac.ir.rewriter import Rewriter, rewrite
from rudac.targets.cpus import Cpu


def widen_products(program: Program, cpu: Cpu) -> None:
    for launch in launches(program):
        for op, rewriter in rewrite(launch.body):
            if op.name == "dot":
                dtypes = _instruction_types(op, cpu, launch.flushes_denormals) or [op.result.dtype] * 2
                op.args = [_converted(arg, dtype, rewriter) for arg, dtype in zip(op.args, dtypes, strict=True)]


def steps_per_word(dot: Op) -> int:
    """How many steps of the depth one instruction takes, after `widen_products`."""
    return dot.result.dtype.bits // Dot(dot).left.dtype.bits


def _holds(wide: DType, narrow: DType) -> bool:
    if wide.is_float or narrow.is_float:
        return wide is narrow
    return narrow.kind in ("i", "u") and wide.min <= narrow.min and narrow.max <= wide.max


def _widened_from(operand: Value) -> Value | None:
    """The tile under a transpose, or under a cast that changes no value, as in `x.astype(i32) @ w.astype(i32).T`."""
    op = operand.defined_by("cast", "transpose")
    return op.args[0] if op and _holds(operand.dtype, op.args[0].dtype) else None


def _narrowest(operand: Value) -> DType:
    source = _widened_from(operand)
    return operand.dtype if source is None else _narrowest(source)


def _instruction_types(dot: Op, cpu: Cpu, may_flush: bool) -> list[DType] | None:
    """The types in which a dot instruction takes the two operands, if one gives the same result."""
    left, right = map(_narrowest, dot.args)
    for instruction in cpu.dot_instructions:
        first, second = map(by_name, instruction.operands)
        if dot.result.dtype.bits == 32 and (may_flush or not instruction.flushes_denormals):
            if _holds(first, left) and _holds(second, right):
                return [first, second]
            if _holds(second, left) and _holds(first, right):
                return [second, first]
    return None


def _converted(operand: Value, dtype: DType, rewriter: Rewriter) -> Value:
    if operand.dtype is dtype:
        return operand
    source = _widened_from(operand)
    wanted = replace(operand.type, dtype=dtype)
    if source is None or _narrowest(source) is operand.dtype:
        return rewriter.shared("cast", [operand], wanted)
    converted = _converted(source, dtype, rewriter)
    transpose = operand.defined_by("transpose")
    return rewriter.shared("transpose", [converted], wanted, **transpose.attrs) if transpose else converted
