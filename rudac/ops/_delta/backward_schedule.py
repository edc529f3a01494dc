"""The launches of the backward pass, and its temporary tensors."""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._delta.backward import scan_back
from rudac.ops._delta.config import Config
from rudac.ops._delta.forward import scan
from rudac.ops._delta.inputs import Inputs
from rudac.ops._delta.partial_sums import add_partials
from rudac.ops._delta.presolve import presolve


@rd.struct
class Gradients:
    """The results, each laid out like its part of `Inputs`."""

    q: Mut[Tensor[Float]]
    k: Mut[Tensor[Float]]
    v: Mut[Tensor[Float]]
    g: Mut[Tensor[Float]]
    beta: Mut[Tensor[Float]]
    state: Mut[Tensor[Float]]


@rd.func
def fill_gradients(
    results: Mut[Gradients],
    inputs: Inputs,
    initial_state: Tensor[Float] | None,
    grad: Tensor[Float],
    grad_state: Tensor[Float] | None,
    config: Comptime[Config],
) -> None:
    """Recompute the state at the start of each chunk, scan backwards, and add up the partial sums.

    That is done in rounds, each for just enough heads to keep the device busy, so that the rounds can reuse the
    temporaries. On a CPU, touching new memory for all the heads would take a third of the time.
    """
    batch, tokens, key_heads, key_size = inputs.k.shape
    value_blocks, value_heads, sequences = inputs.grid(config)
    group = value_heads // max(key_heads, 1)
    cubes_per_key_head = max(value_blocks * group * sequences, 1)
    round_size = max(min(rd.cdiv(config.min_cubes, cubes_per_key_head), key_heads), 1)

    slots = inputs.sequences.slots(config.chunk_size)
    partials_shape = batch, round_size * group * value_blocks, tokens
    rows = 3 if inputs.decays_by_channel() else 2
    chunk_states = rd.empty((slots, round_size * group, *results.state.shape[2:]), config.operand, clear=False)
    # Nothing writes the partial sums of a token outside every sequence. They reach only that token's gradients, which
    # the caller clears.
    row_buffer = rd.empty((rows, *partials_shape, key_size), config.compute, clear=False).transpose(0, 1, 3, 2, 4)
    gate_buffer = rd.empty((2, *partials_shape), config.compute, clear=False).mT

    for index in range(rd.cdiv(key_heads, round_size)):
        first, stop = index * round_size, (index + 1) * round_size
        q, k, dq, dk = [x[:, :, first:stop] for x in (inputs.q, inputs.k, results.q, results.k)]
        by_value_head = inputs.v, inputs.beta, grad, results.v, results.g, results.beta
        v, beta, d_out, dv, dg, dbeta = [x[:, :, first * group : stop * group] for x in by_value_head]
        g = None if inputs.g is None else inputs.g[:, :, first * group : stop * group]
        state = None if initial_state is None else initial_state[:, first * group : stop * group]
        d_final = None if grad_state is None else grad_state[:, first * group : stop * group]
        dstate = results.state[:, first * group : stop * group]
        partials = [x[:, :, :, : v.shape[2] * value_blocks] for x in (row_buffer, gate_buffer)]
        heads = Inputs(q, k, v, g, beta, inputs.scale, inputs.sequences)

        solutions = presolve(heads, config)
        scan(heads, solutions, state, config, chunk_states=chunk_states, cubes=heads.grid(config))
        inverses = None if solutions is None else solutions.matrices[:, :, 0]
        scan_back(
            heads, d_out, d_final, inverses, chunk_states, dv, dstate, *partials, config, cubes=heads.grid(config)
        )
        cubes = k.shape[2], rd.cdiv(tokens, config.sum_tokens), batch
        add_partials(heads, *partials, dq, dk, dg, dbeta, config, cubes=cubes)
