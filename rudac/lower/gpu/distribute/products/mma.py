"""Products on CUDA's tensor cores.

An instruction takes 8 words of the depth, whether they hold 32 bytes, 16 floats of 16 bits, or 8 of tf32. A fragment is
8 lines of 4 words, with one word in each lane of a plane. A line is a row on the left, and a column on the right.
"""

import itertools

from rudac.ir.accessors import Dot
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import F32, U32
from rudac.lower.gpu.distribute.copies import Copies
from rudac.lower.gpu.distribute.cube import is_half
from rudac.lower.gpu.distribute.indices import Index
from rudac.lower.gpu.distribute.layouts import MMA_DEPTH, PLANE_BITS, Axis
from rudac.lower.gpu.distribute.products.operands import narrow_sources, untransposed
from rudac.lower.gpu.distribute.shared import SharedTile, elements_per_word, pack_pair, pack_word
from rudac.lower.gpu.distribute.tiles import Tiles

_FRAGMENT_LINES, _FRAGMENT_WORDS = 8, 4
#: The bits of a lane's number that pick its line of a fragment.
_LINE_BITS = (2, 3, 4)


def _plane_bits(axis: Axis) -> list[int]:
    return [bit for bit in axis.bits if bit >= PLANE_BITS]


class MmaProduct:
    """A product as `mma` instructions. Each takes two of a unit's rows, and a run of two of its columns.

    Here a `row` or a `column` counts the unit's own, from 0. `depth` is the first of an instruction's steps.
    """

    def __init__(self, tiles: Tiles, copies: Copies, dot: Dot) -> None:
        self._tiles = tiles
        self._builder = tiles.builder
        self._cube = tiles.builder.cube
        self._copies = copies
        self._dot = dot
        self._per_word = elements_per_word(dot.left.dtype)
        self._step = 2 * _FRAGMENT_WORDS * self._per_word
        rows, depth = layout = tiles.layouts[dot.left]
        self._is_left_held = any(layout) and rows in (None, self._cube.rows) and depth in (None, MMA_DEPTH)
        self._usual_depth = Axis(self._per_word, MMA_DEPTH.bits)
        #: Which steps a lane multiplies. Any will do if both operands agree, so one in registers can stay there.
        self._depth = MMA_DEPTH if self._is_left_held else self._usual_depth

    def multiply(self, accumulator: Value) -> list[Value]:
        """The unit's elements of the result."""
        dot, cube, result = self._dot, self._cube, self._dot.op.result
        height = len(cube.rows.slots(dot.left.shape[0]))
        width = len(cube.columns.slots(dot.right.shape[1]))
        held = self._builder.held_elements(cube.product_layout, result.shape)
        indices = dict(zip(itertools.product(range(height), range(width)), held, strict=True))
        sums: dict[tuple[int, int], Value] = {}

        def sum_so_far(slot: tuple[int, int]) -> Value:
            if slot in sums:
                return sums[slot]
            # With an odd number of rows or columns, an instruction reaches past the last.
            return self._tiles.element(accumulator, indices[slot]) if slot in indices else constant(0, result.dtype)

        types = {"dtype": "tf32" if dot.left.dtype is F32 else dot.left.dtype.name}
        if dot.right.dtype is not dot.left.dtype:
            types["right_dtype"] = dot.right.dtype.name
        for depth in range(0, dot.left.shape[1], self._step):
            lefts = {row: self._left_fragments(row, depth) for row in range(0, height, 2)}
            for column in range(0, width, 2):
                # One load brings the fragments of two instructions.
                if column % 4 == 0:
                    rights = self._right_fragments(column, depth)
                right = rights[:2] if column % 4 == 0 else rights[2:]
                for row, left in lefts.items():
                    slots = list(itertools.product((row, row + 1), (column, column + 1)))
                    operands = [*left, *right, *map(sum_so_far, slots)]
                    mma = self._builder.ir.emit("mma", operands, [Type(result.dtype)] * 4, **types)
                    sums.update(zip(slots, mma.results, strict=True))
        return [sums[slot] for slot in indices]

    def _left_fragments(self, row: int, depth: int) -> list[Value]:
        """Four fragments, down before across."""
        left, rows = self._dot.left, self._cube.rows
        if not self._is_left_held and (shared := self._stage(left, outer_axis=0)):
            return self._load_fragments(left, shared, outer_axis=0, axis=rows, period=row, depth=depth)
        top = self._builder.first_index(rows) + row * rows.period
        return [self._word(left, 0, top + down, depth, half) for half in (0, 1) for down in (0, rows.period)]

    def _right_fragments(self, column: int, depth: int) -> list[Value]:
        """Four fragments: two along the depth for this run of columns, and two for the next."""
        right, columns, period = self._dot.right, self._cube.columns, column // 2
        if shared := self._stage(right, outer_axis=1):
            return self._load_fragments(right, shared, outer_axis=1, axis=columns, period=period, depth=depth)
        first = self._builder.bit_field([*_LINE_BITS, *_plane_bits(columns)]) + period * columns.period
        return [self._word(right, 1, first + across, depth, half) for across in (0, columns.period) for half in (0, 1)]

    def _stage(self, operand: Value, outer_axis: int) -> SharedTile | None:
        """Put an operand or its sources in shared memory. Returns its copy there, if `ldmatrix` can read that."""
        tile, is_swapped = untransposed(operand)
        if is_half(tile):
            return self._copies.stage(tile, must_pack=True)
        sources = narrow_sources(tile)
        shared, *_ = [self._copies.stage(source) for source in sources]
        lines, steps = operand.shape[outer_axis], operand.shape[1 - outer_axis]
        # Only elements of 16 bits can be transposed on the way, and only those are padded.
        is_loadable = (
            sources == [tile]
            and self._depth == self._usual_depth
            and shared.packed == (self._per_word > 1)
            and shared.inner_axis == (outer_axis if is_swapped else 1 - outer_axis)
            and lines % _FRAGMENT_LINES == 0
            and steps % self._step == 0
        )
        return shared if is_loadable else None

    def _word(self, operand: Value, outer_axis: int, line: Index, depth: int, half: int) -> Value:
        """The unit's word of a fragment, an element at a time. `half` says which of an instruction's two that is."""
        builder = self._builder
        slots = self._depth.slots(self._step)[half * self._per_word : (half + 1) * self._per_word]
        steps = [builder.first_index(self._depth) + depth + slot for slot in slots]
        elements = [
            self._tiles.element_or_zero(operand, (step, line) if outer_axis else (line, step)) for step in steps
        ]
        return pack_pair(builder, self._tiles.machine, *elements) if is_half(operand) else pack_word(builder, elements)

    def _load_fragments(
        self, operand: Value, shared: SharedTile, outer_axis: int, axis: Axis, period: int, depth: int
    ) -> list[Value]:
        """One `ldmatrix`: the plane's part of this period and the next of the outer axis, which is not the depth.

        Each lane points at one row of a fragment. Its bits 0 to 2 pick the row, and its bits 3 and 4 the fragment.
        """
        builder = self._builder
        outer_bit, depth_bit = (3, 4) if outer_axis == 0 else (4, 3)
        if untransposed(operand).is_swapped:
            outer_axis = 1 - outer_axis
        fragment = builder.bit_field([*_plane_bits(axis), outer_bit]) + period * axis.period // _FRAGMENT_LINES
        outer_start = fragment.clamped(shared.extents[outer_axis] // _FRAGMENT_LINES) * _FRAGMENT_LINES
        depth_start = builder.bit_field([depth_bit]) * (self._step // 2) + depth
        indices = [outer_start, depth_start] if outer_axis == 0 else [depth_start, outer_start]
        indices[1 - shared.inner_axis] += builder.bit_field([0, 1, 2])
        operands = [shared.view, shared.word_of(tuple(indices)).value]
        transposed = shared.inner_axis == outer_axis
        return builder.ir.emit("ldmatrix", operands, [Type(U32)] * 4, transposed=transposed).results
