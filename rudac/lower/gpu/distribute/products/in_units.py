"""Products as a block of multiply-adds, or of `dp4a`, in each unit."""

import itertools
from collections.abc import Callable
from functools import partial

from rudac.ir.accessors import Dot
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import I32, U32
from rudac.lower.gpu.distribute.builder import GuardedAction
from rudac.lower.gpu.distribute.indices import Index, replace_axis
from rudac.lower.gpu.distribute.layouts import contiguous_axis
from rudac.lower.gpu.distribute.products.operands import untransposed
from rudac.lower.gpu.distribute.shared import SharedTile, has_vector_rows, pack_word
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.rounding import ceil_div

#: The steps of the depth that one `dp4a` takes.
_DP4A_STEP = 4


def _unroll_factor(tiles: Tiles, sums: int) -> int:
    """The steps of the depth in a trip of the loop. Four f32 are as many as one read of shared memory can bring."""
    if sums <= 64 and has_vector_rows(tiles.machine):
        return 4
    return 2 if sums <= 16 else 1


def add_products(tiles: Tiles, dot: Dot, sums: list[Value]) -> None:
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
    builder = tiles.builder
    tile, is_swapped = untransposed(operand)
    fastest = 1 - contiguous_axis(tile) if is_swapped else contiguous_axis(tile)
    shape = tuple(ceil_div(size, _DP4A_STEP) if axis == depth_axis else size for axis, size in enumerate(operand.shape))
    with builder.hoisted(tiles.depths[tile]):
        shared = SharedTile.allocate(builder, tiles.machine, Type(U32, shape), fastest)
        group = tiles.new_write_group()
        with builder.cooperative_loop(shape, fastest) as items:
            writes = []
            for indices, guard in items:
                first = indices[depth_axis] * _DP4A_STEP
                places = [replace_axis(indices, depth_axis, first + step) for step in range(_DP4A_STEP)]
                word = pack_word(builder, [tiles.element_or_zero(operand, place) for place in places])
                writes.append(GuardedAction(guard, partial(shared.write, indices, [word], group)))
            builder.guarded(writes)
    return shared


def add_byte_products(tiles: Tiles, dot: Dot, sums: list[Value]) -> None:
    """Like `add_products`, with a word of each operand for each step."""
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
