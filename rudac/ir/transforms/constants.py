"""Reasoning about constants, and about run-time choices between them, as in `0.9 if warm else 0.99`.

Arithmetic on such a choice can be done on each constant at compile time. That is exact, and needs no f64 to run.
"""

import math
from collections.abc import Callable, Sequence

from rudac.ir.accessors import carried
from rudac.ir.builder import Builder
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import F32, DType
from rudac.ir.ops import REINDEXING

#: The most combinations of constants that one op is computed for.
_MAX_CASES = 16
#: The most values that are searched for the constants of one choice.
_MAX_SEARCHED = 128
_LEAST_NORMAL_F32 = 2.0**-126


def overflows(number: float, dtype: DType) -> bool:
    """Whether a finite number is beyond the range of a float type."""
    if isinstance(number, int) and abs(number) > 1e308:
        return True
    return math.isfinite(number) and math.isinf(constant(number, dtype).const)


def is_out_of_range(number: float, dtype: DType) -> bool:
    """Whether a float type turns the number into an infinity or a zero."""
    return overflows(number, dtype) or (number != 0 and constant(number, dtype).const == 0)


def _alternatives(value: Value) -> list[Value] | None:
    """The values of which this is a copy of one, or None if it is computed."""
    op = value.op
    if op is None:
        return None
    if op.name == "select":
        return op.args[1:]
    if op.name == "if":
        return list(carried(op)[op.results.index(value)].sources)
    is_exact_cast = op.name == "cast" and op.args[0].dtype.is_weak and value.dtype.is_weak
    if is_exact_cast or op.name in REINDEXING:
        return [op.args[0]]
    return None


def possible_constants(value: Value) -> list[Value]:
    """The constants of which the value is sure to be one. Empty if it could be anything else."""
    found: dict[str, Value] = {}
    seen: set[Value] = set()
    pending = [value]
    while pending:
        item = pending.pop()
        if item.const is not None:
            found[repr(item.const)] = constant(item.const, value.dtype)
        elif item not in seen:
            seen.add(item)
            alternatives = _alternatives(item)
            if alternatives is None or len(seen) > _MAX_SEARCHED:
                return []
            pending += alternatives
    return list(found.values())


def _tag(builder: Builder, value: Value) -> Value:
    """What is compared to tell one case from another. For a float it is an f32, so that the comparison needs no f64."""
    return builder.apply("cast", value, dtype=F32) if value.dtype.is_float else value


def _have_distinct_tags(builder: Builder, cases: list[Value]) -> bool:
    tags = [_tag(builder, case).const for case in cases]
    # A NaN equals nothing, and a GPU may take a denormal for zero.
    return len(set(tags)) == len(tags) and all(tag == 0 or abs(tag) > _LEAST_NORMAL_F32 for tag in tags)


def by_cases(builder: Builder, compute: Callable[..., Value], operands: Sequence[Value]) -> Value:
    """`compute(*operands)`, as a choice between constants if each operand is one. It may then lack their shape."""
    choice = next((operand for operand in operands if operand.const is None), None)
    if choice is None:
        return compute(*operands)
    cases = {operand: possible_constants(operand) for operand in operands}
    if not 0 < math.prod(len(cases[operand]) for operand in operands) <= _MAX_CASES:
        return compute(*operands)

    def result_for(case: Value) -> Value:
        return by_cases(builder, compute, [case if operand is choice else operand for operand in operands])

    if select := choice.defined_by("select"):
        condition, yes, no = select.args
        if yes.const is not None or no.const is not None:
            return builder.apply("select", condition, result_for(yes), result_for(no))
    if not _have_distinct_tags(builder, cases[choice]):
        return compute(*operands)
    first, *others = cases[choice]
    result = result_for(first)
    tag = _tag(builder, choice)
    for case in others:
        is_case = builder.apply("eq", tag, _tag(builder, case))
        result = builder.apply("select", is_case, result_for(case), result)
    return result
