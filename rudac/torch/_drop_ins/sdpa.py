"""torch's `scaled_dot_product_attention`."""

import inspect
import math
import sys
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad

import rudac as rd
from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch import ops
from rudac.torch._arguments import Arguments, autocast, number, require, require_tensors
from rudac.torch._custom_ops import is_watched


def _with_axes(x: Tensor, count: int) -> Tensor:
    """With leading axes of size 1 added, up to `count` in all."""
    return x if x.ndim == count else x[(None,) * (count - x.ndim)]


def _broadcast(*sizes: int) -> int:
    common = next((size for size in sizes if size != 1), 1)
    fits = all(size == 1 or size == common for size in sizes)
    require(fits, "the leading axes of 'query', 'key' and 'value' must broadcast, or for heads set enable_gqa=True")
    return common


def _share_heads(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> list[Tensor]:
    """Give `k` and `v` one number of heads, which divides that of `q`."""
    heads, key_heads, value_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if grouped:
        fits = all(count == heads or (count > 0 and heads % count == 0) for count in (key_heads, value_heads))
        require(fits, "the heads of 'key' and of 'value' must divide the heads of 'query'")
    else:
        heads = _broadcast(heads, key_heads, value_heads)
    shared = key_heads if key_heads == value_heads else math.lcm(key_heads, value_heads)

    def repeated(x: Tensor, count: int) -> Tensor:
        if x.shape[-3] == count:
            return x
        return x.unsqueeze(-3).expand(*x.shape[:-2], count // x.shape[-3], -1, -1).flatten(-4, -3)

    return [repeated(q, heads), repeated(k, shared), repeated(v, shared)]


def _one_batch_axis(x: Tensor, batch: list[int]) -> Tensor:
    """Broadcast the leading axes to `batch`, and merge them. That copies `x` only if no single stride walks them."""
    if list(x.shape[:-3]) != batch:
        x = x.expand(*batch, -1, -1, -1)
    return x.flatten(0, -4)


def broadcast(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[list[Tensor], list[int]]:
    """The three as [batch, head, token, feature], and the leading axes that the batch stands for."""
    if q.ndim == k.ndim == v.ndim == 4:
        batch_size, heads, _, _ = q.shape
        key_batch, key_heads, _, _ = k.shape
        if batch_size == key_batch == v.shape[0] and key_heads == v.shape[1] and (grouped or heads == key_heads):
            return [q, k, v], [batch_size]
    axes = max(q.ndim, k.ndim, v.ndim, 4)
    qkv = _share_heads(_with_axes(q, axes), _with_axes(k, axes), _with_axes(v, axes), grouped)
    batch = [_broadcast(*[x.shape[axis] for x in qkv]) for axis in range(axes - 3)]
    return [_one_batch_axis(x, batch) for x in qkv], batch


def _mask_options(mask: Tensor, q: Tensor, k: Tensor, batch: list[int], axes: int) -> Arguments:
    """The options of `ops.attention` that stand for `attn_mask`. The caller's tensors had up to `axes` axes."""
    # A `CausalBias` is a tensor in name only, and holds no elements.
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases is not None and isinstance(mask, biases.CausalBias):
        fits = (mask.seq_len_q, mask.seq_len_kv) == (q.shape[2], k.shape[2])
        require(fits, "'attn_mask' was made for other lengths than those of 'query' and 'key'")
        is_lower = mask.variant == biases.CausalVariant.LOWER_RIGHT
        return {"causal": True, "align": "bottom_right" if is_lower else "top_left"}
    require_tensors(attn_mask=mask)
    require(mask.dtype == torch.bool or mask.is_floating_point(), "'attn_mask' must hold booleans or floats")
    shape = (*batch, q.shape[1], q.shape[2], k.shape[2])
    fits = all(size == 1 or size == wanted for size, wanted in zip(mask.shape[::-1], shape[::-1], strict=False))
    require(fits and mask.ndim <= axes, "'attn_mask' must broadcast to the shape of the attention weights")
    mask = _with_axes(mask, len(shape))
    mask = mask.flatten(0, -4) if all(size == 1 for size in mask.shape[:-3]) else _one_batch_axis(mask, batch)
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _nested(query: Tensor, key: Tensor, value: Tensor, options: Arguments) -> Tensor:
    """Each entry of the batch is [head, token, feature], with its own number of tokens."""
    require(query.ndim == key.ndim == value.ndim == 4, "nested 'query', 'key' and 'value' must have 4 axes")
    require(query.size(0) == key.size(0) == value.size(0), "nested 'query', 'key' and 'value' need one batch size")
    entries = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    outs = [scaled_dot_product_attention(*entry, **options) for entry in entries]
    if query.layout == torch.strided:
        return torch.nested.as_nested_tensor(outs)
    is_packed = query.lengths() is None and isinstance(query.shape[2], torch.SymInt)
    require(is_packed, "a jagged 'query' must be ragged in its tokens, and have no holes")
    # With the queries' own offsets, the result has their shape, and can be added to them.
    rows = torch.cat([out.transpose(0, 1) for out in outs])
    return torch.nested.nested_tensor_from_jagged(rows, query.offsets()).transpose(1, 2)


@cache
def _plain_attention(causal: bool, layout: str) -> Callable[..., Tensor]:
    """The op as a function of `q`, `k`, `v` and `scale`."""
    free = "q", "k", "v", "scale"
    parameters = inspect.signature(rd.ops.attention).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name not in free}
    return rd.ops.attention.bind(**defaults | {"causal": causal, "layout": layout, "align": "top_left"})


def _is_plain(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> bool:
    """Whether the op takes the tensors as they are, and torch has no part in the call."""
    if not (type(q) is type(k) is type(v) is Tensor) or is_watched((q, k, v)) or torch._C._is_any_autocast_enabled():
        return False
    if q.is_nested or k.is_nested or v.is_nested or not (q.layout is k.layout is v.layout is torch.strided):
        return False
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    return (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (grouped or q_shape[1] == k_shape[1])
        and q_shape[3] > 0
        and v_shape[3] > 0
        and forward_ad._current_level < 0
    )


def _attend_plainly(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    """The general way gives the same, but its Python takes longer than attention on a few tokens."""
    strides = q.stride()
    with following_torch():
        if strides[1] >= strides[2]:
            return _plain_attention(causal, "bhsd")(q, k, v, scale=scale)
        out = _plain_attention(causal, "bshd")(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=scale)
    return out.transpose(1, 2)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, on tensors of [..., head, token, feature].

    Leading axes broadcast. `is_causal` pairs the first query with the first key. A boolean `attn_mask` keeps where it
    is True, and one of floats is added to the scores. A query that sees no key gives 0.
    """
    dropout_p = number(dropout_p, "dropout_p")
    has_options = attn_mask is not None or dropout_p != 0 or not (scale is None or type(scale) is float)
    if not has_options and _is_plain(query, key, value, enable_gqa):
        return _attend_plainly(query, key, value, bool(is_causal), scale)
    if all(isinstance(x, Tensor) and x.is_nested for x in (query, key, value)):
        require(attn_mask is None, "'attn_mask' cannot go with nested tensors")
        for_each = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return _nested(query, key, value, for_each)
    require_tensors(query=query, key=key, value=value)
    least = 3 if enable_gqa else 2
    require(min(query.ndim, key.ndim, value.ndim) >= least, f"'query', 'key' and 'value' need {least} axes or more")
    axes = max(query.ndim, key.ndim, value.ndim)
    q, k, v = autocast(query, key, value)
    (q, k, v), batch = broadcast(q, k, v, enable_gqa)
    # torch takes tensors without features, and the op does not.
    if q.shape[3] == k.shape[3] == 0:
        q, k = pad(q, (0, 1)), pad(k, (0, 1))
    has_no_values = v.shape[3] == 0
    if has_no_values:
        v = pad(v, (0, 1))
    options: Arguments = {"causal": is_causal, "align": "top_left", "scale": scale, "dropout": dropout_p}
    if attn_mask is not None:
        masking = _mask_options(attn_mask, q, k, batch, axes)
        require(not (is_causal and "causal" in masking), "a causal bias and 'is_causal' cannot go together")
        options.update(masking)
    # As in torch, the result is laid out as the queries are, so that a model's transpose back copies nothing.
    if q.stride(1) < q.stride(2):
        out = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
    else:
        out = ops.attention(q, k, v, layout="bhsd", **options)
    if has_no_values:
        out = out[..., :0]
    if axes == 4:
        return out
    # Give the batch its axes back, and drop those that the caller's tensors did not have.
    shape = (*batch, *out.shape[1:])
    return out.view(shape[-axes:])
