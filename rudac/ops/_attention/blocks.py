"""A block of queries by keys: what is visible in it, its scores and its dropout."""

import math
from typing import Any

import numpy as np

import rudac as rd
from rudac import Comptime, Tensor, Tile, f32, f64, i64, u32, u64
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.reach import Run, earliest, latest, positions

_LARGEST_F32 = float(np.finfo(np.float32).max)


@rd.func
def exp(x: Any) -> Any:
    """Cheaper than `rd.exp`, and as good for weights: it loses digits only where the result is tiny."""
    return rd.exp2(x * math.log2(math.e))


@rd.func
def _as_score(x: Tile[Any], wide: Any) -> Tile[Any]:
    """What is finite stays so: a row of the lowest f64 has a softmax, and a row of minus infinity has none."""
    if x.dtype == f64 and wide == f32:
        x = rd.where(rd.isfinite(x), rd.clip(x, -_LARGEST_F32, _LARGEST_F32), x)
    return x.astype(wide)


@rd.func
def _where_seen(score: Any, score_mod: Comptime[Any], is_seen: bool, b: int, h: int, i: int, j: int) -> Any:
    """A `score_mod` may well divide by zero for a pair that is hidden."""
    return score_mod(score, b, h, i, j) if is_seen else 0


@rd.func
def _on_each(function: Any, operands: Any, slopes: Comptime[bool]) -> tuple[Tile[Any], Any]:
    return rd.differentiate(function, *operands) if slopes else (rd.elementwise(function, *operands), None)


@rd.struct
class Folded:
    """Like a `Run`, but through all `length` queries of `head`, then those of the next head, and so on."""

    batch: int
    head: int
    length: int
    first: int
    count: Comptime[int]

    def indices(self) -> Tile[int]:
        return ((rd.cast(self.first, u32) + rd.arange(self.count, dtype=u32)) % u32(self.length)).astype(i64)

    def heads(self) -> Tile[int]:
        return self.head + (rd.cast(self.first, u32) + rd.arange(self.count, dtype=u32)) // u32(self.length)

    def labels(self, x: Tensor[Any]) -> Tile[int]:
        return x[self.batch].gather(self.indices()).astype(i64)

    def rows(self, x: Tensor[Any], width: Comptime[int]) -> Tile[Any]:
        return x[self.batch].gather((self.heads(), self.indices()))


@rd.struct
class Block:
    """Its tiles are [query, key], or [key, query] if it is `flipped`. `queries` is a `Run` or a `Folded`."""

    problem: Problem
    queries: Any
    keys: Run
    flipped: Comptime[bool] = False

    def by_query(self, x: Any) -> Any:
        return x if not x.shape else x[None, :] if self.flipped else x[:, None]

    def by_key(self, x: Any) -> Any:
        return x[:, None] if self.flipped else x[None, :]

    def full(self, value: Any, dtype: Any) -> Tile[Any]:
        return rd.full((self.queries.count, self.keys.count)[:: -1 if self.flipped else 1], value, dtype)

    def products(self, of_queries: Tile[Any], of_keys: Tile[Any]) -> Tile[Any]:
        return of_keys @ of_queries.T if self.flipped else of_queries @ of_keys.T

    def pairs(self, x: Tensor[Any]) -> Tile[Any]:
        """From x[batch, head, query, key], whose axes of size 1 broadcast."""
        queries, keys, x = self.queries, self.keys, x[min(self.queries.batch, len(x) - 1)]
        if isinstance(queries, Folded):
            indices = self.by_query(queries.heads()), self.by_query(queries.indices()), self.by_key(keys.indices())
            return x.gather(tuple([rd.minimum(at, size - 1) for at, size in zip(indices, x.shape, strict=True)]))
        x = x[min(queries.head, len(x) - 1)]
        if x.shape[1] == 1:
            return self.full(self.by_query(x[:, 0].gather(rd.minimum(queries.indices(), len(x) - 1))), x.dtype)
        if len(x) == 1:
            return self.full(self.by_key(x[0].load(keys.first, keys.count)), x.dtype)
        if self.flipped:
            return x.T.load((keys.first, queries.first), (keys.count, queries.count))
        return x.load((queries.first, keys.first), (queries.count, keys.count))

    def survey(self, is_touched: bool, is_whole: bool) -> tuple[bool, bool]:
        """Whether any pair may be visible and whether all are, given the answers without the mask."""
        if self.problem.mask is not None and is_touched:
            mask = self.pairs(self.problem.mask)
            is_touched = mask.any()
            is_whole = is_touched and is_whole and mask.all()
        return is_touched, is_whole

    def visible(self) -> Tile[bool]:
        queries, keys = self.problem.queries, self.problem.keys
        seen = self.by_query(self.queries.indices() < queries.share.count)
        seen &= self.by_key(self.keys.indices() < keys.share.count)
        if queries.documents is not None and keys.documents is not None:
            document = self.queries.labels(queries.documents)
            seen &= self.by_query(document >= 0)
            seen &= self.by_query(document) == self.by_key(self.keys.labels(keys.documents))
        own, other = positions(queries, self.queries), self.by_key(positions(keys, self.keys))
        if queries.before is not None:
            seen &= self.by_query(earliest(queries, own)) <= other
        if queries.after is not None:
            seen &= other <= self.by_query(latest(queries, own))
        return seen if self.problem.mask is None else seen & self.pairs(self.problem.mask)

    def _ordinals(self) -> tuple[int, Any, Tile[int]]:
        """The batch, heads and queries, counted in the whole problem."""
        problem, queries = self.problem, self.queries
        return queries.batch, problem.heads.start + queries.heads(), problem.queries.share.start + queries.indices()

    def distances(self) -> Tile[Any]:
        """How many positions lie between each query and key. Unsigned, the difference cannot wrap."""
        own = self.by_query(positions(self.problem.queries, self.queries))
        other = self.by_key(positions(self.problem.keys, self.keys))
        later, earlier = rd.maximum(own, other).astype(u64), rd.minimum(own, other).astype(u64)
        return (later - earlier).astype(self.problem.config.wide)

    def _alibi(self, slopes: Tensor[Any]) -> Tile[Any]:
        queries = self.queries
        slopes, heads = slopes[min(queries.batch, len(slopes) - 1)], queries.heads() + rd.zeros(queries.count, i64)
        own = slopes.gather((heads, rd.minimum(queries.indices(), slopes.shape[1] - 1)))
        return self.by_query(own.astype(self.problem.config.wide)) * self.distances()

    def _modified(self, scores: Tile[Any], is_whole: bool, slopes: Comptime[bool]) -> tuple[Tile[Any], Any]:
        """Even a whole block may have rows past the last query or head, so the indices are clamped."""
        problem, (batch, heads, queries) = self.problem, self._ordinals()
        heads = rd.minimum(heads, problem.heads.start + problem.heads.count - 1)
        queries = rd.minimum(queries, problem.queries.share.start + problem.queries.share.count - 1)
        keys = problem.keys.share.start + rd.minimum(self.keys.indices(), problem.keys.share.count - 1)
        indices = batch, self.by_query(heads), self.by_query(queries), self.by_key(keys)
        if is_whole:
            return _on_each(problem.score_mod, (scores, *indices), slopes)
        return _on_each(_where_seen, (scores, problem.score_mod, self.visible(), *indices), slopes)

    def scores(
        self, q: Tile[Any], k: Tile[Any], is_whole: bool, slopes: Comptime[bool] = False
    ) -> tuple[Tile[Any], Any, Any]:
        """The scores. With `slopes`, also the derivatives of the softcap and of `score_mod`, where there are those."""
        problem, wide = self.problem, self.problem.config.wide
        scores, cap_slope, mod_slope = problem.scaled(self.products(q, k)), None, None
        if problem.softcap is not None:
            squashed = rd.tanh(scores * (1 / problem.softcap))
            scores, cap_slope = squashed * problem.softcap, 1 - squashed * squashed
        if problem.bias is not None:
            scores += _as_score(self.pairs(problem.bias), wide)
        if problem.alibi_slopes is not None:
            scores -= self._alibi(problem.alibi_slopes)
        if problem.score_mod is not None:
            scores, mod_slope = self._modified(scores, is_whole, slopes)
        return _as_score(scores, wide), cap_slope, mod_slope

    def dropout(self) -> Any:
        """What each weight is multiplied by. Weight n of the whole problem takes word n % 4 of counter n // 4."""
        problem, dropout, count = self.problem, self.problem.dropout, self.keys.count
        if dropout is None:
            return None
        batch, heads, queries = self._ordinals()
        row = (batch * problem.heads.total + heads) * problem.queries.share.total + queries
        first = (row * problem.keys.share.total + problem.keys.share.start + self.keys.first).astype(u64)
        # A row may start at any word of a counter. So it packs its decisions into bits, and shifts those into place.
        counters = (dropout.offset + (first >> 2))[:, None] + rd.arange(rd.cdiv(count + 3, 4), dtype=u64)
        words, least = rd.philox(dropout.seed, counters), math.ceil(dropout.rate * 2**24)
        nibbles: Any = sum([u32(word >> 8 >= least) << at for at, word in enumerate(words)])
        pieces: Any = ()
        for start in rd.unroll(0, count, 32):
            some = nibbles[:, start // 4 : start // 4 + 9].astype(u64)
            bits = (some << rd.arange(0, 4 * some.shape[1], 4, dtype=u64)).sum(axis=1) >> (first & 3)
            pieces += (self.by_query(u32(bits)) >> self.by_key(rd.arange(min(32, count - start), dtype=u32)),)
        kept = rd.concatenate(pieces, 0 if self.flipped else 1) & 1 != 0
        return rd.where(kept, rd.cast(1 / (1 - dropout.rate) if dropout.rate < 1 else 0, problem.config.wide), 0)

    def add_product(
        self, total: Tile[Any], weights: Tile[Any], rows: Tile[Any], is_whole: bool, turned: Comptime[bool] = False
    ) -> Tile[Any]:
        """total + weights @ rows, for a tile of this block that is zero where hidden. It may be `turned` first."""
        weights, wide = weights.T if turned else weights, self.problem.config.wide
        if is_whole or rd.isfinite(rows.astype(wide).sum()):
            total += weights.astype(rows.dtype) @ rows
        else:
            # A weight of zero does not hide a NaN, so each row goes only where it is seen.
            visible = self.visible().T if turned else self.visible()
            for at in range(len(rows)):
                total += rd.where(visible[:, at, None], weights[:, at, None] * rows[at].astype(wide), 0.0)
        return total
