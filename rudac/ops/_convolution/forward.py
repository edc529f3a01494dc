"""The causal convolution. For each channel, with n taps:

    y[t]   = bias + sum over j of weight[j] x[t + j - (n - 1)]
    out[t] = silu(y[t]), or y[t] without an activation

A state holds the inputs that came before a sequence, so it is read as x at negative positions.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._common.numerics import times_sigmoid
from rudac.ops._common.sequences import Sequence
from rudac.ops._convolution.inputs import Inputs


@rd.func
def weighted_sums(
    inputs: Inputs, sequence: Sequence, start: int, count: Comptime[int], state: Tensor[Float] | None
) -> Tile[Float]:
    """y, for `count` tokens from `start` on."""
    y = rd.zeros((count, inputs.config.channels), inputs.config.compute)
    if inputs.bias is not None:
        y += inputs.load(inputs.bias[None], 0, 1)
    for tap in inputs.taps():
        y += inputs.window(tap, sequence, start, count, state) * inputs.tap_weights(tap)
    return y


@rd.func
def write_outputs(
    inputs: Inputs, out: Mut[Tensor[Float]], sequence: Sequence, start: int, state: Tensor[Float] | None
) -> None:
    y = weighted_sums(inputs, sequence, start, inputs.config.tokens, state)
    inputs.store(sequence.rows(out), start, times_sigmoid(y, y) if inputs.config.silu else y)


@rd.launch(flush_denormals=True)
def convolve(inputs: Inputs, out: Mut[Tensor[Float]]) -> None:
    """Only a sequence's first blocks reach back into the state, so the others get a copy of the code without it."""
    sequence, start = inputs.sequences.locate(rd.CUBE_POS_Y, inputs.config.tokens)
    if inputs.state is not None and start < inputs.config.taps - 1:
        write_outputs(inputs, out, sequence, start, inputs.state)
    else:
        write_outputs(inputs, out, sequence, start, None)


@rd.launch
def save_last_inputs(
    inputs: Inputs, final_state: Mut[Tensor[Float]], length: Comptime[int], in_place: Comptime[bool] = False
) -> None:
    """Fill `final_state` with each sequence's last inputs. With `in_place`, it is also the initial state."""
    sequence = inputs.sequences.find(rd.CUBE_POS_Y)
    start = len(sequence.rows(inputs.x)) - length
    initial_state = final_state if in_place else inputs.state
    inputs.store(final_state[sequence.index], 0, inputs.load_x(sequence, start, length, initial_state))
