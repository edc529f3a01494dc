"""Products on Vulkan's cooperative matrices.

Vulkan does not say which unit holds which element of one. So both operands come from shared memory, and the sums go
back there, for the units to read in their own layout.
"""

from rudac.ir.accessors import Dot
from rudac.ir.core import Type, Value
from rudac.ir.dtypes import F32
from rudac.lower.gpu.distribute.copies import Copies
from rudac.lower.gpu.distribute.indices import Index
from rudac.lower.gpu.distribute.products.operands import untransposed
from rudac.lower.gpu.distribute.shared import SharedTile, elements_per_word
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.gpu.narrow import matrix_shape
from rudac.lower.rounding import ceil_div
from rudac.targets.capabilities import MatrixShape
from rudac.targets.machine import Machine


def shape_for(dot: Dot, machine: Machine) -> MatrixShape | None:
    """The instruction for a product, unless that would mostly multiply padding."""
    shape = matrix_shape(machine, dot.left.dtype)
    if shape is None:
        return None
    rows, columns = dot.op.result.shape
    fills_half = 2 * rows >= shape.rows and 2 * columns >= shape.columns and 2 * dot.left.shape[1] >= shape.depth
    return shape if fills_half else None


class _Matrix:
    """A staged tile, with the axes of the operand that it stands for."""

    def __init__(self, shared: SharedTile, is_swapped: bool = False) -> None:
        self._shared = shared
        self._is_swapped = is_swapped
        self.inner_axis = 1 - shared.inner_axis if is_swapped else shared.inner_axis
        self.stride = shared.strides[1 - shared.inner_axis] // elements_per_word(shared.dtype)

    def at(self, row: Index, column: Index) -> list[Value]:
        """The operands that name the part of it that starts there."""
        word = self._shared.word_of((column, row) if self._is_swapped else (row, column))
        return [self._shared.view, word.value]


def _block(down: int, across: int, planes: int) -> tuple[int, int]:
    """How many instructions' results a plane makes at a time. With more, it loads each operand less often."""
    for rows, columns in (2, 2), (2, 1), (1, 2):
        if down % rows == 0 and across % columns == 0 and down * across >= rows * columns * planes:
            return rows, columns
    return 1, 1


def multiply(tiles: Tiles, copies: Copies, dot: Dot, shape: MatrixShape) -> list[Value]:
    """The unit's elements of the result."""
    builder, machine = tiles.builder, tiles.machine
    operands = map(untransposed, (dot.left, dot.right))
    left, right = (_Matrix(copies.stage(tile, must_pack=True), is_swapped) for tile, is_swapped in operands)
    height, width = dot.op.result.shape
    down, across = ceil_div(height, shape.rows), ceil_div(width, shape.columns)
    sums = SharedTile.allocate(builder, machine, Type(F32, (down * shape.rows, across * shape.columns)), inner_axis=1)
    out = _Matrix(sums)

    planes = builder.cube.units // machine.plane_dim
    block_rows, block_columns = _block(down, across, planes)
    blocks = down // block_rows * (across // block_columns)
    plane, _ = divmod(builder.unit, machine.plane_dim)
    with builder.loop(plane.value, blocks, planes) as number:
        row, column = divmod(Index.of(builder, number, high=blocks - 1), across // block_columns)
        row, column = row * (block_rows * shape.rows), column * (block_columns * shape.columns)
        zero = builder.constant_index()
        builder.ir.emit(
            "cooperative_product",
            [*out.at(row, column), *left.at(row, zero), *right.at(zero, column)],
            dtype=shape.dtype,
            shape=(shape.rows, shape.columns, shape.depth),
            counts=(block_rows, block_columns, ceil_div(dot.left.shape[1], shape.depth)),
            strides=(out.stride, left.stride, right.stride),
            inner_axes=(out.inner_axis, left.inner_axis, right.inner_axis),
            write_group=tiles.new_write_group(),
        )

    held = builder.held_elements(builder.cube.product_layout, (height, width))
    if dot.accumulator is None:
        return [sums.read(indices) for indices in held]
    return [builder.apply("add", tiles.element(dot.accumulator, indices), sums.read(indices)) for indices in held]
