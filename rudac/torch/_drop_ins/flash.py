"""The functions of flash-attention 2."""

import math

import torch
from torch import Tensor

from rudac import ArgumentError
from rudac.torch import ops
from rudac.torch._arguments import Arguments, integer, number, optional_tensors, require, require_tensors, window_sides
from rudac.torch._custom_ops import invoke, packed_labels, sequence_lengths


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


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _as_original(lse: Tensor) -> Tensor:
    """There, a query that sees no key has an `lse` of infinity."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _with_probabilities(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The last is empty. The original fills it only with dropout, in a form that depends on its own tiles."""
    return out, _as_original(lse), out.new_empty(0)


def _unpacked(x: Tensor, name: str, axes: int) -> tuple[Tensor, ...]:
    """The tensors that lie side by side before the axis of heads, one for each letter of `name`."""
    require_tensors(axes, **{name: x})
    require(x.shape[-3] == len(name), f"'{name}' must have a size of {len(name)} in the axis before its heads")
    return x.unbind(-3)


def _check_pages(k: Tensor, v: Tensor, block_table: Tensor, sequences: int) -> None:
    require_tensors(k=k, v=v)
    require_tensors(2, block_table=block_table)
    require(
        k.ndim == v.ndim == 4 and k.shape[:2] == v.shape[:2], "with 'block_table', keys and values must be in pages"
    )
    fits = block_table.dtype in (torch.int32, torch.int64) and block_table.shape[0] == sequences
    require(fits, "'block_table' must hold integers, in a row for each sequence")


def _unpaged(k: Tensor, v: Tensor, block_table: Tensor, cu_seqlens: Tensor) -> tuple[Tensor, Tensor]:
    """The sequences' keys and values, end to end. The backward pass of `ops.attention` does not take pages."""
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
    `deterministic` says. `return_attn_probs` gives `(out, lse, nothing)`, where the last is an empty tensor.
    """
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
    [page, token, head, feature], which are read where they lie unless a gradient is needed.
    """
    require_tensors(3, q=q)
    require_tensors(1, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    require(cu_seqlens_q.shape == cu_seqlens_k.shape, "'cu_seqlens_q' and 'cu_seqlens_k' must have the same length")
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap)
    if block_table is not None:
        _check_pages(k, v, block_table, cu_seqlens_k.shape[0] - 1)
    if alibi_slopes is not None:
        _check_slopes(alibi_slopes, cu_seqlens_q.shape[0] - 1, q.shape[1])

    if block_table is not None and not _needs_gradient(q, k, v, alibi_slopes):
        sequence_lengths(cu_seqlens_q, q.shape[0], max_seqlen_q, "cu_seqlens_q", q.device)
        options["k_lengths"] = sequence_lengths(cu_seqlens_k, None, max_seqlen_k, "cu_seqlens_k", q.device)
        options.update(cu_seqlens=cu_seqlens_q.to(q.device), block_table=block_table.to(q.device))
        out, lse = ops.attention(
            q[None], k, v, align="bottom_right", alibi_slopes=alibi_slopes, **options, return_lse=True
        )
    else:
        if block_table is not None:
            k, v = _unpaged(k, v, block_table, cu_seqlens_k)
        require_tensors(3, k=k, v=v)
        q_documents, q_positions = packed_labels(cu_seqlens_q, q.shape[0], max_seqlen_q, "cu_seqlens_q", q.device)
        k_documents, k_positions = packed_labels(
            cu_seqlens_k, k.shape[0], max_seqlen_k, "cu_seqlens_k", q.device, covers=False
        )
        if alibi_slopes is not None:
            options["alibi_slopes"] = alibi_slopes if alibi_slopes.ndim == 1 else alibi_slopes[q_documents].T[None]
        options.update(q_documents=q_documents[None], k_documents=k_documents[None])
        options.update(q_positions=q_positions[None], k_positions=k_positions[None])
        out, lse = ops.attention(q[None], k[None], v[None], **options, return_lse=True)
    return _with_probabilities(out.squeeze(0), lse.squeeze(0)) if return_attn_probs else out.squeeze(0)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_func`, on one tensor of [batch, token, 3, head, feature]."""
    q, k, v = _unpacked(qkv, "qkv", 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_func`, with the keys and values in one tensor of [batch, token, 2, head, feature]."""
    k, v = _unpacked(kv, "kv", 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_varlen_func`, on one tensor of [token, 3, head, feature]."""
    q, k, v = _unpacked(qkv, "qkv", 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`flash_attn_varlen_func`, with the keys and values in one tensor of [token, 2, head, feature]."""
    k, v = _unpacked(kv, "kv", 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def _check_one_for_each(batch: int, **tensors: Tensor | None) -> None:
    optional_tensors(**tensors)
    for name, x in tensors.items():
        fits = x is None or (x.dtype in (torch.int32, torch.int64) and x.shape == (batch,))
        require(fits, f"'{name}' must hold one int32 or int64 for each sequence")


def _check_rotary(cos: Tensor | None, sin: Tensor | None, has_new_keys: bool) -> None:
    if cos is None or sin is None:
        require(cos is None and sin is None, "'rotary_cos' and 'rotary_sin' go together")
        return
    require_tensors(2, rotary_cos=cos, rotary_sin=sin)
    require(cos.shape == sin.shape, "'rotary_sin' must have the shape of 'rotary_cos'")
    require(has_new_keys, "'rotary_cos' and 'rotary_sin' need new keys in 'k'")


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`flash_attn.flash_attn_with_kvcache`: write `k` and `v` to the caches at `cache_seqlens`, and attend to those.

    The caches are [batch, token, head, feature], or with `block_table` [page, token, head, feature]. Sequence b is in
    row `cache_batch_idx[b]`, and starts at `cache_leftpad[b]`. `q` and `k` are first rotated by the rows of
    `rotary_cos` and `rotary_sin` from `cache_seqlens` on. The op chooses its own splits, whatever `num_splits` says.

    A call that raises has not changed the caches. With `k` and `v`, there is no gradient.
    """
    require_tensors(4, q=q, k_cache=k_cache, v_cache=v_cache)
    require((k is None) == (v is None), "'k' and 'v' go together")
    _check_rotary(rotary_cos, rotary_sin, has_new_keys=k is not None)
    integer(num_splits, "num_splits")
    batch = q.shape[0]
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        length = integer(cache_seqlens, "cache_seqlens")
        require(0 <= length < 2**31, "'cache_seqlens' must be between 0 and 2**31 - 1")
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    _check_one_for_each(
        batch, cache_seqlens=cache_seqlens, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad
    )
    if alibi_slopes is not None:
        _check_slopes(alibi_slopes, batch, q.shape[2])
    if block_table is not None:
        require(cache_batch_idx is None, "'cache_batch_idx' and 'block_table' cannot go together")
        _check_pages(k_cache, v_cache, block_table, batch)
    elif cache_batch_idx is not None:
        # A row of the cache is one page.
        block_table = cache_batch_idx[:, None]
    elif k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]

    options = _options(0.0, softmax_scale, causal, window_size, softcap)
    if k is None or v is None:
        options.update(k_lengths=cache_seqlens, k_starts=cache_leftpad, block_table=block_table)
        out, lse = ops.attention(
            q, k_cache, v_cache, align="bottom_right", alibi_slopes=alibi_slopes, **options, return_lse=True
        )
    else:
        require_tensors(4, k=k, v=v)
        require(cache_seqlens is not None, "'k' and 'v' need 'cache_seqlens', which says where they go")
        if _needs_gradient(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes):
            raise ArgumentError("'flash_attn_with_kvcache' has no gradient", "call it under torch.no_grad()")
        left, right = options["window"]
        out, lse = invoke(
            "_append_and_attend",
            q=q, k_cache=k_cache, v_cache=v_cache, k=k, v=v,
            cache_seqlens=cache_seqlens, cache_leftpad=cache_leftpad, block_table=block_table,
            rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=bool(rotary_interleaved),
            scale=options["scale"], softcap=options["softcap"], alibi_slopes=alibi_slopes,
            causal=bool(causal), window_left=left, window_right=right,
        )  # fmt: skip
    return (out, _as_original(lse)) if return_softmax_lse else out
