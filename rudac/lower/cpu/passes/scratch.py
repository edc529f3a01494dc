"""Gives each materialised tile a place in its worker's scratch memory, much as a register allocator would.

Liveness gives an interference graph. Tiles that would need a copy between them are coalesced where that allows, so a
tile that a loop updates stays where it is. Then each takes the lowest offset that is clear of its neighbours.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from rudac.ir.accessors import Dot, Launch, Loop, carried
from rudac.ir.core import Block, Op, Type, Value
from rudac.ir.transforms.disjoint_sets import DisjointSets
from rudac.lower.cpu.passes.nests import inputs_of, is_fused, materialised_product
from rudac.lower.rounding import round_up
from rudac.targets.cpus import CACHE_LINE, Cpu

_Pair = tuple[Value, Value]


class StorageLayout(NamedTuple):
    #: In elements.
    strides: tuple[int, ...]
    #: In bytes.
    size: int


def storage_layout(tile: Type, width: int) -> StorageLayout:
    """A tile is stored as rows along its lane axis, each padded to whole vectors."""
    assert tile.lanes is not None
    itemsize = tile.dtype.itemsize
    outer_shape = [1 if axis == tile.lanes else size for axis, size in enumerate(tile.shape)]
    rows = math.prod(outer_shape)
    pitch = round_up(tile.shape[tile.lanes], width)
    if rows > 1 and pitch * itemsize % (4 * CACHE_LINE) == 0:
        # With an odd number of lines to a row, a column spreads over every set of the cache.
        pitch += CACHE_LINE // itemsize
    strides = [pitch * math.prod(outer_shape[axis + 1 :]) for axis in range(len(tile.shape))]
    strides[tile.lanes] = 1
    return StorageLayout(tuple(strides), round_up(pitch * rows * itemsize, CACHE_LINE))


def _holds_addresses(tile: Value) -> bool:
    """Whether the tile is a gather that borrows its rows. Its memory then has their addresses, not their elements."""
    gather = tile.defined_by("gather")
    return gather is not None and bool(gather.attrs.get("zero_copy"))


def _prefetched_rows(block: Block) -> dict[Op, set[Value]]:
    """For each product, the tiles of indices that it reads as it prefetches."""
    found: dict[Op, set[Value]] = {}
    waiting: set[Value] = set()
    for op in block.ops:
        if op.name == "prefetch_rows" and not op.attrs.get("translate") and not op.attrs.get("at_once"):
            waiting.update(inputs_of(op))
        elif waiting and materialised_product(op):
            found[op], waiting = waiting, set()
    return found


class _Interference:
    """Which tiles may not share memory, from a backward walk that tracks the tiles that are live."""

    def __init__(self, body: Block) -> None:
        self.neighbours: defaultdict[Value, set[Value]] = defaultdict(set)
        #: A tile that is read pointwise, with the one being written. They may coincide, but not overlap otherwise.
        self.in_place: list[_Pair] = []
        self._visit_block(body, set())

    def _separate(self, value: Value, others: set[Value]) -> None:
        if value.type.is_tile:
            for other in others - {value}:
                self.neighbours[value].add(other)
                self.neighbours[other].add(value)

    def _pass_values(self, values: list[Value], receivers: list[Value]) -> None:
        """The copies run one after another, so none may overwrite what a later one reads."""
        tiles = {receiver for receiver in receivers if receiver.type.is_tile}
        for value, receiver in zip(values, receivers, strict=True):
            if value.type.is_tile:
                self.in_place.append((value, receiver))
                self._separate(value, tiles - {receiver})

    def _visit_block(self, block: Block, live: set[Value]) -> set[Value]:
        """From the tiles that are live after a block, those that are live before it."""
        prefetched = _prefetched_rows(block)
        for op in reversed(block.ops):
            if not is_fused(op):
                live = self._visit(op, live | prefetched.get(op, set()))
        params = {param for param in block.params if param.type.is_tile}
        for param in params:
            self._separate(param, live | params)
        return live - params

    def _visit(self, op: Op, live: set[Value]) -> set[Value]:
        inputs = inputs_of(op)
        for result in op.results:
            self._separate(result, live)
        live = live - set(op.results)
        if op.name == "for":
            live = self._visit_loop(Loop(op), live)
        elif op.name == "if":
            for arm in op.regions:
                self._pass_values(arm.yields, op.results)
            live = {tile for arm in op.regions for tile in self._visit_block(arm, live)}
        elif op.results and op.result.type.is_tile:
            updated = op.args[0] if op.name == "insert" else None
            for tile, is_pointwise in inputs.items():
                if (is_pointwise and not _holds_addresses(tile)) or tile is updated:
                    self.in_place.append((tile, op.result))
                else:
                    self._separate(op.result, {tile})
        return live | inputs.keys()

    def _visit_loop(self, loop: Loop, live: set[Value]) -> set[Value]:
        self._pass_values(loop.inits, loop.params)
        self._pass_values(loop.updates, loop.params)
        # What a trip reads from outside the loop is live throughout, for the next trip.
        used = {tile for op in loop.body.walk() if not is_fused(op) for tile in inputs_of(op)}
        return self._visit_block(loop.body, live | (used - loop.body.definitions()))


def _copy_related(op: Op) -> list[_Pair]:
    """Pairs that need a copy unless they share a place."""
    if op.name == "insert":
        return [(op.result, op.args[0])]
    tiles = (item for item in carried(op) if item.result.type.is_tile)
    return [(item.result, value) for item in tiles for value in reversed(item.values) if value is not item.result]


def _coalesce(pairs: list[_Pair], neighbours: defaultdict[Value, set[Value]]) -> DisjointSets[Value]:
    """Join each pair in turn, unless they interfere. A group's neighbours go under the tile that stands for it."""
    groups = DisjointSets[Value]()
    for first, second in pairs:
        first, second = groups.find(first), groups.find(second)
        if first is second or first.type != second.type:
            continue
        if not any(groups.find(neighbour) is second for neighbour in neighbours[first]):
            groups.union(first, second)
            neighbours[first] |= neighbours.pop(second, set())
    return groups


def _panel_bytes(ops: list[Op], cpu: Cpu) -> int:
    """Room for the largest panel that a product packs."""
    depth = max((Dot(op).left.shape[1] for op in ops if op.attrs.get("pack_panel")), default=0)
    register_bytes = 4 * cpu.lanes
    return round_up(depth * cpu.columns * register_bytes, CACHE_LINE)


class ScratchPlan(NamedTuple):
    """In bytes. The memory opens with the panel, and the tiles follow."""

    offsets: dict[Value, int]
    size: int


def plan_scratch(launch: Launch, cpu: Cpu) -> ScratchPlan:
    ops = list(launch.body.walk())
    tiles = [result for op in ops if not is_fused(op) for result in op.results if result.type.is_tile]
    loop_pairs = [
        (item.result, item.param) for op in ops for item in carried(op) if item.param and item.param.type.is_tile
    ]
    interference = _Interference(launch.body)
    neighbours = interference.neighbours

    # A loop leaves its results in its parameters, so those pairs come first, when nothing can keep them apart.
    copies = [pair for op in reversed(ops) for pair in _copy_related(op)]
    groups = _coalesce([*loop_pairs, *copies, *interference.in_place], neighbours)
    for first, second in interference.in_place:
        neighbours[groups.find(first)].add(second)
        neighbours[groups.find(second)].add(first)

    panel_bytes = _panel_bytes(ops, cpu)
    spans: dict[Value, range] = {}
    for group in dict.fromkeys(groups.find(tile) for tile in tiles):
        start, size = panel_bytes, storage_layout(group.type, cpu.lanes).size
        taken = [spans[groups.find(neighbour)] for neighbour in neighbours[group] if groups.find(neighbour) in spans]
        for span in sorted(taken, key=lambda span: span.start):
            if start + size > span.start:
                start = max(start, span.stop)
        spans[group] = range(start, start + size)

    params = [param for _, param in loop_pairs]
    offsets = {tile: spans[groups.find(tile)].start for tile in (*tiles, *params)}
    return ScratchPlan(offsets, size=max((span.stop for span in spans.values()), default=0))
