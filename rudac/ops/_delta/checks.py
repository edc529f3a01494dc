"""The checks on the delta rule's arguments."""

import math

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Tensor, f64
from rudac.ops._common.checks import check_layout
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.sequences import sequences_of
from rudac.ops._delta.inputs import Inputs, tokens_first

MAX_KEY_SIZE = 4096


@rd.func
def checked_inputs(
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    g: Tensor[Float] | None,
    beta: Tensor[Float],
    layout: Comptime[str],
    scale: f64 | None,
    cu_seqlens: Tensor[Integer] | None,
    beta_by_feature: Comptime[bool] = False,
) -> Inputs:
    check_layout(layout)
    for name, x in (("q", q), ("k", k), ("v", v)):
        rd.require(x.ndim == 4, f"'{name}' must have 4 axes, in the order '{layout}', but it has {x.ndim}")
    q, k, v = [tokens_first(x, layout) for x in (q, k, v)]
    key_size = rd.static(q.shape[3])
    rd.require(0 < key_size <= MAX_KEY_SIZE, f"'q' must have between 1 and {MAX_KEY_SIZE} features")
    rd.require(rd.static(k.shape[3]) == key_size and k.shape == q.shape, "'k' must have the shape of 'q'")
    rd.require(rd.static(v.shape[3]) > 0, "'v' must have at least 1 feature")
    rd.require(v.shape[:2] == q.shape[:2], "'v' must have the batch size and length of 'q'")
    divides = v.shape[2] % max(k.shape[2], 1) == 0 and (k.shape[2] > 0 or v.shape[2] == 0)
    rd.require(divides, "the heads of 'q' and 'k' must divide the heads of 'v'")
    factor = rd.cast(1 / math.sqrt(key_size) if scale is None else scale, compute_type(q.dtype))
    rd.require(rd.isfinite(factor), "'scale' must be finite")
    if g is not None:
        problem = "'g' must have the shape of 'v', less its last axis or with the features of 'k'"
        g = _checked_gate(g, (*v.shape[:3], key_size) if g.ndim == 4 else v.shape[:3], layout, problem)
    if beta_by_feature:
        beta = _checked_gate(beta, v.shape, layout, "'beta' must have the shape of 'v'")
    else:
        beta = _checked_gate(beta, v.shape[:3], layout, "'beta' must have the shape of 'v', less its last axis")
    return Inputs(q, k, v, g, beta, factor, sequences_of(q, cu_seqlens))


@rd.func
def with_further_decays(
    inputs: Inputs, gk: Tensor[Float] | None, gv: Tensor[Float] | None, layout: Comptime[str]
) -> Inputs:
    """Add the decays that only the recurrence takes."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if gk is not None:
        problem = "'gk' must have the shape of 'v', but the features of 'k'"
        gk = _checked_gate(gk, (*v.shape[:3], k.shape[3]), layout, problem)
    if gv is not None:
        gv = _checked_gate(gv, v.shape, layout, "'gv' must have the shape of 'v'")
    return Inputs(q, k, v, inputs.g, inputs.beta, inputs.scale, inputs.sequences, gk, gv)


@rd.func
def _checked_gate(
    gate: Tensor[Float], shape: tuple[int, ...], layout: Comptime[str], message: Comptime[str]
) -> Tensor[Float]:
    """The gate as [batch, token, head, ...], in which order it must have that shape."""
    rd.require(gate.ndim == len(shape) and tokens_first(gate, layout).shape == shape, message)
    return tokens_first(gate, layout)


@rd.func
def check_state(inputs: Inputs, state: Tensor[Float] | None, name: Comptime[str]) -> None:
    if state is not None:
        dtype = compute_type(inputs.v.dtype)
        rd.require(state.dtype == dtype, f"'{name}' holds {state.dtype}, but must hold {dtype}")
        fits = state.ndim == 4 and state.shape == inputs.state_shape()
        rd.require(fits, f"'{name}' must have the shape [sequences, value heads, key features, value features]")


@rd.func
def check_chunk_size(chunk_size: object) -> None:
    if chunk_size is not None:
        is_count = isinstance(chunk_size, int) and not isinstance(chunk_size, bool) and chunk_size > 0
        rd.require(is_count, f"'chunk_size' must be a positive integer or None, not {chunk_size!r}")
