"""The part of the chunked rule that does not depend on the state.

Each token's correction depends on those of the earlier tokens in its chunk, through a unit lower triangular system.
Inverting it (the UT transform) turns the recurrence into matrix products. With a chunk's queries and keys as the rows
of Q and K, and * for the element-wise product:

    c[i]    = exp(g[0] + ... + g[i])               the decay from the chunk's start to token i
    D[i, j] = exp(g[j + 1] + ... + g[i])           the decay from token j to token i, and 0 for j > i
    A       = (K K^T) * D, below the diagonal      `overlaps`
    P       = (Q K^T) * D                          `scores`
    T       = (I + diag(beta) A)^-1                `inverse`

Matrix units need Q and K as they were loaded. So `scale` and the normalisation multiply the products instead.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor, Tile
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Head, inverse_norms


@rd.struct
class Solution:
    """All that a scan needs to know of a chunk, beside its queries, keys and values."""

    inverse: Tile[Float]  # T
    scores: Tile[Float]  # P
    beta: Tile[Float]
    query_reads: Tile[Float]  # c times each query's scale: the factor with which it reads the state at the start
    key_reads: Tile[Float]  # the same for each key
    key_writes: Tile[Float]  # D[-1] times each key's scale: the factor with which it writes to the state at the end
    decay: Float  # c[-1], the decay over the whole chunk


@rd.struct
class Chunk:
    queries: Tile[Float]
    keys: Tile[Float]
    beta: Tile[Float]
    query_scales: Tile[Float]
    key_scales: Tile[Float]
    decays: Tile[Float]  # D
    decays_from_start: Tile[Float]  # c

    def overlaps(self) -> Tile[Float]:
        """How much of each earlier token's correction a key reads back."""
        products = (self.keys @ self.keys.T) * self.key_scales[:, None] * self.key_scales
        return rd.where(lags(len(self.beta)) > 0, products * self.decays, 0.0)

    def scores(self) -> Tile[Float]:
        """The same for a query, which also sees its own token."""
        products = (self.queries @ self.keys.T) * self.query_scales[:, None] * self.key_scales
        return rd.where(lags(len(self.beta)) >= 0, products * self.decays, 0.0)

    def solution(self, inverse: Tile[Float], scores: Tile[Float]) -> Solution:
        return Solution(
            inverse.astype(self.keys.dtype),
            scores.astype(self.keys.dtype),
            self.beta,
            query_reads=self.decays_from_start * self.query_scales,
            key_reads=self.decays_from_start * self.key_scales,
            key_writes=self.decays[-1] * self.key_scales,
            decay=self.decays_from_start[-1],
        )

    def solve(self) -> Solution:
        return self.solution(invert(self.beta[:, None] * self.overlaps()), self.scores())


@rd.func
def read_chunk(head: Head, start: int, queries: Tile[Float], keys: Tile[Float], config: Comptime[Config]) -> Chunk:
    """The chunk that begins at token `start`, whose queries and keys are already loaded."""
    size = config.chunk_size
    g, beta = [x.load(start, size).astype(config.compute) for x in (head.g, head.beta)]
    # Each span of g is summed on its own. Differences of one running sum would be NaN after a g of -inf, and would
    # lose the small terms after a large one.
    spans = rd.cumsum(rd.where(lags(size) > 0, g[:, None], 0.0), axis=0)
    decays = rd.where(lags(size) >= 0, rd.exp(spans), 0.0)
    query_scales, key_scales = head.scale * inverse_norms(queries, config), inverse_norms(keys, config)
    return Chunk(queries, keys, beta, query_scales, key_scales, decays, rd.exp(rd.cumsum(g, axis=0)))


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
def lags(size: Comptime[int]) -> Tile[int]:
    """The matrix of i - j, which is positive below the diagonal."""
    tokens = rd.arange(size, dtype=rd.i32)
    return tokens[:, None] - tokens


@rd.func
def load_rows(x: Tensor[Float], start: int, config: Comptime[Config]) -> Tile[Float]:
    """A chunk of queries or keys."""
    return x.load((start, 0), (config.chunk_size, config.key_size)).astype(config.operand)


@rd.func
def load_values(x: Tensor[Float], start: int, config: Comptime[Config]) -> Tile[Float]:
    """This cube's block of a chunk of values, as [value, token]."""
    return x.load((start, rd.CUBE_POS_X * config.value_block), (config.chunk_size, config.value_block)).T
