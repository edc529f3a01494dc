"""Gives each stored tile a place in its worker's scratch memory.

Tiles that are never alive together share memory, and a tile that a loop updates stays where it is.
"""

import itertools
import math
from collections import defaultdict
from typing import NamedTuple

from rudac.ir.core import Block, Op, Type, Value
from rudac.ir.ops import carried
from rudac.lower.cpu.passes.nests import is_inline, stored_reads
from rudac.lower.passes.groups import Groups
from rudac.targets.cpus import CACHE_LINE, Target


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step


def arrangement(type: Type, width: int) -> tuple[list[int], int]:
    """A stored tile's strides in elements, and its size in bytes. Rows are whole vectors."""
    assert type.lanes is not None
    itemsize, rows = type.dtype.itemsize, [size if axis != type.lanes else 1 for axis, size in enumerate(type.shape)]
    pitch = _round_up(type.shape[type.lanes], width)
    if pitch * itemsize % (4 * CACHE_LINE) == 0 and math.prod(rows) > 1:
        # With an odd number of lines to a row, a column spreads over every set of the cache.
        pitch += CACHE_LINE // itemsize
    strides = [1 if axis == type.lanes else pitch * math.prod(rows[axis + 1 :]) for axis in range(len(rows))]
    return strides, _round_up(pitch * math.prod(rows) * itemsize, CACHE_LINE)


class Scratch(NamedTuple):
    offsets: dict[Value, int]
    size: int


class _Conflicts:
    """Which tiles cannot be one and the same (`hard`), and which can but must not overlap otherwise (`soft`)."""

    def __init__(self, body: Block) -> None:
        self.hard: defaultdict[Value, set[Value]] = defaultdict(set)
        self.soft: list[tuple[Value, Value]] = []
        self._block(body, set())

    def _separate(self, value: Value, others: set[Value]) -> None:
        if value.type.is_tile:
            self.hard[value] |= others - {value}
            for other in others - {value}:
                self.hard[other].add(value)

    def _hand_over(self, values: list[Value], receivers: list[Value]) -> None:
        """The copies run one after another, so none may overwrite what a later one reads."""
        for value, receiver in zip(values, receivers, strict=True):
            if value.type.is_tile:
                self.soft.append((value, receiver))
                self._separate(value, {other for other in receivers if other.type.is_tile and other is not receiver})

    def _block(self, block: Block, live: set[Value]) -> set[Value]:
        """From the tiles that are alive after a block, those that are alive before it."""
        for op in reversed(block.ops):
            if not is_inline(op):
                live = self._op(op, live)
        params = {param for param in block.params if param.type.is_tile}
        for param in params:
            self._separate(param, live | params)
        return live - params

    def _op(self, op: Op, live: set[Value]) -> set[Value]:
        reads = stored_reads(op)
        for result in op.results:
            self._separate(result, live)
        live = live - set(op.results)
        if op.name == "for":
            (body,) = op.regions
            used = {value for nested in body.walk() if not is_inline(nested) for value in stored_reads(nested)}
            inner = {value for nested in body.walk() for value in nested.results}
            inner.update(param for nested in body.blocks() for param in nested.params)
            self._hand_over(op.args[3:], body.params[1:])
            self._hand_over(body.yields[1:], body.params[1:])
            live = self._block(body, live | (used - inner))
        elif op.name == "if":
            for region in op.regions:
                self._hand_over(region.yields, op.results)
            live = {value for region in op.regions for value in self._block(region, live)}
        elif op.results and op.result.type.is_tile:
            in_place = [
                value for value, aligned in reads.items() if aligned or (op.name, value) == ("insert", op.args[0])
            ]
            self.soft += [(value, op.result) for value in in_place]
            self._separate(op.result, reads.keys() - in_place)
        return live | reads.keys()


def _wishes(op: Op) -> list[tuple[Value, Value]]:
    """Pairs that need a copy unless they share a place."""
    if op.name == "insert":
        return [(op.result, op.args[0])]
    return [(web[0], value) for web in carried(op) if web[0].type.is_tile for value in reversed(web[1:])]


def plan_scratch(launch: Op, target: Target) -> Scratch:
    """The memory opens with room for the largest panel that a product needs."""
    (body,), groups = launch.regions, Groups[Value]()
    conflicts = _Conflicts(body)
    hard, ops = conflicts.hard, list(body.walk())
    tiles = [value for op in ops if not is_inline(op) for value in op.results if value.type.is_tile]
    loops = [(web[0], web[2]) for op in ops if op.name == "for" for web in carried(op) if web[0].type.is_tile]
    for first, second in itertools.chain(loops, *map(_wishes, reversed(ops)), conflicts.soft):
        first, second = groups[first], groups[second]
        if (
            first is not second
            and first.type == second.type
            and all(groups[other] is not second for other in hard[first])
        ):
            groups.join(first, second)
            hard[first] |= hard.pop(second, set())
    for first, second in conflicts.soft:
        hard[groups[first]].add(second)
        hard[groups[second]].add(first)

    depth = max((op.args[0].shape[1] for op in ops if op.attrs.get("panel")), default=0)
    panel = _round_up(depth * target.columns * target.lanes * 4, CACHE_LINE)
    spans: dict[Value, tuple[int, int]] = {}
    for tile in dict.fromkeys(groups[tile] for tile in tiles):
        start, size = panel, arrangement(tile.type, target.lanes)[1]
        for low, high in sorted(spans[groups[other]] for other in hard[tile] if groups[other] in spans):
            if start + size > low:
                start = max(start, high)
        spans[tile] = start, start + size
    total = max((high for _, high in spans.values()), default=0)
    return Scratch({tile: spans[groups[tile]][0] for tile in (*tiles, *(param for _, param in loops))}, total)
