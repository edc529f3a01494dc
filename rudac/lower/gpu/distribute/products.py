"""Products: on the matrix units, or as a block of multiply-adds or of `dp4a` in each unit."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rudac.ir.accessors import Dot
from rudac.ir.core import Block, Type, Value, constant
from rudac.ir.dtypes import F32, I8, I32, U8, U32
from rudac.lower.gpu.distribute.builder import GuardedAction
from rudac.lower.gpu.distribute.copies import Copies
from rudac.lower.gpu.distribute.cube import uses_mma
from rudac.lower.gpu.distribute.indices import Index, replace_axis
from rudac.lower.gpu.distribute.layouts import MMA_DEPTH, PLANE_BITS, Axis, contiguous_axis
from rudac.lower.gpu.distribute.shared import SharedTile, has_vector_rows, to_words
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.rounding import ceil_div
from rudac.targets.capabilities import Capability

#: The steps of the depth that one `mma` takes.
_MMA_STEP = 16
#: A fragment is a matrix of this size, with one word of it in each lane of a plane.
_FRAGMENT = 8
#: The steps of the depth that one `dp4a` takes.
_DP4A_STEP = 4


class Untransposed(NamedTuple):
    tile: Value
    is_swapped: bool


def untransposed(tile: Value) -> Untransposed:
    """The tile under any transposes, and whether they swap its axes."""
    is_swapped = False
    while (transpose := tile.defined_by("transpose")) and len(tile.shape) == 2:
        tile = transpose.args[0]
        is_swapped = not is_swapped
    return Untransposed(tile, is_swapped)


def reused_operands(body: Block) -> set[Value]:
    """The loaded tiles that a product reads, and something else too. All can read the one copy in shared memory."""
    multiplied: set[Value] = set()
    otherwise_used: set[Value] = set()
    for op in body.walk():
        if op.name != "transpose":
            # Only the first two operands count, which leaves out a product's accumulator and the tile of a store.
            tiles = {untransposed(arg).tile for arg in op.args[:2]}
            (multiplied if op.name == "dot" else otherwise_used).update(tiles)
    return {tile for tile in multiplied & otherwise_used if tile.defined_by("load")}


def lower_dot(tiles: Tiles, copies: Copies, dot: Dot, stage_operands: bool) -> None:
    """Unless it may stage them in shared memory, multiply-adds read loaded operands from their tensors."""
    result, layout = dot.op.result, tiles.builder.cube.product_layout
    accumulator = dot.accumulator or constant(0, result.dtype)
    if stage_operands and uses_mma(dot, tiles.machine):
        sums = _MatrixUnits(tiles, copies, dot).multiply(accumulator)
    else:
        sums = [tiles.element(accumulator, indices) for indices in tiles.builder.held_elements(layout, result.shape)]
        if stage_operands and tiles.machine.has(Capability.DP4A) and dot.left.dtype in (I8, U8) and result.dtype is I32:
            _add_byte_products(tiles, dot, sums)
        else:
            for operand in (dot.left, dot.right):
                if stage_operands or any(tiles.layouts[operand]):
                    copies.stage(untransposed(operand).tile)
            _multiply_add(tiles, dot, sums)
    tiles.define_in_registers(result, layout, sums)


def _unroll_factor(tiles: Tiles, sums: int) -> int:
    """The steps of the depth in a trip of the loop. Four f32 are as many as one read of shared memory can bring."""
    if sums <= 64 and has_vector_rows(tiles.machine):
        return 4
    return 2 if sums <= 16 else 1


def _multiply_add(tiles: Tiles, dot: Dot, sums: list[Value]) -> None:
    """Each step of the depth adds the outer product of the unit's rows and columns to `sums`, in place."""
    builder, apply, dtype = tiles.builder, tiles.builder.apply, dot.op.result.dtype
    height, depth = dot.left.shape
    rows = builder.held_indices(builder.cube.rows, height)
    columns = builder.held_indices(builder.cube.columns, dot.right.shape[1])

    def add_steps(first: Index, count: int) -> None:
        for step in (first + offset for offset in range(count)):
            lefts = [apply("cast", tiles.element(dot.left, (row, step)), dtype=dtype) for row in rows]
            rights = [apply("cast", tiles.element(dot.right, (step, column)), dtype=dtype) for column in columns]
            for slot, (left, right) in enumerate(itertools.product(lefts, rights)):
                if dtype.is_float:
                    sums[slot] = apply("fma", left, right, sums[slot])
                else:
                    sums[slot] = apply("add", apply("mul", left, right), sums[slot])

    _along_depth(tiles, depth, sums, add_steps)


def _along_depth(tiles: Tiles, depth: int, sums: list[Value], add_steps: Callable[[Index, int], None]) -> None:
    """The loop that carries `sums`. `add_steps` takes the first step of a trip, and how many it has."""
    builder = tiles.builder
    unroll = _unroll_factor(tiles, len(sums))
    remainder = depth % unroll
    looped = depth - remainder
    if looped:
        with builder.loop(constant(0), looped, unroll, sums) as index:
            add_steps(Index.of(builder, index, high=looped - unroll, multiple=unroll), unroll)
    add_steps(builder.constant_index(looped), remainder)


def _stage_words(tiles: Tiles, operand: Value, depth_axis: int) -> SharedTile:
    """A tile of bytes in shared memory, with four steps of the depth in each word, and zeros after the last."""
    builder, apply = tiles.builder, tiles.builder.apply
    tile, is_swapped = untransposed(operand)
    fastest = 1 - contiguous_axis(tile) if is_swapped else contiguous_axis(tile)
    shape = tuple(ceil_div(size, _DP4A_STEP) if axis == depth_axis else size for axis, size in enumerate(operand.shape))
    with builder.hoisted(tiles.depths[tile]):
        shared = SharedTile.allocate(builder, tiles.machine, Type(U32, shape), fastest)
        group = tiles.new_write_group()
        with builder.cooperative_loop(shape, fastest) as items:
            writes = []
            for indices, guard in items:
                word = constant(0, U32)
                for step in range(_DP4A_STEP):
                    position = replace_axis(indices, depth_axis, indices[depth_axis] * _DP4A_STEP + step)
                    (byte,) = to_words(builder, tiles.element_or_zero(operand, position))
                    word = apply("or", word, apply("shl", byte, 8 * step))
                writes.append(GuardedAction(guard, partial(shared.write, indices, [word], group)))
            builder.guarded(writes)
    return shared


def _add_byte_products(tiles: Tiles, dot: Dot, sums: list[Value]) -> None:
    """Like `_multiply_add`, with a word of each operand for each step."""
    builder = tiles.builder
    left_words, right_words = _stage_words(tiles, dot.left, depth_axis=1), _stage_words(tiles, dot.right, depth_axis=0)
    rows = builder.held_indices(builder.cube.rows, dot.left.shape[0])
    columns = builder.held_indices(builder.cube.columns, dot.right.shape[1])

    def add_steps(first: Index, count: int) -> None:
        for step in (first + offset for offset in range(count)):
            lefts = [left_words.read((row, step)) for row in rows]
            rights = [right_words.read((step, column)) for column in columns]
            for slot, words in enumerate(itertools.product(lefts, rights)):
                sums[slot] = builder.ir.value("dp4a", [*words, sums[slot]], Type(I32), dtype=dot.left.dtype.name)

    _along_depth(tiles, left_words.extents[1], sums, add_steps)


class _MatrixUnits:
    """A product as `mma` instructions. Each takes two of a unit's rows, and a run of two of its columns.

    Here a `row` or a `column` counts the unit's own, from 0. `depth` is the first of an instruction's 16 steps.
    """

    def __init__(self, tiles: Tiles, copies: Copies, dot: Dot) -> None:
        self._tiles = tiles
        self._builder = tiles.builder
        self._cube = tiles.builder.cube
        self._copies = copies
        self._dot = dot

    def multiply(self, accumulator: Value) -> list[Value]:
        """The unit's elements of the result."""
        dot, cube = self._dot, self._cube
        height = len(cube.rows.slots(dot.left.shape[0]))
        width = len(cube.columns.slots(dot.right.shape[1]))
        held = self._builder.held_elements(cube.product_layout, dot.op.result.shape)
        indices = dict(zip(itertools.product(range(height), range(width)), held, strict=True))
        sums: dict[tuple[int, int], Value] = {}

        def sum_so_far(slot: tuple[int, int]) -> Value:
            if slot in sums:
                return sums[slot]
            # With an odd number of rows or columns, an instruction reaches past the last.
            return self._tiles.element(accumulator, indices[slot]) if slot in indices else constant(0, F32)

        for depth in range(0, dot.left.shape[1], _MMA_STEP):
            lefts = {row: self._left_fragments(row, depth) for row in range(0, height, 2)}
            for column in range(0, width, 2):
                # One load brings the fragments of two instructions.
                if column % 4 == 0:
                    rights = self._right_fragments(column, depth)
                right = rights[:2] if column % 4 == 0 else rights[2:]
                for row, left in lefts.items():
                    slots = list(itertools.product((row, row + 1), (column, column + 1)))
                    operands = [*left, *right, *map(sum_so_far, slots)]
                    mma = self._builder.ir.emit("mma", operands, [Type(F32)] * 4, dtype=dot.left.dtype.name)
                    sums.update(zip(slots, mma.results, strict=True))
        return [sums[slot] for slot in indices]

    def _left_fragments(self, row: int, depth: int) -> list[Value]:
        """Four fragments, down before across. They are in registers already if the operand has the right layout."""
        tile, rows = self._dot.left, self._cube.rows
        layout = self._tiles.layouts[tile]
        if not any(layout) or layout[0] not in (None, rows) or layout[1] not in (None, MMA_DEPTH):
            return self._load_fragments(tile, outer_axis=0, axis=rows, period=row, depth=depth)
        top = self._builder.first_index(rows) + row * rows.period
        left = self._builder.first_index(MMA_DEPTH) + depth
        corners = [(top + down, left + across) for across in (0, _FRAGMENT) for down in (0, rows.period)]
        return [self._tiles.packed_pair(tile, corner, axis=1) for corner in corners]

    def _right_fragments(self, column: int, depth: int) -> list[Value]:
        """Four fragments: two along the depth for this run of columns, and two for the next."""
        columns = self._cube.columns
        return self._load_fragments(self._dot.right, outer_axis=1, axis=columns, period=column // 2, depth=depth)

    def _load_fragments(self, operand: Value, outer_axis: int, axis: Axis, period: int, depth: int) -> list[Value]:
        """One `ldmatrix`: the plane's part of this period and the next of the outer axis, which is not the depth.

        Each lane points at one row of a fragment. Its bits 0 to 2 pick the row, and its bits 3 and 4 the fragment.
        """
        builder = self._builder
        outer_bit, depth_bit = (3, 4) if outer_axis == 0 else (4, 3)
        tile, is_swapped = untransposed(operand)
        shared = self._copies.stage(tile)
        if is_swapped:
            outer_axis = 1 - outer_axis
        plane_bits = [bit for bit in axis.bits if bit >= PLANE_BITS]
        fragment = builder.bit_field([*plane_bits, outer_bit]) + period * axis.period // _FRAGMENT
        outer_start = fragment.clamped(shared.extents[outer_axis] // _FRAGMENT) * _FRAGMENT
        depth_start = builder.bit_field([depth_bit]) * _FRAGMENT + depth
        indices = [outer_start, depth_start] if outer_axis == 0 else [depth_start, outer_start]
        indices[1 - shared.inner_axis] += builder.bit_field([0, 1, 2])
        operands = [shared.view, shared.word_of(tuple(indices)).value]
        transposed = shared.inner_axis == outer_axis
        return builder.ir.emit("ldmatrix", operands, [Type(U32)] * 4, transposed=transposed).results
