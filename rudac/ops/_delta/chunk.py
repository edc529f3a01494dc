"""The algebra within one chunk, which does not depend on the state.

The corrections that a chunk's tokens write depend on each other through a unit lower triangular system. Solving it
turns the recurrence into matrix products. Queries and keys enter those as they were loaded, which matrix units need, so
their scale and normalisation ride on the small factors instead.
"""

from typing import Any

import rudac as rd
from rudac import Comptime, Tile
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Head, inverse_lengths


@rd.func
def load_rows(x: Any, start: int, config: Comptime[Config]) -> Tile[Any]:
    """A chunk of queries or keys."""
    return x.load((start, 0), (config.chunk, config.key_size)).astype(config.operand)


@rd.func
def lags(size: Comptime[int]) -> Tile[int]:
    """How many tokens each row's is after each column's."""
    tokens = rd.arange(size, dtype=rd.i32)
    return tokens[:, None] - tokens


@rd.func
def invert(lower: Tile[Any]) -> Tile[Any]:
    """The inverse of I + a strict lower triangle, by substitution.

    A series of repeated squares would be more parallel, but its terms cancel catastrophically when keys repeat.
    """
    inverse = (lags(lower.shape[0]) == 0).astype(lower.dtype)
    for token in range(lower.shape[0] - 1):
        later = rd.arange(lower.shape[0], dtype=rd.i32)[:, None] > rd.i32(token)
        inverse = rd.where(later, inverse - lower[:, token, None] * inverse[token], inverse)
    return inverse


@rd.struct
class Solution:
    """All that a scan needs to know of a chunk, beside its queries, keys and values.

    `inverse` turns errors that beta has weighted into corrections, and `scores` turns those into outputs. Queries and
    keys read the state at the chunk's start with the factors `query_reads` and `key_reads`, and keys write to the state
    at its end with `key_writes`. `decay` is the whole chunk's.
    """

    inverse: Tile[Any]
    scores: Tile[Any]
    beta: Tile[Any]
    query_reads: Tile[Any]
    key_reads: Tile[Any]
    key_writes: Tile[Any]
    decay: Any


@rd.struct
class Chunk:
    """`decays[i, j]` is the decay from just after token j to token i, and 0 above the diagonal."""

    queries: Tile[Any]
    keys: Tile[Any]
    beta: Tile[Any]
    query_scales: Tile[Any]
    key_scales: Tile[Any]
    decays: Tile[Any]
    from_start: Tile[Any]

    @staticmethod
    def read(head: Head, start: int, queries: Tile[Any], keys: Tile[Any], config: Comptime[Config]) -> Any:
        g, beta = [x.load(start, config.chunk).astype(config.wide) for x in (head.g, head.beta)]
        # Each span is summed on its own. Differences of one running sum would be NaN after a g of -inf, and would
        # lose the small terms after a large one.
        spans = rd.cumsum(rd.where(lags(config.chunk) > 0, g[:, None], 0.0), axis=0)
        decays = rd.where(lags(config.chunk) >= 0, rd.exp(spans), 0.0)
        scales = head.scale * inverse_lengths(queries, config), inverse_lengths(keys, config)
        return Chunk(queries, keys, beta, *scales, decays, rd.exp(rd.cumsum(g, axis=0)))

    def overlaps(self) -> Tile[Any]:
        """How much of each earlier token's correction a key reads back."""
        products = (self.keys @ self.keys.T) * self.key_scales[:, None] * self.key_scales
        return rd.where(lags(len(self.beta)) > 0, products * self.decays, 0.0)

    def scores(self) -> Tile[Any]:
        """The same for a query, which also sees its own token."""
        products = (self.queries @ self.keys.T) * self.query_scales[:, None] * self.key_scales
        return rd.where(lags(len(self.beta)) >= 0, products * self.decays, 0.0)

    def solution(self, inverse: Tile[Any], scores: Tile[Any]) -> Solution:
        inverse, scores = inverse.astype(self.keys.dtype), scores.astype(self.keys.dtype)
        reads = self.from_start * self.query_scales, self.from_start * self.key_scales
        return Solution(inverse, scores, self.beta, *reads, self.decays[-1] * self.key_scales, self.from_start[-1])

    def solve(self) -> Solution:
        return self.solution(invert(self.beta[:, None] * self.overlaps()), self.scores())
