"""Run-time choices between constants, as in `0.9 if warm else 0.99`. Arithmetic on one is done on each constant."""

import math
from collections.abc import Callable, Sequence

from rudac.dsl.state.context import builder
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import F32
from rudac.ir.ops import REINDEXING

#: The most results that one op is worked out for, and the most values that are searched for its constants.
_MAX_CASES, _MAX_SEARCHED = 16, 128


def _alternatives(value: Value) -> list[Value] | None:
    op = value.op
    if op is None:
        return None
    if op.name == "select":
        return op.args[1:]
    if op.name == "if":
        return [region.yields[op.results.index(value)] for region in op.regions]
    keeps_value = op.name == "cast" and op.args[0].dtype.is_weak and value.dtype.is_weak
    return op.args[:1] if keeps_value or op.name in REINDEXING else None


def choices(value: Value) -> list[Value]:
    """The constants of which the value is sure to be one. Empty if it could be anything else."""
    found, seen, pending = {}, set(), [value]
    while pending:
        item = pending.pop()
        if item.const is not None:
            found[repr(item.const)] = constant(item.const, value.dtype)
        elif item not in seen:
            seen.add(item)
            if len(seen) > _MAX_SEARCHED or (alternatives := _alternatives(item)) is None:
                return []
            pending += alternatives
    return list(found.values())


def _tag(value: Value) -> Value:
    """What tells one choice from another. It is in f32, so that asking needs no f64."""
    return builder().apply("cast", value, dtype=F32) if value.dtype.is_float else value


def _are_distinct(cases: list[Value]) -> bool:
    tags = [_tag(case).const for case in cases]
    # A NaN equals nothing, and a GPU may take a denormal for zero.
    return len(set(tags)) == len(tags) and all(tag == 0 or abs(tag) > 2.0**-126 for tag in tags)


def by_cases(compute: Callable[..., Value], operands: Sequence[Value]) -> Value:
    """`compute(*operands)`, as a choice between constants if each operand is one. It may then lack their shape."""
    cases = [choices(operand) for operand in operands]
    at = next((at for at, operand in enumerate(operands) if operand.const is None), None)
    if at is None or not 0 < math.prod(map(len, cases)) <= _MAX_CASES:
        return compute(*operands)
    chosen, apply = operands[at], builder().apply

    def result_for(case: Value) -> Value:
        return by_cases(compute, [case if operand is chosen else operand for operand in operands])

    if chosen.op and chosen.op.name == "select" and any(arm.const is not None for arm in chosen.op.args[1:]):
        return apply("select", chosen.op.args[0], *map(result_for, chosen.op.args[1:]))
    if not _are_distinct(cases[at]):
        return compute(*operands)
    result, tag = result_for(cases[at][0]), _tag(chosen)
    for case in cases[at][1:]:
        result = apply("select", apply("eq", tag, _tag(case)), result_for(case), result)
    return result
