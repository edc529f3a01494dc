"""The delta rule's family. Each value head has a state S, as [key, value], and for each token:

    S <- diag(exp(g)) S;    S <- S + beta k (v - S^T k)^T;    out = S^T (scale q)

g is 0 in DeltaNet, one number in Gated DeltaNet, and one for each channel of the keys in Kimi's KDA.

The algorithms are in `recurrent.py`, in `decays.py`, `chunk.py` and `forward.py`, and in `backward.py` with
`decay_gradients.py`. How their work is divided is in `config.py`, `presolve.py`, `backward_schedule.py` and
`partial_sums.py`.
"""

from typing import TypeVar

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor, f64
from rudac.ops._common.checks import require_same_shape
from rudac.ops._common.sequences import checking_offsets
from rudac.ops._delta.backward_schedule import Gradients, fill_gradients
from rudac.ops._delta.checks import check_chunk_size, check_state, checked_inputs, with_further_decays
from rudac.ops._delta.forward import scan
from rudac.ops._delta.inputs import tokens_first
from rudac.ops._delta.presolve import presolve
from rudac.ops._delta.recurrent import recur, recur_keeping_states

F = TypeVar("F", bound=Float)


@rd.program(wrapper=checking_offsets("q", 0))
def gated_delta_rule(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[Float] | None,
    beta: Tensor[Float],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    initial_state: Tensor[Float] | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[Integer] | None = None,
    gk: Tensor[Float] | None = None,
    gv: Tensor[Float] | None = None,
    token_states: Comptime[bool] = False,
) -> tuple[Tensor[F], Tensor[Float]]:
    """`(out, final_state)` of the gated delta rule, a token at a time.

    `layout` is "bshd" or "bhsd": batch, sequence, head and feature. `q` and `k` may have fewer heads than `v`. `beta`
    has the shape of `v` less its last axis. So has `g`, the log of the decay, unless it has a last axis of key features
    or is None. A state is f32, and is [sequence, value head, key feature, value feature]. `scale` defaults to
    1 / sqrt(key features). `normalize_qk` gives queries and keys unit length first. `cu_seqlens` cuts a batch of one
    row into sequences: it holds each one's start, and then the end.

    `gk` and `gv` are the logs of further decays, for each key feature and each value feature of a value head. `beta`
    may likewise have the shape of `v`. The last two have no backward pass.

    With `token_states`, the second result is the state after every token. It has the first three axes of `v`.
    """
    inputs = checked_inputs(q, k, v, g, beta, layout, scale, cu_seqlens, beta_by_feature=beta.ndim == 4)
    inputs = with_further_decays(inputs, gk, gv, layout)
    check_state(inputs, initial_state, "initial_state")
    config = inputs.configure("recurrent", normalize_qk)
    out = rd.empty(v.shape, v.dtype, clear=False)
    rows = tokens_first(out, layout)
    if token_states:
        states = rd.empty((*v.shape[:3], config.key_size, v.shape[3]), config.compute, clear=False)
        recur_keeping_states(
            inputs, initial_state, rows, tokens_first(states, layout), config, cubes=inputs.grid(config)
        )
        inputs.sequences.clear_gaps(tokens_first(states.reshape(*v.shape[:3], config.key_size * v.shape[3]), layout))
    else:
        states = rd.empty(inputs.state_shape(), config.compute, clear=False)
        recur(inputs, initial_state, rows, states, config, cubes=inputs.grid(config))
    inputs.sequences.clear_gaps(rows)
    return out, states


@rd.program(wrapper=checking_offsets("q", 0))
def gated_delta_rule_update(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[Float] | None,
    beta: Tensor[Float],
    state: Mut[Tensor[Float]],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[Integer] | None = None,
) -> Tensor[F]:
    """`gated_delta_rule` for decoding: it advances `state` in place, and returns only `out`."""
    inputs = checked_inputs(q, k, v, g, beta, layout, scale, cu_seqlens)
    check_state(inputs, state, "state")
    config = inputs.configure("recurrent", normalize_qk)
    out = rd.empty(v.shape, v.dtype, clear=False)
    recur(inputs, None, tokens_first(out, layout), state, config, in_place=True, cubes=inputs.grid(config))
    inputs.sequences.clear_gaps(tokens_first(out, layout))
    return out


@rd.program(wrapper=checking_offsets("q", 0))
def chunk_gated_delta_rule(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[Float] | None,
    beta: Tensor[Float],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    initial_state: Tensor[Float] | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[Integer] | None = None,
    chunk_size: Comptime[int | None] = None,
) -> tuple[Tensor[F], Tensor[Float]]:
    """The results of `gated_delta_rule`, from matrix products over chunks of tokens.

    A chunk has at most `chunk_size` tokens, and fewer if the device needs that. None picks what is fastest there.
    """
    inputs = checked_inputs(q, k, v, g, beta, layout, scale, cu_seqlens)
    check_state(inputs, initial_state, "initial_state")
    check_chunk_size(chunk_size)
    config = inputs.configure("chunked", normalize_qk, chunk_size)
    out = rd.empty(v.shape, v.dtype, clear=False)
    final_state = rd.empty(inputs.state_shape(), config.compute, clear=False)
    rows = tokens_first(out, layout)
    if chunk_size is None and inputs.sequences.tokens <= config.max_recurrent_tokens:
        recurrent = inputs.configure("recurrent", normalize_qk)
        recur(inputs, initial_state, rows, final_state, recurrent, cubes=inputs.grid(recurrent))
    else:
        solutions = presolve(inputs, config)
        scan(inputs, solutions, initial_state, config, out=rows, final_state=final_state, cubes=inputs.grid(config))
    inputs.sequences.clear_gaps(rows)
    return out, final_state


@rd.program(wrapper=checking_offsets("q", 1))
def gated_delta_rule_backward(
    grad: Tensor[Float],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    g: Tensor[Float] | None,
    beta: Tensor[Float],
    *,
    grad_state: Tensor[Float] | None = None,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    initial_state: Tensor[Float] | None = None,
    normalize_qk: Comptime[bool] = False,
    cu_seqlens: Tensor[Integer] | None = None,
    chunk_size: Comptime[int | None] = None,
) -> tuple[Tensor[Float], ...]:
    """`(dq, dk, dv, dg, dbeta, dstate)`, from the gradients of `out` and of the final state.

    The other arguments are those of the forward call. It recomputes the state at the start of each chunk, and keeps
    nothing else of the forward pass. The same arguments give the same bits. A `g` of None counts as zeros.
    """
    inputs = checked_inputs(q, k, v, g, beta, layout, scale, cu_seqlens)
    require_same_shape(grad, "grad", v, "v")
    check_state(inputs, initial_state, "initial_state")
    check_state(inputs, grad_state, "grad_state")
    check_chunk_size(chunk_size)
    config = inputs.configure("backward", normalize_qk, chunk_size)
    results = [rd.empty(x.shape, x.dtype, clear=False) for x in (q, k, v, beta if g is None else g, beta)]
    dstate = rd.empty(inputs.state_shape(), config.compute, clear=False)
    dq, dk, dv, dg, dbeta = [tokens_first(x, layout) for x in results]
    gradients = Gradients(dq, dk, dv, dg, dbeta, dstate)
    fill_gradients(gradients, inputs, initial_state, tokens_first(grad, layout), grad_state, config)
    inputs.sequences.clear_gaps(dq, dk, dv, dg, dbeta)
    return (*results, dstate)
