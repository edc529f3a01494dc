"""Marks as `safe` each access to an element that is certain to be in range, and drops the sites that cannot fault."""

from collections import ChainMap
from typing import Any, NamedTuple

from rudac.ir.core import INDEX, Block, Op, Program, Value
from rudac.ir.dtypes import I64
from rudac.ir.ops import ELEMENT_ACCESSES, MAX_CUBES, view_of


class _Range(NamedTuple):
    """An i64 lies from `low` to `high`, and is less than each of the values in `below`."""

    low: int = I64.min
    high: int = I64.max
    below: frozenset[Value] = frozenset()


Facts = ChainMap[Value, _Range]


def _of(value: Value, facts: Facts) -> _Range:
    return facts.get(value, _Range()) if value.const is None else _Range(value.const, value.const)


def _arithmetic(name: str, a: _Range, b: _Range) -> _Range:
    if name in ("add", "sub", "mul"):
        corners = [x + y if name == "add" else x - y if name == "sub" else x * y for x in a[:2] for y in b[:2]]
        shrinks = name == "sub" and b.low >= 0
        wraps = min(corners) < I64.min or max(corners) > I64.max
        return _Range() if wraps else _Range(min(corners), max(corners), a.below if shrinks else frozenset())
    if name == "min":
        return _Range(min(a.low, b.low), min(a.high, b.high), a.below | b.below)
    if name == "max":
        return _Range(max(a.low, b.low), max(a.high, b.high), a.below & b.below)
    # A range is empty in code that no unit reaches.
    if name == "floordiv" and a.low >= 0 and b.high >= b.low > 0:
        return _Range(a.low // b.high, a.high // b.low, a.below)
    if name in ("mod", "and") and b.low >= (name == "mod"):
        return _Range(0, b.high - (name == "mod"))
    if name == "xor" and min(a.low, b.low) >= 0:
        return _Range(0, (1 << max(a.high, b.high).bit_length()) - 1)
    return _Range()


def _assume(condition: Value, holds: bool, facts: Facts) -> None:
    pending = [(condition, holds)]
    while pending:
        condition, holds = pending.pop()
        if (op := condition.op) is None:
            continue
        if op.name == "not" or op.name == ("and" if holds else "or"):
            pending += [(arg, holds != (op.name == "not")) for arg in op.args]
        elif op.name in ("select", "if"):
            # This is how `and` and `or` arrive. If one arm cannot give the result, the other was taken.
            arms = [region.yields[op.results.index(condition)] for region in op.regions] or op.args[1:]
            for taken, (arm, other) in ((True, arms), (False, arms[::-1])):
                pending += [(op.args[0], taken), (arm, holds)] * (other.const is (not holds))
        elif op.name in ("lt", "le") and op.args[0].dtype is I64:
            (less, more), gap = op.args if holds else op.args[::-1], (op.name == "lt") == holds
            a, b = _of(less, facts), _of(more, facts)
            facts[less] = _Range(a.low, min(a.high, b.high - gap), a.below | b.below | ({more} if gap else set()))
            facts[more] = b._replace(low=max(b.low, a.low + gap))


def _is_safe(op: Op, facts: Facts) -> bool:
    view = view_of(op.args[0])
    ranges = zip((_of(index, facts) for index in op.args[1:]), view.sizes, strict=False)
    fits = all(at.low >= 0 and (size in at.below or at.high < _of(size, facts).low) for at, size in ranges)
    return fits and view.valid.const is True


def mark_in_bounds(access: Op) -> None:
    access.attrs["safe"] = True  # TEMPORARY
    access.attrs["in_bounds"] = True
    access.attrs.pop("site", None)


mark_safe = mark_in_bounds  # TEMPORARY


def _cannot_fault(op: Op, facts: Facts, launch: dict[str, Any]) -> bool:
    if op.name in ("floordiv", "mod"):
        return _of(op.args[1], facts).low > 0
    if op.name in ("extract", "insert", "shuffle"):
        size = launch["plane_dim"] if op.name == "shuffle" else op.args[0].shape[op.attrs["axis"]]
        index = _of(op.args[-1], facts)
        return index.low >= 0 and index.high < size
    return False


def _mark(block: Block, facts: Facts, launch: dict[str, Any]) -> None:
    """`launch` has the attributes of the launch that the block is in."""
    for op in block.ops:
        if "site" in op.attrs and _cannot_fault(op, facts, launch):
            del op.attrs["site"]
        if op.name in ELEMENT_ACCESSES:
            if not launch.get("checked", True) or _is_safe(op, facts):
                mark_safe(op)
        elif op.name == "launch":
            _mark(op.regions[0], facts.new_child(), op.attrs)
        elif op.name in ("cube_pos", "unit_pos"):
            facts[op.result] = _Range(0, launch["units"] - 1 if op.name == "unit_pos" else MAX_CUBES)
        elif op.name == "if":
            for region, holds in zip(op.regions, (True, False), strict=True):
                _assume(op.args[0], holds, inner := facts.new_child())
                _mark(region, inner, launch)
        elif op.name == "for":
            start, stop = (_of(bound, facts) for bound in op.args[:2])
            facts[op.regions[0].params[0]] = _Range(start.low, stop.high - 1, stop.below | {op.args[1]})
            _mark(op.regions[0], facts, launch)
        elif len(op.args) == 2 and [result.type for result in op.results] == [INDEX]:
            facts[op.result] = _arithmetic(op.name, *(_of(arg, facts) for arg in op.args))


def prove_bounds(program: Program) -> None:
    _mark(program.body, ChainMap(), {})
