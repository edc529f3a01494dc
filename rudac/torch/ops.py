"""The forward ops of `rudac.ops`, with the same arguments, for autograd and `torch.compile`.

Each runs where its tensors are, and is a custom op of the same name in `torch.ops.rudac`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rudac import ArgumentError
from rudac.torch._arguments import (
    autocast,
    dropout_seed,
    number,
    optional_tensors,
    require_tensors,
    signed,
    window_sides,
)
from rudac.torch._custom_ops import invoke, score_mods

__all__ = [
    "append_to_cache",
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
    score_mod: Callable[..., float] | None = None,
    sinks: Tensor | None = None,
    k_lengths: Tensor | None = None,
    k_starts: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`rudac.ops.attention`. Gradients flow from `out` and `lse` to `q`, `k`, `v`, `bias`, `alibi_slopes` and `sinks`.

    Without a `seed`, dropout draws one from torch's generator for the device. It follows `torch.autocast`. With
    `block_table` or `cu_seqlens`, the backward pass raises.
    """
    require_tensors(4, q=q, k=k, v=v)
    tensors = {
        "mask": mask,
        "bias": bias,
        "q_documents": q_documents,
        "k_documents": k_documents,
        "q_positions": q_positions,
        "k_positions": k_positions,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "k_lengths": k_lengths,
        "k_starts": k_starts,
        "block_table": block_table,
        "cu_seqlens": cu_seqlens,
    }
    optional_tensors(**tensors)
    scale, softcap, dropout = number(scale, "scale"), number(softcap, "softcap"), number(dropout, "dropout")
    key = score_mods.key_of(score_mod)
    digest = None
    if key is not None and _needs_gradient(q, k, v, bias, alibi_slopes, sinks):
        digest = invoke("_score_mod_digest", q=q.detach(), score_mod=key)
    q, k, v = autocast(q, k, v)
    left, right = (None, None) if window is None else window_sides(window, "window")
    out, lse = invoke(
        "attention",
        q=q,
        k=k,
        v=v,
        **tensors,
        layout=layout,
        scale=scale,
        causal=bool(causal),
        align=align,
        window_left=left,
        window_right=right,
        softcap=softcap,
        dropout=dropout,
        seed=dropout_seed(dropout, seed, q.device),
        offset=signed(offset, "offset"),
        score_mod=key,
        score_mod_digest=digest,
    )
    return (out, lse) if return_lse else out


def append_to_cache(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    k_lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    layout: str = "bshd",
) -> None:
    """Write new keys and values to the caches in place, at each sequence's length. It has no gradient."""
    tensors = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    require_tensors(4, **tensors)
    require_tensors(k_lengths=k_lengths)
    optional = {"block_table": block_table, "cu_seqlens": cu_seqlens}
    optional_tensors(**optional)
    if _needs_gradient(*tensors.values()):
        raise ArgumentError("'append_to_cache' has no gradient: call it under torch.no_grad()")
    invoke("append_to_cache", **tensors, k_lengths=k_lengths, **optional, layout=layout)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _refuse_gradients(name: str, *tensors: Tensor | None) -> None:
    if _needs_gradient(*tensors):
        raise ArgumentError(f"'{name}_update' has no gradient: call it under torch.no_grad(), or use '{name}'")


def _delta_tensors(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor, **optional: Tensor | None
) -> dict[str, Tensor | None]:
    """Check the tensors of a delta rule, and name them."""
    require_tensors(4, q=q, k=k, v=v)
    require_tensors(beta=beta)
    optional_tensors(g=g, **optional)
    return {"q": q, "k": k, "v": v, "g": g, "beta": beta, **optional}


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    initial_state: Tensor | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    token_states: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(out, final_state)`, a token at a time. Gradients flow from both to the six inputs and to `gk`.

    With `gv` or a `beta` for each feature the backward pass raises, as it does from the states of `token_states`.
    """
    tensors = _delta_tensors(q, k, v, g, beta, initial_state=initial_state, cu_seqlens=cu_seqlens, gk=gk, gv=gv)
    return invoke(
        "gated_delta_rule",
        **tensors,
        layout=layout,
        scale=number(scale, "scale"),
        normalize_qk=bool(normalize_qk),
        token_states=bool(token_states),
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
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
    return invoke(
        "chunk_gated_delta_rule",
        **tensors,
        layout=layout,
        scale=number(scale, "scale"),
        normalize_qk=bool(normalize_qk),
        chunk_size=chunk_size,
    )


def gated_delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    state: Tensor,
    *,
    layout: str = "bshd",
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """`gated_delta_rule` for decoding: it advances `state` in place, and has no gradient."""
    require_tensors(state=state)
    tensors = _delta_tensors(q, k, v, g, beta, state=state, cu_seqlens=cu_seqlens)
    _refuse_gradients("gated_delta_rule", *tensors.values())
    scale = number(scale, "scale")
    return invoke("gated_delta_rule_update", **tensors, layout=layout, scale=scale, normalize_qk=bool(normalize_qk))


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
    require_tensors(x=x, weight=weight)
    optional = {"bias": bias, "initial_state": initial_state, "cu_seqlens": cu_seqlens}
    optional_tensors(**optional)
    return invoke("causal_conv1d", x=x, weight=weight, **optional, activation=activation)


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
    require_tensors(x=x, state=state, weight=weight)
    optional_tensors(bias=bias, cu_seqlens=cu_seqlens)
    _refuse_gradients("causal_conv1d", x, state, weight, bias)
    return invoke(
        "causal_conv1d_update", x=x, state=state, weight=weight, bias=bias, cu_seqlens=cu_seqlens, activation=activation
    )


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, *, eps: float = 1e-6) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * weight * silu(gate), with the mean along the last axis."""
    require_tensors(x=x, gate=gate, weight=weight)
    return invoke("gated_rms_norm", x=x, gate=gate, weight=weight, eps=number(eps, "eps"))


def sigmoid_gate(x: Tensor, gate: Tensor, *, round_bf16: bool = False) -> Tensor:
    """x * sigmoid(gate). The gradient passes straight through the rounding of `round_bf16`."""
    require_tensors(x=x, gate=gate)
    return invoke("sigmoid_gate", x=x, gate=gate, round_bf16=bool(round_bf16))


def softplus_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * softplus(gate), with one gate for each head: `x` is [..., head, feature] and `gate` is [..., head]."""
    require_tensors(x=x, gate=gate)
    return invoke("softplus_gate", x=x, gate=gate)


def split_q_gate(packed: Tensor, q_dim: int, group_dim: int | None = None) -> tuple[Tensor, Tensor]:
    """`(q, gate)` from rows that hold, for each group, `group_dim` queries and then that group's gates."""
    require_tensors(packed=packed)
    return invoke("split_q_gate", packed=packed, q_dim=q_dim, group_dim=group_dim)
