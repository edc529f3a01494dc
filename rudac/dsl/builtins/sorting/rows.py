"""A merge sort of a program's rows of words, of any length. Of each sorted run it keeps only as many as are wanted."""

import math
from functools import partial

from rudac.dsl.builtins.arrays import empty
from rudac.dsl.builtins.maths import cdiv
from rudac.dsl.builtins.sorting.words import LAST_WORD
from rudac.dsl.builtins.variables import ABSOLUTE_POS, CUBE_POS, ON_GPU
from rudac.dsl.declare.annotations import Dynamic, Mut, Tensor
from rudac.dsl.declare.definitions import Decorated, func
from rudac.dsl.values import tiles
from rudac.ir.core import Value

#: The first runs have so many words. Rows that are no longer than the short one take that.
_RUN, _SHORT_RUN = 64, 16
#: A cube sorts so many runs on a CPU, and a unit merges so many words.
_RUNS_PER_CUBE = 16
_PIECE = 32

_kernel: Dynamic = partial(Decorated, role="launch", checked=False)
_program: Dynamic = partial(Decorated, role="program")


def sorted_tile(words: Value) -> Dynamic:
    """A builtin that only these files use. It sorts along the last axis."""
    return tiles.sort_integers(words, len(words.shape) - 1)


@func
def _sort_run(words: Dynamic, out: Dynamic, start: int, length: Dynamic, wanted: int) -> None:
    out[: start + wanted].store(start, sorted_tile(words.load(start, length, fill=LAST_WORD)))


@_kernel
def sort_runs(words: Tensor[int], out: Mut[Tensor[int]], wanted: int, runs_per_cube: int) -> None:
    rows, length = words.shape
    runs, first = cdiv(length, _RUN), CUBE_POS * runs_per_cube
    row, start = first // runs, first % runs * _RUN
    for _ in range(min(runs_per_cube, rows * runs - first)):
        if length <= _SHORT_RUN:
            _sort_run(words[row], out[row], start, _SHORT_RUN, wanted)
        else:
            _sort_run(words[row], out[row], start, _RUN, wanted)
        start += _RUN
        if start >= length:
            row, start = row + 1, 0


@func
def _taken_from_left(left: Dynamic, right: Dynamic, count: int) -> int:
    """How many of the `count` least words are the left run's. This is a binary search along the merge path."""
    low, high = max(0, count - len(right)), min(count, len(left))
    while low < high:
        middle = (low + high) >> 1
        is_taken = left[middle] < right[count - 1 - middle]
        low, high = (middle + 1, high) if is_taken else (low, middle)
    return low


@_kernel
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
    merged, spare = empty(words.shape, int, clear=False), words
    sort_runs(words, merged, wanted, runs_per_cube, cubes=cdiv(rows * cdiv(length, _RUN), runs_per_cube))
    run = _RUN
    while run < length:
        pairs, pieces = cdiv(length, 2 * run), cdiv(min(2 * run, wanted), _PIECE)
        merge_runs(merged, spare, run, wanted, pairs, pieces, elements=rows * pairs * pieces, units=64)
        merged, spare, run = spare, merged, 2 * run
    return merged


@func
def least_words(words: Dynamic, wanted: int) -> Dynamic:
    """So many of the least words along the last axis, in order. `words` is dense, and is overwritten."""
    rows = words.reshape(math.prod(words.shape[:-1]), words.shape[-1])
    return _sort_rows(rows, wanted).reshape(words.shape)[..., :wanted]
