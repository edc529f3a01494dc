"""The axes that a kernel walks. The host merges those that one stride walks in every operand."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rudac.ir.core import Value
from rudac.ir.dtypes import I64, U32
from rudac.ir.ops import MAX_CUBES
from rudac.lower.tensor.kernels.elements import Operand
from rudac.lower.tensor.writer import Expr, Writer


class Axis(NamedTuple):
    size: Expr
    strides: dict[Operand, Expr]

    def on_host(self) -> "Axis":
        w = self.size.writer
        return Axis(w.on_host(self.size), {operand: w.on_host(stride) for operand, stride in self.strides.items()})


def group_axis(w: Writer, number: int, size: Value, operands: Iterable[Operand]) -> Axis:
    return Axis(w(size), {operand: operand.stride(w, number, size) for operand in operands})


def merge(
    w: Writer, axes: Sequence[Axis], operands: Iterable[Operand], skips_single: bool = False
) -> tuple[Axis, list[Axis]]:
    """The last axis, with all the others that continue it. Those get size 1, and are returned with the rest.

    With `skips_single`, a last axis of size 1 gives way to the next. Its strides are then known only at run time.
    """
    if not axes:
        return Axis(w(1), dict.fromkeys(operands, w(0))), []
    size, strides = axes[-1]
    rest: list[Axis] = []
    for other in reversed(axes[:-1]):
        continues = {x: other.strides[x].equals(stride * size) for x, stride in strides.items()}
        joins = w.all(continues.values()) | other.size.equals(1)
        if skips_single:
            is_single = size.equals(1)
            joins |= is_single
            strides = {
                x: stride if continues[x].const else w.select(is_single, other.strides[x], stride)
                for x, stride in strides.items()
            }
        size = w.select(joins, size * other.size, size)
        if not joins.const:
            rest.insert(0, Axis(w.select(joins, 1, other.size), other.strides))
    return Axis(size, strides), rest


def with_last(numbers: Iterable[int], last: int | None) -> list[int]:
    return sorted(numbers, key=lambda number: number == last)


def contiguous_axis(operands: Iterable[Operand], numbers: Sequence[int]) -> int | None:
    """Of these axes, the one along which the first operand that has any is contiguous."""
    return next((number for x in operands for number in reversed(numbers) if x.is_contiguous(number)), None)


def offsets(w: Writer, number: Expr, axes: Sequence[Axis], start: dict[Operand, Expr]) -> dict[Operand, Expr]:
    """Move each operand's position on to the place of that number, in C order."""
    positions = dict(start)
    for axis in reversed(axes):
        size = axis.size.cast(number.dtype)
        index = (number if axis is axes[0] else number % size).cast(I64)
        number = number if axis is axes[0] else number // size
        positions = {x: position + index * axis.strides[x] for x, position in positions.items()}
    return positions


def cube_offsets(w: Writer, outer: Sequence[Axis], operands: Iterable[Operand]) -> dict[Operand, Expr]:
    """Where each operand is at the place that the grid's last axis numbers. Dividing is faster in 32 bits."""
    return offsets(w, w.cube_pos(2).cast(U32), outer, {operand: w(operand.offset) for operand in operands})


def grid(w: Writer, x: Expr, y: Expr, outer: Sequence[Axis]) -> list[Expr]:
    """A grid with a place along its last axis for each place along the outer axes."""
    z = w.product(axis.size for axis in outer)
    if outer:
        message = "an operation on whole tensors has too many short rows that cannot be merged; reshape or split them"
        w.do("require", x * y * z <= MAX_CUBES, message=message)
    return [w.on_host(count) for count in (x, y, z)]
