"""A block of queries by keys: the shape of its tiles, and which of its pairs are visible."""

from typing import Protocol, TypeVar

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor, Tile, i32
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.tokens import PackedQueries, Queries, TokenRange

T = TypeVar("T")


@rd.struct
class Block:
    """Its tiles are [query, key], or [key, query] if it `is_transposed`."""

    problem: Problem
    queries: Queries
    keys: TokenRange
    is_transposed: Comptime[bool] = False
    #: Whether any pair may be visible. If not, the block can be skipped.
    has_visible: bool = True
    #: Whether every pair is known to be visible, so that nothing needs masking.
    is_full: bool = False

    def classified(self, has_visible: bool, is_full: bool) -> "Block":
        """This block with its two flags set. The arguments are what the flags would be if there were no `mask`."""
        if self.problem.mask is not None and has_visible:
            mask = self.read_pairs(self.problem.mask)
            has_visible = mask.any()
            is_full = has_visible and is_full and mask.all()
        return Block(self.problem, self.queries, self.keys, self.is_transposed, has_visible, is_full)

    def by_query(self, x: Tile[T]) -> Tile[T]:
        """A value for each query, shaped to broadcast against the block's tiles."""
        return x[None, :] if self.is_transposed else x[:, None]

    def by_key(self, x: Tile[T]) -> Tile[T]:
        """A value for each key, likewise."""
        return x[:, None] if self.is_transposed else x[None, :]

    def _broadcast(self, x: Tile[T]) -> Tile[T]:
        queries, keys = self.queries.count, self.keys.count
        return rd.full((keys, queries) if self.is_transposed else (queries, keys), x, x.dtype)

    def read_keys(self, k: Tensor[Float]) -> Tile[Float]:
        return self.problem.read_keys(self.keys, k, self.problem.config.key_size).astype(self.problem.config.operand)

    def read_values(self, v: Tensor[Float]) -> Tile[Float]:
        return self.problem.read_keys(self.keys, v, self.problem.config.value_size).astype(self.problem.config.operand)

    def read_pairs(self, x: Tensor[T]) -> Tile[T]:
        """From x[batch, head, query, key], whose axes of size 1 broadcast."""
        queries, keys = self.queries, self.keys
        x = x[min(queries.batch, len(x) - 1)]
        if isinstance(queries, PackedQueries):
            indices = self.by_query(queries.heads()), self.by_query(queries.indices()), self.by_key(keys.indices())
            clamped = [rd.minimum(index, size - 1) for index, size in zip(indices, x.shape, strict=True)]
            return x.gather(tuple(clamped))
        x = x[min(queries.head, len(x) - 1)]
        if x.shape[1] == 1:
            return self._broadcast(self.by_query(x[:, 0].gather(rd.minimum(queries.indices(), len(x) - 1))))
        if len(x) == 1:
            return self._broadcast(self.by_key(x[0].load(keys.first, keys.count)))
        if self.is_transposed:
            return x.T.load((keys.first, queries.first), (keys.count, queries.count))
        return x.load((queries.first, keys.first), (queries.count, keys.count))

    def masked(self, x: Tile[Float], hidden: Comptime[float]) -> Tile[Float]:
        """The tile, with `hidden` for each pair that is not visible."""
        return self.within_keys(rd.where(self.visible(), x, hidden), hidden)

    def within_keys(self, x: Tile[Float], hidden: Comptime[float]) -> Tile[Float]:
        """A masked tile as it is. From this the compiler can tell where its keys end, and a CPU skips the rest."""
        if self.keys.end is None:
            return x
        return rd.where(self.by_key(rd.arange(self.keys.count, dtype=i32)) < i32(self.keys.wanted()), x, hidden)

    def visible(self) -> Tile[bool]:
        """Whether each query sees each key."""
        queries, keys = self.problem.queries, self.problem.keys
        visible = self._in_window_by_order() if keys.positions is None else self._in_window_by_positions()
        if keys.begin is not None:
            visible &= self.by_key(self.keys.indices() >= keys.begin)
        if queries.documents is not None and keys.documents is not None:
            document = self.queries.labels(queries.documents)
            visible &= self.by_query(document >= 0)
            visible &= self.by_query(document) == self.by_key(self.keys.labels(keys.documents))
        if self.problem.mask is not None:
            visible &= self.read_pairs(self.problem.mask)
        return visible

    def _in_window_by_order(self) -> Tile[bool]:
        """Each query sees a run of the block's keys. Its ends are small numbers, which are cheap to compare with."""
        queries, keys, width = self.problem.queries, self.problem.keys, self.keys.count
        query_position = queries.positions_of(self.queries)
        first = keys.origin + self.keys.first
        key = self.by_key(rd.arange(width, dtype=i32))
        existing = min(max(keys.shard.count - self.keys.first, 0), width)
        stop = rd.where(self.queries.indices() < queries.shard.count, existing, 0)
        if queries.after is not None:
            stop = rd.minimum(stop, rd.clip(queries.latest(query_position), first - 1, first + width) - first + 1)
        visible = key < self.by_query(stop.astype(i32))
        if queries.before is not None:
            start = rd.clip(queries.earliest(query_position), first, first + width) - first
            visible &= self.by_query(start.astype(i32)) <= key
        return visible

    def _in_window_by_positions(self) -> Tile[bool]:
        queries, keys = self.problem.queries, self.problem.keys
        visible = self.by_query(self.queries.indices() < queries.shard.count)
        visible &= self.by_key(self.keys.indices() < keys.shard.count)
        query_position = queries.positions_of(self.queries)
        key_position = self.by_key(keys.positions_of(self.keys))
        if queries.before is not None:
            visible &= self.by_query(queries.earliest(query_position)) <= key_position
        if queries.after is not None:
            visible &= key_position <= self.by_query(queries.latest(query_position))
        return visible

    def global_indices(self) -> tuple[int | Tile[int], Tile[int]]:
        """Each row's head and query, counted through the whole problem and not only this call's shard."""
        heads = self.problem.heads.start + self.queries.heads()
        return heads, self.problem.queries.shard.start + self.queries.indices()

    def products(self, of_queries: Tile[Float], of_keys: Tile[Float]) -> Tile[Float]:
        """The dot product of each query's row with each key's."""
        return of_keys @ of_queries.T if self.is_transposed else of_queries @ of_keys.T

    def add_product(
        self, total: Tile[Float], weights: Tile[Float], rows: Tile[Float], transpose: Comptime[bool] = False
    ) -> Tile[Float]:
        """total + weights @ rows, or total + weights.T @ rows. `weights` is a tile of this block, zero where hidden."""
        if transpose:
            weights = weights.T
        if self.can_multiply(rows):
            total += weights.astype(rows.dtype) @ rows
        else:
            total = self.add_visible(total, weights, rows, self.visible().T if transpose else self.visible())
        return total

    def can_multiply(self, rows: Tile[Float]) -> bool:
        """Whether a product with these rows is right. A weight of zero does not hide a NaN."""
        accumulator = self.problem.config.accumulator
        return not self.problem.hides_tokens() or self.is_full or rd.isfinite(rows.astype(accumulator).sum())

    def add_visible(
        self, total: Tile[Float], weights: Tile[Float], rows: Tile[Float], visible: Tile[bool]
    ) -> Tile[Float]:
        """total + weights @ rows, where each row is added only where it is visible."""
        for row in range(len(rows) if self.keys.end is None else self.keys.wanted()):
            total += rd.where(visible[:, row, None], weights[:, row, None] * rows[row].astype(total.dtype), 0.0)
        return total


class KeyBlocks(Protocol):
    """The blocks that one range of queries visits."""

    def first_keys(self) -> range:
        """The arguments for `at`, in order."""

    def at(self, first: int) -> Block: ...


class QueryBlocks(Protocol):
    """The transposed blocks that one range of keys visits: `count` of them in each head that shares those keys."""

    count: int

    def queries(self, head_in_group: int, number: int) -> TokenRange: ...

    def at(self, queries: TokenRange) -> Block: ...
