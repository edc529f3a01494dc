"""The gradients of the causal convolution. In the terms of `forward.py`, with dX for the gradient of X:

    dy[t]      = dOut[t] silu'(y[t]), or dOut[t] without an activation
    dx[t]      = sum over j of weight[j] dy[t + (n - 1) - j]
    dweight[j] = sum over t of dy[t] x[t + j - (n - 1)]
    dbias      = sum over t of dy[t]

The last n - 1 inputs also get the gradient of the final state, and that of the initial state is dx at negative t.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._common.numerics import silu_and_derivative
from rudac.ops._common.sequences import Sequence
from rudac.ops._common.types import ScalarOrTile
from rudac.ops._convolution.forward import weighted_sums
from rudac.ops._convolution.inputs import Inputs


@rd.func
def input_gradients(
    inputs: Inputs,
    grad: Tensor[Float],
    grad_state: Tensor[Float] | None,
    sequence: Sequence,
    start: int,
    count: Comptime[int],
    state: Tensor[Float] | None,
) -> tuple[Tile[Float], Tile[Float]]:
    """dx and dy, for `count` tokens from `start` on."""
    taps, d_out = inputs.config.taps, sequence.rows(grad)
    # These inputs also reach the outputs of the next few tokens.
    reach = count + taps - 1
    dy = inputs.load(d_out, start, reach)
    if inputs.config.silu:
        tokens = start + rd.arange(reach)[:, None]
        _, derivative = silu_and_derivative(weighted_sums(inputs, sequence, start, reach, state))
        dy = rd.where((tokens >= 0) & (tokens < len(d_out)), dy * derivative, 0.0)
    dx: ScalarOrTile = sum([dy[taps - 1 - tap : reach - tap] * inputs.tap_weights(tap) for tap in rd.unroll(taps)])
    if grad_state is not None:
        dx += inputs.load(grad_state[sequence.index], start - len(d_out) + taps - 1, count)
    return dx, dy[:count]


@rd.func
def write_gradients(
    inputs: Inputs,
    grad: Tensor[Float],
    grad_state: Tensor[Float] | None,
    dx: Mut[Tensor[Float]],
    partials: Mut[Tensor[Float]],
    sequence: Sequence,
    start: int,
    state: Tensor[Float] | None,
) -> None:
    count = inputs.config.tokens
    dx_block, dy = input_gradients(inputs, grad, grad_state, sequence, start, count, state)
    inputs.store(sequence.rows(dx), start, dx_block)
    for tap in inputs.taps():
        window = inputs.window(tap, sequence, start, count, state)
        inputs.store(partials[rd.CUBE_POS_Y], tap, (dy * window).sum(axis=0, keepdims=True))
    inputs.store(partials[rd.CUBE_POS_Y], inputs.config.taps, dy.sum(axis=0, keepdims=True))


@rd.launch(flush_denormals=True)
def convolve_back(
    inputs: Inputs,
    grad: Tensor[Float],
    grad_state: Tensor[Float] | None,
    dx: Mut[Tensor[Float]],
    partials: Mut[Tensor[Float]],
) -> None:
    """`partials[slot]` gets a block's partial sums: a row for each tap of dweight, and then one for dbias."""
    sequence, start = inputs.sequences.locate(rd.CUBE_POS_Y, inputs.config.tokens)
    if inputs.state is not None and start < inputs.config.taps - 1:
        write_gradients(inputs, grad, grad_state, dx, partials, sequence, start, inputs.state)
    else:
        write_gradients(inputs, grad, grad_state, dx, partials, sequence, start, None)


@rd.launch(flush_denormals=True)
def state_back(
    inputs: Inputs, grad: Tensor[Float], grad_state: Tensor[Float] | None, dstate: Mut[Tensor[Float]]
) -> None:
    sequence = inputs.sequences.find(rd.CUBE_POS_Y)
    length = inputs.config.taps - 1
    dx, _ = input_gradients(inputs, grad, grad_state, sequence, -length, length, inputs.state)
    inputs.store(dstate[sequence.index], 0, dx)
