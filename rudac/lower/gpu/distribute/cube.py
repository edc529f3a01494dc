"""Chooses how many units a kernel has, and how they share the rows and columns of its products."""

import math
from collections.abc import Sequence

from rudac.ir.accessors import Dot, Loop
from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import BF16, F16
from rudac.lower.gpu.distribute.layouts import MMA_DEPTH, PLANE_BITS, Axis, Cube
from rudac.lower.rounding import round_up
from rudac.targets.capabilities import Capability
from rudac.targets.machine import Machine

_USUAL_UNITS, _MAX_UNITS = 128, 256
#: How many elements a unit can hold before the cube should be larger. Multiply-adds need registers for operands too.
_ELEMENTS_WITH_MMA, _ELEMENTS_WITHOUT_MMA = 160, 48
#: In the result of `mma`, these bits of a lane's number pick its row, and these its pair of columns.
_MMA_ROW_BITS, _MMA_COLUMN_BITS = (2, 3, 4), (0, 1)


def is_half(tile: Value) -> bool:
    return tile.dtype in (F16, BF16)


def uses_mma(dot: Dot, machine: Machine) -> bool:
    return machine.has(Capability.MMA) and is_half(dot.left)


def choose_cube(body: Block, machine: Machine) -> Cube:
    """Of the ways to share the units between rows and columns, the one whose products cost least."""
    dots = [Dot(op) for op in body.walk() if op.name == "dot"]
    with_mma = any(uses_mma(dot, machine) for dot in dots)
    units = _count_units(body, machine, with_mma)
    return min(_candidates(units, with_mma), key=lambda cube: sum(_cost(dot, cube, machine) for dot in dots))


def _elements(values: Sequence[Value]) -> int:
    return sum(math.prod(value.shape) for value in values if value.type.is_tile)


def _live_elements(op: Op) -> int:
    """Those of an op's results. A loop also needs room for a product that does not add into one of them."""
    if op.name != "for":
        return _elements(op.results)
    products = (inner for inner in Loop(op).body.walk() if inner.name == "dot" and Dot(inner).accumulator is None)
    return _elements(op.results) + max((_elements(product.results) for product in products), default=0)


def _count_units(body: Block, machine: Machine, with_mma: bool) -> int:
    """Enough that the largest tiles stay in registers."""
    elements = max(_live_elements(op) for op in body.walk())
    if elements > _USUAL_UNITS * (_ELEMENTS_WITH_MMA if with_mma else _ELEMENTS_WITHOUT_MMA):
        units = _MAX_UNITS
    else:
        one_for_each = 1 << max(elements - 1, 0).bit_length()
        units = min(_USUAL_UNITS, one_for_each)
    largest_power_of_two = 1 << (machine.max_units.bit_length() - 1)
    return max(machine.plane_dim, min(units, largest_power_of_two))


def _candidates(units: int, with_mma: bool) -> list[Cube]:
    """The bits of a unit's position below some cut go to the columns, and the others to the rows."""
    bits = tuple(range(units.bit_length() - 1))
    if not with_mma:
        cuts = reversed(range(len(bits) + 1))
        return [Cube(units, rows=Axis(1, bits[cut:]), columns=Axis(1, bits[:cut])) for cut in cuts]
    # The instruction fixes the bits within a plane.
    return [
        Cube(units, rows=Axis(1, _MMA_ROW_BITS + bits[cut:]), columns=Axis(2, _MMA_COLUMN_BITS + bits[PLANE_BITS:cut]))
        for cut in range(PLANE_BITS, len(bits) + 1)
    ]


def _cost(dot: Dot, cube: Cube, machine: Machine) -> float:
    """About how long a unit spends on a product: its multiplications, and its reads of the operands."""
    height, depth = dot.left.shape
    rows = len(cube.rows.slots(height))
    columns = len(cube.columns.slots(dot.right.shape[1]))
    if not uses_mma(dot, machine):
        return depth * (rows * columns + 2 * (rows + columns))
    rows = round_up(rows, 2)
    per_step = rows * columns / 32 + rows / 16 + columns / 32
    # A computed left operand stays in registers only if each plane holds whole rows of it.
    if cube.columns != MMA_DEPTH and not dot.left.defined_by("load", "transpose"):
        per_step += rows / 4
    return depth * per_step
