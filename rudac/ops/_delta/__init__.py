"""The gated delta rule. For each token: S <- exp(g) S, then S <- S + beta k (v - S^T k)^T, and out = S^T (scale q)."""

from typing import Any, TypeVar

import rudac as rd
from rudac import Comptime, Mut, Tensor, f64
from rudac.ops._delta.backward import differentiate
from rudac.ops._delta.forward import scan, solve_ahead
from rudac.ops._delta.inputs import checked, tokens_first, with_feature_gates
from rudac.ops._delta.recurrent import recur
from rudac.ops._sequences import checking_offsets

F = TypeVar("F", bound=rd.Float)


@rd.program(wrapper=checking_offsets("q", 0))
def gated_delta_rule(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[rd.Float],
    beta: Tensor[rd.Float],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    initial_state: Tensor[rd.Float] | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[rd.Integer] | None = None,
    gk: Tensor[rd.Float] | None = None,
    gv: Tensor[rd.Float] | None = None,
) -> Any:
    """`(out, final_state)` of the gated delta rule, a token at a time.

    `layout` is "bshd" or "bhsd": batch, sequence, head and feature. `q` and `k` may have fewer heads than `v`. `g`, the
    log of the decay, and `beta` have the shape of `v` less its last axis. A state is f32, and is [sequence, value head,
    key feature, value feature]. `scale` defaults to 1 / sqrt(key features). `normalize_qk` gives queries and keys unit
    length first. `cu_seqlens` cuts a batch of one row into sequences: it holds each one's start, and then the end.

    `gk` and `gv` are the logs of further decays, for each key feature and each value feature of a value head. `beta`
    may likewise have the shape of `v`. These three have no backward pass.
    """
    by_feature = beta if beta.ndim == 4 else None
    inputs = checked(q, k, v, g, beta if by_feature is None else g, layout, scale, cu_seqlens)
    inputs = with_feature_gates(inputs, by_feature, gk, gv, layout)
    inputs.check_state(initial_state, "initial_state")
    config = inputs.configure("recurrent", normalize_qk)
    out, final = rd.empty(v.shape, v.dtype, clear=False), rd.empty(inputs.state_shape(), config.wide, clear=False)
    recur(inputs, initial_state, tokens_first(out, layout), final, False, config, cubes=inputs.grid(config))
    inputs.sequences.clear_gaps(tokens_first(out, layout))
    return out, final


@rd.program(wrapper=checking_offsets("q", 0))
def gated_delta_rule_update(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[rd.Float],
    beta: Tensor[rd.Float],
    state: Mut[Tensor[rd.Float]],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[rd.Integer] | None = None,
) -> Any:
    """`gated_delta_rule` for decoding: it advances `state` in place, and returns only `out`."""
    inputs = checked(q, k, v, g, beta, layout, scale, cu_seqlens)
    inputs.check_state(state, "state")
    config, out = inputs.configure("recurrent", normalize_qk), rd.empty(v.shape, v.dtype, clear=False)
    recur(inputs, None, tokens_first(out, layout), state, True, config, cubes=inputs.grid(config))
    inputs.sequences.clear_gaps(tokens_first(out, layout))
    return out


@rd.program(wrapper=checking_offsets("q", 0))
def chunk_gated_delta_rule(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[rd.Float],
    beta: Tensor[rd.Float],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    initial_state: Tensor[rd.Float] | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[rd.Integer] | None = None,
    chunk_size: Comptime[int | None] = None,
) -> Any:
    """The results of `gated_delta_rule`, from matrix products over chunks of tokens.

    A chunk has at most `chunk_size` tokens, and fewer if the device needs that. None picks what is fastest there.
    """
    inputs = checked(q, k, v, g, beta, layout, scale, cu_seqlens)
    inputs.check_state(initial_state, "initial_state")
    config = inputs.configure("forward", normalize_qk, chunk_size)
    out, final = rd.empty(v.shape, v.dtype, clear=False), rd.empty(inputs.state_shape(), config.wide, clear=False)
    rows = tokens_first(out, layout)
    if chunk_size is None and inputs.sequences.tokens <= config.brief:
        stepwise = inputs.configure("recurrent", normalize_qk)
        recur(inputs, initial_state, rows, final, False, stepwise, cubes=inputs.grid(stepwise))
    else:
        squares, factors = solve_ahead(inputs, config)
        scan(inputs, squares, factors, initial_state, rows, final, None, config, cubes=inputs.grid(config))
    inputs.sequences.clear_gaps(rows)
    return out, final


@rd.program(wrapper=checking_offsets("q", 1))
def gated_delta_rule_backward(
    grad: Tensor[rd.Float],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[rd.Float],
    beta: Tensor[rd.Float],
    *,
    grad_state: Tensor[rd.Float] | None = None,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    initial_state: Tensor[rd.Float] | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[rd.Integer] | None = None,
    chunk_size: Comptime[int | None] = None,
) -> Any:
    """`(dq, dk, dv, dg, dbeta, dstate)`, from the gradients of `out` and of the final state.

    The other arguments are those of the forward call. It recomputes the state at the start of each chunk, and keeps
    nothing else of the forward pass. The same arguments give the same bits.
    """
    inputs = checked(q, k, v, g, beta, layout, scale, cu_seqlens)
    rd.require(grad.ndim == 4 and grad.shape == v.shape, "'grad' must have the shape of 'v'")
    inputs.check_state(initial_state, "initial_state")
    inputs.check_state(grad_state, "grad_state")
    config = inputs.configure("backward", normalize_qk, chunk_size)
    results = [rd.empty(x.shape, x.dtype, clear=False) for x in (q, k, v, g, beta)]
    dstate = rd.empty(inputs.state_shape(), config.wide, clear=False)
    gradients = [tokens_first(x, layout) for x in results]
    differentiate(inputs, initial_state, tokens_first(grad, layout), grad_state, gradients, dstate, config)
    inputs.sequences.clear_gaps(*gradients)
    return (*results, dstate)
