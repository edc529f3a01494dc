"""Where each sequence lies: one in each row of a batch, or all in one row, end to end."""

from collections.abc import Callable
from typing import Any

import numpy as np

import rudac as rd
from rudac import Comptime, Mut, Tensor
from rudac.ops._rows import elements

#: The elements that a cube clears at a time.
_CLEARED = 256


@rd.struct
class Sequence:
    """The tokens from `start` to `stop`, in the only row of the batch if it `is_packed`, or else in row `number`."""

    number: int
    start: int
    stop: int
    is_packed: Comptime[bool]

    def rows(self, x: Any) -> Any:
        return x[0, self.start : self.stop] if self.is_packed else x[self.number]

    def first_slot(self, block: Comptime[int]) -> int:
        return self.start // block + self.number if self.is_packed else self.number * rd.cdiv(self.stop, block)


@rd.struct
class Sequences:
    """Tensors are [batch, token, ...]. The blocks of tokens are numbered, across all sequences, by *slots*."""

    offsets: Tensor[Any] | None
    count: int
    tokens: int

    def slots(self, block: Comptime[int]) -> int:
        """Packed sequences may leave one slot each unused, which saves a running sum of their blocks."""
        return self.count * rd.cdiv(self.tokens, block) if self.offsets is None else self.tokens // block + self.count

    def find(self, number: int) -> Sequence:
        """The tokens before the first packed sequence count as number -1, and those after the last as `count`."""
        if self.offsets is None:
            return Sequence(number, 0, self.tokens, False)
        return _bisect(self.offsets, self.tokens, number, -1, 1)

    def locate(self, slot: int, block: Comptime[int]) -> tuple[Sequence, int]:
        """A slot's sequence, and its first token there. The block of an unused slot lies outside the sequence."""
        if self.offsets is None:
            sequence = self.find(slot // rd.cdiv(self.tokens, block))
        else:
            sequence = _bisect(self.offsets, self.tokens, 0, slot, block)
        return sequence, (slot - sequence.first_slot(block)) * block

    def clear_gaps(self, *results: Any) -> None:
        """Give zeros to the tokens that no sequence covers, which only an artifact or a calling program can have."""
        if self.offsets is not None:
            for x in results:
                rows = x[0, :, None] if x.ndim == 3 else x[0]
                clear_gap(self, rows, cubes=(2, rows.shape[1]))


@rd.func
def _bisect(offsets: Tensor[Any], tokens: int, least: int, slot: int, block: Comptime[int]) -> Sequence:
    """The last sequence whose slots start by `slot`, or number `least` if that is later.

    An artifact cannot check its arguments' elements. So each offset is clamped between those that the search met on
    its way there, which changes no valid one, and makes any others rise: sequences never share a token or a slot.
    """
    found, beyond = Sequence(-1, 0, tokens, True), len(offsets)
    while beyond - found.number > 1:
        middle = (found.number + beyond) // 2
        later = Sequence(middle, min(max(rd.i64(offsets[middle]), found.start), found.stop), found.stop, True)
        if middle <= least or (middle < len(offsets) - 1 and later.first_slot(block) <= slot):
            found.number, found.start = later.number, later.start
        else:
            beyond, found.stop = middle, later.start
    return found


@rd.launch
def clear_gap(sequences: Sequences, x: Mut[Tensor[Any]]) -> None:
    """A cube takes one end of one head of x[token, head, feature]."""
    gap = sequences.find(-1 if rd.CUBE_POS_X == 0 else sequences.count)
    for token in range(gap.start, gap.stop):
        for first in range(0, x.shape[2], _CLEARED):
            x[token, rd.CUBE_POS_Y].store(first, rd.zeros(_CLEARED, x.dtype))


@rd.func
def sequences_of(x: Any, cu_seqlens: Any) -> Sequences:
    if cu_seqlens is None:
        return Sequences(None, x.shape[0], x.shape[1])
    rd.require(cu_seqlens.ndim == 1, f"'cu_seqlens' must have 1 axis, but it has {cu_seqlens.ndim}")
    rd.require(x.shape[0] == 1, "with 'cu_seqlens' the batch size must be 1, and the sequences lie end to end")
    rd.require(len(cu_seqlens) > min(x.shape[1], 1), "'cu_seqlens' must hold each sequence's start, and then the end")
    return Sequences(cu_seqlens, len(cu_seqlens) - 1, x.shape[1])


def checking_offsets(name: str, position: int) -> Callable[..., Any]:
    """A program's wrapper that checks `cu_seqlens` against the tokens of the argument with this name and position."""

    def wrapper(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (given := kwargs.get("cu_seqlens")) is None:
            return run(*args, **kwargs)
        try:
            offsets, x = elements(given), args[position] if position < len(args) else kwargs[name]
            shape = x.shape if hasattr(x, "shape") else np.from_dlpack(x).shape
            tokens = shape[2 if kwargs.get("layout") == "bhsd" else 1]
        except (AttributeError, LookupError, BufferError, RuntimeError, TypeError, ValueError):
            # The program says better what is wrong with such arguments.
            return run(*args, **kwargs)
        if offsets.ndim == 1 and offsets.size and offsets.dtype.kind in "iu" and shape[0] == 1:
            if offsets[0] != 0 or offsets[-1] != tokens or (offsets[1:] < offsets[:-1]).any():
                raise rd.ArgumentError(
                    f"'cu_seqlens' must start at 0, never fall, and end at the {tokens} tokens of '{name}',"
                    f" but it is {np.array2string(offsets, threshold=12)}"
                )
        return run(*args, **kwargs)

    return wrapper
