"""Attention from [batch, head, token, feature] to [batch, token, head, feature], as transformers wants it."""

import torch
from torch import Tensor

import rudac as rd
from rudac import Comptime, Float, Integer, f64
from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch import ops
from rudac.torch._arguments import Arguments
from rudac.torch._custom_ops import is_watched
from rudac.torch._drop_ins.sdpa import broadcast


@rd.program
def attention_heads_first(
    q: rd.Tensor[Float],
    k: rd.Tensor[Float],
    v: rd.Tensor[Float],
    scale: f64 | None = None,
    softcap: f64 | None = None,
    causal: Comptime[bool] = False,
    align: Comptime[str | None] = None,
    window: tuple[int | None, int | None] | None = None,
    k_starts: rd.Tensor[Integer] | None = None,
    k_lengths: rd.Tensor[Integer] | None = None,
    sinks: rd.Tensor[Float] | None = None,
) -> rd.Tensor[Float]:
    """The usual options only. From Python, each other option and each transposition would cost microseconds."""
    return rd.ops.attention(
        q.swapaxes(1, 2), k.swapaxes(1, 2), v.swapaxes(1, 2), scale=scale, softcap=softcap,
        causal=causal, align=align, window=window, k_starts=k_starts, k_lengths=k_lengths, sinks=sinks,
    )  # fmt: skip


_USUAL = frozenset({"scale", "softcap", "causal", "align", "window", "k_starts", "k_lengths", "sinks"})


def _is_usual(q: Tensor, k: Tensor, v: Tensor, options: Arguments) -> bool:
    """Whether the program takes the call as it is, and torch has no part in it."""
    if is_watched((q, k, v, options.get("sinks"))) or torch._C._is_any_autocast_enabled():
        return False
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    return (
        options.keys() <= _USUAL
        and type(options.get("scale", 1.0)) is type(options.get("softcap", 1.0)) is float
        and q.dtype is k.dtype is v.dtype
        and len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
    )


def attend(query: Tensor, key: Tensor, value: Tensor, options: Arguments) -> Tensor:
    """`options` are those of `ops.attention`. Leading axes broadcast, and mixed types are promoted."""
    if _is_usual(query, key, value, options):
        with following_torch():
            return attention_heads_first(query, key, value, **options)
    q, k, v = query, key, value
    if "block_table" not in options:
        (q, k, v), _ = broadcast(q, k, v, grouped=True)
    if not q.dtype == k.dtype == v.dtype:
        common = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(common), k.to(common), v.to(common)
    out = ops.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    was_widened = v.dtype != value.dtype and out.dtype == v.dtype
    return out.to(value.dtype) if was_widened else out
