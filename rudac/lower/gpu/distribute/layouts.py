"""Which unit holds which elements of a tile, and the layout that suits each tile of a kernel.

A layout is a preference. A tile that is wanted in another one goes through shared memory, so no choice here is wrong.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import BF16, F16
from rudac.ir.ops import ELEMENTWISE, REINDEXING, axis_map, carried, view_of
from rudac.targets.machine import Machine


class Axis(NamedTuple):
    """A unit holds `run` neighbours in each period. These `bits` of its position, lowest first, say which."""

    run: int
    bits: tuple[int, ...]

    @property
    def period(self) -> int:
        return self.run << len(self.bits)

    def slots(self, size: int, step: int = 1) -> list[int]:
        """What a unit's elements lie beyond its first. Past the size, a slot holds nothing of use."""
        starts = range(0, size, self.period)
        return [start + at for start in starts for at in range(0, min(self.run, size - start), step)]


#: Along an axis that is None, any unit can have any element: it is broadcast, computed, or in memory.
Layout = tuple[Axis | None, ...]

#: How a plane holds the depth of the left operand of `mma`.
DEPTH = Axis(2, (0, 1))


class Cube(NamedTuple):
    """The units of a kernel, and how they hold the result of every product."""

    units: int
    rows: Axis
    columns: Axis

    @property
    def bits(self) -> range:
        return range(self.units.bit_length() - 1)


def is_half(tile: Value) -> bool:
    return tile.dtype in (F16, BF16)


def uses_matrix_units(dot: Op, machine: Machine) -> bool:
    return machine.has_matrix_units and is_half(dot.args[0])


def _count_units(body: Block, machine: Machine, with_matrices: bool) -> int:
    """Enough that a loop's state, with one more product, stays in registers."""

    def size(values: Sequence[Value]) -> int:
        return sum(math.prod(value.shape) for value in values if value.type.is_tile)

    def passing(loop: Op) -> int:
        products = (op for op in loop.regions[0].walk() if op.name == "dot" and len(op.args) == 2)
        return max((size(op.results) for op in products), default=0)

    held = max(size(op.results) + (passing(op) if op.name == "for" else 0) for op in body.walk())
    units = 256 if held > 128 * (160 if with_matrices else 48) else min(128, 1 << max(held - 1, 0).bit_length())
    return max(machine.plane_dim, min(units, 1 << machine.max_units.bit_length() - 1))


def choose_cube(body: Block, machine: Machine) -> Cube:
    """Of the ways to share the units between rows and columns, the one whose products cost least."""
    dots = [op for op in body.walk() if op.name == "dot"]
    with_matrices = any(uses_matrix_units(dot, machine) for dot in dots)
    units = _count_units(body, machine, with_matrices)
    bits = tuple(range(units.bit_length() - 1))
    if with_matrices:
        cuts = range(5, len(bits) + 1)
        cubes = [Cube(units, Axis(1, (2, 3, 4, *bits[at:])), Axis(2, (0, 1, *bits[5:at]))) for at in cuts]
    else:
        cubes = [Cube(units, Axis(1, bits[at:]), Axis(1, bits[:at])) for at in reversed(range(len(bits) + 1))]

    def cost(cube: Cube) -> float:
        total = 0.0
        for dot in dots:
            (height, depth), width = dot.args[0].shape, dot.result.shape[1]
            rows, columns = len(cube.rows.slots(height)), len(cube.columns.slots(width))
            if not uses_matrix_units(dot, machine):
                total += depth * (rows * columns + 2 * (rows + columns))
                continue
            rows += rows % 2
            source = dot.args[0].op
            is_staged = cube.columns != DEPTH and not (source and source.name in ("load", "transpose"))
            total += depth * (rows * columns / 32 + rows / 16 + columns / 32 + is_staged * rows / 4)
        return total

    return min(cubes, key=cost)


def contiguous_axis(tile: Value) -> int:
    """The axis along which neighbouring units should go, to read the tile's memory together."""
    axis = view_of(tile.op.args[0]).unit_axis if tile.op and tile.op.name == "load" else None
    long_axes = [at for at, size in enumerate(tile.shape) if size > 1] or [0]
    return axis if axis in long_axes else long_axes[-1]


def complete(layout: Layout, shape: tuple[int, ...], cube: Cube, first: int, run: int = 1) -> Layout:
    """Share the bits that the layout leaves among its free axes, starting with `first`, which gets runs of `run`."""
    axes, taken = list(layout), {bit for axis in layout if axis for bit in axis.bits}
    left = tuple(bit for bit in cube.bits if bit not in taken)
    free = [at for at, axis in enumerate(layout) if not axis and (shape[at] > 1 or (at == first and run > 1))]
    if len(free) == 1 and cube.rows in layout and left == cube.columns.bits and cube.columns.run >= run:
        return tuple(cube.columns if at in free else axis for at, axis in enumerate(layout))
    # At first an axis gets no more units than read memory together, so that a row's sum stays within a plane.
    for most, at in itertools.product((5, len(left)), sorted(free, key=lambda at: (at != first, -at))):
        length, bits = axes[at] or (run if at == first else 1, ())
        count = min((-(-shape[at] // length) - 1).bit_length() - len(bits), most)
        axes[at], left = Axis(length, bits + left[:count]), left[count:]
    return tuple(axes)


def _merged(first: Layout, second: Layout) -> Layout:
    """The first, with what it leaves free taken from the second if the two agree."""
    both = tuple(a or b for a, b in zip(first, second, strict=True))
    bits = [bit for axis in both if axis for bit in axis.bits]
    agree = all(b in (None, axis) for b, axis in zip(second, both, strict=True)) and len(bits) == len(set(bits))
    return both if agree else first


class Layouts:
    """Products fix their results' layouts, and those flow forward, and around loops."""

    def __init__(self, body: Block, cube: Cube) -> None:
        self._cube, self._known = cube, dict[Value, Layout]()
        # Defaults come last, so that they do not go around a loop ahead of a product's layout.
        for self._settles in False, False, False, True:
            self._block(body)

    def __getitem__(self, tile: Value) -> Layout:
        return self._known.get(tile, (None,) * len(tile.shape))

    def held(self, tile: Value) -> Layout:
        """The layout in which the tile is kept in registers."""
        return complete(self[tile], tile.shape, self._cube, contiguous_axis(tile))

    def _common(self, tiles: Sequence[Value]) -> Layout:
        """Whatever disagrees with the largest tile in registers has to move."""

        def weight(tile: Value) -> tuple[int, bool]:
            sizes = (size for size, axis in zip(tile.shape, self[tile], strict=True) if axis)
            return math.prod(sizes), next(filter(None, self[tile]), None) == self._cube.rows

        layout, *others = (self[tile] for tile in sorted(tiles, key=weight, reverse=True))
        for other in others:
            layout = _merged(layout, other)
        return layout

    def _settled(self, tile: Value) -> Layout:
        return self.held(tile) if self._settles else self[tile]

    def _result(self, op: Op) -> Layout:
        free, axis = (None,) * len(op.result.shape), op.attrs.get("axis", 0)
        if op.name == "dot":
            return self._cube.rows, self._cube.columns
        if op.name in ELEMENTWISE or op.name == "concat":
            return self._common([arg for arg in op.args if arg.type.is_tile])
        if op.name == "insert":
            return self[op.args[0]]
        if op.name == "reduce":
            return tuple(held for at, held in enumerate(self._settled(op.args[0])) if at != axis)
        if op.name == "gather":
            return (*self[op.args[1]], *free)[: len(free)]
        if op.name == "extract" and self[op.args[0]][axis]:
            return free
        if op.name in REINDEXING and (axes := axis_map(op)):
            return tuple(None if at is None else self[op.args[0]][at] for at in axes)
        return free

    def _block(self, block: Block) -> None:
        for op in block.ops:
            webs = [web for web in carried(op) if web[0].type.is_tile]
            for result, first, param, last in webs if op.name == "for" else ():
                self._known[param] = self._common([last, first])
                self._known[param] = self._known[result] = self._settled(param)
            for region in op.regions:
                self._block(region)
            for result, *arms in webs if op.name == "if" else ():
                self._known[result] = self._common(arms)
                self._known[result] = self._settled(result)
            if not op.regions and op.results and op.result.type.is_tile:
                self._known[op.result] = self._result(op)
