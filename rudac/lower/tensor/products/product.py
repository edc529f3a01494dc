"""A product as its kernels see it: two operands, a division of the depth, and somewhere to put the sums."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rudac.ir.accessors import View
from rudac.ir.core import Value
from rudac.ir.dtypes import I32, I64, DType, accumulator
from rudac.lower.tensor.products.stacks import COLUMNS, ROWS, Place, Stack, matrix_at, transposed, unravel, write
from rudac.lower.tensor.writer import Expr, Operand, Writer


class Staging(NamedTuple):
    """Where sums go that a last launch has to finish, if `is_used`. The first axis of `partials` counts the parts."""

    is_used: Expr
    partials: View


class Split(NamedTuple):
    """The depth as `parts` of `length` each, which different cubes sum. The last may be shorter."""

    parts: Expr
    length: Expr


class Part(NamedTuple):
    """One part of the depth of one matrix of the batch."""

    number: Expr
    batch: list[Expr]
    start: Expr
    stop: Expr


@dataclass(frozen=True)
class Product:
    """`out = epilogue(left @ right)`. The product itself has the type `dtype`."""

    left: Stack
    right: Stack
    dtype: DType
    epilogue: Stack
    out: View
    staging: Staging | None = None
    #: Whether operands of f32 may be rounded for the matrix units.
    tf32: bool = False

    @property
    def batch(self) -> list[Value]:
        return self.left.sizes[:ROWS]

    @property
    def rows(self) -> Value:
        return self.left.sizes[ROWS]

    @property
    def depth(self) -> Value:
        return self.left.sizes[COLUMNS]

    @property
    def columns(self) -> Value:
        return self.right.sizes[COLUMNS]

    @property
    def sizes(self) -> list[Value]:
        return [*self.batch, self.rows, self.columns]

    @property
    def sum_dtype(self) -> DType:
        if self.dtype.is_float:
            return accumulator(self.dtype)
        return I64 if self.dtype.bits == 64 else I32

    def transposed(self) -> "Product":
        """The same work, as `out.T = epilogue(right.T @ left.T)`."""
        return replace(
            self,
            left=self.right.transposed(),
            right=self.left.transposed(),
            epilogue=self.epilogue.transposed(),
            out=transposed(self.out),
            staging=self.staging and self.staging._replace(partials=transposed(self.staging.partials)),
        )

    def grid(self, split: Split, across: Expr, down: Operand = 1) -> list[Operand]:
        """The last axis counts the parts of the whole batch."""
        return [across, down, across.writer.product(self.batch) * split.parts]

    # In a kernel

    def part(self, writer: Writer, split: Split) -> Part:
        """The cube's part, in a launch over `grid`."""
        *batch, number = unravel(writer.cube_pos(2), [*self.batch, split.parts])
        start = number * split.length
        return Part(number, batch, start, (start + split.length).min(self.depth))

    def terms(self, writer: Writer, operand: Stack, places: Sequence[Place], lane_axis: int | None) -> list[Expr]:
        """Elements of an operand, in the type of the sums."""
        return [element.cast(self.sum_dtype) for element in operand.elements(writer, places, lane_axis=lane_axis)]

    def zeros(self, writer: Writer, count: int) -> list[Expr]:
        return [writer(0, self.sum_dtype)] * count

    def each_sum(self, writer: Writer, sums: Sequence[Expr], count: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Repeat what is written for the first `count` sums, of which there is at least one. It gets the number too."""
        if self.epilogue.body is None or len(sums) == 1:
            for number, total in enumerate(sums):
                with writer.when(number == 0 or count > number):
                    yield writer(number), total
            return
        # A loop needs only one copy of the epilogue.
        with writer.loop(0, count.min(len(sums))) as index:
            chosen = sums[0]
            for number, total in enumerate(sums[1:], start=1):
                chosen = writer.select(index.equals(number), total, chosen)
            yield index, chosen

    def finish(self, writer: Writer, place: Place, total: Expr) -> None:
        """Write the element of the result whose whole sum this is."""
        (element,) = self.epilogue.elements(writer, [place], [total.cast(self.dtype)])
        write(writer, self.out, place, element)

    def put(self, writer: Writer, part: Expr, place: Place, total: Expr) -> None:
        """Dispose of the sum over one part of the depth."""
        if self.staging is None:
            self.finish(writer, place, total)
            return
        is_used, partials = self.staging
        writer.branch(
            is_used, lambda: write(writer, partials, [part, *place], total), lambda: self.finish(writer, place, total)
        )

    def put_tile(self, writer: Writer, part: Expr, corner: Place, totals: Expr) -> None:
        """Operand `put`, for a tile of sums."""

        def store(view: View, first: Place, tile: Value) -> None:
            matrix = matrix_at(writer, view, first[:ROWS])
            writer.do("store", matrix, *first[ROWS:], tile, True)

        def finish() -> None:
            height, width = totals.value.shape
            store(self.out, corner, self.epilogue.tile(writer, corner, (height, width), totals.cast(self.dtype).value))

        if self.staging is None:
            finish()
            return
        is_used, partials = self.staging
        writer.branch(is_used, lambda: store(partials, [part, *corner], totals.value), finish)


def multiply_add(writer: Writer, left: Expr, right: Expr, total: Expr) -> Expr:
    return writer.apply("fma", left, right, total) if total.dtype.is_float else left * right + total
