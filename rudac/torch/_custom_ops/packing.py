"""From the offsets of sequences that lie end to end, to attention's documents, positions and lengths."""

import torch
from torch import Tensor

from rudac.torch._arguments import integer, require, require_tensors
from rudac.torch._custom_ops.registry import define


def packed_labels(
    cu_seqlens: Tensor, tokens: int, longest: int | None, name: str, device: torch.device, covers: bool = True
) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its position counted back from that sequence's end.

    `name` is what the caller calls `cu_seqlens`. If that need not cover all the tokens, those before the first
    sequence and after the last are padding.
    """
    require_tensors(**{name: cu_seqlens})
    longest = None if longest is None else integer(longest, "max_seqlen")
    return torch.ops.rudac._packed_labels(cu_seqlens.to(device), tokens, longest, name, covers)


def sequence_lengths(
    cu_seqlens: Tensor, tokens: int | None, longest: int | None, name: str, device: torch.device
) -> Tensor:
    """The length of each sequence. If the number of `tokens` is known, the sequences must cover them."""
    require_tensors(**{name: cu_seqlens})
    longest = None if longest is None else integer(longest, "max_seqlen")
    return torch.ops.rudac._sequence_lengths(cu_seqlens.to(device), tokens, longest, name)


def _checked_lengths(cu_seqlens: Tensor, tokens: int | None, longest: int | None, name: str, covers: bool) -> Tensor:
    is_integer = cu_seqlens.dtype in (torch.int32, torch.int64)
    require(is_integer and cu_seqlens.ndim == 1 and len(cu_seqlens), f"'{name}' must be a row of int32 or int64")
    offsets = cu_seqlens.long()
    lengths = offsets.diff()
    first, last = int(offsets[0]), int(offsets[-1])
    rises = (offsets >= 0).all() and (lengths >= 0).all()
    if covers:
        fits = rises and (first, last) == (0, tokens)
        require(fits, f"'{name}' must start at 0, never fall, and end at the {tokens} tokens")
    require(rises, f"'{name}' must never fall, and must not be negative")
    require(tokens is None or last <= tokens, f"'{name}' must end within the {tokens} tokens")
    require(longest is None or (lengths <= longest).all(), f"'{name}' has a sequence above its 'max_seqlen', {longest}")
    return lengths


def _packed_labels(
    cu_seqlens: Tensor, tokens: int, longest: int | None, name: str, covers: bool = True
) -> tuple[Tensor, Tensor]:
    lengths = _checked_lengths(cu_seqlens, tokens, longest, name, covers)
    offsets = cu_seqlens.long()
    first, last = int(offsets[0]), int(offsets[-1])
    documents = offsets.new_full((tokens,), -1)
    documents[first:last] = torch.repeat_interleave(lengths, output_size=last - first)
    return documents, torch.arange(tokens, device=offsets.device) - offsets[documents + 1]


def _sequence_lengths(cu_seqlens: Tensor, tokens: int | None, longest: int | None, name: str) -> Tensor:
    return _checked_lengths(cu_seqlens, tokens, longest, name, covers=tokens is not None)


def _fake_labels(cu_seqlens: Tensor, tokens: int, **_: object) -> tuple[Tensor, Tensor]:
    return cu_seqlens.new_empty(tokens, dtype=torch.int64), cu_seqlens.new_empty(tokens, dtype=torch.int64)


def _fake_lengths(cu_seqlens: Tensor, **_: object) -> Tensor:
    return cu_seqlens.new_empty(cu_seqlens.shape[0] - 1, dtype=torch.int64)


# They are ops because they check elements, which a compiled graph cannot.
define(_packed_labels, results=2, fake=_fake_labels, reads_values=True)
define(_sequence_lengths, results=1, fake=_fake_lengths, reads_values=True)
