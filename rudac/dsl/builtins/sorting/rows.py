"""A merge sort of a program's rows of words, of any length. Of each sorted run it keeps only as many as are wanted."""

import math
from collections.abc import Callable

from rudac.dsl.builtins.arrays import empty
from rudac.dsl.builtins.maths import cdiv
from rudac.dsl.builtins.sorting.words import LAST_WORD
from rudac.dsl.builtins.variables import ABSOLUTE_POS, CUBE_POS, CUBE_POS_X, CUBE_POS_Y, ON_GPU
from rudac.dsl.declare.annotations import Comptime, Dynamic, Mut, Tensor
from rudac.dsl.declare.definitions import Decorated, func
from rudac.dsl.state.trace import current
from rudac.dsl.values import tiles
from rudac.ir.core import Value

#: The first runs have so many words.
_RUN = 64
#: They are stored in multiples of this, since a store of part of a vector is slow.
_VECTOR = 8
#: A cube sorts runs of so many rows on a CPU.
_ROWS_PER_CUBE = 8
#: So many words are merged in one piece.
_PIECE, _CPU_PIECE = 32, 2048


def kernel(function: Callable[..., None]) -> Dynamic:
    """`rd.launch`, for what only traced code calls. The indices are right by construction, and are not checked."""
    return Decorated(function, "launch", checked=False)


def _program(function: Callable[..., object]) -> Dynamic:
    return Decorated(function, "program")


def is_for_cpu() -> bool:
    """A builtin that only these files use. A CPU merges best in scalar code, which the interpreter is slow at."""
    return current().machine.driver == "cpu"


def sorted_tile(words: Value) -> Dynamic:
    """A builtin that only these files use. It sorts along the last axis."""
    return tiles.sort_integers(words, len(words.shape) - 1)


@func
def _sort_block(words: Dynamic, out: Dynamic, corner: Dynamic, shape: Dynamic, wanted: int) -> None:
    out[:, : corner[1] + wanted].store(corner, sorted_tile(words.load(corner, shape, fill=LAST_WORD)))


@kernel
def sort_runs(words: Tensor[int], out: Mut[Tensor[int]], wanted: int, height: int, most_rows: Comptime[int]) -> None:
    """A cube sorts a run of each of `height` rows, which is 1 or `most_rows`. A CPU's lanes then take a row each."""
    corner = CUBE_POS_Y * height, CUBE_POS_X * _RUN
    if height < most_rows:
        _sort_block(words, out, corner, (1, _RUN), wanted)
    elif words.shape[1] <= _VECTOR:
        _sort_block(words, out, corner, (most_rows, _VECTOR), wanted)
    elif words.shape[1] <= 2 * _VECTOR:
        _sort_block(words, out, corner, (most_rows, 2 * _VECTOR), wanted)
    else:
        _sort_block(words, out, corner, (most_rows, _RUN), wanted)


@func
def _taken_from_left(left: Dynamic, right: Dynamic, count: int) -> int:
    """How many of the `count` least words are the left run's. This is a binary search along the merge path."""
    low, high = max(0, count - len(right)), min(count, len(left))
    while low < high:
        middle = (low + high) >> 1
        is_taken = left[middle] < right[count - 1 - middle]
        low, high = (middle + 1, high) if is_taken else (low, middle)
    return low


@func
def _word(run: Dynamic, place: int) -> Dynamic:
    return run[place] if place < len(run) else LAST_WORD


@func
def _merge_step(left: Dynamic, right: Dynamic, taken: int, at: int, out: Dynamic) -> Dynamic:
    """Write one word, where so many of those before it were the left run's. Returns that number for the next."""
    a, b = _word(left, taken), _word(right, at - taken)
    out[at] = min(a, b)
    return taken + (a < b)


@kernel
def merge_runs(words: Tensor[int], out: Mut[Tensor[int]], run: int, wanted: int, pairs: int, pieces: int) -> None:
    """Each unit writes one piece of what two neighbouring runs merge into. On a CPU, each cube does."""
    pair, piece = divmod(CUBE_POS if is_for_cpu() else ABSOLUTE_POS, pieces)
    row, start = pair // pairs, pair % pairs * 2 * run
    if row >= len(words):
        return
    kept, length = min(run, wanted), _CPU_PIECE if is_for_cpu() else _PIECE
    left, right = words[row, start : start + kept], words[row, start + run : start + run + kept]
    first, last = piece * length, min((piece + 1) * length, wanted, len(left) + len(right))
    # Each step waits for the one before it, so two halves go along together.
    half = cdiv(max(last - first, 0), 2)
    early, late = _taken_from_left(left, right, first), _taken_from_left(left, right, last - half)
    for step in range(half):
        early = _merge_step(left, right, early, first + step, out[row, start:])
        late = _merge_step(left, right, late, last - half + step, out[row, start:])


@_program
def _sort_rows(words: Mut[Tensor[int]], wanted: int) -> Dynamic:
    rows, length = words.shape
    most_rows = 1 if ON_GPU else _ROWS_PER_CUBE
    height = most_rows if rows >= most_rows else 1
    runs = empty((rows, cdiv(length, _VECTOR) * _VECTOR), int, clear=False)
    cubes = cdiv(length, _RUN), cdiv(rows, height)
    sort_runs(words, runs, cdiv(wanted, _VECTOR) * _VECTOR, height, most_rows, cubes=cubes)
    merged, spare, run = runs[:, :length], words, _RUN
    while run < length:
        pairs, pieces = cdiv(length, 2 * run), cdiv(min(2 * run, wanted), _CPU_PIECE if is_for_cpu() else _PIECE)
        if is_for_cpu():
            merge_runs(merged, spare, run, wanted, pairs, pieces, cubes=rows * pairs * pieces)
        else:
            merge_runs(merged, spare, run, wanted, pairs, pieces, elements=rows * pairs * pieces)
        merged, spare, run = spare, merged, 2 * run
    return merged


@func
def as_rows(x: Dynamic) -> Dynamic:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@func
def least_words(words: Dynamic, wanted: int) -> Dynamic:
    """So many of the least words along the last axis, in order. `words` is dense, and is overwritten."""
    return _sort_rows(as_rows(words), wanted)[:, :wanted].reshape(*words.shape[:-1], wanted)
