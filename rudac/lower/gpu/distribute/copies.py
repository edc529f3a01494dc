"""Loads that go straight to shared memory, 16 bytes at a time and without waiting, and a loop's loads ahead of it."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from rudac.ir.core import Block, Op, Value, constant, view_type
from rudac.ir.dtypes import BOOL, F32, U64
from rudac.ir.interpret.matrices import COPY_BYTES
from rudac.ir.ops import view_of
from rudac.lower.gpu.distribute.layouts import contiguous_axis, is_half
from rudac.lower.gpu.distribute.shared import Shared
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.gpu.distribute.writer import TRUE, Index, Indices
from rudac.lower.passes.scalars import derivation


def untransposed(tile: Value) -> tuple[Value, bool]:
    """The tile under any transposes, and whether they swap its axes."""
    swapped = False
    while tile.op and tile.op.name == "transpose" and len(tile.shape) == 2:
        tile, swapped = tile.op.args[0], not swapped
    return tile, swapped


def _bytes(tile: Value) -> int:
    return math.prod(tile.shape) * tile.dtype.itemsize


def reused_operands(body: Block) -> set[Value]:
    """The loaded tiles that a product reads, and something else too. All can read the one copy in shared memory."""
    uses = [(op.name, untransposed(arg)[0]) for op in body.walk() if op.name != "transpose" for arg in op.args[:2]]
    operands = {tile for name, tile in uses if name == "dot" and tile.op and tile.op.name == "load"}
    return operands & {tile for name, tile in uses if name != "dot"}


class Ring(NamedTuple):
    """Loads of a loop, with the ops that place them, and `depth` copies of each in shared memory."""

    loop: Op
    ops: list[Op]
    tiles: dict[Value, Shared]
    depth: int


class _Window:
    """The part of a tensor that a load or a store covers, in runs of as many elements as one copy moves."""

    def __init__(self, tiles: Tiles, op: Op, shared: Shared, shape: tuple[int, ...]) -> None:
        self._tiles, self._op, self._shared, self._shape = tiles, op, shared, shape
        self._view, self._offsets = view_of(tiles.scalar(op.args[0])), [*map(tiles.scalar, op.args[1 : 1 + len(shape)])]
        self.run = COPY_BYTES // shared.dtype.itemsize

    def _is_aligned(self, *others: Value) -> Value:
        apply, view, inner = self._tiles.writer.apply, self._view, self._shared.inner
        numbers = view.offset, *view.strides[:inner], *view.strides[inner + 1 :], self._offsets[inner], *others
        return apply(
            "and", view.valid, apply("eq", apply("and", reduce(partial(apply, "or"), numbers), self.run - 1), 0)
        )

    def is_clear(self) -> Value:
        """Whether every run is aligned, and inside the tensor."""
        writer = self._tiles.writer
        room = [writer.apply("sub", size, count - 1) for size, count in zip(self._view.sizes, self._shape, strict=True)]
        is_bare = constant(self._shared.extents == self._shape, BOOL)
        return writer.all(is_bare, self._is_aligned(), self._tiles.inside(self._offsets, room))

    def can_clip(self) -> Value:
        """Whether every run is aligned, and either all inside or all outside."""
        return self._is_aligned(self._view.sizes[self._shared.inner])

    def has(self, indices: Indices) -> Value:
        inside = self._tiles.inside(self._tiles.position(self._op, indices), self._view.sizes)
        return self._tiles.writer.all(inside, *map(Index.below, indices, self._shape))

    def at(self, indices: Indices, valid: Value) -> Value:
        """A view of the run's first element. A unit's runs differ by terms that are the same in all units."""
        writer, view, place = self._tiles.writer, self._view, self._view.offset
        firsts = [
            writer.apply("add", offset, index.base or 0) for offset, index in zip(self._offsets, indices, strict=True)
        ]
        for stride, count in zip(view.strides * 2, [*firsts, *(index.offset for index in indices)], strict=True):
            place = writer.apply("add", place, writer.apply("mul", stride, count))
        return writer.builder.value("view", [view.buffer, valid, place], view_type(view.buffer.dtype, 0))


class Copies:
    def __init__(self, tiles: Tiles, written: set[Value], lower: Callable[[Op], None]) -> None:
        self._tiles, self._writer, self._written, self._lower = tiles, tiles.writer, written, lower

    def _can_copy(self, tile: Value) -> bool:
        op = tile.op
        if not (
            self._tiles.machine.has_matrix_units and op and op.name == "load" and (is_half(tile) or tile.dtype is F32)
        ):
            return False
        view, inner = view_of(op.args[0]), contiguous_axis(tile)
        is_steady = view.buffer not in self._written and op.args[-1].key == constant(0, tile.dtype).key
        return is_steady and view.unit_axis == inner and tile.shape[inner] * tile.dtype.itemsize % COPY_BYTES == 0

    def operand(self, tile: Value) -> Shared:
        """A product's operand in shared memory."""
        writer, packed = self._writer, is_half(tile)
        if (tile, packed) not in writer.known and self._can_copy(tile):
            with writer.hoisted(self._tiles.depths[tile]):
                self._start(shared := self._tiles.allocate(tile, packed), tile)
                writer.builder.emit("copy_commit", [])
                writer.builder.emit("copy_wait", [shared.view], pending=0)
                writer.known[tile, packed] = shared
        return self._tiles.share(tile, packed)

    def _start(self, shared: Shared, tile: Value) -> None:
        """Only a tile that is aligned can be copied, and only one that is clear of the edges needs no checks."""
        assert tile.op
        writer, window = self._writer, _Window(self._tiles, tile.op, shared, tile.shape)

        def copy(indices: Indices, present: Value) -> None:
            operands = [shared.view, shared.word(indices)[0].value, window.at(indices, present)]
            writer.builder.emit("copy_async", operands, deferred=True)

        def whole() -> None:
            with writer.sweep(tile.shape, shared.inner, window.run, batch=16) as places:
                writer.guarded([(guard, partial(copy, indices, TRUE)) for indices, guard in places])

        def clipped() -> None:
            with writer.sweep(shared.extents, shared.inner, window.run, batch=1) as ((indices, guard),):
                writer.branch(guard, lambda: copy(indices, window.has(indices)))

        scattered = partial(self._tiles.fill, shared, tile, batch=1, deferred=True)
        writer.branch(window.is_clear(), whole, partial(writer.branch, window.can_clip(), clipped, scattered))

    def store(self, op: Op, scattered: Callable[[], None], phase: int) -> bool:
        """The matrix units leave a row in pieces of 4 bytes, so it goes through shared memory. False if it cannot."""
        tiles, writer, (view, *_, tile, mask) = self._tiles, self._writer, op.args
        is_plain = is_half(tile) and mask.const and tiles.layouts[tile][-1] == writer.cube.columns
        is_whole = view_of(view).unit_axis == len(tile.shape) - 1 == 1 and tile.shape[1] * 2 % COPY_BYTES == 0
        if not (tiles.machine.has_matrix_units and is_plain and is_whole and writer.cube.columns.run == 2):
            return False
        window = _Window(tiles, op, shared := tiles.share(tile, packed=True), tile.shape)

        def copies() -> None:
            with writer.sweep(tile.shape, 1, window.run, batch=2) as places:
                for indices, _ in places:
                    word = shared.word(tuple(map(Index.clamped, indices, tile.shape)))[0]
                    operands = [window.at(indices, window.has(indices)), shared.view, word.value]
                    writer.builder.emit("copy_out", operands, phase=phase)

        writer.branch(window.can_clip(), copies, scattered)
        return True

    # Loops

    def open_ring(self, loop: Op) -> Ring | None:
        """Start the loads of a loop's first trips, if their place follows from the index alone.

        They are the operands of its products, and whatever else is small beside those.
        """
        (body,), tiles = loop.regions, self._tiles
        # What an inner loop multiplies is loaded seldom enough as it is.
        nested = {op for inner in body.walk() if inner.name == "for" for op in inner.regions[0].walk()}
        dots = (op for op in body.walk() if op.name == "dot" and op not in nested)
        operands = {untransposed(arg)[0] for dot in dots for arg in dot.args[:2]}
        inner = {*body.params, *(result for op in body.ops for result in op.results)}
        loads = [op for op in body.ops if op.results and self._can_copy(op.result)]
        loads = [op for op in loads if derivation(op.args)[1] & inner == {body.params[0]}]
        most = sum(_bytes(op.result) for op in loads if op.result in operands) // 2
        loads = [op for op in loads if op.result in operands or _bytes(op.result) <= most]
        if not (size := sum(_bytes(op.result) for op in loads)):
            return None
        # Deeper rings hide more latency, but two cubes should still fit a multiprocessor.
        depth = max(2, min(4, tiles.machine.shared_bytes // 3 // size))
        ops = [op for op in derivation([arg for load in loads for arg in load.args])[0] if op.result in inner]
        shared = {op.result: tiles.allocate(op.result, is_half(op.result), depth) for op in loads}
        ring = Ring(loop, [*ops, *loads], shared, depth)
        for ahead in range(depth - 1):
            self._fetch(ring, tiles.scalar(loop.args[0]), ahead, self._writer.index(ahead))
        return ring

    def _fetch(self, ring: Ring, index: Value, ahead: int, copy: Index) -> None:
        apply, stop = self._writer.apply, self._tiles.scalar(ring.loop.args[1])
        distance = ahead * ring.loop.args[2].const

        def start() -> None:
            copies = {ring.loop.regions[0].params[0]: apply("add", index, distance)}
            for op in ring.ops:
                self._lower(op.clone(copies))
            for tile, shared in ring.tiles.items():
                self._start(shared.copy(copy), copies[tile])

        # A difference that wraps is a long way from the end.
        left = apply("bitcast", apply("sub", stop, index), dtype=U64)
        self._writer.branch(self._writer.all(apply("lt", index, stop), apply("lt", distance, left)), start)
        self._writer.builder.emit("copy_commit", [])

    def turn_ring(self, ring: Ring, index: Value, current: Value) -> Value:
        """At the top of a trip: wait for its copy, and reuse that of the trip before. Returns the next trip's."""
        writer, apply, last = self._writer, self._writer.apply, ring.depth - 1
        self.wait(ring, ring.depth - 2)
        previous = apply("select", apply("eq", current, 0), last, apply("sub", current, 1))
        self._fetch(ring, index, last, writer.index(previous, last))
        for tile, shared in ring.tiles.items():
            writer.known[tile, shared.packed] = shared.copy(writer.index(current, last))
        return apply("select", apply("eq", current, last), 0, apply("add", current, 1))

    def wait(self, ring: Ring, pending: int = 0) -> None:
        self._writer.builder.emit("copy_wait", [shared.view for shared in ring.tiles.values()], pending=pending)
