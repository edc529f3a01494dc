"""Range analysis of indices. It marks the accesses that are `in_bounds`, and drops the sites that cannot fault."""

import operator
from collections import ChainMap
from typing import NamedTuple

from rudac.ir.accessors import Access, Branch, Launch, Loop, carried
from rudac.ir.core import INDEX, Block, Op, Program, Value
from rudac.ir.dtypes import I64
from rudac.ir.ops import DIVISIONS, ELEMENT_ACCESSES, MAX_CUBES

#: The extremes of these ops lie where both operands are at one of theirs.
_EXTREME_AT_CORNERS = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class _Range(NamedTuple):
    """An i64 lies from `low` to `high`, both included, and is less than each of the values in `below`."""

    low: int = I64.min
    high: int = I64.max
    below: frozenset[Value] = frozenset()


#: What is known at one point of a program. Each branch adds a scope.
Facts = ChainMap[Value, _Range]


def _range_of(value: Value, facts: Facts) -> _Range:
    return facts.get(value, _Range()) if value.const is None else _Range(value.const, value.const)


def _range_of_result(name: str, a: _Range, b: _Range) -> _Range:
    if name in _EXTREME_AT_CORNERS:
        corners = [_EXTREME_AT_CORNERS[name](x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        if min(corners) < I64.min or max(corners) > I64.max:
            return _Range()
        cannot_grow = name == "sub" and b.low >= 0
        return _Range(min(corners), max(corners), a.below if cannot_grow else frozenset())
    if name == "min":
        return _Range(min(a.low, b.low), min(a.high, b.high), a.below | b.below)
    if name == "max":
        return _Range(max(a.low, b.low), max(a.high, b.high), a.below & b.below)
    # A range is empty in code that no unit reaches, and its `high` may then be 0.
    if name == "floordiv" and a.low >= 0 and b.high >= b.low > 0:
        return _Range(a.low // b.high, a.high // b.low, a.below)
    if name == "mod" and b.low > 0:
        return _Range(0, b.high - 1)
    if name == "and" and b.low >= 0:
        return _Range(0, b.high)
    if name == "xor" and min(a.low, b.low) >= 0:
        return _Range(0, (1 << max(a.high, b.high).bit_length()) - 1)
    return _Range()


class Inequality(NamedTuple):
    """`less < more` if it is strict, and else `less <= more`."""

    less: Value
    more: Value
    is_strict: bool


def inequality(comparison: Op, holds: bool) -> Inequality:
    """What is known of two integers once their `lt` or `le` has given `holds`."""
    left, right = comparison.args
    if holds:
        return Inequality(left, right, is_strict=comparison.name == "lt")
    return Inequality(right, left, is_strict=comparison.name == "le")


def implied_operands(op: Op, holds: bool) -> list[tuple[Value, bool]]:
    """What the operands of a `not`, an `and` or an `or` must be for it to give `holds`, if that decides them."""
    if op.name == "not":
        return [(arg, not holds) for arg in op.args]
    if op.name == ("and" if holds else "or"):
        return [(arg, holds) for arg in op.args]
    return []


def _implied_by_choice(op: Op, result: Value, holds: bool) -> list[tuple[Value, bool]]:
    """Python's `and` and `or` arrive as a `select` or an `if`. If one arm cannot give the result, the other did."""
    if op.name == "select":
        condition, then, otherwise = op.args
    else:
        condition = Branch(op).condition
        then, otherwise = carried(op)[op.results.index(result)].sources
    opposite = not holds
    implied = []
    if otherwise.const is opposite:
        implied += [(condition, True), (then, holds)]
    if then.const is opposite:
        implied += [(condition, False), (otherwise, holds)]
    return implied


def _assume_inequality(known: Inequality, facts: Facts) -> None:
    less, more = _range_of(known.less, facts), _range_of(known.more, facts)
    gap = 1 if known.is_strict else 0
    below = less.below | more.below
    if known.is_strict:
        below |= {known.more}
    facts[known.less] = _Range(less.low, min(less.high, more.high - gap), below)
    facts[known.more] = more._replace(low=max(more.low, less.low + gap))


def _assume(condition: Value, holds: bool, facts: Facts) -> None:
    """Add to the facts what follows from a condition's value."""
    pending = [(condition, holds)]
    while pending:
        condition, holds = pending.pop()
        op = condition.op
        if op is None:
            continue
        if op.name in ("select", "if"):
            pending += _implied_by_choice(op, condition, holds)
        elif op.name in ("lt", "le") and op.args[0].dtype is I64:
            _assume_inequality(inequality(op, holds), facts)
        else:
            pending += implied_operands(op, holds)


def _is_below(index: Value, size: Value, facts: Facts) -> bool:
    """Whether `0 <= index < size` is certain."""
    known = _range_of(index, facts)
    return known.low >= 0 and (size in known.below or known.high < _range_of(size, facts).low)


def _is_in_bounds(access: Access, facts: Facts) -> bool:
    axes = zip(access.indices, access.view.sizes, strict=True)
    return access.view.valid.const is True and all(_is_below(index, size, facts) for index, size in axes)


def mark_in_bounds(access: Op) -> None:
    access.attrs["in_bounds"] = True
    access.attrs.pop("site", None)


def index_and_limit(op: Op, launch: Launch) -> tuple[Value, int]:
    """The index that an `extract`, an `insert` or a `shuffle` takes, and what it has to stay below."""
    source, *_, index = op.args
    return index, launch.plane_dim if op.name == "shuffle" else source.shape[op.attrs["axis"]]


def _cannot_fault(op: Op, facts: Facts, launch: Launch | None) -> bool:
    if op.name in DIVISIONS:
        _, divisor = op.args
        return _range_of(divisor, facts).low > 0
    if launch is not None and op.name in ("extract", "insert", "shuffle"):
        index, limit = index_and_limit(op, launch)
        known = _range_of(index, facts)
        return known.low >= 0 and known.high < limit
    return False


def _visit(block: Block, facts: Facts, launch: Launch | None) -> None:
    """`launch` is the one that the block is in, or None on the host."""
    for op in block.ops:
        if "site" in op.attrs and _cannot_fault(op, facts, launch):
            del op.attrs["site"]
        if op.name in ELEMENT_ACCESSES:
            assert launch is not None
            if not launch.is_checked or _is_in_bounds(Access(op), facts):
                mark_in_bounds(op)
        elif op.name == "launch":
            _visit(Launch(op).body, facts.new_child(), Launch(op))
        elif op.name == "cube_pos":
            facts[op.result] = _Range(0, MAX_CUBES)
        elif op.name == "unit_pos":
            assert launch is not None and launch.units is not None
            facts[op.result] = _Range(0, launch.units - 1)
        elif op.name == "if":
            branch = Branch(op)
            for arm, holds in branch.arms:
                arm_facts = facts.new_child()
                _assume(branch.condition, holds, arm_facts)
                _visit(arm, arm_facts, launch)
        elif op.name == "for":
            loop = Loop(op)
            start, stop = _range_of(loop.start, facts), _range_of(loop.stop, facts)
            facts[loop.index] = _Range(start.low, stop.high - 1, stop.below | {loop.stop})
            _visit(loop.body, facts, launch)
        elif len(op.args) == 2 and [result.type for result in op.results] == [INDEX]:
            left, right = op.args
            facts[op.result] = _range_of_result(op.name, _range_of(left, facts), _range_of(right, facts))


def prove_bounds(program: Program) -> None:
    _visit(program.body, ChainMap(), None)
