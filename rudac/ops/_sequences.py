"""Where each sequence lies: one in each row of a batch, or all in one row, end to end."""

from collections.abc import Callable
from typing import Any

import numpy as np

import rudac as rd
from rudac import Comptime, Tensor


@rd.struct
class Sequences:
    """Tensors are [batch, token, ...]. The blocks of tokens are numbered, across all sequences, by *slots*."""

    offsets: Tensor[Any] | None
    count: int
    tokens: int

    def offset(self, sequence: int) -> int:
        """It is clamped, because an artifact cannot check its arguments' elements."""
        return 0 if self.offsets is None else min(max(rd.i64(self.offsets[sequence]), 0), self.tokens)

    def rows(self, x: Any, sequence: int) -> Any:
        return x[sequence] if self.offsets is None else x[0, self.offset(sequence) : self.offset(sequence + 1)]

    def slots(self, block: Comptime[int]) -> int:
        """Packed sequences may leave one slot each unused, which saves a running sum of their blocks."""
        return self.count * rd.cdiv(self.tokens, block) if self.offsets is None else self.tokens // block + self.count

    def first_slot(self, sequence: int, block: Comptime[int]) -> int:
        if self.offsets is None:
            return sequence * rd.cdiv(self.tokens, block)
        return self.offset(sequence) // block + sequence

    def locate(self, slot: int, block: Comptime[int]) -> tuple[int, int]:
        """A slot's sequence, and its first token there. An unused slot starts at or past the sequence's end."""
        if self.offsets is None:
            sequence = slot // rd.cdiv(self.tokens, block)
        else:
            sequence, beyond = 0, self.count
            while beyond - sequence > 1:
                middle = (sequence + beyond) // 2
                if self.first_slot(middle, block) <= slot:
                    sequence = middle
                else:
                    beyond = middle
        return sequence, (slot - self.first_slot(sequence, block)) * block


@rd.func
def sequences_of(x: Any, cu_seqlens: Any) -> Sequences:
    if cu_seqlens is None:
        return Sequences(None, x.shape[0], x.shape[1])
    rd.require(cu_seqlens.ndim == 1, f"'cu_seqlens' must have 1 axis, but it has {cu_seqlens.ndim}")
    rd.require(x.shape[0] == 1, "with 'cu_seqlens' the batch size must be 1, and the sequences lie end to end")
    rd.require(len(cu_seqlens) > min(x.shape[1], 1), "'cu_seqlens' must hold each sequence's start, and then the end")
    return Sequences(cu_seqlens, len(cu_seqlens) - 1, x.shape[1])


def _elements(array: Any) -> Any:
    if isinstance(array, rd.DeviceArray):
        return array.numpy()
    return np.asarray(array.tolist()) if hasattr(array, "tolist") else np.from_dlpack(array)


def checking_offsets(name: str, position: int) -> Callable[..., Any]:
    """A program's wrapper that checks `cu_seqlens` against the tokens of the argument with this name and position."""

    def wrapper(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (given := kwargs.get("cu_seqlens")) is None:
            return run(*args, **kwargs)
        try:
            offsets, x = _elements(given), args[position] if position < len(args) else kwargs[name]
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
