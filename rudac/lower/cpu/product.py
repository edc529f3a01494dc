"""The nest of a matrix product: a block of sums stays in registers while the depth streams past.

One operand gives vectors along the result's lanes, and the other gives a scalar for each row. A strip of the first
stays in the nearest cache while the second, which needs less bandwidth, passes by. In a `thin` product both give
vectors along the depth, and each register is added up at the end.
"""

from collections.abc import Iterator

from rudac.ir.core import Op
from rudac.ir.dtypes import DType
from rudac.lower.cpu.loops import Number, even_strips, strips
from rudac.lower.cpu.memory import Index, Point, Ramp, Window
from rudac.lower.cpu.passes.loads import is_borrowed
from rudac.lower.cpu.sweeps import Sweep, Upcoming
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.mlir.text import Register, fma, select

#: Each row of a block may need an address register.
_MAX_ROWS = 8
#: The rows of a block where few may be needed, and the columns of a thin product's block.
_FEW = 4
#: The fewest steps along the depth between two pauses for prefetching.
_STRETCH = 16


def _hidden(row: Register) -> Register:
    """If LLVM sees that rows are neighbours, it adds their run-time stride up again on every trip."""
    return row.code.value(f'llvm.inline_asm "", "=r,0" {row} : (i64) -> i64', row.dtype)


def _zeros(tiles: Tiles, dtype: DType, count: int) -> list[Register]:
    """On AVX-512, LLVM may share its zero with an instruction that reaches only 16 registers, and the sums too."""
    zero = tiles.code.constant(0, dtype, tiles.width)
    if tiles.target.cpu == "x86-64-v4" and tiles.width == 16 and dtype.itemsize == 4:
        zero = tiles.code.value(f'llvm.inline_asm "vxorps $0, $0, $0", "=v" : () -> {zero.type}', dtype, tiles.width)
    return [zero] * count


def _count(size: int, longest: int, needed: Number) -> Number:
    """About how many strips start before `needed`, and at least one."""
    length = -(-size // -(-size // longest))
    return ((max(needed, 1) if isinstance(needed, int) else select(needed > 0, needed, 1)) + (length - 1)) // length


def _totals(sums: list[Register]) -> Register:
    """A vector whose first lanes hold the total of each register."""
    for _ in range(sums[0].lanes.bit_length() - 1):
        span = sums[0].lanes * min(len(sums), 2)
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [a.shuffle(range(0, span, 2), b) + a.shuffle(range(1, span, 2), b) for a, b in pairs]
    return sums[0]


class Product:
    """Stores the tile of `keep`, which is `dot` or an element-wise chain on it. `panel` is spare scratch memory."""

    def __init__(self, tiles: Tiles, keep: Op, dot: Op, panel: Register) -> None:
        assert dot.result.type.lanes is not None
        self.tiles, self.keep, self.dot, self.lanes = tiles, keep, dot, dot.result.type.lanes
        self.panel = panel if dot.attrs.get("panel") else None
        self.length, self.height = dot.result.shape[self.lanes], dot.result.shape[1 - self.lanes]
        self.depth, needed = dot.args[0].shape[1], tiles.needed or dot.result.shape
        self.length_needed, self.height_needed = needed[self.lanes], needed[1 - self.lanes]
        self.sweeps: list[Sweep] = []
        #: How many pauses the blocks before this one have made.
        self.pauses = [tiles.code.integer(0)]

    def emit(self, upcoming: list[Upcoming]) -> None:
        (self._thin if self.dot.attrs.get("thin") else self._broad)(upcoming)

    def _pause(self, number: Number) -> None:
        for sweep in self.sweeps:
            sweep.pause(self.pauses[0] + number)

    def _finish(self, place: Point, total: Register) -> None:
        finished = self.tiles.at(self.keep.args[0], place, {(self.dot.result, place): total})
        self.tiles.windows[self.keep.result].write(place, finished)

    def _ordered(self, row: Index, column: Index) -> tuple[Index, Index]:
        return (row, column) if self.lanes else (column, row)

    # Vectors along the result

    def _broad(self, upcoming: list[Upcoming]) -> None:
        code, width, target = self.tiles.code, self.tiles.width, self.tiles.target
        across, registers_each = -(-self.length // width), max(1, self.dot.result.dtype.itemsize // 4)
        widest, vectors_needed = target.columns // registers_each, (self.length_needed + (width - 1)) // width
        if not self.panel and self.height <= 2:
            # So few rows leave registers for a wider strip, and longer runs of memory stream faster.
            widest *= 2
        is_short = isinstance(self.height_needed, Register) and self.height <= _FEW * _FEW and across > 1

        def tallest(columns: int) -> int:
            return _FEW if is_short else min(_MAX_ROWS, target.rows * target.columns // (columns * registers_each))

        fitting = (steps for steps in range(_STRETCH, self.depth) if self.depth % steps == steps % target.unroll == 0)
        stretch = next(fitting, self.depth) if upcoming else self.depth
        down = _count(self.height, tallest(-(-across // -(-across // widest))), self.height_needed)
        blocks = down * _count(across, widest, vectors_needed)
        self.sweeps = [Sweep(tile, blocks * (self.depth // stretch)) for tile in upcoming]
        is_ragged, packs = self.length % width > 0, bool(self.panel)
        for left, columns in even_strips(code, across, widest, vectors_needed, self.pauses, last_apart=is_ragged):
            ramps = [Ramp((left + column) * width) for column in range(columns)]
            for top, rows in even_strips(code, self.height, tallest(columns), self.height_needed, self.pauses, packs):
                self._block([top + row for row in range(rows)], ramps, stretch)
                self.pauses[0] += self.depth // stretch

    def _point(self, row: Index, column: Index) -> Point:
        """Only a strip with a constant start can be ragged."""
        start, width = column.start if isinstance(column, Ramp) else None, self.tiles.width
        count = min(width, self.length - start) if isinstance(start, int) else width
        return Point(self._ordered(row, column), count, width)

    def _strip(self, step: Number, ramps: list[Ramp], is_first_block: bool) -> list[Register]:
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

    def _steps(self, stretch: int, sums: list[Register]) -> Iterator[Number]:
        code = self.tiles.code
        for first, _ in strips(code, self.depth, stretch, self.depth, sums):
            self._pause(first // stretch)
            for start, steps in strips(code, stretch, self.tiles.target.unroll, stretch, sums, rolled=True):
                yield from (first + start + offset for offset in range(steps))

    def _block(self, rows: list[Number], ramps: list[Ramp], stretch: int) -> None:
        tiles, scalars = self.tiles, self.dot.args[1 - self.lanes]
        places, is_first = [self._point(row, ramp) for row in rows for ramp in ramps], rows[0] == 0
        if is_borrowed(scalars):
            rows = [_hidden(tiles.code.integer(row)) for row in rows]
        sums = _zeros(tiles, self.dot.result.dtype, len(places))
        for step in self._steps(stretch, sums):
            strip = self._strip(step, ramps, is_first)
            for at, row in enumerate(rows):
                factor = tiles.read(scalars, self._point(row, step))
                for slot, vector in enumerate(strip, at * len(ramps)):
                    sums[slot] = fma(factor, vector, sums[slot])
        for place, total in zip(places, sums, strict=True):
            self._finish(place, total)

    # Vectors along the depth

    def _thin(self, upcoming: list[Upcoming]) -> None:
        code, tallest = self.tiles.code, self.tiles.width // _FEW
        blocks = _count(self.length, _FEW, self.length_needed) * _count(self.height, tallest, self.height_needed)
        self.sweeps = [Sweep(tile, blocks) for tile in upcoming]
        for left, columns in strips(code, self.length, _FEW, self.length_needed, self.pauses):
            for top, rows in strips(code, self.height, tallest, self.height_needed, self.pauses):
                self._pause(0)
                self._thin_block([top + row for row in range(rows)], left, columns)
                self.pauses[0] += 1

    def _thin_block(self, rows: list[Number], left: Number, columns: int) -> None:
        tiles, code, width = self.tiles, self.tiles.code, self.tiles.width
        sums = _zeros(tiles, self.dot.result.dtype, len(rows) * columns)

        def read(side: int, row: Index, column: Index, count: int) -> Register:
            point = Point(self._ordered(row, column), count, width)
            vector = tiles.read(self.dot.args[side], point)
            return vector if count == width else select(point.mask(code), vector, 0)

        for start, count in strips(code, self.depth, width, self.depth, sums, rolled=True):
            factors = [read(1 - self.lanes, row, Ramp(start), count) for row in rows]
            for column in range(columns):
                vector = read(self.lanes, Ramp(start), left + column, count)
                for at, factor in enumerate(factors):
                    sums[at * columns + column] = fma(factor, vector, sums[at * columns + column])
        totals = _totals(sums)
        for at, row in enumerate(rows):
            place = Point(self._ordered(row, Ramp(left, aligned=False)), columns, _FEW)
            self._finish(place, totals.shuffle([at * columns + min(lane, columns - 1) for lane in range(_FEW)]))
