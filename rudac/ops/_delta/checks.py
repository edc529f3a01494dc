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
    g: Tensor[Float],
    beta: Tensor[Float],
    layout: Comptime[str],
    scale: f64 | None,
    cu_seqlens: Tensor[Integer] | None,
) -> Inputs:
    check_layout(layout)
    for name, x in (("q", q), ("k", k), ("v", v)):
        rd.require(x.ndim == 4, f"'{name}' must have 4 axes, in the order '{layout}', but it has {x.ndim}")
    for name, x in (("g", g), ("beta", beta)):
        rd.require(x.ndim == 3 and x.shape == v.shape[:3], f"'{name}' must have the shape of 'v', less its last axis")
    q, k, v, g, beta = [tokens_first(x, layout) for x in (q, k, v, g, beta)]
    key_size = rd.static(q.shape[3])
    rd.require(0 < key_size <= MAX_KEY_SIZE, f"'q' must have between 1 and {MAX_KEY_SIZE} features")
    rd.require(rd.static(k.shape[3]) == key_size and k.shape == q.shape, "'k' must have the shape of 'q'")
    rd.require(rd.static(v.shape[3]) > 0, "'v' must have at least 1 feature")
    rd.require(v.shape[:2] == q.shape[:2], "'v' must have the batch size and length of 'q'")
    divides = v.shape[2] % max(k.shape[2], 1) == 0 and (k.shape[2] > 0 or v.shape[2] == 0)
    rd.require(divides, "the heads of 'q' and 'k' must divide the heads of 'v'")
    factor = rd.cast(1 / math.sqrt(key_size) if scale is None else scale, compute_type(q.dtype))
    rd.require(rd.isfinite(factor), "'scale' must be finite")
    return Inputs(q, k, v, g, beta, factor, sequences_of(q, cu_seqlens))


@rd.func
def with_feature_gates(
    inputs: Inputs,
    beta: Tensor[Float] | None,
    gk: Tensor[Float] | None,
    gv: Tensor[Float] | None,
    layout: Comptime[str],
) -> Inputs:
    """Add the gates that have a value for each feature, which only the recurrence takes. None changes nothing."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if beta is None:
        beta = inputs.beta
    else:
        beta = _feature_gate(beta, v, v.shape[3], layout, "'beta' must have the shape of 'v'")
    if gk is not None:
        gk = _feature_gate(gk, v, k.shape[3], layout, "'gk' must have the shape of 'v', but the features of 'k'")
    if gv is not None:
        gv = _feature_gate(gv, v, v.shape[3], layout, "'gv' must have the shape of 'v'")
    return Inputs(q, k, v, inputs.g, beta, inputs.scale, inputs.sequences, gk, gv)


@rd.func
def _feature_gate(
    gate: Tensor[Float], v: Tensor[Float], features: int, layout: Comptime[str], message: Comptime[str]
) -> Tensor[Float]:
    rd.require(gate.ndim == 4 and tokens_first(gate, layout).shape == (*v.shape[:3], features), message)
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
