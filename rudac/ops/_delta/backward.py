"""The gradients of the chunked rule: a scan from the last chunk to the first, which carries the state's gradient.

Every gradient is a sum over value features. So each cube of the scan writes its own *share* of those of the queries,
keys, decays and betas, and a second kernel adds the shares in a fixed order.
"""

from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._delta.chunk import Chunk, invert, lags, load_rows
from rudac.ops._delta.config import Config
from rudac.ops._delta.forward import load_values, scan, solve_ahead
from rudac.ops._delta.inputs import Inputs, inverse_lengths, load_state, store_state


@rd.func
def decay_gradients(pairs: Tile[Any], reads: Tile[Any], writes: Tile[Any]) -> Tile[Any]:
    """A token's decay scales every path that crosses it: from an earlier token or the start, to it or to what follows.

    Each argument holds paths times their gradients: between tokens, from the start, and to the end. No path is added
    and taken off again, so a total decay gets exactly 0.
    """
    lag = lags(len(reads))
    from_earlier = pairs @ (lag < 0).astype(pairs.dtype)
    return rd.where(lag >= 0, from_earlier + reads[:, None], writes[:, None]).sum(axis=0)


@rd.launch(flush_denormals=True)
def scan_back(
    inputs: Inputs,
    grad: Tensor[Any],
    grad_state: Tensor[Any] | None,
    squares: Tensor[Any] | None,
    history: Tensor[Any],
    dv: Mut[Tensor[Any]],
    dstate: Mut[Tensor[Any]],
    row_shares: Mut[Tensor[Any]],
    gate_shares: Mut[Tensor[Any]],
    config: Comptime[Config],
) -> None:
    """Shares are [2, batch, token, share, ...]: for the scaled queries and keys, and for g and beta."""
    first, number, sequence = rd.CUBE_POS_X * config.values, rd.CUBE_POS_Y, inputs.sequences.find(rd.CUBE_POS_Z)
    head, first_slot = inputs.head(sequence, number), sequence.first_slot(config.chunk)
    size, wide, operand = config.chunk, config.wide, config.operand
    share, steps = number * rd.CUBE_COUNT_X + rd.CUBE_POS_X, rd.cdiv(len(head.v), size)
    d_state = load_state(grad_state, config).T
    for done in range(steps):
        start, slot = (steps - 1 - done) * size, first_slot + steps - 1 - done
        queries, keys = load_rows(head.q, start, config), load_rows(head.k, start, config)
        terms = Chunk.read(head, start, queries, keys, config)
        overlaps, scores, beta = terms.overlaps(), terms.scores(), terms.beta[:, None]
        inverse = invert(beta * overlaps) if squares is None else squares[slot, number, 0].load((0, 0), (size, size))
        chunk = terms.solution(inverse, scores)

        # The forward pass again.
        state = history[slot, number].load((0, first), (config.key_size, config.values)).T
        predicted = (state @ keys.T) * chunk.key_reads
        errors = load_values(head.v, start, config).astype(wide) - predicted
        corrections = (errors * chunk.beta).astype(operand) @ chunk.inverse.T

        # Back through the corrections, to the values.
        d_out, d_after = load_values(inputs.rows(grad, sequence, number), start, config), d_state.astype(operand)
        d_written = (d_after @ keys.T) * chunk.key_writes
        d_weighted = (d_written + d_out.astype(operand) @ chunk.scores).astype(operand) @ chunk.inverse
        d_errors = d_weighted * chunk.beta
        inputs.rows(dv, sequence, number).store((start, first), d_errors.T)

        # Back through the products between tokens, and with the state, to the queries and keys.
        d_scores = rd.where(lags(size) >= 0, d_out.astype(operand).T @ corrections.astype(operand), 0.0)
        d_system = rd.where(lags(size) > 0, -(d_weighted.astype(operand).T @ corrections.astype(operand)), 0.0)
        d_query_pairs, d_key_pairs = d_scores * terms.decays, d_system * beta * terms.decays
        d_queries = (d_out.astype(operand).T @ state) * terms.from_start[:, None]
        reads = (d_queries * queries.astype(wide)).sum(axis=1) * terms.query_scales - (d_errors * predicted).sum(axis=0)
        d_queries += (d_query_pairs * terms.key_scales).astype(operand) @ keys
        inputs.rows(row_shares[0], sequence, share).store((start, 0), d_queries)
        d_keys = (corrections * terms.decays[-1]).astype(operand).T @ d_after
        d_keys += (d_errors * -terms.from_start).astype(operand).T @ state
        d_keys += (d_query_pairs.T * terms.query_scales).astype(operand) @ queries
        d_keys += ((d_key_pairs + d_key_pairs.T) * terms.key_scales).astype(operand) @ keys
        inputs.rows(row_shares[1], sequence, share).store((start, 0), d_keys)

        # The gates.
        d_overlaps = d_system * overlaps
        pairs = d_scores * scores + d_overlaps * beta
        through = chunk.decay * (d_state * state.astype(wide)).sum(axis=1).sum()
        dg = decay_gradients(pairs, reads, (d_written * corrections).sum(axis=0)) + through
        inputs.rows(gate_shares[0], sequence, share).store(start, dg)
        dbeta = (d_weighted * errors).sum(axis=0) + d_overlaps.sum(axis=1)
        inputs.rows(gate_shares[1], sequence, share).store(start, dbeta)

        d_state *= chunk.decay
        d_state += (d_out.astype(wide) * chunk.query_reads).astype(operand) @ queries
        d_state += (d_errors * -chunk.key_reads).astype(operand) @ keys
    store_state(dstate, d_state.T)


@rd.func
def add_rows(x: Any, shares: Any, out: Any, scale: Any, config: Comptime[Config]) -> None:
    """Add up the gradient of one key head's scaled rows, and take it back through the normalisation."""
    head, start, batch = rd.CUBE_POS_X, rd.CUBE_POS_Y * config.chunk, rd.CUBE_POS_Z
    shape, count = (config.chunk, config.key_size), shares.shape[2] // x.shape[2]
    total = rd.zeros(shape, config.wide)
    for share in range(head * count, (head + 1) * count):
        total += shares[batch, :, share].load((start, 0), shape)
    if config.normalize:
        rows = x[batch, :, head].load((start, 0), shape).astype(config.wide)
        inverse = inverse_lengths(rows, config)[:, None]
        total = inverse * (total - rows * (inverse * inverse * (rows * total).sum(axis=1, keepdims=True)))
    out[batch, :, head].store((start, 0), total * scale)


@rd.func
def add_gates(shares: Any, out: Any, config: Comptime[Config]) -> None:
    """Add up the gradients of one key head's value heads."""
    start, batch, group = rd.CUBE_POS_Y * config.chunk, rd.CUBE_POS_Z, out.shape[2] // rd.CUBE_COUNT_X
    for head in range(rd.CUBE_POS_X * group, (rd.CUBE_POS_X + 1) * group):
        total, count = rd.zeros(config.chunk, config.wide), shares.shape[2] // out.shape[2]
        for share in range(head * count, (head + 1) * count):
            total += shares[batch, :, share].load(start, config.chunk)
        out[batch, :, head].store(start, total)


@rd.launch
def add_shares(
    inputs: Inputs,
    row_shares: Tensor[Any],
    gate_shares: Tensor[Any],
    dq: Mut[Tensor[Any]],
    dk: Mut[Tensor[Any]],
    dg: Mut[Tensor[Any]],
    dbeta: Mut[Tensor[Any]],
    config: Comptime[Config],
) -> None:
    add_rows(inputs.q, row_shares[0], dq, inputs.scale, config)
    add_rows(inputs.k, row_shares[1], dk, 1.0, config)
    add_gates(gate_shares[0], dg, config)
    add_gates(gate_shares[1], dbeta, config)


@rd.func
def differentiate(
    inputs: Inputs, initial: Any, grad: Any, grad_state: Any, gradients: Any, dstate: Any, config: Comptime[Config]
) -> None:
    """Fill `gradients`, which are those of q, k, v, g and beta, and `dstate`.

    The heads take turns with the temporary tensors, as many at a time as keep the device busy. On a CPU, touching new
    memory for all of them would take a third of the time.
    """
    (batch, tokens, key_heads, key_size), (blocks, heads, sequences) = inputs.k.shape, inputs.grid(config)
    group = heads // max(key_heads, 1)
    together = max(min(rd.cdiv(config.cubes, max(blocks * group * sequences, 1)), key_heads), 1)
    slots, shares = inputs.sequences.slots(config.chunk), (2, batch, together * group * blocks, tokens)
    history = rd.empty((slots, together * group, *dstate.shape[2:]), config.operand, clear=False)
    # A token that no sequence covers gets no shares. Its sums reach no other token, and the caller clears them.
    all_rows = rd.empty((*shares, key_size), config.wide, clear=False).transpose(0, 1, 3, 2, 4)
    all_gates = rd.empty(shares, config.wide, clear=False).mT
    for turn in range(rd.cdiv(key_heads, together)):
        first, stop = turn * together, (turn + 1) * together
        q, k, dq, dk = [x[:, :, first:stop] for x in (inputs.q, inputs.k, *gradients[:2])]
        by_value_head = inputs.v, inputs.g, inputs.beta, grad, *gradients[2:]
        v, g, beta, d_out, dv, dg, dbeta = [x[:, :, first * group : stop * group] for x in by_value_head]
        states = initial, grad_state, dstate
        start, d_end, d_start = [None if x is None else x[:, first * group : stop * group] for x in states]
        rows, gates = [x[:, :, :, : v.shape[2] * blocks] for x in (all_rows, all_gates)]
        part = Inputs(q, k, v, g, beta, inputs.scale, inputs.sequences)

        squares, factors = solve_ahead(part, config)
        scan(part, squares, factors, start, None, None, history, config, cubes=part.grid(config))
        scan_back(part, d_out, d_end, squares, history, dv, d_start, rows, gates, config, cubes=part.grid(config))
        add_shares(
            part, rows, gates, dq, dk, dg, dbeta, config, cubes=(k.shape[2], rd.cdiv(tokens, config.chunk), batch)
        )
