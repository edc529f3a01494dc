"""Products with many rows and many columns, as a tile kernel."""

from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import BF16, F16, F32
from rudac.ir.transforms.broadcasting import Arithmetic, broadcast
from rudac.lower.rounding import round_up
from rudac.lower.tensor.products.product import Product, Split
from rudac.lower.tensor.products.stacks import COLUMNS, ROWS, Place, Shape, Stack, positions
from rudac.lower.tensor.writer import Expr, Writer, ceil_div
from rudac.targets.capabilities import Capability

#: Every part of a split depth is a multiple of this, and so of every tile's depth.
DEPTH_GRANULE = 128
_MMA_SIZE = 16


def _unwidened(tile: Value) -> Value:
    """A tile of 16-bit floats, if this one was only converted from that."""
    cast = tile.defined_by("cast")
    return cast.args[0] if cast and tile.dtype is F32 and cast.args[0].dtype in (F16, BF16) else tile


class Tiles:
    """A cube takes one tile of the result."""

    def __init__(self, writer: Writer, product: Product) -> None:
        self._writer = writer
        if not writer.machine.is_gpu:
            side, depth = 128, 128
        elif writer.machine.has(Capability.MMA) and product.sum_dtype.bits == 32:
            side, depth = 128, 32 if product.dtype in (F16, BF16) else 16
        else:
            side, depth = 64, 16

        def fitted(most: int, size: Value) -> int:
            if not size.const or size.const >= most:
                return most
            # A depth that is split has to be a multiple of the tile's, and one that fits a tile is never split.
            return round_up(size.const, _MMA_SIZE) if writer.machine.is_gpu else int(size.const)

        self._height, self._width = fitted(side, product.rows), fitted(side, product.columns)
        self._depth = fitted(depth, product.depth)
        self._grid = [ceil_div(writer(product.columns), self._width), ceil_div(writer(product.rows), self._height)]
        self.cubes = writer.product(self._grid)
        self.min_part = 512 if writer.machine.is_gpu else 1024
        self.gpu_cubes = 256

    def launch(self, product: Product, split: Split) -> None:
        writer = self._writer
        shape = self._height, self._width
        with writer.launch("matmul_tiles", product.grid(split, *self._grid)):
            part = product.part(writer, split)
            top, left = writer.cube_pos(1) * self._height, writer.cube_pos(0) * self._width
            sums = [writer(broadcast(writer.builder, constant(0, product.sum_dtype), shape))]
            with writer.loop(part.start, part.stop, self._depth, sums) as step:
                operands = [
                    self._operand(product.left, [*part.batch, top, step], (self._height, self._depth), COLUMNS),
                    self._operand(product.right, [*part.batch, step, left], (self._depth, self._width), ROWS),
                ]
                sums[0] += self._dot(product, operands)
            product.put_tile(writer, part.number, [*part.batch, top, left], sums[0])

    def _operand(self, operand: Stack, corner: Place, shape: Shape, depth_axis: int) -> Value:
        """A tile that holds zeros past the end of the depth."""
        tile = operand.tile(self._writer, corner, shape)
        if operand.is_zero_padded and operand.sizes[depth_axis].const != 1:
            return tile
        emit = Arithmetic(self._writer.builder)
        steps = positions(self._writer, corner[depth_axis], shape, depth_axis)
        return emit("select", emit("lt", steps, operand.sizes[depth_axis]), tile, 0)

    def _dot(self, product: Product, operands: list[Value]) -> Expr:
        """Floats of 16 bits stay as they are, for the matrix units, if both are of one type."""
        writer, dtype = self._writer, product.sum_dtype
        narrow = [_unwidened(tile) for tile in operands]
        if dtype is F32 and {tile.dtype for tile in narrow} in ({F16}, {BF16}):
            operands = narrow
        else:
            operands = [writer(tile).cast(dtype).value for tile in operands]
        attrs = {"tf32": True} if product.tf32 else {}
        return writer(writer.builder.value("dot", operands, Type(dtype, (self._height, self._width)), **attrs))
