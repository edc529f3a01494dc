"""Narrows a long row down before its first few elements are picked.

The row is cut into blocks. The first `wanted` elements all lie in the `wanted` blocks whose best elements come first.
"""

import math
from typing import TypeVar

from rudac.dsl.builtins.arrays import arange, empty
from rudac.dsl.builtins.higher_order import elementwise
from rudac.dsl.builtins.maths import cdiv, where
from rudac.dsl.builtins.sorting.rows import as_rows, kernel, least_words
from rudac.dsl.builtins.sorting.words import LAST_WORD, POSITION_MASK, key_of, word_of
from rudac.dsl.builtins.variables import CUBE_POS_X, CUBE_POS_Y, ON_GPU
from rudac.dsl.declare.annotations import Comptime, Dynamic, Mut, Tensor
from rudac.dsl.declare.definitions import func

T = TypeVar("T")

#: A block's size is a multiple of this.
_STEP = 4
#: A cube copies so many blocks on a CPU.
_BLOCKS_PER_CUBE = 64


@func
def is_worth_narrowing(length: int, wanted: int) -> bool:
    return length > 128 and 0 < wanted <= length // _STEP**2


@kernel
def copy_blocks(
    x: Tensor[T], chosen: Tensor[int], out: Mut[Tensor[int]], blocks_per_cube: int, descending: Comptime[bool]
) -> None:
    """After the chosen blocks comes the one that the end of the row cuts short."""
    first, row = CUBE_POS_X * blocks_per_cube, CUBE_POS_Y
    _, count, size = out.shape
    for number in range(first, min(first + blocks_per_cube, count)):
        block = chosen[row, number] & POSITION_MASK if number < count - 1 else x.shape[1] // size
        for at in range(0, size, _STEP):
            start = block * size + at
            positions = start + arange(_STEP)
            words = word_of(key_of(x[row].load(start, _STEP), descending), positions)
            out[row, number].store(at, where(positions < x.shape[1], words, LAST_WORD))


@func
def candidates(x: Dynamic, wanted: int, descending: Dynamic) -> Dynamic:
    """Words among which are those of the first `wanted` elements. The blocks' size balances the two sorts."""
    rows, length = as_rows(x), x.shape[-1]
    size = max(1, int(math.sqrt(length // wanted)) // _STEP) * _STEP
    blocks = rows[:, : length // size * size].reshape(len(rows), length // size, size)
    best = elementwise(key_of, blocks, descending).min(-1)
    chosen = least_words(elementwise(word_of, best, arange(length // size)), wanted)
    words, blocks_per_cube = empty((len(rows), wanted + 1, size), int, clear=False), 1 if ON_GPU else _BLOCKS_PER_CUBE
    copy_blocks(rows, chosen, words, blocks_per_cube, descending, cubes=(cdiv(wanted + 1, blocks_per_cube), len(rows)))
    return words.reshape(*x.shape[:-1], (wanted + 1) * size)
