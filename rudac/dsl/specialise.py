"""`rd.static`: turning a run-time value into a comptime one by specialising on the arguments it came from."""

from typing import Any

from rudac.dsl.context import current
from rudac.dsl.typing_rules import describe
from rudac.errors import CompileError
from rudac.ir.builder import fold
from rudac.ir.core import Value, constant
from rudac.ir.ops import ELEMENTWISE


def _example(value: Value, found: dict[Value, Value]) -> Value:
    """What the value is in the call being compiled. The parameters that decide this are pinned."""
    trace = current()
    if value.const is not None:
        return value
    if value in trace.examples:
        trace.pinned.add(value)
        return constant(trace.examples[value], value.dtype)
    if value.op and value.op.name in ELEMENTWISE and value.type.is_scalar:
        if value not in found:
            args = [_example(arg, found) for arg in value.op.args]
            found[value] = fold(value.op.name, args, value.dtype) or constant(0, value.dtype)
        return found[value]
    raise CompileError(
        f"cannot specialise on {describe(value)}: it is not fixed by the call's sizes and scalars",
        "rd.static takes sizes, scalar arguments and arithmetic on them; for rd.compile, give those as numbers",
    )


def static(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(static, value))
    return _example(value, {}).const if isinstance(value, Value) else value
