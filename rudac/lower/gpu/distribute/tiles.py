"""The elements of tiles. Few tiles are ever kept: an element is computed where it is wanted, from those that are."""

import itertools
import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from rudac.ir.core import Op, Type, Value, constant
from rudac.ir.ops import ELEMENTWISE, axis_map, view_of
from rudac.lower.gpu.distribute.layouts import Layout, Layouts, complete, contiguous_axis
from rudac.lower.gpu.distribute.shared import Shared, to_words
from rudac.lower.gpu.distribute.writer import Index, Indices, Place, Writer
from rudac.targets.machine import Machine

#: Yields the elements that it needs, is sent each, and returns its own.
Rule = Generator[tuple[Value, Indices], Value, Value]


class Registers(NamedTuple):
    """A unit's elements, by their slots."""

    layout: Layout
    elements: dict[tuple[int, ...], Value]

    def holds(self, indices: Indices) -> bool:
        return all(
            not axis
            or ((index.axis == axis or not (index.base or axis.bits)) and index.offset % axis.period < axis.run)
            for axis, index in zip(self.layout, indices, strict=True)
        )


class Tiles:
    """`scalars` has the unit-level value for each scalar and view. `depths` has the scope that defines each tile."""

    def __init__(self, writer: Writer, layouts: Layouts, machine: Machine) -> None:
        self.writer, self.layouts, self.machine = writer, layouts, machine
        self.scalars: dict[Value, Value] = {}
        self.depths: dict[Value, int] = {}
        self._registers: dict[Value, Registers] = {}
        #: Numbers the groups of writes in which no two units meet.
        self.phases = itertools.count()

    def scalar(self, value: Value) -> Value:
        return self.scalars.get(value, value)

    def keep(self, tile: Value, layout: Layout, elements: list[Value]) -> None:
        """Note that a tile is in these registers, in the order of `Writer.slots`."""
        slots = itertools.product(*(axis.slots(n) if axis else [0] for axis, n in zip(layout, tile.shape, strict=True)))
        self._registers[tile] = Registers(layout, dict(zip(slots, elements, strict=True)))
        self.depths[tile] = len(self.writer.scopes)

    def elements(self, tile: Value, layout: Layout) -> list[Value]:
        return [self.element(tile, indices) for indices in self.writer.slots(layout, tile.shape)]

    def element(self, tile: Value, indices: Indices) -> Value:
        """An index past the tile's end gives some value, and is safe. Chains of ops are too long for recursion."""
        stack: list[tuple[Any, Rule]] = []
        wanted: tuple[Value, Indices] | None = tile, indices
        found: Any = None
        while wanted or stack:
            if wanted and (found := self._at_hand(*wanted)) is None:
                assert wanted[0].op
                stack.append((wanted, self._rule(wanted[0].op, wanted[1])))
            try:
                wanted = stack[-1][1].send(found) if stack else None
            except StopIteration as done:
                found = self.writer.known[stack.pop()[0]] = done.value
                wanted = None
        return found

    def _at_hand(self, tile: Value, indices: Indices) -> Value | None:
        known, registers = self.writer.known, self._registers.get(tile)
        if not tile.type.is_tile:
            return self.scalar(tile)
        if registers and registers.holds(indices):
            slot = tuple(index.offset if axis else 0 for axis, index in zip(registers.layout, indices, strict=True))
            return registers.elements.get(slot) or constant(0, tile.dtype)
        if (tile, indices) not in known:
            if shared := known.get((tile, True)) or known.get((tile, False)) or (registers and self.share(tile)):
                known[tile, indices] = shared.read(indices)
        return known.get((tile, indices))

    def _rule(self, op: Op, indices: Indices) -> Rule:
        writer, axis = self.writer, op.attrs.get("axis", 0)
        if op.name in ELEMENTWISE:
            operands = []
            for arg in op.args:
                operands.append((yield arg, indices))
            return writer.apply(op.name, *operands, dtype=op.result.dtype)
        if op.name == "iota":
            return indices[0].value
        if op.name == "load":
            return self._read(op, self.position(op, tuple(map(Index.clamped, indices, op.result.shape))))
        if op.name == "gather":
            inside, rank = tuple(map(Index.clamped, indices, op.result.shape)), len(op.args[1].shape)
            return self._read(op, [(yield op.args[1], indices[:rank]), *(index.value for index in inside[rank:])])
        if op.name == "insert":
            old, new = (yield op.args[0], indices), (yield op.args[1], indices[:axis] + indices[axis + 1 :])
            return writer.apply("select", writer.apply("eq", indices[axis].value, self.scalar(op.args[2])), new, old)
        if op.name == "concat":
            return (yield from self._concat(op, indices))
        element = yield op.args[0], self._source(op, indices)
        return self.or_zero(op, element) if op.name == "extract" else element

    def or_zero(self, extract: Op, element: Value) -> Value:
        size = constant(extract.args[0].shape[extract.attrs["axis"]])
        return self.writer.apply("select", self.inside([self.scalar(extract.args[1])], [size]), element, 0)

    def extracted(self, op: Op) -> Value:
        """The scalar that an `extract` takes from a tile of one axis."""
        return self.or_zero(op, self.element(op.args[0], self._source(op, ())))

    def _source(self, op: Op, indices: Indices) -> Indices:
        """Where a reindexing op takes an element from."""
        shape, axes = op.args[0].shape, axis_map(op)
        source = [Index(self.writer)] * len(shape)
        if axes is None:
            number = Index(self.writer)
            for index, size in zip(indices, op.result.shape, strict=True):
                number = number * size + index.clamped(size)
            for at in range(len(shape)):
                source[at], number = divmod(number, math.prod(shape[at + 1 :]))
        elif op.name == "slice":
            spans = zip(indices, op.attrs["starts"], op.attrs["steps"], strict=True)
            source = [(index if step == 1 else index * step) + start for index, start, step in spans]
        else:
            moved = dict(zip(axes, indices, strict=True))
            source = [moved.get(at, zero) for at, zero in enumerate(source)]
        if op.name == "extract":
            source[op.attrs["axis"]] = self.writer.clamp(self.scalar(op.args[1]), shape[op.attrs["axis"]])
        return tuple(source)

    def _concat(self, op: Op, indices: Indices) -> Rule:
        axis, end, result = op.attrs["axis"], op.result.shape[op.attrs["axis"]], constant(0, op.result.dtype)
        for part in reversed(op.args):
            before_end, end = indices[axis].below(end), end - part.shape[axis]
            if before_end.const is not False and indices[axis].below(end).const is not True:
                element = yield part, (*indices[:axis], indices[axis] + -end, *indices[axis + 1 :])
                result = self.writer.apply("select", before_end, element, result)
        return result

    # Tensors

    def position(self, op: Op, indices: Indices) -> list[Value]:
        """Where an element of a load's or a store's tile is in the view."""
        apply, offsets = self.writer.apply, map(self.scalar, op.args[1:])
        pairs = zip(indices, offsets, strict=False)
        return [apply("add", apply("add", offset, index.base or 0), index.offset) for index, offset in pairs]

    def inside(self, position: list[Value], sizes: list[Value]) -> Value:
        apply, pairs = self.writer.apply, zip(position, sizes, strict=True)
        return self.writer.all(*(test for at, size in pairs for test in (apply("le", 0, at), apply("lt", at, size))))

    def _read(self, op: Op, position: list[Value]) -> Value:
        view, fill = self.scalar(op.args[0]), self.scalar(op.args[-1])
        element = self.writer.builder.value("read", [view, *position], Type(fill.dtype))
        if fill.key == constant(0, fill.dtype).key:
            return element
        inside = self.writer.all(view_of(view).valid, self.inside(position, view_of(view).sizes))
        return self.writer.apply("select", inside, element, fill)

    # Shared memory

    @contextmanager
    def places(
        self, tile: Value, shape: tuple[int, ...], inner: int, run: int, batch: int = 8
    ) -> Iterator[list[Place]]:
        """Share out a tile's elements, in runs along `inner`. They stay in their units if they can."""
        layout = self._layout(tile)
        layout = complete(layout, shape, self.writer.cube, inner, run) if any(layout) else layout
        if any(layout) and (run == 1 or layout[inner].run == run):  # type: ignore[union-attr]
            yield self.writer.owned(layout, shape, inner if run > 1 else None)
        else:
            with self.writer.sweep(shape, inner, run, batch) as places:
                yield places

    def _layout(self, tile: Value) -> Layout:
        return self._registers[tile].layout if tile in self._registers else self.layouts[tile]

    def allocate(self, tile: Value, packed: bool, copies: int = 1) -> Shared:
        layout = self._layout(tile)
        inner = [at for at, axis in enumerate(layout) if axis and (axis.run > 1 or (0 in axis.bits and not packed))]
        inner += [at for at, axis in enumerate(layout) if not axis and any(layout) and tile.shape[at] > 1]
        return Shared.allocate(self.writer, self.machine, tile.type, [*inner, contiguous_axis(tile)][0], packed, copies)

    def fill(self, shared: Shared, tile: Value, batch: int = 8, **attrs: Any) -> None:
        writer, inner, run, phase = self.writer, shared.inner, 1 + shared.packed, next(self.phases)
        with self.places(tile, shared.extents, inner, run, batch) as places:
            steps = []
            for indices, guard in places:
                neighbours = [(*indices[:inner], indices[inner] + at, *indices[inner + 1 :]) for at in range(run)]
                elements = [self.padded(tile, at) if shared.packed else self.element(tile, at) for at in neighbours]
                words = to_words(writer, self.machine, *elements)
                steps.append((guard, partial(shared.write, indices, words, phase=phase, **attrs)))
            writer.guarded(steps)

    def padded(self, tile: Value, indices: Indices) -> Value:
        """An element, or 0 past the tile's end."""
        inside = self.writer.all(*map(Index.below, indices, tile.shape))
        if inside.const is False:
            return constant(0, tile.dtype)
        return self.writer.apply("select", inside, self.element(tile, indices), 0)

    def share(self, tile: Value, packed: bool = False) -> Shared:
        """A copy of the tile that every unit can read, made outside any loop that does not change it."""
        if (tile, packed) not in self.writer.known:
            with self.writer.hoisted(self.depths[tile]):
                self.fill(shared := self.allocate(tile, packed), tile)
                self.writer.known[tile, packed] = shared
        return self.writer.known[tile, packed]
