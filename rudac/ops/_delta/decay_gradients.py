"""The gradients of a chunk's queries, keys and decays. In the terms of `backward.py`, with M = diag(beta) dL:

    dQ = c * (dOut S^T) + (dP * D) K
    dK = D[-1] * (U dS'^T) - c * (dE S^T) + (dP * D)^T Q + (M * D + (M * D)^T) K

With a decay for each channel, D lies inside those products, which are then taken a token at a time.

The gradient of a g is the sum of those of the logs of all the decays whose spans include it. No value is added and
later subtracted, so a g that clears the state gets a gradient of exactly 0.
"""

import rudac.language as rd
from rudac.language import Float, Mut, Tensor, Tile
from rudac.ops._delta.decays import ChannelDecays, HeadDecays, Scaled, is_before, lags, shifted
from rudac.ops._delta.recurrent import recall


@rd.struct
class Terms:
    """What the backward scan has found out about a chunk. An axis of value features comes first."""

    state: Tile[Float]  # S
    d_next_state: Tile[Float]  # dS'
    d_out: Tile[Float]
    d_errors: Tile[Float]  # dE
    corrections: Tile[Float]  # U
    d_scores: Tile[Float]  # dP
    d_overlaps: Tile[Float]  # M
    #: For a head's decays: the gradients of log D, of log c through the keys, and of log D[-1] through the next state.
    d_log_between: Tile[Float]
    d_log_from_start: Tile[Float]
    d_log_to_end: Tile[Float]


@rd.struct
class Results:
    """Where a cube's sums over its value features go, as [token, ...], and the chunk's first token there."""

    dq: Mut[Tensor[Float]]
    dk: Mut[Tensor[Float]]
    dg: Mut[Tensor[Float]]
    start: int


@rd.func
def through_head_decays(queries: Scaled, keys: Scaled, decays: HeadDecays, terms: Terms, results: Mut[Results]) -> None:
    compute, operand, lag = decays.between.dtype, keys.rows.dtype, lags(len(decays.between))
    d_qk, d_kk = terms.d_scores * decays.between, terms.d_overlaps * decays.between

    # The first term of dQ also gives the queries' part of the gradient of log c.
    dq = (terms.d_out.astype(operand).T @ terms.state) * decays.from_start[:, None]
    d_log_from_start = terms.d_log_from_start + (dq * queries.rows.astype(compute)).sum(axis=1) * queries.factors
    results.dq.store((results.start, 0), dq + keys.write(d_qk))

    from_earlier = terms.d_log_between @ (lag < 0).astype(compute)
    dg = rd.where(lag >= 0, from_earlier + d_log_from_start[:, None], terms.d_log_to_end[:, None]).sum(axis=0)
    d_decay = (terms.d_next_state * terms.state.astype(compute)).sum(axis=1).sum()
    results.dg.store(results.start, dg + decays.from_start[-1] * d_decay)

    dk = (terms.corrections * decays.between[-1]).astype(operand).T @ terms.d_next_state.astype(operand)
    dk += (terms.d_errors * -decays.from_start).astype(operand).T @ terms.state
    dk += queries.write(d_qk.T)
    dk += keys.write(d_kk + d_kk.T)
    results.dk.store((results.start, 0), dk)


@rd.func
def through_channel_decays(
    queries: Scaled, keys: Scaled, decays: ChannelDecays, terms: Terms, results: Mut[Results]
) -> None:
    size, compute, operand = len(keys.rows), decays.steps.dtype, keys.rows.dtype
    q, k = [x.rows.astype(compute) * x.factors[:, None] for x in (queries, keys)]

    # Through the states at the two ends of the chunk. `d_next_g[j]` belongs to g[j + 1], with which j's spans begin.
    dq = (terms.d_out.astype(operand).T @ terms.state) * decays.from_start
    dk_reading = (terms.d_errors.astype(operand).T @ terms.state) * -decays.from_start
    dk = (terms.corrections.astype(operand).T @ terms.d_next_state.astype(operand)) * decays.to_end
    d_decay = (terms.d_next_state * terms.state.astype(compute)).sum(axis=0)
    dg = rd.cumsum((q * dq + k * dk_reading)[::-1], axis=0)[::-1] + decays.from_start[-1] * d_decay
    d_next_g = rd.cumsum(k * dk, axis=0)
    dk += dk_reading

    # Through each token's rows of P and A.
    between = rd.ones_like(k)
    for token in range(size):
        between = decays.advance(between, token)
        d_scores, d_overlaps = terms.d_scores[token, None], terms.d_overlaps[token, None]
        d_query, d_key = recall(k * between, d_scores, d_overlaps)
        d_earlier = (d_scores.T * q[token] + d_overlaps.T * k[token]) * between
        dk += d_earlier
        dq[token] += d_query
        dk[token] += d_key
        d_next_g += rd.where(is_before(token, size), rd.cumsum(k * d_earlier, axis=0), 0.0)

    results.dq.store((results.start, 0), dq)
    results.dk.store((results.start, 0), dk)
    results.dg.store((results.start, 0), dg + shifted(d_next_g))
