"""Finds the tiles that hold one constant from some index on: those loaded past a tensor's end, and those masked there.

A sum can stop at a tail of zeros, a maximum at one of minus infinity, and a product where both operands have zeros.
What leads only to those is then not needed any further.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rudac.ir.accessors import Access, Branch, Dot, axis_map
from rudac.ir.core import Op, Value, constant
from rudac.ir.dtypes import I64
from rudac.ir.ops import REINDEXING
from rudac.lower.cpu.passes.limits import Limit, formula
from rudac.targets.cpus import Cpu

#: Nothing is gained by cutting an axis of at most this.
_MIN_LENGTH = 16
#: A reduction takes so many elements, or vectors, at a time. So does an outer product along its depth.
_STEP = 4
#: The same for inner products. A dot instruction on bytes has four in each of up to 16 lanes.
_INNER_STEP, _BYTE_STEP = 32, 64
#: Sums of two indices that are nearer to 0 than this do not wrap.
_FAR = 1 << 61


class Axis(NamedTuple):
    tile: Value
    number: int

    @property
    def length(self) -> int:
        return self.tile.shape[self.number]


class Tail(NamedTuple):
    """Every element from `start` on is `number`."""

    start: Limit
    number: float


class Stop(NamedTuple):
    """An op's loop along an axis may stop at `limit`. It takes `step` elements at a time, so it reads a few more."""

    limit: Limit
    step: int

    @property
    def extent(self) -> Limit:
        return formula("and", formula("add", self.limit, self.step - 1), -self.step)


def _constant_of(value: Value) -> float | None:
    while op := value.defined_by("broadcast", "materialise"):
        value = op.args[0]
    return value.const


def _is_zero(number: float) -> bool:
    return number == 0 and math.copysign(1, number) > 0


def _source(axis: Axis) -> Axis | None:
    """The same axis of the operand, if the tile's op only moves elements."""
    op = axis.tile.op
    if op is None:
        return None
    if op.name in ("materialise", "relayout"):
        return Axis(op.args[0], axis.number)
    if op.name in REINDEXING and op.name not in ("slice", "extract") and (axes := axis_map(op)):
        number = axes[axis.number]
        return None if number is None else Axis(op.args[0], number)
    return None


def _first_index(axis: Axis) -> Value | None:
    """If the tile counts up along the axis, the scalar at which it starts."""
    if source := _source(axis):
        return _first_index(source)
    if axis.tile.defined_by("iota"):
        return constant(0)
    dtype = axis.tile.dtype
    if (cast := axis.tile.defined_by("cast")) and dtype.is_integer and axis.length <= dtype.max:
        start = _first_index(Axis(cast.args[0], axis.number))
        return start if start and start.const == 0 else None
    if (add := axis.tile.defined_by("add")) and dtype is I64:
        for tile, scalar in add.args, add.args[::-1]:
            if tile.shape and not scalar.shape and (start := _first_index(Axis(tile, axis.number))):
                return scalar if start.const == 0 else None
    return None


def _comparison_tail(op: Op, number: int) -> Tail | None:
    """That of `first + arange < bound`."""
    indices, bound = op.args
    if not indices.shape or bound.shape or bound.dtype.kind != "i":
        return None
    first = _first_index(Axis(indices, number))
    if first is None:
        return None
    wide_bound = formula("cast", bound)
    if first.const == 0:
        return Tail(wide_bound, False)
    is_near = formula("and", formula("lt", -_FAR, first), formula("lt", first, _FAR))
    room = formula("sub", formula("min", formula("max", wide_bound, -2 * _FAR), 2 * _FAR), first)
    return Tail(formula("select", is_near, room, indices.shape[number]), False)


class Tails:
    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._found: dict[Axis, Tail | None] = {}

    def _of(self, axis: Axis) -> Tail | None:
        if axis not in self._found:
            self._found[axis] = self._find(axis) if axis.tile.shape else None
        return self._found[axis]

    def _operand_tails(self, op: Op, number: int) -> Iterator[Tail]:
        return filter(None, (self._of(Axis(arg, number)) for arg in op.args))

    def _find(self, axis: Axis) -> Tail | None:
        op, number = axis.tile.op, axis.number
        if source := _source(axis):
            return self._of(source)
        if op is None:
            return None
        match op.name:
            case "load" if (fill := Access(op).fill.const) is not None:
                return Tail(formula("sub", Access(op).view.sizes[number], Access(op).indices[number]), fill)
            case "cast":
                return next((tail for tail in self._operand_tails(op, number) if _is_zero(tail.number)), None)
            case "lt":
                return _comparison_tail(op, number)
            case "and":
                return next((tail for tail in self._operand_tails(op, number) if not tail.number), None)
            case "select":
                condition, _, otherwise = op.args
                tail, fill = self._of(Axis(condition, number)), _constant_of(otherwise)
                return Tail(tail.start, fill) if tail and not tail.number and fill is not None else None
            case "if":
                return self._of_branch(Branch(op), axis)
        return None

    def _of_branch(self, branch: Branch, axis: Axis) -> Tail | None:
        position = branch.results.index(axis.tile)
        tails = [self._of(Axis(arm.yields[position], axis.number)) for arm, _ in branch.arms]
        numbers = {repr(tail.number): tail.number for tail in tails if tail}
        if len(numbers) != 1:
            return None
        starts = [tail.start if tail else axis.length for tail in tails]
        return Tail(formula("select", branch.condition, *starts), *numbers.values())

    def stop(self, op: Op) -> Stop | None:
        """Where a `dot` may stop along its depth, or a `reduce` along its axis."""
        if op.name == "dot":
            return self._depth_stop(Dot(op))
        return self._reduction_stop(op) if op.name == "reduce" else None

    def _depth_stop(self, dot: Dot) -> Stop | None:
        depth = Axis(dot.left, 1)
        left, right = self._of(depth), self._of(Axis(dot.right, 0))
        if depth.length <= _MIN_LENGTH or not (left and right and left.number == right.number == 0):
            return None
        step = _STEP
        if dot.op.attrs.get("inner_product"):
            step = _BYTE_STEP if dot.left.dtype.bits == 8 else _INNER_STEP
        return Stop(_within(formula("max", left.start, right.start), depth), step)

    def _reduction_stop(self, op: Op) -> Stop | None:
        axis = Axis(op.args[0], op.attrs["axis"])
        step = _STEP * (self._cpu.lanes if axis.number == axis.tile.type.lanes else 1)
        tail, dtype, kind = self._of(axis), axis.tile.dtype, op.attrs["kind"]
        if tail is None or axis.length <= max(_MIN_LENGTH, 2 * step):
            return None
        extremes = {"min": dtype.max, "max": dtype.min}
        is_neutral = _is_zero(tail.number) if kind == "add" else tail.number == extremes.get(kind)
        return Stop(_within(tail.start, axis), step) if is_neutral else None


def _within(limit: Limit, axis: Axis) -> Limit:
    return formula("min", formula("max", limit, 0), axis.length)
