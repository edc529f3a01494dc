"""The two main functions of flash-attention 2."""

import math

import torch
from torch import Tensor

from rudac.torch import ops
from rudac.torch._arguments import Arguments, number, require, require_tensors, window_sides
from rudac.torch._custom_ops import packed_labels


def _options(
    dropout_p: float, scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float | None
) -> Arguments:
    """A negative side of the window leaves it open, and a cap that is not positive is no cap."""
    dropout_p = number(dropout_p, "dropout_p")
    scale = number(scale, "softmax_scale")
    softcap = number(softcap, "softcap")
    window = tuple([None if side is None or side < 0 else side for side in window_sides(window_size, "window_size")])
    cap = None if softcap is None or softcap <= 0 else softcap
    return {"dropout": dropout_p, "scale": scale, "causal": causal, "window": window, "softcap": cap}


def _check_slopes(slopes: Tensor, sequences: int, heads: int) -> None:
    require_tensors(alibi_slopes=slopes)
    fits = slopes.is_floating_point() and (slopes.shape == (heads,) or slopes.shape == (sequences, heads))
    require(fits, "'alibi_slopes' must hold floats, in the shape [heads] or [batch, heads]")


def _check_probabilities(wanted: bool, dropout_p: float) -> None:
    require(not (wanted and dropout_p), "rudac does not support 'return_attn_probs' with dropout")


def _with_probabilities(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As in the original, a query that sees no key has an `lse` of infinity, and without dropout the rest is empty."""
    return out, lse.masked_fill(lse == -math.inf, math.inf), out.new_empty(0)


def _unpaged(k: Tensor, v: Tensor, block_table: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """The sequences' keys and values, end to end, from caches of [page, token, head, feature]."""
    require_tensors(2, block_table=block_table)
    require_tensors(1, cu_seqlens_k=cu_seqlens)
    require(k.ndim == v.ndim == 4 and k.shape[:2] == v.shape[:2], "with 'block_table', 'k' and 'v' must hold pages")
    fits = block_table.dtype in (torch.int32, torch.int64) and len(block_table) == len(cu_seqlens) - 1
    require(fits, "'block_table' must hold integers, in a row for each sequence")
    pages, page_size = k.shape[:2]
    tokens = int(cu_seqlens[-1])
    room = block_table.shape[1] * page_size
    require(0 <= tokens <= len(block_table) * room, "'block_table' has too few pages for 'cu_seqlens_k'")
    sequences, _ = packed_labels(cu_seqlens, tokens, None, "cu_seqlens_k", k.device)
    places = torch.arange(tokens, device=k.device) - cu_seqlens.to(k.device)[sequences]
    require((places < room).all(), "'block_table' has too few pages for 'cu_seqlens_k'")
    page = block_table.to(k.device)[sequences, places // page_size]
    require(((page >= 0) & (page < pages)).all(), f"'block_table' names a page that is not among the {pages} of 'k'")
    return k[page, places % page_size], v[page, places % page_size]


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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn.flash_attn_func`, on tensors of [batch, token, head, feature].

    `causal` and `window_size` pair the last query with the last key. The backward pass is deterministic whatever
    `deterministic` says. `return_attn_probs` is refused with dropout.
    """
    _check_probabilities(return_attn_probs, dropout_p)
    require_tensors(4, q=q, k=k, v=v)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap)
    if alibi_slopes is not None:
        _check_slopes(alibi_slopes, q.shape[0], q.shape[2])
    out, lse = ops.attention(q, k, v, align="bottom_right", alibi_slopes=alibi_slopes, **options, return_lse=True)
    return _with_probabilities(out, lse) if return_attn_probs else out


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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn.flash_attn_varlen_func`, on sequences that lie end to end in tensors of [token, head, feature].

    The options are those of `flash_attn_func`, within each sequence. With `block_table`, `k` and `v` are caches of
    [page, token, head, feature], and the tokens in use are copied out of them.
    """
    _check_probabilities(return_attn_probs, dropout_p)
    if block_table is not None:
        require_tensors(k=k, v=v)
        k, v = _unpaged(k, v, block_table, cu_seqlens_k)
    require_tensors(3, q=q, k=k, v=v)
    q_documents, q_positions = packed_labels(cu_seqlens_q, q.shape[0], max_seqlen_q, "cu_seqlens_q", q.device)
    k_documents, k_positions = packed_labels(
        cu_seqlens_k, k.shape[0], max_seqlen_k, "cu_seqlens_k", q.device, covers=False
    )
    require(cu_seqlens_q.shape == cu_seqlens_k.shape, "'cu_seqlens_q' and 'cu_seqlens_k' must have the same length")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap)
    if alibi_slopes is not None:
        _check_slopes(alibi_slopes, cu_seqlens_q.shape[0] - 1, q.shape[1])
        options["alibi_slopes"] = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[q_documents].T[None]
    options.update(q_documents=q_documents[None], k_documents=k_documents[None])
    options.update(q_positions=q_positions[None], k_positions=k_positions[None])
    out, lse = ops.attention(q[None], k[None], v[None], **options, return_lse=True)
    return _with_probabilities(out.squeeze(0), lse.squeeze(0)) if return_attn_probs else out.squeeze(0)
