"""Copies between tensors and shared memory, 16 bytes at a time. Alignment and edges are tested as the kernel runs."""

from functools import partial

from rudac.ir.accessors import Access, View, view_of
from rudac.ir.core import Value, constant, view_type
from rudac.ir.dtypes import BOOL
from rudac.ir.ops import COPY_BYTES
from rudac.lower.gpu.distribute.builder import TRUE, Action, GuardedAction
from rudac.lower.gpu.distribute.cube import is_half
from rudac.lower.gpu.distribute.indices import Indices, clamp, each_below, replace_axis
from rudac.lower.gpu.distribute.layouts import contiguous_axis
from rudac.lower.gpu.distribute.shared import SharedTile, elements_per_word, pack_word
from rudac.lower.gpu.distribute.tiles import Tiles, is_zero
from rudac.lower.gpu.distribute.units import DEFAULT_UNROLL
from rudac.targets.capabilities import Capability


def _is_whole_runs(tile: Value, axis: int) -> bool:
    return tile.shape[axis] * tile.dtype.itemsize % COPY_BYTES == 0


class _Footprint:
    """The part of a tensor that a load or a store covers, in runs of as many elements as one copy moves."""

    def __init__(self, tiles: Tiles, access: Access, shared: SharedTile) -> None:
        self._tiles = tiles
        self._builder = tiles.builder
        self._access = access
        self._shared = shared
        self._shape = access.tile.shape
        self._view = view_of(tiles.scalar(access.view_value))
        self._starts = [tiles.scalar(start) for start in access.indices]
        self.run = COPY_BYTES // shared.dtype.itemsize

    def _is_aligned(self, *others: Value) -> Value:
        """Whether the view is valid, every run starts on a multiple of its length, and the others are multiples too."""
        apply, inner_axis = self._builder.apply, self._shared.inner_axis
        outer_strides = [stride for axis, stride in enumerate(self._view.strides) if axis != inner_axis]
        bits = self._view.offset
        for number in (*outer_strides, self._starts[inner_axis], *others):
            bits = apply("or", bits, number)
        return apply("and", self._view.valid, apply("eq", apply("and", bits, self.run - 1), 0))

    def is_interior(self) -> Value:
        """Whether every run is aligned and inside the tensor, and there is no padding to fill."""
        builder = self._builder
        room = [
            builder.apply("sub", size, count - 1) for size, count in zip(self._view.sizes, self._shape, strict=True)
        ]
        is_unpadded = constant(self._shared.extents == self._shape, BOOL)
        return builder.all(is_unpadded, self._is_aligned(), builder.in_bounds(self._starts, room))

    def can_clip(self) -> Value:
        """Whether every run is aligned, and either all inside the tensor or all outside."""
        return self._is_aligned(self._view.sizes[self._shared.inner_axis])

    def contains(self, indices: Indices) -> Value:
        """Whether a run is inside both the tensor and the tile."""
        in_tensor = self._builder.in_bounds(self._tiles.position(self._access, indices), self._view.sizes)
        return self._builder.all(in_tensor, *each_below(indices, self._shape))

    def view_of_run(self, indices: Indices, valid: Value) -> Value:
        """A view of the run's first element. The terms in which a unit's runs differ come last, to share the rest."""
        apply, view = self._builder.apply, self._view
        firsts = [apply("add", start, index.base or 0) for start, index in zip(self._starts, indices, strict=True)]
        offset = view.offset
        for stride, first in zip(view.strides, firsts, strict=True):
            offset = apply("add", offset, apply("mul", stride, first))
        for stride, index in zip(view.strides, indices, strict=True):
            offset = apply("add", offset, apply("mul", stride, index.offset))
        element = View(view.buffer, valid, offset, sizes=[], strides=[])
        return self._builder.ir.value("view", element.operands, view_type(view.buffer.dtype, 0))


class Copies:
    def __init__(self, tiles: Tiles, written: set[Value]) -> None:
        self._tiles = tiles
        self._builder = tiles.builder
        self._written = written

    # Into shared memory

    def can_copy_async(self, tile: Value) -> bool:
        op = tile.defined_by("load")
        if op is None or not self._tiles.machine.has(Capability.ASYNC_COPY):
            return False
        load, inner_axis = Access(op), contiguous_axis(tile)
        return (
            tile.dtype.bits in (8, 16, 32)
            and load.buffer not in self._written
            and is_zero(load.fill)
            and load.view.unit_axis == inner_axis
            and _is_whole_runs(tile, inner_axis)
        )

    def is_packed(self, tile: Value) -> bool:
        """Whether its elements share words once staged. From registers they do only if one unit has a word's worth."""
        layout, per_word = self._tiles.layouts[tile], elements_per_word(tile.dtype)
        if not any(layout):
            return per_word > 1
        return per_word == 2 and any(axis is None or axis.run == 2 for axis in layout)

    def stage(self, tile: Value, must_pack: bool = False) -> SharedTile:
        """A product's operand in shared memory, or a tile that one is computed from."""
        tiles, builder, packed = self._tiles, self._builder, must_pack or self.is_packed(tile)
        if shared := tiles.shared_copy(tile, packed):
            return shared
        with builder.hoisted(tiles.depths[tile]):
            shared = tiles.allocate(tile, packed)
            if self.can_copy_async(tile):
                self.start_load(shared, tile)
                builder.ir.emit("copy_commit", [])
                builder.ir.emit("copy_wait", [shared.view], pending=0)
            else:
                self._fill(shared, tile)
            tiles.define_in_shared(tile, shared)
        return shared

    def _fill(self, shared: SharedTile, tile: Value, unroll: int = DEFAULT_UNROLL, asynchronous: bool = False) -> None:
        """Like `Tiles.fill`, and for packed bytes too."""
        tiles, builder, axis = self._tiles, self._builder, shared.inner_axis
        if not shared.packed or tile.dtype.bits != 8:
            tiles.fill(shared, tile, unroll, asynchronous)
            return
        group, run = tiles.new_write_group(), elements_per_word(tile.dtype)
        with builder.cooperative_loop(shared.extents, axis, run, unroll) as items:
            writes = []
            for indices, guard in items:
                places = [replace_axis(indices, axis, indices[axis] + step) for step in range(run)]
                word = pack_word(builder, [tiles.element_or_zero(tile, place) for place in places])
                writes.append(GuardedAction(guard, partial(shared.write, indices, [word], group, asynchronous)))
            builder.guarded(writes)

    def start_load(self, shared: SharedTile, tile: Value) -> None:
        """Only a tile that is aligned can be copied, and only one that is clear of the edges needs no checks."""
        assert tile.op
        builder = self._builder
        footprint = _Footprint(self._tiles, Access(tile.op), shared)

        def copy(indices: Indices, is_present: Value) -> None:
            operands = [shared.view, shared.word_of(indices).value, footprint.view_of_run(indices, is_present)]
            builder.ir.emit("copy_async", operands, asynchronous=True)

        def interior() -> None:
            with builder.cooperative_loop(tile.shape, shared.inner_axis, footprint.run, unroll=16) as items:
                builder.guarded([GuardedAction(guard, partial(copy, indices, TRUE)) for indices, guard in items])

        def clipped() -> None:
            with builder.cooperative_loop(shared.extents, shared.inner_axis, footprint.run, unroll=1) as (item,):
                builder.branch(item.guard, lambda: copy(item.indices, footprint.contains(item.indices)))

        def by_element() -> None:
            self._fill(shared, tile, unroll=1, asynchronous=True)

        is_interior, can_clip = footprint.is_interior(), footprint.can_clip()
        builder.branch(is_interior, interior, lambda: builder.branch(can_clip, clipped, by_element))

    # Out of shared memory

    def can_copy_out(self, store: Access) -> bool:
        """The matrix units leave a row of 16-bit floats in pieces of 4 bytes, so it is better stored by whole runs."""
        tile, columns = store.tile, self._builder.cube.columns
        return (
            self._tiles.machine.has(Capability.MMA)
            and is_half(tile)
            and store.mask.const is True
            and len(tile.shape) == 2
            and self._tiles.layouts[tile][1] == columns
            and columns.run == 2
            and store.view.unit_axis == 1
            and _is_whole_runs(tile, axis=1)
        )

    def copy_out(self, store: Access, write_group: int, if_misaligned: Action) -> None:
        builder, shape = self._builder, store.tile.shape
        shared = self._tiles.share(store.tile, packed=True)
        footprint = _Footprint(self._tiles, store, shared)

        def copy_runs() -> None:
            with builder.cooperative_loop(shape, inner_axis=1, run=footprint.run, unroll=2) as items:
                for indices, _ in items:
                    word = shared.word_of(clamp(indices, shape))
                    destination = footprint.view_of_run(indices, footprint.contains(indices))
                    builder.ir.emit("copy_out", [destination, shared.view, word.value], write_group=write_group)

        builder.branch(footprint.can_clip(), copy_runs, if_misaligned)
