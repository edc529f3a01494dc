"""Sharing a tile's elements out among the units of a cube."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from rudac.ir.core import INDEX, Value
from rudac.lower.gpu.distribute.builder import ScopedBuilder, ScopedCache
from rudac.lower.gpu.distribute.indices import Index, Indices, each_below
from rudac.lower.gpu.distribute.layouts import Axis, Cube, Layout, bits_of
from rudac.lower.rounding import ceil_div

#: How many runs a unit takes in each trip of a cooperative loop, unless the caller says.
DEFAULT_UNROLL = 8


class WorkItem(NamedTuple):
    """An element that a unit deals with, if the guard holds."""

    indices: Indices
    guard: Value


class UnitBuilder(ScopedBuilder):
    """Writes the code of one unit, whose position in the cube is `unit`."""

    def __init__(self, cube: Cube) -> None:
        super().__init__()
        self.cube = cube
        self._unit = ScopedCache[None, Index](self)
        self._unit[None] = Index.of(self, self.ir.value("unit_pos", [], INDEX), high=cube.units - 1)

    @property
    def unit(self) -> Index:
        unit = self._unit.get(None)
        assert unit
        return unit

    def reread_unit(self) -> None:
        """For the rest of this scope, what follows from `unit` is computed here, and takes no registers until now."""
        self._unit[None] = self.unhoistable_unit()

    def constant_index(self, number: int = 0) -> Index:
        return Index(self, number)

    def unhoistable_unit(self) -> Index:
        """The unit's position, read again so that nothing computed from it is moved to an earlier place."""
        return Index.of(self, self.ir.value("unit_pos", [], INDEX, no_hoist=True), high=self.cube.units - 1)

    def bit_field(self, bits: Sequence[int]) -> Index:
        """The number that these bits of the unit's position make, lowest first."""
        total = self.constant_index()
        # Bits that move by the same distance are neighbours, and move together.
        for distance, group in itertools.groupby(range(len(bits)), key=lambda place: bits[place] - place):
            places = list(group)
            mask = (1 << len(places)) - 1
            part = self.apply("and", self.apply("shr", self.unit.value, places[0] + distance), mask)
            total += Index.of(self, part, high=mask) * (1 << places[0])
        return total

    # By a layout

    def first_index(self, axis: Axis) -> Index:
        """That of the first element that the unit holds along an axis."""
        return replace(self.bit_field(axis.bits) * axis.run, axis=axis)

    def held_indices(self, axis: Axis | None, size: int, step: int = 1) -> list[Index]:
        if axis is None:
            return [self.constant_index()]
        first = self.first_index(axis)
        return [first + slot for slot in axis.slots(size, step)]

    def held_elements(self, layout: Layout, shape: tuple[int, ...], paired_axis: int | None = None) -> list[Indices]:
        """The elements that the unit holds, in row-major order. Along `paired_axis`, only the first of each pair."""
        axes = [
            self.held_indices(axis, size, step=2 if number == paired_axis else 1)
            for number, (axis, size) in enumerate(zip(layout, shape, strict=True))
        ]
        return list(itertools.product(*axes))

    def owned_elements(
        self, layout: Layout, shape: tuple[int, ...], paired_axis: int | None = None, ignored_bits: Sequence[int] = ()
    ) -> list[WorkItem]:
        """Each element goes to one of the units that hold it, or to one for each setting of the ignored bits."""
        used = {*bits_of(layout), *ignored_bits}
        replica_mask = sum(1 << bit for bit in self.cube.bits if bit not in used)
        is_owner = self.apply("eq", self.apply("and", self.unit.value, replica_mask), 0)
        return [
            WorkItem(indices, self.all(is_owner, *each_below(indices, shape)))
            for indices in self.held_elements(layout, shape, paired_axis)
        ]

    # In the order of memory

    @contextmanager
    def cooperative_loop(
        self, shape: tuple[int, ...], inner_axis: int, run: int = 1, unroll: int = DEFAULT_UNROLL
    ) -> Iterator[list[WorkItem]]:
        """The cube goes over a tile, with neighbouring units taking neighbouring runs along the inner axis.

        Gives the first element of each run that the unit takes in a trip, of which there are up to `unroll`.
        """
        units = self.cube.units
        runs = math.prod(shape) // run
        trips = ceil_div(runs, units * unroll)
        step = units * ceil_div(runs, units * trips)

        def items(first: Index) -> list[WorkItem]:
            return [self._run_item(first + offset, shape, inner_axis, run) for offset in range(0, step, units)]

        unit = self.unhoistable_unit()
        if trips == 1:
            yield items(unit)
        else:
            with self.loop(unit.value, runs, step) as number:
                yield items(Index.of(self, number, high=min((trips - 1) * step + units, runs) - 1))

    def _run_item(self, number: Index, shape: tuple[int, ...], inner_axis: int, run: int) -> WorkItem:
        """Where a run starts, from its number. The inner axis varies fastest, and then the others from the last."""
        guard = number.below(math.prod(shape) // run)
        indices = [self.constant_index()] * len(shape)
        *faster, slowest = sorted(range(len(shape)), key=lambda axis: (axis != inner_axis, -axis))
        for axis in faster:
            number, indices[axis] = divmod(number, shape[axis] // run if axis == inner_axis else shape[axis])
        indices[slowest] = number
        indices[inner_axis] *= run
        return WorkItem(tuple(indices), guard)
