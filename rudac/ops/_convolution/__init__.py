"""The causal depthwise convolution that comes before the delta rule. `forward.py` and `backward.py` have the sums."""

from typing import TypeVar

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor
from rudac.ops._common.checks import require_same_shape
from rudac.ops._common.sequences import checking_offsets
from rudac.ops._convolution.backward import convolve_back, state_back
from rudac.ops._convolution.checks import check_state, checked_cache_length, checked_inputs
from rudac.ops._convolution.forward import convolve, save_last_inputs
from rudac.ops._convolution.inputs import Inputs

F = TypeVar("F", bound=Float)


@rd.func
def _outputs(inputs: Inputs) -> Tensor[Float]:
    out = rd.empty(inputs.x.shape, inputs.x.dtype, clear=False)
    convolve(inputs, out, cubes=inputs.grid(inputs.slots()))
    inputs.sequences.clear_gaps(out)
    return out


@rd.program(wrapper=checking_offsets("x", 0))
def causal_conv1d(
    x: Tensor[F],
    weight: Tensor[Float],
    bias: Tensor[Float] | None = None,
    *,
    activation: Comptime[str | None] = None,
    initial_state: Tensor[F] | None = None,
    cu_seqlens: Tensor[Integer] | None = None,
) -> tuple[Tensor[Float], Tensor[F]]:
    """`(out, final_state)` of a convolution along the tokens, with a filter for each channel.

    `x` is [batch, token, channel], and `weight` is [channel, tap], with the last tap on the current token. `activation`
    is "silu" or None. A state is [sequence, taps - 1, channel], and holds the latest inputs, oldest first. `cu_seqlens`
    cuts a batch of one row into sequences: it holds each one's start, and then the end.
    """
    inputs = checked_inputs(x, weight, bias, activation, initial_state, cu_seqlens)
    check_state(inputs, initial_state, "initial_state")
    out = _outputs(inputs)
    final_state = rd.empty(inputs.state_shape(), x.dtype, clear=False)
    if inputs.config.taps > 1:
        save_last_inputs(inputs, final_state, inputs.config.taps - 1, cubes=inputs.grid(len(final_state)))
    return out, final_state


@rd.program(wrapper=checking_offsets("x", 0))
def causal_conv1d_update(
    x: Tensor[F],
    state: Mut[Tensor[F]],
    weight: Tensor[Float],
    bias: Tensor[Float] | None = None,
    *,
    activation: Comptime[str | None] = None,
    cu_seqlens: Tensor[Integer] | None = None,
) -> Tensor[Float]:
    """`causal_conv1d` for decoding: it advances `state` in place, and returns only `out`.

    The state may hold more than the taps - 1 latest inputs.
    """
    inputs = checked_inputs(x, weight, bias, activation, state, cu_seqlens)
    length = checked_cache_length(inputs, state)
    out = _outputs(inputs)
    if length > 0:
        # A launch refuses one tensor as both an input and an output, so the state is passed only once.
        stateless = Inputs(x, weight, bias, None, inputs.sequences, inputs.config)
        save_last_inputs(stateless, state, length, in_place=True, cubes=inputs.grid(len(state)))
    return out


@rd.program(wrapper=checking_offsets("x", 1))
def causal_conv1d_backward(
    grad: Tensor[Float],
    x: Tensor[F],
    weight: Tensor[Float],
    bias: Tensor[Float] | None = None,
    *,
    grad_state: Tensor[Float] | None = None,
    activation: Comptime[str | None] = None,
    initial_state: Tensor[F] | None = None,
    cu_seqlens: Tensor[Integer] | None = None,
) -> tuple[Tensor[F], Tensor[Float], Tensor[Float], Tensor[F]]:
    """`(dx, dweight, dbias, dstate)`, from the gradients of `out` and of the final state.

    The other arguments are those of the forward call. A bias or a state that was left out counts as zeros.
    """
    inputs = checked_inputs(x, weight, bias, activation, initial_state, cu_seqlens)
    require_same_shape(grad, "grad", x, "x")
    check_state(inputs, initial_state, "initial_state")
    check_state(inputs, grad_state, "grad_state")
    taps, slots = inputs.config.taps, inputs.slots()
    dx = rd.empty(x.shape, x.dtype, clear=False)
    dstate = rd.empty(inputs.state_shape(), x.dtype, clear=False)
    partials = rd.empty((slots, taps + 1, x.shape[2]), inputs.config.compute, clear=False)
    convolve_back(inputs, grad, grad_state, dx, partials, cubes=inputs.grid(slots))
    inputs.sequences.clear_gaps(dx)
    if taps > 1:
        state_back(inputs, grad, grad_state, dstate, cubes=inputs.grid(len(dstate)))
    totals = partials.sum(axis=0)
    dweight = totals[:taps].T.astype(weight.dtype)
    dbias = totals[taps].astype(weight.dtype if bias is None else bias.dtype)
    return dx, dweight, dbias, dstate
