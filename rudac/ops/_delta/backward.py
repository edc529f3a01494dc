"""The gradients of the chunked rule: a scan from the last chunk to the first, which carries the state's gradient.

In the terms of `chunk.py` and `forward.py`, with dX for the gradient of X, and W = diag(beta) E:

    dU = P^T dOut + diag(D[-1]) K dS'
    dW = T^T dU
    dV = dE = diag(beta) dW
    dP = dOut U^T, on and below the diagonal
    dL = -dW U^T, below the diagonal              for the system L = diag(beta) A
    dQ = diag(c) dOut S^T + (dP * D) K
    dK = diag(D[-1]) U dS'^T - diag(c) dE S^T + (dP * D)^T Q + (M + M^T) K,  with M = diag(beta) dL * D
    dS = c[-1] dS' + Q^T diag(c) dOut - K^T diag(c) dE

As in the forward pass, whatever has an axis of value features is held with that axis first. The gradients of q, k, g
and beta are sums over that axis, so a cube writes only partial sums of them, which `partial_sums.py` adds up.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._delta.chunk import invert, lags, load_rows, load_values, read_chunk
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Inputs, load_state, store_state
from rudac.ops._delta.presolve import Solutions


@rd.launch(flush_denormals=True)
def scan_back(
    inputs: Inputs,
    grad: Tensor[Float],
    grad_state: Tensor[Float] | None,
    solutions: Solutions | None,
    chunk_states: Tensor[Float],
    dv: Mut[Tensor[Float]],
    dstate: Mut[Tensor[Float]],
    qk_partials: Mut[Tensor[Float]],
    gate_partials: Mut[Tensor[Float]],
    config: Comptime[Config],
) -> None:
    """The partial sums are [2, batch, token, part, ...]: for the scaled queries and keys, and for g and beta."""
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
        queries, keys = load_rows(head.q, start, config), load_rows(head.k, start, config)
        chunk = read_chunk(head, start, queries, keys, config)
        overlaps, scores, beta = chunk.overlaps(), chunk.scores(), chunk.beta[:, None]
        inverse = invert(beta * overlaps) if solutions is None else solutions.load_inverse(slot, head_index, size)
        solved = chunk.solution(inverse, scores)
        state = chunk_states[slot, head_index].load((0, first_value), (config.key_size, config.value_block)).T
        predicted = (state @ keys.T) * solved.key_reads
        errors = load_values(head.v, start, config).astype(compute) - predicted
        corrections = (errors * solved.beta).astype(operand) @ solved.inverse.T

        # dW and dV. `d_written` is the term of dU that comes from the next state.
        d_out = load_values(sequence.head_rows(grad, head_index), start, config)
        d_next_state = d_state.astype(operand)
        d_written = (d_next_state @ keys.T) * solved.key_writes
        d_weighted = (d_written + d_out.astype(operand) @ solved.scores).astype(operand) @ solved.inverse
        d_errors = d_weighted * solved.beta
        sequence.head_rows(dv, head_index).store((start, first_value), d_errors.T)

        # The gates' sums over value features. Taken now, they let a GPU give up the registers of their terms.
        through_predictions, through_errors = (d_errors * predicted).sum(axis=0), (d_weighted * errors).sum(axis=0)
        d_log_to_end = (d_written * corrections).sum(axis=0)

        # dP and dL, and from them the gradients of Q K^T and of K K^T, which is M.
        d_scores = rd.where(lags(size) >= 0, d_out.astype(operand).T @ corrections.astype(operand), 0.0)
        d_system = rd.where(lags(size) > 0, -(d_weighted.astype(operand).T @ corrections.astype(operand)), 0.0)
        d_qk, d_kk = d_scores * chunk.decays, d_system * beta * chunk.decays

        # dQ. Its first term also gives the queries' part of the gradient of log c.
        d_queries = (d_out.astype(operand).T @ state) * chunk.decays_from_start[:, None]
        d_log_from_start = (d_queries * queries.astype(compute)).sum(axis=1) * chunk.query_scales
        d_log_from_start -= through_predictions
        d_queries += (d_qk * chunk.key_scales).astype(operand) @ keys
        sequence.head_rows(qk_partials[0], part).store((start, 0), d_queries)

        # dg, from the gradients of the logs of all the decays, and dbeta.
        d_beta_terms = d_system * overlaps
        d_log_between = d_scores * scores + d_beta_terms * beta
        d_log_across = solved.decay * (d_state * state.astype(compute)).sum(axis=1).sum()
        dg = sum_over_spans(d_log_between, d_log_from_start, d_log_to_end) + d_log_across
        sequence.head_rows(gate_partials[0], part).store(start, dg)
        dbeta = through_errors + d_beta_terms.sum(axis=1)
        sequence.head_rows(gate_partials[1], part).store(start, dbeta)

        # dK.
        d_keys = (corrections * chunk.decays[-1]).astype(operand).T @ d_next_state
        d_keys += (d_errors * -chunk.decays_from_start).astype(operand).T @ state
        d_keys += (d_qk.T * chunk.query_scales).astype(operand) @ queries
        d_keys += ((d_kk + d_kk.T) * chunk.key_scales).astype(operand) @ keys
        sequence.head_rows(qk_partials[1], part).store((start, 0), d_keys)

        # dS.
        d_state *= solved.decay
        d_state += (d_out.astype(compute) * solved.query_reads).astype(operand) @ queries
        d_state += (d_errors * -solved.key_reads).astype(operand) @ keys
    store_state(dstate, d_state.T)


@rd.func
def sum_over_spans(between: Tile[Float], from_start: Tile[Float], to_end: Tile[Float]) -> Tile[Float]:
    """For each token, the sum of the values of the spans that include its g.

    The spans run `between` two tokens, from the chunk's start to a token, or from a token to the chunk's end. No value
    is added and later subtracted, so a g that clears the state gets a gradient of exactly 0.
    """
    lag = lags(len(from_start))
    from_earlier = between @ (lag < 0).astype(between.dtype)
    return rd.where(lag >= 0, from_earlier + from_start[:, None], to_end[:, None]).sum(axis=0)
