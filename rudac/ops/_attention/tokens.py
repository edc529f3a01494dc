"""The queries and the keys of a call, and the ranges of them that make up a block."""

from typing import NamedTuple, TypeVar

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor, Tile, i32, i64, u32

#: One position, or a tile of them.
Position = TypeVar("Position", bound=int | Tile[int])

#: No sequence is longer, so that sums of a few indices cannot overflow.
MAX_TOKENS = 1 << 60
LOWEST = -(1 << 63)
HIGHEST = (1 << 63) - 1


class Places(NamedTuple):
    """For each token of a range: its page of a cache, and its index in that page."""

    pages: Tile[Integer]
    tokens: Tile[i32]


@rd.struct
class TokenRange:
    """`count` consecutive tokens of one head, of which the last ones may lie past the end."""

    batch: int
    head: int
    first: int
    count: Comptime[int]
    #: If there is one, the tokens from here on are not wanted. They read as zeros, and are not written.
    end: int | None = None
    #: If they are keys that lie in pages.
    places: Places | None = None

    def indices(self) -> Tile[int]:
        return self.first + rd.arange(self.count)

    def wanted(self) -> int:
        """How many of them lie before `end`."""
        return self.count if self.end is None else min(max(self.end - self.first, 0), self.count)

    def heads(self) -> int:
        return self.head

    def labels(self, x: Tensor[Integer]) -> Tile[int]:
        """Documents or positions, from x[batch, token]."""
        return x[self.batch].load(self.first, self.count).astype(i64)

    def read(self, x: Tensor[Float], width: Comptime[int]) -> Tile[Float]:
        """From x[batch, head, token, feature], or x[page, head, token in page, feature]."""
        if self.places is not None:
            return x[:, self.head].gather((self.places.pages, self.places.tokens))
        return x[self.batch, self.head, : self.end].load((self.first, 0), (self.count, width))

    def prefetch(self, x: Tensor[Float]) -> None:
        """Ask for what `read` will read."""
        if self.places is not None:
            rd.prefetch(x[:, self.head], (self.places.pages, self.places.tokens))
        else:
            rd.prefetch(x[self.batch, self.head], self.indices())

    def write(self, x: Mut[Tensor[Float]], rows: Tile[Float]) -> None:
        x[self.batch, self.head, : self.end].store((self.first, 0), rows)


@rd.struct
class PackedQueries:
    """Like a `TokenRange`, but through all `length` queries of `head`, then those of the next head, and so on.

    Decoding has few queries, so it fills a block with those of all the heads that share their keys.
    """

    batch: int
    head: int
    length: int
    first: int
    count: Comptime[int]
    #: The index of each head's first query, if that is not 0.
    start: int | None = None

    def _rows(self) -> Tile[u32]:
        return rd.cast(self.first, u32) + rd.arange(self.count, dtype=u32)

    def indices(self) -> Tile[int]:
        indices = (self._rows() % u32(self.length)).astype(i64)
        return indices if self.start is None else self.start + indices

    def heads(self) -> Tile[int]:
        return self.head + self._rows() // u32(self.length)

    def labels(self, x: Tensor[Integer]) -> Tile[int]:
        return x[self.batch].gather(self.indices()).astype(i64)

    def read(self, x: Tensor[Float], width: Comptime[int]) -> Tile[Float]:
        return x[self.batch].gather((self.heads(), self.indices()))


Queries = TokenRange | PackedQueries


@rd.struct
class Shard:
    """The part of an axis that a call holds: `count` items, from `start`, of `total`."""

    start: int
    count: int
    total: int


@rd.struct
class Tokens:
    """One side of the problem: all its queries, or all its keys.

    A query and a key *meet* if their documents and their positions let the query see the key.
    """

    shard: Shard
    #: [batch, token]. A negative document is padding.
    documents: Tensor[i32] | None
    #: A token's document lies, on the other side, from `spans[batch, 0, token]` to before `spans[batch, 1, token]`.
    spans: Tensor[i32] | None
    #: [batch, token]. Without them, token i is at `origin + i`.
    positions: Tensor[Integer] | None
    origin: int
    #: A token meets the other side's tokens from `before` positions earlier to `after` positions later.
    before: int | None
    after: int | None
    #: If there is one, the tokens before this index do not exist, as those from `shard.count` on do not.
    begin: int | None = None

    def clamp(self, index: int) -> int:
        """The nearest index from the first token to the end."""
        return min(max(index, 0 if self.begin is None else self.begin), self.shard.count)

    def has_window(self) -> bool:
        """A causal mask counts as a window."""
        return self.before is not None or self.after is not None

    def positions_of(self, tokens: Queries) -> Tile[int]:
        return self.origin + tokens.indices() if self.positions is None else tokens.labels(self.positions)

    def earliest(self, position: Position) -> Position:
        """The first position that a token meets. A subtraction alone could wrap."""
        return rd.cast(LOWEST, i64) if self.before is None else rd.maximum(position, LOWEST + self.before) - self.before

    def latest(self, position: Position) -> Position:
        """The last position that a token meets."""
        return rd.cast(HIGHEST, i64) if self.after is None else rd.minimum(position, HIGHEST - self.after) + self.after
