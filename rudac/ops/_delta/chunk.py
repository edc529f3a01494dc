"""The part of the chunked rule that does not depend on the state.

Each token's correction depends on those of the earlier tokens in its chunk, through a unit lower triangular system.
Inverting it (the UT transform) turns the recurrence into matrix products. With D as in `decays.py`, and sums over the
channels of the keys:

    A[i, j] = sum(k[i] k[j] D[i, j]) for j < i     `overlaps`: how much of an earlier correction a key reads back
    P[i, j] = sum(q[i] k[j] D[i, j]) for j <= i    `scores`: the same for a query, which also sees its own token
    T       = (I + diag(beta) A)^-1                `inverse`
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor, Tile
from rudac.ops._delta.config import Config
from rudac.ops._delta.decays import ChannelDecays, HeadDecays, Scaled, channel_decays, head_decays, lags
from rudac.ops._delta.inputs import Head, inverse_norms


@rd.struct
class Solution:
    """All that a scan needs to know of a chunk, beside its values."""

    inverse: Tile[Float]  # T
    scores: Tile[Float]  # P
    beta: Tile[Float]
    reading_queries: Scaled  # c * Q
    reading_keys: Scaled  # c * K
    writing_keys: Scaled  # D[-1] * K
    decay: Float | Tile[Float]  # c[-1], the decay over the whole chunk


@rd.struct
class Chunk:
    """The factors of the queries and the keys are `scale` and the normalisation."""

    queries: Scaled
    keys: Scaled
    beta: Tile[Float]
    decays: HeadDecays | ChannelDecays

    def overlaps_and_scores(self) -> tuple[Tile[Float], Tile[Float]]:
        queries, keys, lag = self.queries, self.keys, lags(len(self.beta))
        query_products, key_products = self.decays.products(queries.rows, keys.rows)
        overlaps = rd.where(lag > 0, key_products * keys.factors[:, None] * keys.factors, 0.0)
        scores = rd.where(lag >= 0, query_products * queries.factors[:, None] * keys.factors, 0.0)
        return overlaps, scores

    def solution(self, inverse: Tile[Float], scores: Tile[Float]) -> Solution:
        return Solution(
            inverse.astype(self.keys.rows.dtype),
            scores.astype(self.keys.rows.dtype),
            self.beta,
            reading_queries=self.decays.reading(self.queries),
            reading_keys=self.decays.reading(self.keys),
            writing_keys=self.decays.writing(self.keys),
            decay=self.decays.from_start[-1],
        )

    def solve(self) -> Solution:
        overlaps, scores = self.overlaps_and_scores()
        return self.solution(invert(self.beta[:, None] * overlaps), scores)


@rd.func
def read_chunk(head: Head, start: int, config: Comptime[Config]) -> Chunk:
    """The chunk that begins at token `start`."""
    size, compute = config.chunk_size, config.compute
    queries, keys = load_rows(head.q, start, config), load_rows(head.k, start, config)
    beta = head.beta.load(start, size).astype(compute)
    decays: HeadDecays | ChannelDecays
    if head.g is None:
        decays = head_decays(rd.zeros(size, compute))
    elif head.g.ndim == 1:
        decays = head_decays(head.g.load(start, size).astype(compute))
    else:
        decays = channel_decays(head.g.load((start, 0), keys.shape).astype(compute))
    query_scales, key_scales = head.scale * inverse_norms(queries, config), inverse_norms(keys, config)
    return Chunk(Scaled(queries, query_scales), Scaled(keys, key_scales), beta, decays)


@rd.func
def invert(lower: Tile[Float]) -> Tile[Float]:
    """(I + lower)^-1 for a strictly lower triangular matrix, by forward substitution.

    A series of repeated squares would be more parallel, but its terms cancel catastrophically when keys repeat.
    """
    inverse = (lags(lower.shape[0]) == 0).astype(lower.dtype)
    for token in range(lower.shape[0] - 1):
        later = rd.arange(lower.shape[0], dtype=rd.i32)[:, None] > rd.i32(token)
        inverse = rd.where(later, inverse - lower[:, token, None] * inverse[token], inverse)
    return inverse


@rd.func
def load_rows(x: Tensor[Float], start: int, config: Comptime[Config]) -> Tile[Float]:
    """A chunk of queries or keys."""
    return x.load((start, 0), (config.chunk_size, config.key_size)).astype(config.operand)


@rd.func
def load_values(x: Tensor[Float], start: int, config: Comptime[Config]) -> Tile[Float]:
    """This cube's block of a chunk of values, as [value, token]."""
    return x.load((start, rd.CUBE_POS_X * config.value_block), (config.chunk_size, config.value_block)).T
