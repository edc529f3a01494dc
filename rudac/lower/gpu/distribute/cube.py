"""Chooses how many units a kernel has, and how they share the rows and columns of its products."""

import math
from collections.abc import Sequence

from rudac.ir.accessors import Dot, Loop
from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import BF16, F16, F32, I32
from rudac.lower.gpu.distribute.layouts import MMA_DEPTH, PLANE_BITS, Axis, Cube
from rudac.lower.rounding import round_up
from rudac.targets.capabilities import Capability
from rudac.targets.machine import Machine

_USUAL_UNITS, _MAX_UNITS = 128, 256
#: How many elements a unit can hold before the cube should be larger. Multiply-adds need registers for operands too.
_ELEMENTS_WITH_MMA, _ELEMENTS_WITHOUT_MMA = 160, 48
#: A loop with more products than this is short of registers, whatever their sizes.
_MANY_PRODUCTS = 8
#: In the result of `mma`, these bits of a lane's number pick its row, and these its pair of columns.
_MMA_ROW_BITS, _MMA_COLUMN_BITS = (2, 3, 4), (0, 1)


def is_half(tile: Value) -> bool:
    return tile.dtype in (F16, BF16)


def is_of_bytes(dot: Dot) -> bool:
    return dot.left.dtype.bits == 8 and dot.op.result.dtype is I32


def uses_mma(dot: Dot, machine: Machine) -> bool:
    is_tf32 = dot.left.dtype is F32 and dot.op.attrs.get("tf32", False)
    return machine.has(Capability.MMA) and (is_half(dot.left) or is_of_bytes(dot) or is_tf32)


def choose_cube(body: Block, machine: Machine) -> Cube:
    """Of the ways to share the units between rows and columns, the one whose products cost least."""
    dots = _products(body)
    with_mma = any(uses_mma(dot, machine) for dot in dots)
    units = _count_units(body, machine, with_mma)
    # With pairs of columns, a unit can pack a result into 16-bit floats for the next product.
    run = 2 if any(is_half(dot.left) for dot in dots) else 1
    return min(_candidates(units, with_mma, run), key=lambda cube: sum(_cost(dot, cube, machine) for dot in dots))


def _elements(values: Sequence[Value]) -> int:
    return sum(math.prod(value.shape) for value in values if value.type.is_tile)


def _products(body: Block) -> list[Dot]:
    return [Dot(op) for op in body.walk() if op.name == "dot"]


def has_many_products(loop: Loop) -> bool:
    return len(_products(loop.body)) > _MANY_PRODUCTS


def _live_elements(op: Op) -> int:
    """Those of an op's results. A loop also needs room for a product that does not add into one of them.

    If it has many products, their results are likely to wait for each other.
    """
    if op.name != "for":
        return _elements(op.results)
    dots = _products(Loop(op).body)
    if has_many_products(Loop(op)):
        return _elements([*op.results, *(dot.op.result for dot in dots)])
    return _elements(op.results) + max((_elements(dot.op.results) for dot in dots if not dot.accumulator), default=0)


def late_addresses(body: Block) -> set[Op]:
    """The ops in loops whose addresses should be computed on each trip, and not kept in registers for all of them.

    A store has one for each element. A product has only a few, which add up if a loop has many products.
    """
    late: set[Op] = set()
    for loop in (Loop(op) for op in body.walk() if op.name == "for"):
        if dots := _products(loop.body):
            late.update(op for op in loop.body.walk() if op.name == "store")
        if has_many_products(loop):
            late.update(dot.op for dot in dots)
    return late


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


def _candidates(units: int, with_mma: bool, run: int) -> list[Cube]:
    """The bits of a unit's position below some cut go to the columns, and the others to the rows."""
    bits = tuple(range(units.bit_length() - 1))
    if not with_mma:
        cuts = reversed(range(len(bits) + 1))
        return [Cube(units, rows=Axis(1, bits[cut:]), columns=Axis(run, bits[:cut])) for cut in cuts]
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
