"""The checks on the convolution's arguments."""

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Tensor
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.sequences import sequences_of
from rudac.ops._convolution.config import configure
from rudac.ops._convolution.inputs import Inputs

MAX_TAPS = 64


@rd.func
def checked_inputs(
    x: Tensor[Float],
    weight: Tensor[Float],
    bias: Tensor[Float] | None,
    activation: Comptime[str | None],
    state: Tensor[Float] | None,
    cu_seqlens: Tensor[Integer] | None,
) -> Inputs:
    rd.require(activation in (None, "silu"), f"'activation' must be 'silu' or None, not {activation!r}")
    rd.require(x.ndim == 3, f"'x' must have 3 axes, batch, token and channel, but it has {x.ndim}")
    fits = weight.ndim == 2 and len(weight) == x.shape[2]
    rd.require(fits, "'weight' must be [channel, tap], for the channels of 'x'")
    taps = rd.static(weight.shape[1])
    rd.require(0 < taps <= MAX_TAPS, f"'weight' must have between 1 and {MAX_TAPS} taps")
    if bias is not None:
        rd.require(bias.ndim == 1 and len(bias) == x.shape[2], "'bias' must have 1 axis, as long as the last of 'x'")
    config = configure(taps, activation == "silu", compute_type(x.dtype, weight.dtype), cu_seqlens is not None)
    return Inputs(x, weight, bias, state, sequences_of(x, cu_seqlens), config)


@rd.func
def check_state(inputs: Inputs, state: Tensor[Float] | None, name: Comptime[str]) -> None:
    if state is not None:
        fits = state.ndim == 3 and state.shape == inputs.state_shape()
        rd.require(fits, f"'{name}' must have the shape [sequences, taps - 1, channels]")


@rd.func
def checked_cache_length(inputs: Inputs, state: Tensor[Float]) -> int:
    """How many tokens the state of an update holds, which may be more than the convolution reads."""
    fits = state.ndim == 3 and state.shape[0] == inputs.sequences.count and state.shape[2] == inputs.x.shape[2]
    rd.require(fits, "'state' must have the shape [sequences, tokens, channels]")
    length = rd.static(state.shape[1])
    is_in_range = inputs.config.taps - 1 <= length <= MAX_TAPS
    rd.require(is_in_range, f"'state' must hold between taps - 1 and {MAX_TAPS} tokens")
    return length
