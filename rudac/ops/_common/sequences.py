"""Where each sequence lies: one in each row of a batch, or all *packed* into one row, end to end.

Kernels work on blocks of tokens. The blocks of all sequences are numbered together, and such a number is a *slot*. It
picks a cube's work, or a block's place in a temporary tensor.
"""

from collections.abc import Callable

import numpy as np

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor
from rudac.ops._common.checks import to_numpy
from rudac.ops._common.types import View

#: How many elements a cube clears at a time.
_CLEAR_BLOCK = 256


@rd.struct
class Sequence:
    """The tokens from `start` to `stop`, in the only row of the batch if it `is_packed`, or else in row `index`."""

    index: int
    start: int
    stop: int
    is_packed: Comptime[bool]

    def rows(self, x: View) -> View:
        """This sequence's part of x[batch, token, ...]."""
        return x[0, self.start : self.stop] if self.is_packed else x[self.index]

    def head_rows(self, x: View, head: int) -> View:
        """One head's part of that, for x[batch, token, head, ...]."""
        return self.rows(x)[:, head]

    def first_slot(self, block: Comptime[int]) -> int:
        return self.start // block + self.index if self.is_packed else self.index * rd.cdiv(self.stop, block)


@rd.struct
class Sequences:
    """`count` sequences in a batch whose rows have so many `tokens`. They are packed if there are `offsets`."""

    offsets: Tensor[Integer] | None
    count: int
    tokens: int

    def slots(self, block: Comptime[int]) -> int:
        """How many slots there are. A packed sequence may leave one unused, which saves a running sum of the blocks."""
        return self.count * rd.cdiv(self.tokens, block) if self.offsets is None else self.tokens // block + self.count

    def find(self, index: int) -> Sequence:
        """The tokens before the first packed sequence have the index -1, and those after the last have `count`."""
        if self.offsets is None:
            return Sequence(index, 0, self.tokens, is_packed=False)
        return _bisect(self.offsets, self.tokens, min_index=index, slot=-1, block=1)

    def locate(self, slot: int, block: Comptime[int]) -> tuple[Sequence, int]:
        """A slot's sequence, and its first token there. The block of an unused slot lies outside the sequence."""
        if self.offsets is None:
            sequence = self.find(slot // rd.cdiv(self.tokens, block))
        else:
            sequence = _bisect(self.offsets, self.tokens, min_index=0, slot=slot, block=block)
        return sequence, (slot - sequence.first_slot(block)) * block

    def clear_gaps(self, *results: Mut[Tensor[Float]]) -> None:
        """Write zeros for the tokens that no sequence covers.

        A call from Python has none, but an artifact or a calling program cannot check the offsets.
        """
        if self.offsets is not None:
            for x in results:
                rows = x[0, :, None] if x.ndim == 3 else x[0]
                clear_gap(self, rows, cubes=(2, rows.shape[1]))


@rd.func
def _bisect(offsets: Tensor[Integer], tokens: int, min_index: int, slot: int, block: Comptime[int]) -> Sequence:
    """The last sequence whose first slot is at most `slot`, or the one at `min_index` if that is later.

    An artifact cannot check its arguments' elements. So each offset is clamped between those that the search has
    already met. That changes no valid offset, and sorts any others, so sequences never share a token or a slot.
    """
    found = Sequence(-1, 0, tokens, is_packed=True)
    upper = len(offsets)
    while upper - found.index > 1:
        middle = (found.index + upper) // 2
        start = min(max(rd.i64(offsets[middle]), found.start), found.stop)
        candidate = Sequence(middle, start, found.stop, is_packed=True)
        if middle <= min_index or (middle < len(offsets) - 1 and candidate.first_slot(block) <= slot):
            found.index, found.start = middle, start
        else:
            upper, found.stop = middle, start
    return found


@rd.launch
def clear_gap(sequences: Sequences, x: Mut[Tensor[Float]]) -> None:
    """A cube clears one head of x[token, head, feature], before the first sequence or after the last."""
    gap = sequences.find(-1 if rd.CUBE_POS_X == 0 else sequences.count)
    for token in range(gap.start, gap.stop):
        for first in range(0, x.shape[2], _CLEAR_BLOCK):
            x[token, rd.CUBE_POS_Y].store(first, rd.zeros(_CLEAR_BLOCK, x.dtype))


@rd.func
def sequences_of(x: Tensor[Float], cu_seqlens: Tensor[Integer] | None) -> Sequences:
    if cu_seqlens is None:
        return Sequences(None, x.shape[0], x.shape[1])
    rd.require(cu_seqlens.ndim == 1, f"'cu_seqlens' must have 1 axis, but it has {cu_seqlens.ndim}")
    rd.require(x.shape[0] == 1, "with 'cu_seqlens' the batch size must be 1, and the sequences lie end to end")
    rd.require(len(cu_seqlens) > min(x.shape[1], 1), "'cu_seqlens' must hold each sequence's start, and then the end")
    return Sequences(cu_seqlens, len(cu_seqlens) - 1, x.shape[1])


def _check_offsets(cu_seqlens: object, x: object, name: str, layout: object) -> None:
    """Arguments of the wrong kind or shape pass, since the program refuses them with a better message."""
    try:
        offsets = to_numpy(cu_seqlens)
        shape = x.shape if hasattr(x, "shape") else np.from_dlpack(x).shape  # type: ignore[arg-type]
        tokens = shape[2 if layout == "bhsd" else 1]
    except (AttributeError, LookupError, BufferError, RuntimeError, TypeError, ValueError):
        return
    if offsets.ndim != 1 or offsets.size == 0 or offsets.dtype.kind not in "iu" or shape[0] != 1:
        return
    if offsets[0] != 0 or offsets[-1] != tokens or (offsets[1:] < offsets[:-1]).any():
        raise rd.ArgumentError(
            f"'cu_seqlens' must start at 0, never fall, and end at the {tokens} tokens of '{name}',"
            f" but it is {np.array2string(offsets, threshold=12)}"
        )


def checking_offsets(name: str, position: int) -> Callable[..., object]:
    """A program's wrapper that checks `cu_seqlens` against the tokens of the argument with this name and position."""

    def wrapper(run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        if kwargs.get("cu_seqlens") is not None:
            x = args[position] if position < len(args) else kwargs.get(name)
            _check_offsets(kwargs["cu_seqlens"], x, name, kwargs.get("layout"))
        return run(*args, **kwargs)

    return wrapper
