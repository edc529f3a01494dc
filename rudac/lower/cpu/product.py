"""The nest of a matrix product: a block of sums stays in registers while the depth streams past."""

from rudac.ir.core import Op
from rudac.lower.cpu.loops import even_strips, strips
from rudac.lower.cpu.memory import Index, Point, Ramp
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.mlir import fma

_DEPTH_UNROLL = 4
#: Each row of a block may need an address register.
_MAX_ROWS = 8


def keep_product(tiles: Tiles, keep: Op, dot: Op) -> None:
    """Store `keep`'s tile, which is `dot` or an element-wise chain on it.

    One operand gives vectors along the result's lanes, and the other gives a scalar for each row. A strip of the first
    stays in the nearest cache while the second, which needs less bandwidth, passes by.
    """
    code, width, target, result = tiles.code, tiles.width, tiles.target, dot.result
    lanes, depth = result.type.lanes, dot.args[0].shape[1]
    assert lanes is not None
    vectors, scalars = dot.args[lanes], dot.args[1 - lanes]
    length, registers_each = result.shape[lanes], max(1, result.dtype.itemsize // 4)

    def point(row: Index, column: Index) -> Point:
        start = column.start if isinstance(column, Ramp) else None
        count = min(width, length - start) if isinstance(start, int) else width
        return Point((row, column) if lanes else (column, row), count, width)

    widest = max(1, target.columns // registers_each)
    for first, columns in even_strips(code, -(-length // width), widest, peel=length % width > 0):
        ramps = [Ramp((first + column) * width) for column in range(columns)]
        most = min(_MAX_ROWS, target.rows * target.columns // (columns * registers_each))
        for top, height in even_strips(code, result.shape[1 - lanes], most):
            rows = [top + row for row in range(height)]
            sums = [code.constant(0, result.dtype, width)] * (height * columns)
            for start, steps in strips(code, depth, _DEPTH_UNROLL, sums):
                for step in (start + offset for offset in range(steps)):
                    strip = [tiles.at(vectors, point(step, ramp)) for ramp in ramps]
                    for at, row in enumerate(rows):
                        factor = tiles.at(scalars, point(row, step)).spread(width)
                        for slot, vector in enumerate(strip, at * columns):
                            sums[slot] = fma(factor, vector, sums[slot])
            for at, total in enumerate(sums):
                where = point(rows[at // columns], ramps[at % columns])
                tiles.windows[keep.result].write(where, tiles.at(keep.args[0], where, {(result, where): total}))
