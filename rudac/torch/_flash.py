"""The two main functions of flash-attention 2."""

from typing import Any

import torch
from torch import Tensor

from rudac.torch import ops
from rudac.torch._arguments import integer, refuse, require, require_tensors, sides


def _options(dropout_p: float, scale: float | None, causal: bool, window_size: Any, softcap: float) -> dict[str, Any]:
    """A negative side of the window leaves it open, and a cap that is not positive is no cap."""
    window = tuple([None if side is None or side < 0 else side for side in sides(window_size, "window_size")])
    cap = None if softcap is None or softcap <= 0 else softcap
    return {"dropout": dropout_p, "scale": scale, "causal": causal, "window": window, "softcap": cap}


def _slopes(slopes: Tensor, sequences: int, heads: int) -> Tensor:
    """As [1 or sequences, heads]. The original gives them no gradient."""
    require_tensors(alibi_slopes=slopes)
    fits = slopes.is_floating_point() and (slopes.shape == (heads,) or slopes.shape == (sequences, heads))
    require(fits, "'alibi_slopes' must hold floats, in the shape [heads] or [batch, heads]")
    slopes = slopes.detach().to(torch.promote_types(slopes.dtype, torch.float32))
    return slopes if slopes.ndim == 2 else slopes[None]


def _alibi(slopes: Tensor, q_positions: Tensor, k_positions: Tensor) -> Tensor:
    return -slopes * (q_positions[:, None] - k_positions).abs()


def packed_labels(cu_seqlens: Any, tokens: int, longest: Any, name: str, device: torch.device) -> Any:
    require_tensors(**{name: cu_seqlens})
    longest = None if longest is None else integer(longest, "max_seqlen")
    return torch.ops.rudac._packed_labels(cu_seqlens.to(device), tokens, longest, name)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor:
    """`flash_attn.flash_attn_func`, on tensors of [batch, token, head, feature].

    `causal` and `window_size` pair the last query with the last key. The backward pass is deterministic whatever
    `deterministic` says. `return_attn_probs` is refused.
    """
    refuse(return_attn_probs=bool(return_attn_probs))
    require_tensors(4, q=q, k=k, v=v)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap)
    if alibi_slopes is not None:
        places = [torch.arange(-x.shape[1], 0, device=q.device) for x in (q, k)]
        options["bias"] = _alibi(_slopes(alibi_slopes, q.shape[0], q.shape[2])[..., None, None], *places)
    return ops.attention(q, k, v, align="bottom_right", **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Tensor:
    """`flash_attn.flash_attn_varlen_func`, on sequences that lie end to end in tensors of [token, head, feature].

    The options are those of `flash_attn_func`, within each sequence. `block_table` is refused.
    """
    refuse(return_attn_probs=bool(return_attn_probs), block_table=block_table)
    require_tensors(3, q=q, k=k, v=v)
    q_documents, q_positions = packed_labels(cu_seqlens_q, q.shape[0], max_seqlen_q, "cu_seqlens_q", q.device)
    k_documents, k_positions = packed_labels(cu_seqlens_k, k.shape[0], max_seqlen_k, "cu_seqlens_k", q.device)
    require(cu_seqlens_q.shape == cu_seqlens_k.shape, "'cu_seqlens_q' and 'cu_seqlens_k' must have the same length")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap)
    if alibi_slopes is not None:
        slopes = _slopes(alibi_slopes, cu_seqlens_q.shape[0] - 1, q.shape[1])
        slopes = slopes[q_documents] if alibi_slopes.ndim == 2 else slopes
        options["bias"] = _alibi(slopes.T[..., None], q_positions, k_positions)
    options.update(q_documents=q_documents[None], k_documents=k_documents[None])
    options.update(q_positions=q_positions[None], k_positions=k_positions[None])
    return ops.attention(q[None], k[None], v[None], **options).squeeze(0)
