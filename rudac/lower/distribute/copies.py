"""Loads that go straight to shared memory, 16 bytes at a time and without waiting, and a loop's loads ahead of it."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from rudac.ir.core import Op, Value, constant, view_type
from rudac.ir.dtypes import BF16, F16, F32, U64
from rudac.ir.matrices import COPY_BYTES
from rudac.ir.ops import view_of
from rudac.lower.distribute.layouts import contiguous_axis
from rudac.lower.distribute.shared import Shared
from rudac.lower.distribute.tiles import Tiles
from rudac.lower.distribute.writer import TRUE, Index, Indices
from rudac.lower.passes.scalars import derivation


def is_half(tile: Value) -> bool:
    return tile.dtype in (F16, BF16)


def untransposed(tile: Value) -> tuple[Value, bool]:
    """The tile under any transposes, and whether they swap its axes."""
    swapped = False
    while tile.op and tile.op.name == "transpose":
        tile, swapped = tile.op.args[0], not swapped
    return tile, swapped


class Ring(NamedTuple):
    """Loads of a loop, with the ops that place them, and `depth` copies of each in shared memory."""

    loop: Op
    ops: list[Op]
    tiles: dict[Value, Shared]
    depth: int


class Copies:
    def __init__(self, tiles: Tiles, written: set[Value], lower: Callable[[Op], None]) -> None:
        self._tiles, self._writer, self._written, self._lower = tiles, tiles.writer, written, lower

    def _can_copy(self, tile: Value) -> bool:
        op = tile.op
        if not (self._tiles.machine.has_matrix_units and op and op.name == "load" and (is_half(tile) or tile.dtype is F32)):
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
        writer, apply, inner, run = self._writer, self._writer.apply, shared.inner, COPY_BYTES // tile.dtype.itemsize
        load, view = tile.op, view_of(self._tiles.scalar(tile.op.args[0]))
        offsets = [*map(self._tiles.scalar, load.args[1:-1])]

        def divisible(*numbers: Value) -> Value:
            return apply("eq", apply("and", reduce(partial(apply, "or"), numbers), run - 1), 0)

        def copy(indices: Indices, present: Value) -> None:
            # Apart from the unit's first place, the terms are the same in every unit and every trip.
            place = view.offset
            for index, offset, stride in zip(indices, offsets, view.strides, strict=True):
                place = apply("add", place, apply("mul", apply("add", offset, index.base or 0), stride))
            for index, stride in zip(indices, view.strides, strict=True):
                place = apply("add", place, apply("mul", stride, index.offset))
            source = writer.builder.value("view", [view.buffer, present, place], view_type(tile.dtype, 0))
            writer.builder.emit("copy_async", [shared.view, shared.word(indices)[0].value, source], deferred=True)

        def whole() -> None:
            with writer.sweep(tile.shape, inner, run, batch=16) as places:
                writer.guarded([(guard, partial(copy, indices, TRUE)) for indices, guard in places])

        def clipped() -> None:
            with writer.sweep(shared.extents, inner, run, batch=1) as ((indices, guard),):
                inside = self._tiles.inside(self._tiles.position(load, indices), view.sizes)
                writer.branch(guard, lambda: copy(indices, writer.all(inside, *map(Index.below, indices, tile.shape))))

        others = [stride for at, stride in enumerate(view.strides) if at != inner]
        aligned = writer.all(view.valid, divisible(view.offset, offsets[inner], *others))
        room = [apply("sub", size, count - 1) for size, count in zip(view.sizes, tile.shape, strict=True)]
        is_clear = self._tiles.inside(offsets, room) if shared.extents == tile.shape else apply("not", TRUE)
        scattered = partial(self._tiles.fill, shared, tile, batch=1, deferred=True)
        can_clip = writer.all(aligned, divisible(view.sizes[inner]))
        writer.branch(writer.all(aligned, is_clear), whole, partial(writer.branch, can_clip, clipped, scattered))

    # Loops

    def open_ring(self, loop: Op) -> Ring | None:
        """Start the loads of a loop's first trips: those of operands whose place follows from the index alone."""
        (body,), tiles = loop.regions, self._tiles
        operands = {untransposed(arg)[0] for op in body.walk() if op.name == "dot" for arg in op.args[:2]}
        inner = {*body.params, *(result for op in body.ops for result in op.results)}
        loads = [op for op in body.ops if op.results and op.result in operands and self._can_copy(op.result)]
        loads = [op for op in loads if derivation(op.args)[1] & inner == {body.params[0]}]
        if not loads:
            return None
        size = sum(op.result.shape[0] * op.result.shape[1] * op.result.dtype.itemsize for op in loads)
        # Deeper rings hide more latency, but two cubes should still fit a multiprocessor.
        depth = max(2, min(4, tiles.machine.shared_bytes // 3 // size))
        ops = [op for op in derivation([arg for load in loads for arg in load.args])[0] if op.result in inner]
        shared = {op.result: tiles.allocate(op.result, is_half(op.result), depth) for op in loads}
        ring = Ring(loop, [*ops, *loads], shared, depth)
        for ahead in range(depth - 1):
            self._fetch(ring, tiles.scalar(loop.args[0]), ahead, self._writer.index(ahead))
        return ring

    def _fetch(self, ring: Ring, index: Value, ahead: int, copy: Index) -> None:
        apply, stop, distance = self._writer.apply, self._tiles.scalar(ring.loop.args[1]), ahead * ring.loop.args[2].const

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
