"""The gradients of the chunked rule: a scan from the last chunk to the first, which carries the state's gradient.

In the terms of `forward.py`, with dX for the gradient of X, and W = diag(beta) E:

    dU = P^T dOut + (D[-1] * K) dS'
    dW = T^T dU
    dV = dE = diag(beta) dW
    dP = dOut U^T, on and below the diagonal
    dL = -dW U^T, below the diagonal              for the system L = diag(beta) A
    dS = diag(c[-1]) dS' + (c * Q)^T dOut - (c * K)^T dE

`decay_gradients.py` goes on from those to the gradients of q, k and g.

As in the forward pass, whatever has an axis of value features is held with that axis first. The gradients of q, k, g
and beta are sums over that axis, so a cube writes only partial sums of them, which `partial_sums.py` adds up.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._delta.chunk import invert, load_values, read_chunk
from rudac.ops._delta.config import Config
from rudac.ops._delta.decay_gradients import Results, Terms, through_channel_decays, through_head_decays
from rudac.ops._delta.decays import HeadDecays, lags
from rudac.ops._delta.inputs import Inputs, load_state, store_state


@rd.launch(flush_denormals=True)
def scan_back(
    inputs: Inputs,
    grad: Tensor[Float],
    grad_state: Tensor[Float] | None,
    inverses: Tensor[Float] | None,
    chunk_states: Tensor[Float],
    dv: Mut[Tensor[Float]],
    dstate: Mut[Tensor[Float]],
    row_partials: Mut[Tensor[Float]],
    gate_partials: Mut[Tensor[Float]],
    config: Comptime[Config],
) -> None:
    """The partial sums are [field, batch, token, part, ...].

    The rows are the scaled queries and keys, and the gates are beta and g. A g for each channel is a third row.
    """
    size, compute, operand = config.chunk_size, config.compute, config.operand
    first_value, head_index = rd.CUBE_POS_X * config.value_block, rd.CUBE_POS_Y
    sequence = inputs.sequences.find(rd.CUBE_POS_Z)
    head = inputs.head(sequence, head_index)
    first_slot = sequence.first_slot(size)
    part = head_index * rd.CUBE_COUNT_X + rd.CUBE_POS_X
    steps = rd.cdiv(len(head.v), size)
    d_state = load_state(grad_state, config).T
    for done in range(steps):
        start, slot = (steps - 1 - done) * size, first_slot + steps - 1 - done

        # The forward pass again: A, P, T, and then E and U.
        chunk = read_chunk(head, start, config)
        overlaps, scores = chunk.overlaps_and_scores()
        beta = chunk.beta[:, None]
        inverse = invert(beta * overlaps) if inverses is None else inverses[slot, head_index].load((0, 0), (size, size))
        solved = chunk.solution(inverse, scores)
        state = chunk_states[slot, head_index].load((0, first_value), (config.key_size, config.value_block)).T
        predicted = solved.reading_keys.read(state)
        errors = load_values(head.v, start, config).astype(compute) - predicted
        corrections = (errors * solved.beta).astype(operand) @ solved.inverse.T

        # dW and dV. `d_written` is the term of dU that comes from the next state.
        d_out = load_values(sequence.head_rows(grad, head_index), start, config)
        d_written = solved.writing_keys.read(d_state.astype(operand))
        d_weighted = (d_written + d_out.astype(operand) @ solved.scores).astype(operand) @ solved.inverse
        d_errors = d_weighted * solved.beta
        sequence.head_rows(dv, head_index).store((start, first_value), d_errors.T)

        # The gates' sums over value features. Taken now, they let a GPU give up the registers of their terms.
        through_predictions, through_errors = (d_errors * predicted).sum(axis=0), (d_weighted * errors).sum(axis=0)
        d_log_to_end = (d_written * corrections).sum(axis=0)

        # dP and dL, and dbeta.
        d_scores = rd.where(lags(size) >= 0, d_out.astype(operand).T @ corrections.astype(operand), 0.0)
        d_system = rd.where(lags(size) > 0, -(d_weighted.astype(operand).T @ corrections.astype(operand)), 0.0)
        d_beta_terms = d_system * overlaps
        sequence.head_rows(gate_partials[0], part).store(start, through_errors + d_beta_terms.sum(axis=1))

        # dQ, dK and dg.
        d_logs = d_scores * scores + d_beta_terms * beta, -through_predictions, d_log_to_end
        terms = Terms(state, d_state, d_out, d_errors, corrections, d_scores, d_system * beta, *d_logs)
        dq, dk = sequence.head_rows(row_partials[0], part), sequence.head_rows(row_partials[1], part)
        if isinstance(chunk.decays, HeadDecays):
            results = Results(dq, dk, sequence.head_rows(gate_partials[1], part), start)
            through_head_decays(chunk.queries, chunk.keys, chunk.decays, terms, results)
        else:
            results = Results(dq, dk, sequence.head_rows(row_partials[2], part), start)
            through_channel_decays(chunk.queries, chunk.keys, chunk.decays, terms, results)

        # dS.
        d_state *= solved.decay
        d_state += solved.reading_queries.write(d_out.astype(compute))
        d_state += solved.reading_keys.write(-d_errors)
    store_state(dstate, d_state.T)
