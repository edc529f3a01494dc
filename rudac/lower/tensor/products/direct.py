"""Kernels in which a unit owns elements of the result, and shares nothing: small products, and the ends of others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rudac.ir.accessors import View
from rudac.ir.core import Value
from rudac.lower.tensor.products.product import Product, multiply_add
from rudac.lower.tensor.products.stacks import COLUMNS, ROWS, Stack, stretched, unravel, write
from rudac.lower.tensor.writer import Expr, Operand, Writer, ceil_div

#: The rows that a unit sums at once on a CPU. They share each vector of the right operand.
_BLOCK_ROWS, _GATHERING_BLOCK_ROWS = 4, 8
#: About how many steps of its innermost loop a cube takes on a CPU.
_STEPS_PER_CUBE = 4096
_MATRICES_PER_CUBE = 1024
_GPU_UNITS = 128


@contextmanager
def _each_block(writer: Writer, name: str, sizes: Sequence[Value], height: int, steps: Operand) -> Iterator[list[Expr]]:
    """Launch what is written inside for each column of each `height` rows. It gets the place of the first row.

    `steps` is how long that takes.
    """
    batch, rows, columns = sizes[:ROWS], writer(sizes[ROWS]), writer(sizes[COLUMNS])
    matrices, blocks = writer.product(batch), ceil_div(rows, height)
    if writer.machine.is_gpu:
        units, count = min(_GPU_UNITS, writer.machine.max_units), matrices * blocks * columns
        with writer.launch(name, [ceil_div(count, units)], units=units):
            number = writer.cube_pos(0) * units + writer.unit_pos()
            with writer.when(number < count):
                *matrix, block, column = unravel(number, [*batch, blocks, columns])
                yield [*matrix, block * height, column]
        return

    # A cube takes a part of a row, or some rows, or some matrices, and loops over them: dividing would be slow.
    lanes = writer.machine.plane_dim
    extents = [ceil_div(columns, lanes), blocks, matrices]
    room, shares = writer(_STEPS_PER_CUBE) // writer(steps).max(1), []
    for extent in extents:
        shares.append(writer.on_host(room.min(extent).max(1)))
        room //= shares[-1]
    with writer.launch(name, list(map(ceil_div, extents, shares)), units=lanes):
        width, span, count = shares[0] * lanes, shares[1] * height, shares[2]
        left, top, first = writer.cube_pos(0) * width, writer.cube_pos(1) * span, writer.cube_pos(2) * count
        right, bottom = (left + width).min(columns), (top + span).min(rows)
        with writer.loop(first, (first + count).min(matrices)) as number:
            matrix = unravel(number, batch)
            with writer.loop(top, bottom, height) as row, writer.loop(left + writer.unit_pos(), right, lanes) as column:
                yield [*matrix, row, column]


def multiply_directly(writer: Writer, product: Product) -> None:
    """For matrices that are small or have a short depth, however many there are. Units run along the columns."""
    most = _BLOCK_ROWS if product.right.contiguous_axis == COLUMNS else _GATHERING_BLOCK_ROWS
    height = 1 if writer.machine.is_gpu else min(product.rows.const or most, most)
    with _each_block(writer, "matmul_direct", product.sizes, height, writer(product.depth) + 2) as place:
        *batch, top, column = place
        rows = [top, *((top + row).min(writer(product.rows) - 1) for row in range(1, height))]
        sums = product.zeros(writer, height)
        with writer.loop(0, product.depth, state=sums) as step:
            (right,) = product.terms(writer, product.right, [[*batch, step, column]], COLUMNS)
            lefts = product.terms(writer, product.left, [[*batch, row, step] for row in rows], None)
            sums[:] = [multiply_add(writer, left, right, total) for left, total in zip(lefts, sums, strict=True)]
        for row, total in product.each_sum(writer, sums, writer(product.rows) - top):
            product.put(writer, writer(0), [*batch, top + row, column], total)


def multiply_along_batch(writer: Writer, product: Product) -> None:
    """For matrices so small that their rows would leave most of a CPU's lanes idle. A unit takes a whole matrix."""
    lanes, matrices = writer.machine.plane_dim, writer.product(product.batch)
    with writer.launch("matmul_batch", [ceil_div(matrices, _MATRICES_PER_CUBE)], units=lanes):
        first = writer.cube_pos() * _MATRICES_PER_CUBE
        with writer.loop(first + writer.unit_pos(), (first + _MATRICES_PER_CUBE).min(matrices), lanes) as number:
            batch = unravel(number, product.batch)
            with writer.loop(0, product.rows) as row, writer.loop(0, product.columns) as column:
                sums = product.zeros(writer, 1)
                with writer.loop(0, product.depth, state=sums) as step:
                    (left,) = product.terms(writer, product.left, [[*batch, row, step]], None)
                    (right,) = product.terms(writer, product.right, [[*batch, step, column]], None)
                    sums[0] = multiply_add(writer, left, right, sums[0])
                product.put(writer, writer(0), [*batch, row, column], sums[0])


def finish_partials(writer: Writer, product: Product, partials: View) -> None:
    """Add up the parts of the depth, and apply the epilogue, which may broadcast the product."""
    parts, sizes = partials.sizes[0], product.out.sizes
    source = Stack([parts, *sizes], [stretched(writer, partials, [parts, *sizes])])
    with _each_block(writer, "matmul_finish", sizes, 1, parts) as place:
        total = product.zeros(writer, 1)
        with writer.loop(0, parts, state=total) as part:
            total[0] += source.elements(writer, [[part, *place]])[0]
        product.finish(writer, place, total[0])


def copy_operand(writer: Writer, product: Product, operand: Stack, target: View) -> None:
    with _each_block(writer, "matmul_pack", operand.sizes, 1, 1) as place:
        write(writer, target, place, *product.terms(writer, operand, [place], COLUMNS))
