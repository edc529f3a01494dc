"""The loop nest of a matrix product: a register block of sums stays in place while the depth streams past.

Here a "column" is a position along the axis of the result that has the lanes, and a "row" is one along the other.
With a dot instruction, each lane of an operand is a word that holds two or four steps of the depth.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from rudac.ir.accessors import Dot
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import U32
from rudac.lower.cpu.code import opaque
from rudac.lower.cpu.loops import Strip, strip_mine, strip_mine_evenly
from rudac.lower.cpu.memory import Index, Number, Point, Ramp, StridedPointer
from rudac.lower.cpu.passes.borrow import is_borrowed
from rudac.lower.cpu.passes.nests import is_shallow
from rudac.lower.cpu.passes.widen import steps_per_word
from rudac.lower.cpu.tile.dots import add_dot_products, add_product, words_across, words_along
from rudac.lower.cpu.tile.emitter import TileEmitter
from rudac.lower.cpu.tile.prefetch import Prefetcher, UpcomingTile
from rudac.lower.mlir.code import Register, select
from rudac.lower.rounding import ceil_div

#: The most rows in a block. Each may need an address register.
_MAX_BLOCK_ROWS = 8
#: A product of up to so many rows, which an edge may cut short, has short blocks, so that it can skip more of them.
_MAX_SHORT_HEIGHT = 16
_SHORT_BLOCK_ROWS = 4
#: The columns of a block of inner products.
_INNER_BLOCK_COLUMNS = 4
#: The lanes in 128 bits.
_GROUP = 4
#: The steps in a trip of inner products. Quantised weights share a scale among so many, and the speed of a shorter
#: loop depends on where its code lies.
_INNER_TRIP = 32
#: The fewest steps along the depth between two rounds of prefetching.
_MIN_PREFETCH_INTERVAL = 16


def emit_product(emitter: TileEmitter, nest: Op, dot: Op, panel: Register, upcoming: list[UpcomingTile]) -> None:
    """Store the result of `nest`, which is `dot` or an element-wise epilogue on it. `panel` is spare scratch memory."""
    if dot.attrs.get("inner_product"):
        _InnerProducts(emitter, nest, dot).emit(upcoming)
    else:
        _OuterProducts(emitter, nest, dot, panel if dot.attrs.get("pack_panel") else None).emit(upcoming)


def _estimate_strips(size: int, longest: int, limit: Number) -> Number:
    """About how many strips start before the limit, and at least one."""
    length = ceil_div(size, ceil_div(size, longest))
    positive = max(limit, 1) if isinstance(limit, int) else select(limit > 0, limit, 1)
    return (positive + (length - 1)) // length


class _Product(ABC):
    def __init__(self, emitter: TileEmitter, nest: Op, dot: Op) -> None:
        self.emitter = emitter
        self.code = emitter.code
        self.width = emitter.width
        self.nest = nest
        self.result = dot.result
        assert dot.result.type.lanes is not None
        self.column_axis = dot.result.type.lanes
        row_axis = 1 - self.column_axis
        # The left operand has the result's axis 0, and the right one its axis 1.
        self.row_operand, self.column_operand = dot.args[row_axis], dot.args[self.column_axis]
        self.rows, self.columns = dot.result.shape[row_axis], dot.result.shape[self.column_axis]
        self.steps_per_word = steps_per_word(dot)
        self.depth = Dot(dot).left.shape[1]
        limits = emitter.limits(dot.result.shape)
        self.row_limit, self.column_limit = limits[row_axis], limits[self.column_axis]
        self.depth_limit = limits[2] if len(limits) > 2 else self.depth
        self.prefetchers: list[Prefetcher] = []
        #: What the loops over blocks carry: how many rounds of prefetching the earlier blocks have made.
        self.rounds_made = [self.code.integer(0)]

    @abstractmethod
    def emit(self, upcoming: list[UpcomingTile]) -> None:
        """Compute and store every block, and prefetch the upcoming tiles on the way."""

    def indices(self, row: Index, column: Index) -> tuple[Index, Index]:
        """In the order of the axes. In an operand, the depth takes the place of the row or column that it lacks."""
        return (row, column) if self.column_axis == 1 else (column, row)

    def depth_strips(self, interval: int, trip: int, sums: list[Register]) -> Iterator[Strip]:
        """The trips along the depth, with a round of prefetching at the start of each interval."""
        for first, _ in strip_mine(self.code, self.depth, interval, self.depth_limit, sums):
            for prefetcher in self.prefetchers:
                prefetcher.emit_round(self.rounds_made[0] + first // interval)
            limit = self.depth_limit - first if isinstance(self.depth_limit, Register) else interval
            for start, steps in strip_mine(self.code, interval, trip, limit, sums, rolled=True):
                yield Strip(first + start, steps)

    def zeros(self, count: int) -> list[Register]:
        """On AVX-512, LLVM may share its zero with an instruction that reaches only 16 registers, and the sums too."""
        dtype = self.result.dtype
        zero = self.code.constant(0, dtype, self.width)
        if self.emitter.cpu.cpu == "x86-64-v4" and self.width == 16 and dtype.itemsize == 4:
            zero = self.code.value(f'llvm.inline_asm "vxorps $0, $0, $0", "=v" : () -> {zero.type}', dtype, self.width)
        return [zero] * count

    def multiply_add(self, factor: Register, vector: Register, sums: Register) -> Register:
        """`factor` is from the row operand, and `vector` from the column operand."""
        if self.steps_per_word == 1:
            return add_product(self.emitter.cpu, factor, vector, sums)
        dtypes = [self.row_operand.dtype, self.column_operand.dtype]
        return add_dot_products(self.emitter.cpu, [factor, vector], dtypes, sums)

    def store(self, point: Point, total: Register) -> None:
        """Apply the epilogue to a vector of the product, and store it."""
        finished = self.emitter.value_at(self.nest.args[0], point, memo={(self.result, point): total})
        self.emitter.storage[self.nest.result].write(point, finished)


class _OuterProducts(_Product):
    """The usual microkernel: each step of the depth adds a broadcast scalar for each row, times vectors of columns.

    A strip of the column operand stays in L1 while the row operand, which needs less bandwidth, passes by.
    """

    def __init__(self, emitter: TileEmitter, nest: Op, dot: Op, panel: Register | None) -> None:
        super().__init__(emitter, nest, dot)
        self.panel = panel
        self.vectors = ceil_div(self.columns, self.width)
        #: The steps in a trip along the depth. With more than one word of them, LLVM spills registers.
        self.trip = emitter.cpu.unroll if self.steps_per_word == 1 else self.steps_per_word
        if self.steps_per_word == 1 and is_shallow(dot) and isinstance(self.depth_limit, int):
            self.trip = self.depth
        self.registers_per_vector = max(1, self.result.dtype.itemsize // 4)

    def _max_block_vectors(self) -> int:
        vectors = self.emitter.cpu.columns // self.registers_per_vector
        # So few rows leave registers for a wider strip, and longer runs of memory stream faster.
        return 2 * vectors if self.panel is None and self.rows <= 2 else vectors

    def _max_block_rows(self, vectors: int) -> int:
        if isinstance(self.row_limit, Register) and self.rows <= _MAX_SHORT_HEIGHT and self.vectors > 1:
            return _SHORT_BLOCK_ROWS
        registers = self.emitter.cpu.rows * self.emitter.cpu.columns
        return min(_MAX_BLOCK_ROWS, registers // (vectors * self.registers_per_vector))

    def _prefetch_interval(self) -> int:
        """The steps between rounds. It divides the depth, and the inner loop's unrolling divides it."""
        for steps in range(_MIN_PREFETCH_INTERVAL * self.steps_per_word, self.depth):
            if self.depth % steps == 0 and steps % self.trip == 0:
                return steps
        return self.depth

    def emit(self, upcoming: list[UpcomingTile]) -> None:
        max_vectors = self._max_block_vectors()
        vector_limit = (self.column_limit + (self.width - 1)) // self.width
        interval = self._prefetch_interval() if upcoming else self.depth
        rounds_per_block = self.depth // interval

        widest_strip = ceil_div(self.vectors, ceil_div(self.vectors, max_vectors))
        blocks_down = _estimate_strips(self.rows, self._max_block_rows(widest_strip), self.row_limit)
        blocks = blocks_down * _estimate_strips(self.vectors, max_vectors, vector_limit)
        self.prefetchers = [Prefetcher(tile, blocks * rounds_per_block) for tile in upcoming]

        code, state = self.code, self.rounds_made
        is_ragged = self.columns % self.width != 0
        packs = self.panel is not None
        for left, vectors in strip_mine_evenly(
            code, self.vectors, max_vectors, vector_limit, state, peel_last=is_ragged
        ):
            columns = [Ramp((left + vector) * self.width) for vector in range(vectors)]
            max_rows = self._max_block_rows(vectors)
            for top, height in strip_mine_evenly(code, self.rows, max_rows, self.row_limit, state, peel_first=packs):
                self._block([top + row for row in range(height)], columns, interval)
                self.rounds_made[0] += rounds_per_block

    def _block(self, rows: list[Number], columns: list[Ramp], interval: int) -> None:
        points = [self._point(row, column) for row in rows for column in columns]
        is_first_block = rows[0] == 0
        if is_borrowed(self.row_operand):
            # If LLVM sees that rows are neighbours, it adds their stride up on every trip.
            rows = [opaque(self.code.integer(row)) for row in rows]
        sums = self.zeros(len(points))
        for steps in self._depth_loop(interval, sums):
            vectors = self._column_vectors(steps, columns, is_first_block)
            for number, row in enumerate(rows):
                factor = self._read(self.row_operand, [self._point(row, step) for step in steps])
                for slot, vector in enumerate(vectors, start=number * len(columns)):
                    sums[slot] = self.multiply_add(factor, vector, sums[slot])
        for point, total in zip(points, sums, strict=True):
            self.store(point, total)

    def _depth_loop(self, interval: int, sums: list[Register]) -> Iterator[list[Number]]:
        """The steps that each instruction takes. The last may have fewer than a word holds."""
        for start, length in self.depth_strips(interval, self.trip, sums):
            for first in range(0, length, self.steps_per_word):
                yield [start + offset for offset in range(first, min(first + self.steps_per_word, length))]

    def _column_vectors(self, steps: list[Number], columns: list[Ramp], is_first_block: bool) -> list[Register]:
        """With a panel, a strip's first block packs the operand there as it goes, and the other blocks read that."""

        def from_operand() -> list[Register]:
            return [
                self._read(self.column_operand, [self._point(step, column) for step in steps]) for column in columns
            ]

        if self.panel is None:
            return from_operand()
        width = self.width
        dtype = self.result.dtype if self.steps_per_word == 1 else U32
        panel = StridedPointer(self.panel, dtype, (len(columns) * width // self.steps_per_word, 1))
        points = [Point((steps[0], Ramp(number * width)), width, width) for number in range(len(columns))]
        if not is_first_block:
            return [panel.read(point) for point in points]
        vectors = from_operand()
        for point, vector in zip(points, vectors, strict=True):
            panel.write(point, vector)
        return vectors

    def _read(self, operand: Value, points: list[Point]) -> Register:
        """The vector at one point, or the words that those at several make."""
        if self.steps_per_word == 1:
            return self.emitter.vector_at(operand, points[0])
        steps = [self.emitter.value_at(operand, point) for point in points]
        return words_across(steps, operand.dtype).broadcast(self.width)

    def _point(self, row: Index, column: Index) -> Point:
        count = self.width
        # A ragged strip is peeled, so only one with a constant start can pass the end.
        if isinstance(column, Ramp) and isinstance(column.start, int):
            count = min(count, self.columns - column.start)
        return Point(self.indices(row, column), count, self.width)


def _add_in_pairs(vectors: list[Register], low: Sequence[int], high: Sequence[int]) -> list[Register]:
    """For each two vectors, the sum of two shuffles of both. An odd one out is paired with itself."""
    padded = [*vectors, vectors[-1]] if len(vectors) % 2 else vectors
    pairs = zip(padded[::2], padded[1::2], strict=True)
    return [first.shuffle(low, second) + first.shuffle(high, second) for first, second in pairs]


def _horizontal_sums(vectors: list[Register]) -> Register:
    """A vector whose first lanes hold the total of each of these.

    Shuffles within a group of four lanes are the cheap ones, so those come first, while there are most vectors.
    """
    width = vectors[0].lanes
    for pattern in (0, width, 1, width + 1), (0, 1, width, width + 1):
        low = [group + lane for group in range(0, width, _GROUP) for lane in pattern]
        vectors = _add_in_pairs(vectors, low, [lane + 2 for lane in low])
    # Each group now holds partial sums of four vectors. Each further round adds even groups to odd ones.
    for _ in range((width // _GROUP).bit_length() - 1):
        lanes = vectors[0].lanes * min(len(vectors), 2)
        even = [group + lane for group in range(0, lanes, 2 * _GROUP) for lane in range(_GROUP)]
        vectors = _add_in_pairs(vectors, even, [lane + _GROUP for lane in even])
    return vectors[0]


class _InnerProducts(_Product):
    """The microkernel of a thin product: both operands give vectors along the depth, which are summed at the end."""

    def emit(self, upcoming: list[UpcomingTile]) -> None:
        # A block has one sum for each lane, so that their totals fit one vector.
        max_rows = self.width // _INNER_BLOCK_COLUMNS
        blocks_across = _estimate_strips(self.columns, _INNER_BLOCK_COLUMNS, self.column_limit)
        blocks = blocks_across * _estimate_strips(self.rows, max_rows, self.row_limit)
        self.prefetchers = [Prefetcher(tile, blocks) for tile in upcoming]
        state = self.rounds_made
        for left, columns in strip_mine(self.code, self.columns, _INNER_BLOCK_COLUMNS, self.column_limit, state):
            for top, height in strip_mine(self.code, self.rows, max_rows, self.row_limit, state):
                self._block([top + row for row in range(height)], left, columns)
                self.rounds_made[0] += 1

    def _block(self, rows: list[Number], left: Number, columns: int) -> None:
        sums = self.zeros(len(rows) * columns)
        for step, count in self._depth_loop(sums):
            factors = [self._read(self.row_operand, self.indices(row, step), count) for row in rows]
            for column in range(columns):
                vector = self._read(self.column_operand, self.indices(step, left + column), count)
                for number, factor in enumerate(factors):
                    slot = number * columns + column
                    sums[slot] = self.multiply_add(factor, vector, sums[slot])
        totals = _horizontal_sums(sums)
        for number, row in enumerate(rows):
            point = Point(self.indices(row, Ramp(left, aligned=False)), columns, _INNER_BLOCK_COLUMNS)
            picks = [number * columns + min(lane, columns - 1) for lane in range(_INNER_BLOCK_COLUMNS)]
            self.store(point, totals.shuffle(picks))

    def _depth_loop(self, sums: list[Register]) -> Iterator[tuple[Ramp, int]]:
        """Each vector along the depth, with its count of elements."""
        width = self.width * self.steps_per_word
        for start, length in self.depth_strips(self.depth, max(width, _INNER_TRIP), sums):
            for offset in range(0, length, width):
                count = min(width, length - offset)
                # A stored row is padded to whole vectors of elements, but not to whole vectors of words.
                yield Ramp(start + offset, aligned=count == width or width == self.width), count

    def _read(self, operand: Value, indices: tuple[Index, Index], count: int) -> Register:
        """A vector along the depth, with zeros past its end."""
        point = Point(indices, count, self.width * self.steps_per_word)
        vector = self.emitter.vector_at(operand, point)
        if count < point.width:
            vector = select(point.mask(self.code), vector, 0)
        return vector if self.steps_per_word == 1 else words_along(vector, operand.dtype)
