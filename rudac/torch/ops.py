"""The forward ops of `rudac.ops`, with the same arguments, for autograd and `torch.compile`.

Each runs where its tensors are, and is a custom op of the same name in `torch.ops.rudac`.
"""

from typing import Any

import torch
from torch import Tensor

from rudac.torch import _arguments, _library, _score_mods
from rudac.torch._arguments import number

__all__ = [
    "attention",
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "gated_delta_rule",
    "gated_delta_rule_update",
    "gated_rms_norm",
    "sigmoid_gate",
    "softplus_gate",
    "split_q_gate",
]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    causal: bool = False,
    align: str | None = None,
    window: tuple[int | None, int | None] | None = (None, None),
    softcap: float | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    q_documents: Tensor | None = None,
    k_documents: Tensor | None = None,
    q_positions: Tensor | None = None,
    k_positions: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    offset: int = 0,
    score_mod: Any = None,
    return_lse: bool = False,
) -> Any:
    """`rudac.ops.attention`. Gradients flow from `out` and `lse` to `q`, `k`, `v`, `bias` and `alibi_slopes`.

    Without a `seed`, dropout draws one from torch's generator for the device. It follows `torch.autocast`.
    """
    _arguments.require_tensors(4, q=q, k=k, v=v)
    _arguments.optional_tensors(mask=mask, bias=bias, q_documents=q_documents, k_documents=k_documents)
    _arguments.optional_tensors(q_positions=q_positions, k_positions=k_positions, alibi_slopes=alibi_slopes)
    scale, softcap, dropout = number(scale, "scale"), number(softcap, "softcap"), number(dropout, "dropout")
    key, digest = _score_mods.key_of(score_mod), None
    if key is not None and torch.is_grad_enabled():
        if any(x is not None and x.requires_grad for x in (q, k, v, bias, alibi_slopes)):
            digest = _library.invoke("_score_mod_digest", q.detach(), key)
    out, lse = _library.invoke(
        "attention",
        *_arguments.autocast(q, k, v),
        *(mask, bias, q_documents, k_documents, q_positions, k_positions),
        *(layout, scale, bool(causal), align),
        *_arguments.sides((None, None) if window is None else window, "window"),
        *(softcap, dropout, _arguments.dropout_seed(dropout, seed, q.device), _arguments.signed(offset, "offset")),
        *(key, alibi_slopes, digest),
    )
    return (out, lse) if return_lse else out


def _delta_tensors(q: Any, k: Any, v: Any, g: Any, beta: Any, **optional: Any) -> tuple[Any, ...]:
    _arguments.require_tensors(4, q=q, k=k, v=v)
    _arguments.require_tensors(g=g, beta=beta)
    _arguments.optional_tensors(**optional)
    return q, k, v, g, beta, *optional.values()


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    initial_state: Tensor | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(out, final_state)`, a token at a time. Gradients flow from both to all six inputs.

    With `gk`, `gv` or a `beta` for each feature, the backward pass raises.
    """
    _arguments.optional_tensors(gk=gk, gv=gv)
    tensors = _delta_tensors(q, k, v, g, beta, initial_state=initial_state, cu_seqlens=cu_seqlens)
    return _library.invoke("gated_delta_rule", *tensors, layout, number(scale, "scale"), bool(normalize_qk), gk, gv)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    initial_state: Tensor | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The results of `gated_delta_rule`, from matrix products over chunks of tokens."""
    tensors = _delta_tensors(q, k, v, g, beta, initial_state=initial_state, cu_seqlens=cu_seqlens)
    return _library.invoke(
        "chunk_gated_delta_rule", *tensors, layout, number(scale, "scale"), bool(normalize_qk), chunk_size
    )


def _refuse_gradients(name: str, *tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        _arguments.require(False, f"'{name}_update' has no gradient: call it under torch.no_grad(), or use '{name}'")


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`gated_delta_rule` for decoding: it advances `state` in place, and has no gradient."""
    _arguments.require_tensors(state=state)
    tensors = _delta_tensors(q, k, v, g, beta, state=state, cu_seqlens=cu_seqlens)
    _refuse_gradients("gated_delta_rule", *tensors)
    return _library.invoke("gated_delta_rule_update", *tensors, layout, number(scale, "scale"), bool(normalize_qk))


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(out, final_state)` of a causal depthwise convolution of `x`, which is [batch, token, channel]."""
    _arguments.require_tensors(x=x, weight=weight)
    _arguments.optional_tensors(bias=bias, initial_state=initial_state, cu_seqlens=cu_seqlens)
    return _library.invoke("causal_conv1d", x, weight, bias, initial_state, cu_seqlens, activation)


def causal_conv1d_update(
    x: Tensor,
    state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d` for decoding: it advances `state` in place, and has no gradient."""
    _arguments.require_tensors(x=x, state=state, weight=weight)
    _arguments.optional_tensors(bias=bias, cu_seqlens=cu_seqlens)
    _refuse_gradients("causal_conv1d", x, state, weight, bias)
    return _library.invoke("causal_conv1d_update", x, state, weight, bias, cu_seqlens, activation)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight * silu(gate), with the mean along the last axis."""
    _arguments.require_tensors(x=x, gate=gate, weight=weight)
    return _library.invoke("gated_rms_norm", x, gate, weight, number(eps, "eps"))


def sigmoid_gate(x: Tensor, gate: Tensor, *, round_bf16: bool = False) -> Tensor:
    """x * sigmoid(gate). The gradient passes straight through the rounding of `round_bf16`."""
    _arguments.require_tensors(x=x, gate=gate)
    return _library.invoke("sigmoid_gate", x, gate, bool(round_bf16))


def softplus_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * softplus(gate), with one gate for each head: `x` is [..., head, feature] and `gate` is [..., head]."""
    _arguments.require_tensors(x=x, gate=gate)
    return _library.invoke("softplus_gate", x, gate)


def split_q_gate(packed: Tensor, q_dim: int, group_dim: int | None = None) -> tuple[Tensor, Tensor]:
    """`(q, gate)` from rows that hold, for each group, `group_dim` queries and then that group's gates."""
    _arguments.require_tensors(packed=packed)
    return _library.invoke("split_q_gate", packed, q_dim, group_dim)
