"""Layouts: which unit holds which elements of a tile.

Along each axis, some bits of a unit's position in its cube pick the elements that it holds. A layout is a preference.
A tile that is wanted in another one goes through shared memory, so no choice of layout is wrong.
"""

from typing import NamedTuple

from rudac.ir.accessors import Access
from rudac.ir.core import Value
from rudac.lower.rounding import ceil_div

#: The bits of a position in a plane of 32 units. So many units read memory together, and work an `mma`.
PLANE_BITS = 5


class Axis(NamedTuple):
    """A block-cyclic distribution of one axis. In each period, a unit holds `run` neighbouring elements.

    These `bits` of its position, lowest first, make the number of its run in the period.
    """

    run: int
    bits: tuple[int, ...]

    @property
    def period(self) -> int:
        return self.run << len(self.bits)

    def slots(self, size: int, step: int = 1) -> list[int]:
        """How far each of a unit's elements lies beyond its first. Past the size, a slot holds nothing of use."""
        starts = range(0, size, self.period)
        return [start + offset for start in starts for offset in range(0, min(self.run, size - start), step)]


#: An axis that is None is free. Any unit can have any element along it, which is broadcast, computed, or in memory.
Layout = tuple[Axis | None, ...]

#: Every unit holds the whole of this axis.
REPLICATED = Axis(run=1, bits=())
#: How a plane holds the depth of the left operand of `mma`.
MMA_DEPTH = Axis(run=2, bits=(0, 1))


class Cube(NamedTuple):
    """The number of units in a kernel, a power of two, and how they hold the result of every product."""

    units: int
    rows: Axis
    columns: Axis

    @property
    def bits(self) -> range:
        return range(self.units.bit_length() - 1)

    @property
    def product_layout(self) -> Layout:
        return self.rows, self.columns


def free_layout(rank: int) -> Layout:
    return (None,) * rank


def bits_of(layout: Layout) -> list[int]:
    return [bit for axis in layout if axis for bit in axis.bits]


def contiguous_axis(tile: Value) -> int:
    """The axis along which neighbouring units should go, so that their reads of the tile's memory coalesce."""
    long_axes = [axis for axis, size in enumerate(tile.shape) if size > 1] or [0]
    if load := tile.defined_by("load"):
        unit_axis = Access(load).view.unit_axis
        if unit_axis is not None and unit_axis in long_axes:
            return unit_axis
    # A line of fewer than four bytes would leave part of a word of shared memory empty.
    wide_axes = [axis for axis, size in enumerate(tile.shape) if size > 1 and size * tile.dtype.itemsize >= 4]
    return (wide_axes or long_axes)[-1]


def complete(layout: Layout, shape: tuple[int, ...], cube: Cube, fastest: int, run: int = 1) -> Layout:
    """Share the bits that a layout leaves among its free axes, starting with `fastest`, which gets runs of `run`."""
    taken = bits_of(layout)
    spare = tuple(bit for bit in cube.bits if bit not in taken)
    runs = [run if number == fastest else 1 for number in range(len(shape))]
    free = [number for number, axis in enumerate(layout) if axis is None and (shape[number] > 1 or runs[number] > 1)]
    if len(free) == 1 and cube.rows in layout and spare == cube.columns.bits and cube.columns.run >= run:
        # It has a product's rows, so it is likely to meet a product.
        return tuple(cube.columns if number in free else axis for number, axis in enumerate(layout))

    axes = list(layout)
    free.sort(key=lambda number: (number != fastest, -number))
    # At first an axis gets no more units than read memory together, so that a row's sum stays within a plane.
    for max_bits in (PLANE_BITS, len(spare)):
        for number in free:
            axis = axes[number] or Axis(runs[number], ())
            useful_bits = (ceil_div(shape[number], axis.run) - 1).bit_length()
            count = min(useful_bits - len(axis.bits), max_bits)
            axes[number] = Axis(axis.run, axis.bits + spare[:count])
            spare = spare[count:]
    return tuple(axes)
