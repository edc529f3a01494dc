"""The nest of a matrix product: a block of sums stays in registers while the depth streams past.

One operand gives vectors along the result's lanes, and the other gives a scalar for each row. A strip of the first
stays in the nearest cache while the second, which needs less bandwidth, passes by.
"""

from rudac.ir.core import Op
from rudac.lower.cpu.loops import even_strips, strips
from rudac.lower.cpu.memory import Index, Point, Ramp, Window
from rudac.lower.cpu.sweeps import Sweep, Upcoming
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.mlir import Register, fma
from rudac.lower.passes.loads import is_borrowed

#: Each row of a block may need an address register.
_MAX_ROWS = 8


def _hidden(row: Register) -> Register:
    """If LLVM sees that rows are neighbours, it adds their run-time stride up again on every trip."""
    return row.code.value(f'llvm.inline_asm "", "=r,0" {row} : (i64) -> i64', row.dtype)


class Product:
    """Stores the tile of `keep`, which is `dot` or an element-wise chain on it. `panel` is spare scratch memory."""

    def __init__(self, tiles: Tiles, keep: Op, dot: Op, panel: Register) -> None:
        assert dot.result.type.lanes is not None
        self.tiles, self.keep, self.dot, self.lanes = tiles, keep, dot, dot.result.type.lanes
        self.panel = panel if dot.attrs.get("panel") else None
        self.length, self.depth = dot.result.shape[self.lanes], dot.args[0].shape[1]

    def emit(self, upcoming: list[Upcoming]) -> None:
        code, width, target, result = self.tiles.code, self.tiles.width, self.tiles.target, self.dot.result
        needed = self.tiles.needed or result.shape
        height, across = result.shape[1 - self.lanes], -(-self.length // width)
        registers_each = max(1, result.dtype.itemsize // 4)
        widest, vectors_needed = target.columns // registers_each, (needed[self.lanes] + (width - 1)) // width
        for left, columns in even_strips(code, across, widest, vectors_needed, last_apart=self.length % width > 0):
            ramps = [Ramp((left + column) * width) for column in range(columns)]
            tallest = min(_MAX_ROWS, target.rows * target.columns // (columns * registers_each))
            down = -(-height // tallest)
            for top, rows in even_strips(code, height, tallest, needed[1 - self.lanes], first_apart=bool(self.panel)):
                number, count = left // columns * down + top // rows, -(-across // widest) * down
                sweeps = [Sweep(tile, number, count, max(1, self.depth // target.unroll)) for tile in upcoming]
                self._block([top + row for row in range(rows)], ramps, sweeps)

    def _point(self, row: Index, column: Index) -> Point:
        """Only a strip with a constant start can be ragged."""
        start, width = column.start if isinstance(column, Ramp) else None, self.tiles.width
        count = min(width, self.length - start) if isinstance(start, int) else width
        return Point((row, column) if self.lanes else (column, row), count, width)

    def _strip(self, step: int | Register, ramps: list[Ramp], is_first_block: bool) -> list[Register]:
        """With a panel, a strip's first block copies it there as it goes, and the other blocks read the copy."""
        width = self.tiles.width
        panel = self.panel and Window(self.panel, self.dot.result.dtype, (len(ramps) * width, 1))
        places = [Point((step, Ramp(column * width)), width, width) for column in range(len(ramps))]
        if panel and not is_first_block:
            return [panel.read(place) for place in places]
        vectors = [self.tiles.read(self.dot.args[self.lanes], self._point(step, ramp)) for ramp in ramps]
        if panel:
            for place, vector in zip(places, vectors, strict=True):
                panel.write(place, vector)
        return vectors

    def _block(self, rows: list[int | Register], ramps: list[Ramp], sweeps: list[Sweep]) -> None:
        tiles, result = self.tiles, self.dot.result
        places = [self._point(row, ramp) for row in rows for ramp in ramps]
        is_first = rows[0] == 0
        if is_borrowed(self.dot.args[1 - self.lanes]):
            rows = [_hidden(tiles.code.integer(row)) for row in rows]
        sums = [tiles.code.constant(0, result.dtype, tiles.width)] * len(places)
        for start, steps in strips(tiles.code, self.depth, tiles.target.unroll, self.depth, sums):
            for sweep in sweeps:
                sweep.step(start // tiles.target.unroll)
            for step in (start + offset for offset in range(steps)):
                strip = self._strip(step, ramps, is_first)
                for at, row in enumerate(rows):
                    factor = tiles.read(self.dot.args[1 - self.lanes], self._point(row, step))
                    for slot, vector in enumerate(strip, at * len(ramps)):
                        sums[slot] = fma(factor, vector, sums[slot])
        for place, total in zip(places, sums, strict=True):
            tiles.windows[self.keep.result].write(place, tiles.at(self.keep.args[0], place, {(result, place): total}))
