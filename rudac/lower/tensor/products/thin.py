"""Products with few rows. They are as fast as the right operand can be read, so each reads it once, in order."""

import itertools
from dataclasses import replace
from typing import NamedTuple

from rudac.ir.accessors import View
from rudac.ir.core import constant
from rudac.ir.dtypes import BOOL
from rudac.lower.tensor.products.direct import copy_operand
from rudac.lower.tensor.products.product import Part, Product, Split, multiply_add
from rudac.lower.tensor.products.stacks import COLUMNS, ROWS, Stack, allocate, read, write
from rudac.lower.tensor.writer import Expr, Operand, Writer, ceil_div


class _Columns(NamedTuple):
    """Those of a block: from `first` on, at a distance of `spacing`, and before `stop`."""

    first: Expr
    spacing: Expr
    stop: Expr


class InnerProducts:
    """For a right operand whose columns are contiguous, as in `x @ w.T`. A plane's units run along the depth.

    The depth must be at least as long as a plane.
    """

    #: A block of sums fills the 16 registers of AVX2, with the vectors that it multiplies.
    _BLOCK_ROWS, _BLOCK_COLUMNS = 3, 4
    #: A CPU's cube reads at least so many elements of the right operand.
    _CUBE_ELEMENTS = 1 << 15

    def __init__(self, writer: Writer, product: Product) -> None:
        self._writer = writer
        self._block_columns = 1 if product.columns.const == 1 else min(self._BLOCK_COLUMNS, writer.machine.plane_dim)
        self.max_rows = 4 if writer.machine.is_gpu else 16
        self.min_part = 2048 if writer.machine.is_gpu else 1 << 14
        self.gpu_cubes = 2048
        # A GPU needs many reads in flight. On a CPU, narrow elements leave no time for a loop's own instructions.
        is_narrow = any(view.buffer.dtype.bits < 32 for view in product.right.views)
        self._unroll = 4 if writer.machine.is_gpu else 2 if is_narrow else 1
        blocks = writer(1)
        if not writer.machine.is_gpu:
            blocks = ceil_div(writer(self._CUBE_ELEMENTS // self._block_columns), writer(product.depth).max(1))
        self._cube_columns = writer.on_host(blocks * self._block_columns)
        self.cubes = ceil_div(writer(product.columns), self._cube_columns)

    def launch(self, product: Product, split: Split) -> None:
        writer, lanes = self._writer, self._writer.machine.plane_dim
        if product.left.contiguous_axis != COLUMNS:
            packed = allocate(writer, product.left.sizes, product.sum_dtype)
            copy_operand(writer, product, product.left, packed)
            product = replace(product, left=Stack(product.left.sizes, [packed]))
        with writer.launch("matmul_inner", product.grid(split, self.cubes), units=lanes):
            part, rows = product.part(writer, split), writer(product.rows)
            first = writer.cube_pos(0) * self._cube_columns
            stop = (first + self._cube_columns).min(product.columns)
            # A block's columns lie far apart, so that each goes on in memory where one of the block before ended.
            spacing = writer(1) if writer.machine.is_gpu else ceil_div(stop - first, self._block_columns)
            with writer.loop(first, first + spacing) as left:
                columns = _Columns(left, spacing, stop)
                if rows.const != 1:
                    height = min(self._BLOCK_ROWS, product.rows.const or self._BLOCK_ROWS)
                    with writer.loop(0, rows - 1, self._BLOCK_ROWS) as top:
                        self._block(product, part, top, height, columns)
                with writer.when((rows % self._BLOCK_ROWS).equals(1)):
                    self._block(product, part, rows - 1, 1, columns)

    def _block(self, product: Product, part: Part, top: Expr, height: int, block: _Columns) -> None:
        """Rows and columns past the end repeat the last."""
        writer, batch, width = self._writer, part.batch, self._block_columns
        rows = [(top + row).min(writer(product.rows) - 1) for row in range(height)]
        leftmost, spacing, stop = block
        columns = [(leftmost + spacing * column).min(stop - 1) for column in range(width)]
        lane, lanes = writer.unit_pos(), writer.machine.plane_dim
        sums = product.zeros(writer, height * width)

        def add_products(operand: Stack, first: Expr, vectors: int = 1, is_new: Operand = True) -> None:
            steps = [first + lane + vector * lanes for vector in range(vectors)]
            lefts = product.terms(writer, product.left, [[*batch, row, at] for at in steps for row in rows], COLUMNS)
            places = [[*batch, step, column] for step in steps for column in columns]
            rights = product.terms(writer, operand, places, ROWS)
            lefts, rights = ([writer.select(is_new, term, 0) for term in terms] for terms in (lefts, rights))
            for vector, column, row in itertools.product(range(vectors), range(width), range(height)):
                left, right = lefts[vector * height + row], rights[vector * width + column]
                sums[row * width + column] = multiply_add(writer, left, right, sums[row * width + column])

        start, last = part.start, part.stop - lanes
        if height == 1 and self._unroll > 1:
            trip = self._unroll * lanes
            whole_trips = (part.stop - part.start - 1).max(0) & -trip
            for holds, operand in product.right.usual_cases(writer, ROWS):
                end = start + writer.select(holds, whole_trips, 0)
                with writer.loop(start, end, trip, sums) as step:
                    add_products(operand, step, self._unroll)
                start = end
        with writer.loop(start, last, lanes, sums) as step:
            add_products(product.right, step)
        # The last vector ends with the part, so it needs no mask. It leaves out what it shares with the one before.
        add_products(product.right, last, is_new=lane >= ((part.start - part.stop) & (lanes - 1)))
        totals = [self._plane_sums(sums[row * width : (row + 1) * width]) for row in range(height)]
        column = leftmost + lane * spacing
        with writer.when((lane < width) & (column < stop)):
            for row, total in product.each_sum(writer, totals, writer(product.rows) - top):
                product.put(writer, part.number, [*batch, top + row, column], total)

    def _plane_sums(self, values: list[Expr]) -> Expr:
        """Lane `i` gets the plane's sum of `values[i]`. A butterfly, in which pairs of values share each exchange."""
        writer, lane = self._writer, self._writer.unit_pos()
        writer.do("sync_plane")
        for power in range(self._writer.machine.plane_dim.bit_length() - 1):
            distance = 1 << power
            if len(values) == 1:
                values = [values[0] + writer.shuffle(values[0], lane ^ distance)]
                continue
            is_lower = (lane & distance).equals(0)
            values = [
                writer.select(is_lower, even, odd) + writer.shuffle(writer.select(is_lower, odd, even), lane ^ distance)
                for even, odd in zip(values[::2], values[1::2], strict=True)
            ]
        return values[0]


class ScaledRows:
    """For a right operand whose rows are contiguous, as in `x @ w`. Each is scaled, and added to the sums.

    A cube takes a strip of columns. Its sums are in shared memory, where each belongs to one unit.
    """

    #: The rows of the right operand that are added at once.
    _STEPS = 8
    #: The sums of a CPU's cube. Its prefetcher needs long runs, so they fill the first-level cache.
    _CPU_SUMS = 8192
    _GPU_STRIP = 128

    def __init__(self, writer: Writer, product: Product) -> None:
        self._writer = writer
        self.max_rows = 4
        self.gpu_cubes = 512
        if writer.machine.is_gpu:
            self._units = min(self._GPU_STRIP, writer.machine.max_units)
            self._sums, widest = self.max_rows * self._units, writer(self._units)
        else:
            self._units, self._sums = writer.machine.plane_dim, self._CPU_SUMS
            widest = writer.select(writer(product.rows) <= 1, self._sums, self._sums // self.max_rows)
        self.cubes = ceil_div(writer(product.columns), widest)
        even_share = ceil_div(writer(product.columns), self.cubes.max(1))
        self._width = writer.on_host(ceil_div(even_share, self._units) * self._units)
        self.min_part = 64 if writer.machine.is_gpu else writer(128).max(writer(1 << 16) // self._width.max(1))

    def _shared_sums(self, product: Product) -> View:
        buffer = self._writer.array("shared", self._sums, product.sum_dtype)
        sizes, strides = [product.rows, self._width.value], [self._width.value, constant(1)]
        return View(buffer, constant(True, BOOL), constant(0), sizes, strides)

    def launch(self, product: Product, split: Split) -> None:
        writer, units = self._writer, self._units
        with writer.launch("matmul_rows", product.grid(split, self.cubes), units=units):
            part, sums = product.part(writer, split), self._shared_sums(product)
            left, unit = writer.cube_pos(0) * self._width, writer.unit_pos()
            width = (writer(product.columns) - left).min(self._width)

            def add_rows(operand: Stack, steps: list[Expr]) -> None:
                with writer.loop(0, product.rows) as row:
                    factors = product.terms(writer, product.left, [[*part.batch, row, step] for step in steps], None)
                    with writer.loop(unit, width, units) as column:
                        places = [[*part.batch, step, left + column] for step in steps]
                        terms = product.terms(writer, operand, places, COLUMNS)
                        total = factors[0] * terms[0]
                        for factor, term in zip(factors[1:], terms[1:], strict=True):
                            total = multiply_add(writer, factor, term, total)
                        write(writer, sums, [row, column], read(writer, sums, [row, column]) + total)

            with writer.loop(0, product.rows) as row, writer.loop(unit, width, units) as column:
                write(writer, sums, [row, column], *product.zeros(writer, 1))
            # Rows that are added at once lie far apart, so that each goes on in memory where an earlier one ended.
            spacing = (part.stop - part.start) // self._STEPS
            rest = part.start
            for holds, operand in product.right.usual_cases(writer, COLUMNS):
                with writer.when(holds), writer.loop(part.start, part.start + spacing) as step:
                    add_rows(operand, [step + spacing * number for number in range(self._STEPS)])
                rest += writer.select(holds, spacing * self._STEPS, 0)
            with writer.loop(rest, part.stop) as step:
                add_rows(product.right, [step])
            with writer.loop(0, product.rows) as row, writer.loop(unit, width, units) as column:
                product.put(writer, part.number, [*part.batch, row, left + column], read(writer, sums, [row, column]))


def thin_schedule(writer: Writer, product: Product) -> InnerProducts | ScaledRows:
    kind = ScaledRows if product.right.contiguous_axis == COLUMNS else InnerProducts
    return kind(writer, product)
