"""A merge sort of a program's rows of words, of any length. Of each sorted run it keeps only as many as are wanted."""

import math
from functools import partial

from rudac.dsl.builtins.arrays import empty
from rudac.dsl.builtins.maths import cdiv
from rudac.dsl.builtins.sorting.words import LAST_WORD
from rudac.dsl.builtins.variables import ABSOLUTE_POS, CUBE_POS, ON_GPU
from rudac.dsl.declare.annotations import Comptime, Dynamic, Mut, Tensor
from rudac.dsl.declare.definitions import Decorated, func
from rudac.dsl.values import tiles
from rudac.ir.core import Value

#: The first runs have so many words.
_RUN = 64
#: They are stored in multiples of this, since a store of part of a vector is slow.
_VECTOR = 8
#: A cube sorts so many runs on a CPU, and a unit merges so many words.
_RUNS_PER_CUBE = 16
_PIECE = 32

kernel: Dynamic = partial(Decorated, role="launch", checked=False)
_program: Dynamic = partial(Decorated, role="program")


def sorted_tile(words: Value) -> Dynamic:
    """A builtin that only these files use. It sorts along the last axis."""
    return tiles.sort_integers(words, len(words.shape) - 1)


@func
def _sort_short_rows(words: Dynamic, out: Dynamic, wanted: int, shape: Dynamic) -> None:
    corner = CUBE_POS * shape[0], 0
    out[:, :wanted].store(corner, sorted_tile(words.load(corner, shape, fill=LAST_WORD)))


@kernel
def sort_runs(words: Tensor[int], out: Mut[Tensor[int]], wanted: int, runs_per_cube: Comptime[int]) -> None:
    rows, length = words.shape
    if length <= _VECTOR:
        _sort_short_rows(words, out, wanted, (runs_per_cube, _VECTOR))
    elif length <= 2 * _VECTOR:
        _sort_short_rows(words, out, wanted, (runs_per_cube, 2 * _VECTOR))
    else:
        runs, first = cdiv(length, _RUN), CUBE_POS * runs_per_cube
        row, start = first // runs, first % runs * _RUN
        for _ in range(min(runs_per_cube, rows * runs - first)):
            out[row, : start + wanted].store(start, sorted_tile(words[row].load(start, _RUN, fill=LAST_WORD)))
            row, start = (row, start + _RUN) if start + _RUN < length else (row + 1, 0)


@func
def _taken_from_left(left: Dynamic, right: Dynamic, count: int) -> int:
    """How many of the `count` least words are the left run's. This is a binary search along the merge path."""
    low, high = max(0, count - len(right)), min(count, len(left))
    while low < high:
        middle = (low + high) >> 1
        is_taken = left[middle] < right[count - 1 - middle]
        low, high = (middle + 1, high) if is_taken else (low, middle)
    return low


@kernel
def merge_runs(words: Tensor[int], out: Mut[Tensor[int]], run: int, wanted: int, pairs: int, pieces: int) -> None:
    """Each unit writes one piece of what two neighbouring runs merge into."""
    pair, piece = divmod(ABSOLUTE_POS, pieces)
    row, start = pair // pairs, pair % pairs * 2 * run
    if row >= len(words):
        return
    kept, first = min(run, wanted), piece * _PIECE
    left, right = words[row, start : start + kept], words[row, start + run : start + run + kept]
    in_left = _taken_from_left(left, right, first)
    for at in range(first, min(first + _PIECE, wanted, len(left) + len(right))):
        a = left[in_left] if in_left < len(left) else LAST_WORD
        b = right[at - in_left] if at - in_left < len(right) else LAST_WORD
        out[row, start + at] = min(a, b)
        in_left += a < b


@_program
def _sort_rows(words: Mut[Tensor[int]], wanted: int) -> Dynamic:
    rows, length = words.shape
    runs_per_cube = 1 if ON_GPU else _RUNS_PER_CUBE
    runs = empty((rows, cdiv(length, _VECTOR) * _VECTOR), int, clear=False)
    cubes = cdiv(rows * cdiv(length, _RUN), runs_per_cube)
    sort_runs(words, runs, cdiv(wanted, _VECTOR) * _VECTOR, runs_per_cube, cubes=cubes)
    merged, spare, run = runs[:, :length], words, _RUN
    while run < length:
        pairs, pieces = cdiv(length, 2 * run), cdiv(min(2 * run, wanted), _PIECE)
        merge_runs(merged, spare, run, wanted, pairs, pieces, elements=rows * pairs * pieces, units=64)
        merged, spare, run = spare, merged, 2 * run
    return merged


@func
def as_rows(x: Dynamic) -> Dynamic:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@func
def least_words(words: Dynamic, wanted: int) -> Dynamic:
    """So many of the least words along the last axis, in order. `words` is dense, and is overwritten."""
    return _sort_rows(as_rows(words), wanted)[:, :wanted].reshape(*words.shape[:-1], wanted)
