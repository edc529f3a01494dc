"""The elements of tiles. Few tiles are materialised: an element is computed where it is wanted, from those that are."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from rudac.ir.accessors import Access, axis_map, view_of
from rudac.ir.core import Op, Type, Value, constant
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.gpu.distribute.builder import GuardedAction, ScopedCache
from rudac.lower.gpu.distribute.indices import Index, Indices, clamp, each_below, replace_axis
from rudac.lower.gpu.distribute.layouts import Axis, Layout, complete, contiguous_axis
from rudac.lower.gpu.distribute.propagation import Layouts
from rudac.lower.gpu.distribute.shared import SharedTile, pack_pair, to_words
from rudac.lower.gpu.distribute.units import DEFAULT_UNROLL, UnitBuilder, WorkItem
from rudac.targets.machine import Machine

#: A tile, and the indices of one of its elements.
_Element = tuple[Value, Indices]
#: Computes one element. It yields each element that it needs, is sent that element's value, and returns its own.
_Rule = Generator[_Element, Value, Value]


def is_zero(scalar: Value) -> bool:
    """Whether it is a constant with no bit set, which -0.0 is not."""
    return scalar.key == constant(0, scalar.dtype).key


def _is_own_slot(index: Index, axis: Axis) -> bool:
    """Whether the index is certain to be one that the unit holds."""
    is_relative_to_unit = index.axis == axis or (index.base is None and not axis.bits)
    return is_relative_to_unit and index.offset % axis.period < axis.run


class _Registers(NamedTuple):
    """The elements of a tile that a unit holds, by their slot on each axis."""

    layout: Layout
    elements: dict[tuple[int, ...], Value]

    def slot_of(self, indices: Indices) -> tuple[int, ...] | None:
        """None if the element may be another unit's."""
        axes = list(zip(indices, self.layout, strict=True))
        if all(axis is None or _is_own_slot(index, axis) for index, axis in axes):
            return tuple(index.offset if axis else 0 for index, axis in axes)
        return None


class Tiles:
    """Maps the values of a tile kernel to those of the unit kernel that is being written."""

    def __init__(self, builder: UnitBuilder, layouts: Layouts, machine: Machine) -> None:
        self.builder = builder
        self.layouts = layouts
        self.machine = machine
        #: The unit's value for each scalar and view.
        self.scalars: dict[Value, Value] = {}
        #: The depth of the scope that defines each tile, which is as far as work on it can be hoisted.
        self.depths: dict[Value, int] = {}
        self._registers: dict[Value, _Registers] = {}
        self._elements = ScopedCache[_Element, Value](builder)
        #: By the tile, and whether the copy is packed.
        self._shared = ScopedCache[tuple[Value, bool], SharedTile](builder)
        self._write_groups = itertools.count()

    def scalar(self, value: Value) -> Value:
        return self.scalars.get(value, value)

    def new_write_group(self) -> int:
        """A number for writes in which no two units meet, so that they need no barrier between them."""
        return next(self._write_groups)

    # Where tiles are materialised

    def define_in_registers(self, tile: Value, layout: Layout, elements: list[Value]) -> None:
        """`elements` are in the order of `UnitBuilder.held_elements`."""
        slots = [axis.slots(size) if axis else [0] for axis, size in zip(layout, tile.shape, strict=True)]
        self._registers[tile] = _Registers(layout, dict(zip(itertools.product(*slots), elements, strict=True)))
        self.depths[tile] = self.builder.depth

    def define_in_shared(self, tile: Value, shared: SharedTile) -> None:
        self._shared[tile, shared.packed] = shared

    def shared_copy(self, tile: Value, packed: bool) -> SharedTile | None:
        return self._shared.get((tile, packed))

    # Elements

    def held(self, tile: Value, layout: Layout) -> list[Value]:
        """The elements that the unit holds in that layout."""
        return [self.element(tile, indices) for indices in self.builder.held_elements(layout, tile.shape)]

    def element(self, tile: Value, indices: Indices) -> Value:
        """An index past the tile's end gives some value, and is safe.

        Chains of ops are too long for recursion, so the rules are generators, on a stack of their own.
        """
        value = self._look_up(tile, indices)
        stack = [] if value else [((tile, indices), self._compute(tile, indices))]
        while stack:
            element, rule = stack[-1]
            try:
                needed = next(rule) if value is None else rule.send(value)
            except StopIteration as finished:
                value = self._elements[element] = finished.value
                stack.pop()
            else:
                value = self._look_up(*needed)
                if value is None:
                    stack.append((needed, self._compute(*needed)))
        assert value
        return value

    def element_or_zero(self, tile: Value, indices: Indices) -> Value:
        """Like `element`, with 0 past the tile's end."""
        inside = self.builder.all(*each_below(indices, tile.shape))
        if inside.const is False:
            return constant(0, tile.dtype)
        return self.builder.apply("select", inside, self.element(tile, indices), 0)

    def packed_pair(self, tile: Value, indices: Indices, axis: int) -> Value:
        """An element of 16 bits and the next along an axis, as one word."""
        low = self.element_or_zero(tile, indices)
        high = self.element_or_zero(tile, replace_axis(indices, axis, indices[axis] + 1))
        return pack_pair(self.builder, self.machine, low, high)

    def _look_up(self, tile: Value, indices: Indices) -> Value | None:
        """An element that is in a register or in shared memory. None if it has to be computed."""
        if not tile.type.is_tile:
            return self.scalar(tile)
        registers = self._registers.get(tile)
        if registers and (slot := registers.slot_of(indices)) is not None:
            return registers.elements.get(slot) or constant(0, tile.dtype)
        if value := self._elements.get((tile, indices)):
            return value
        shared = self.shared_copy(tile, packed=True) or self.shared_copy(tile, packed=False)
        if shared is None and registers:
            shared = self.share(tile)
        if shared is None:
            return None
        value = self._elements[tile, indices] = shared.read(indices)
        return value

    def _compute(self, tile: Value, indices: Indices) -> _Rule:
        op = tile.op
        assert op
        if op.name in ELEMENTWISE:
            operands = []
            for arg in op.args:
                operands.append((yield arg, indices))
            return self.builder.apply(op.name, *operands, dtype=tile.dtype)
        if op.name == "iota":
            return indices[0].value
        if op.name == "load":
            return self._read(Access(op), self.position(Access(op), clamp(indices, tile.shape)))
        if op.name == "gather":
            return (yield from self._gather(Access(op), indices))
        if op.name == "insert":
            return (yield from self._insert(op, indices))
        if op.name == "take":
            axis = op.attrs["axis"]
            index = Index.nearest(self.builder, (yield op.args[1], indices), op.args[0].shape[axis])
            return (yield op.args[0], replace_axis(indices, axis, index))
        if op.name == "concat":
            return (yield from self._concat(op, indices))
        element = yield op.args[0], self._source_indices(op, indices)
        return self.zero_if_out_of_range(op, element) if op.name == "extract" else element

    def _gather(self, gather: Access, indices: Indices) -> _Rule:
        (rows,) = gather.indices
        rank = len(rows.shape)
        within_row = clamp(indices, gather.tile.shape)[rank:]
        row = yield rows, indices[:rank]
        return self._read(gather, [row, *(index.value for index in within_row)])

    def _insert(self, op: Op, indices: Indices) -> _Rule:
        tile, part, index = op.args
        axis = op.attrs["axis"]
        old = yield tile, indices
        new = yield part, indices[:axis] + indices[axis + 1 :]
        return self.builder.apply("select", self.builder.apply("eq", indices[axis].value, self.scalar(index)), new, old)

    def _concat(self, op: Op, indices: Indices) -> _Rule:
        """Only the parts that the index's range reaches are computed."""
        axis = op.attrs["axis"]
        index, end = indices[axis], op.result.shape[axis]
        result = constant(0, op.result.dtype)
        for part in reversed(op.args):
            start = end - part.shape[axis]
            before_end = index.below(end)
            if before_end.const is not False and index.below(start).const is not True:
                element = yield part, replace_axis(indices, axis, index - start)
                result = self.builder.apply("select", before_end, element, result)
            end = start
        return result

    def _source_indices(self, op: Op, indices: Indices) -> Indices:
        """Where a reindexing op takes an element from."""
        if op.name == "slice":
            axes = zip(indices, op.attrs["starts"], op.attrs["steps"], strict=True)
            # Multiplying by 1 would forget that an index is one of the unit's slots.
            return tuple((index if step == 1 else index * step) + start for index, start, step in axes)
        shape, source_axes = op.args[0].shape, axis_map(op)
        if source_axes is None:
            return self._reshaped_indices(shape, op.result.shape, indices)
        moved = dict(zip(source_axes, indices, strict=True))
        if op.name == "extract":
            axis = op.attrs["axis"]
            moved[axis] = Index.nearest(self.builder, self.scalar(op.args[1]), shape[axis])
        return tuple(moved.get(axis, self.builder.constant_index()) for axis in range(len(shape)))

    def _reshaped_indices(self, source_shape: tuple[int, ...], shape: tuple[int, ...], indices: Indices) -> Indices:
        """Linearise the indices in one shape, and delinearise them in the other."""
        flat = self.builder.constant_index()
        for index, size in zip(indices, shape, strict=True):
            flat = flat * size + index.clamped(size)
        source = []
        for axis in range(len(source_shape)):
            index, flat = divmod(flat, math.prod(source_shape[axis + 1 :]))
            source.append(index)
        return tuple(source)

    def zero_if_out_of_range(self, extract: Op, element: Value) -> Value:
        tile, index = extract.args
        size = constant(tile.shape[extract.attrs["axis"]])
        return self.builder.apply("select", self.builder.in_bounds([self.scalar(index)], [size]), element, 0)

    def extract_scalar(self, extract: Op) -> Value:
        """What an `extract` takes from a tile of one axis."""
        return self.zero_if_out_of_range(extract, self.element(extract.args[0], self._source_indices(extract, ())))

    # Tensors

    def position(self, access: Access, indices: Indices) -> list[Value]:
        """Where an element of an access's tile is in the view. The constant is added last, to share the rest."""
        apply = self.builder.apply
        return [
            apply("add", apply("add", self.scalar(start), index.base or 0), index.offset)
            for start, index in zip(access.indices, indices, strict=True)
        ]

    def _read(self, access: Access, position: list[Value]) -> Value:
        view_value, fill = self.scalar(access.view_value), self.scalar(access.fill)
        element = self.builder.ir.value("read", [view_value, *position], Type(fill.dtype))
        if is_zero(fill):
            return element  # That is what a read gives out of range.
        view = view_of(view_value)
        inside = self.builder.all(view.valid, self.builder.in_bounds(position, view.sizes))
        return self.builder.apply("select", inside, element, fill)

    # Shared memory

    def _current_layout(self, tile: Value) -> Layout:
        return self._registers[tile].layout if tile in self._registers else self.layouts[tile]

    @contextmanager
    def work_items(
        self, tile: Value, shape: tuple[int, ...], inner_axis: int, run: int = 1, unroll: int = DEFAULT_UNROLL
    ) -> Iterator[list[WorkItem]]:
        """Share out a tile's elements, in runs along the inner axis. They stay in their units if they can."""
        layout = self._current_layout(tile)
        if any(layout):
            layout = complete(layout, shape, self.builder.cube, inner_axis, run)
            inner = layout[inner_axis]
            if run == 1 or (inner and inner.run == run):
                yield self.builder.owned_elements(layout, shape, paired_axis=inner_axis if run > 1 else None)
                return
        with self.builder.cooperative_loop(shape, inner_axis, run, unroll) as items:
            yield items

    def _best_inner_axis(self, tile: Value, packed: bool) -> int:
        """The axis to make contiguous in shared memory, so that the units' writes fall in different banks."""
        layout = self._current_layout(tile)
        for number, axis in enumerate(layout):
            if axis and (axis.run > 1 or (0 in axis.bits and not packed)):
                return number
        if any(layout):
            for number, axis in enumerate(layout):
                if axis is None and tile.shape[number] > 1:
                    return number
        return contiguous_axis(tile)

    def allocate(self, tile: Value, packed: bool, stages: int = 1) -> SharedTile:
        inner_axis = self._best_inner_axis(tile, packed)
        return SharedTile.allocate(self.builder, self.machine, tile.type, inner_axis, packed, stages)

    def fill(self, shared: SharedTile, tile: Value, unroll: int = DEFAULT_UNROLL, asynchronous: bool = False) -> None:
        """Have the cube write a tile to shared memory."""
        group = self.new_write_group()
        run = 2 if shared.packed else 1
        with self.work_items(tile, shared.extents, shared.inner_axis, run, unroll) as items:
            writes = []
            for indices, guard in items:
                if shared.packed:
                    words = [self.packed_pair(tile, indices, shared.inner_axis)]
                else:
                    words = to_words(self.builder, self.element(tile, indices))
                writes.append(GuardedAction(guard, partial(shared.write, indices, words, group, asynchronous)))
            self.builder.guarded(writes)

    def share(self, tile: Value, packed: bool = False) -> SharedTile:
        """A copy of the tile that every unit can read, made outside any loop that does not change it."""
        shared = self.shared_copy(tile, packed)
        if shared is None:
            with self.builder.hoisted(self.depths[tile]):
                shared = self.allocate(tile, packed)
                self.fill(shared, tile)
                self.define_in_shared(tile, shared)
        return shared
