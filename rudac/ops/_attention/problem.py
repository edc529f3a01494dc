"""A call's options, in the one form that the kernels read."""

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor, Tile, u64
from rudac.ops._attention.cache import KEY_BEGIN, KEY_END, Extents, Pages
from rudac.ops._attention.options import ScoreMod
from rudac.ops._attention.tiling import Config
from rudac.ops._attention.tokens import Queries, Shard, TokenRange, Tokens
from rudac.ops._common.types import View


@rd.struct
class Dropout:
    rate: Comptime[float]
    seed: u64
    offset: u64


@rd.struct
class Problem:
    """All of a call but q, k and v."""

    config: Comptime[Config]
    heads: Shard
    #: How many heads of queries share each head of keys.
    group: int
    queries: Tokens
    keys: Tokens
    #: These two are [batch, head, query, key], and their axes of size 1 broadcast.
    mask: Tensor[bool] | None
    bias: Tensor[Float] | None
    #: [batch, head, query], where the batch and the queries may broadcast.
    alibi_slopes: Tensor[Float] | None
    #: These two have the accumulator's type.
    scale: Float
    softcap: Float | None
    score_mod: Comptime[ScoreMod | None]
    dropout: Dropout | None
    #: [head]
    sinks: Tensor[Float] | None
    #: If the sequences differ in length. A kernel then calls `select_sequence` before it reads `queries` or `keys`.
    extents: Extents | None
    pages: Pages | None
    #: Whether a sequence's last query is at the position of its last key.
    aligns_ends: Comptime[bool]

    def select_sequence(self, sequence: int) -> None:
        """Cut `queries` and `keys` to one sequence. Each token keeps its index."""
        extents = self.extents
        if extents is None:
            return
        self.keys.shard.count = extents.bounds[sequence, KEY_END]
        if extents.has_key_starts:
            self.keys.begin = extents.bounds[sequence, KEY_BEGIN]
        if extents.is_packed:
            begin, end = extents.queries(sequence)
            self.queries.begin, self.queries.shard.count, self.queries.origin = begin, end, -begin
        if self.aligns_ends:
            self.queries.origin = self.keys.shard.count - self.queries.shard.count

    def shifts_scores(self) -> bool:
        """Whether a whole row of scores may be far from 0, which is how many models hide it."""
        return self.bias is not None or self.score_mod is not None

    def hides_tokens(self) -> bool:
        """Otherwise a block hides only what lies past the ends, which reads as zeros."""
        return self.mask is not None or self.queries.documents is not None or self.queries.has_window()

    def read_queries(self, queries: Queries, q: Tensor[Float]) -> Tile[Float]:
        """The rows of `q`, ready for a product. Where the scale comes before the product, they are scaled."""
        rows = queries.read(q, self.config.key_size).astype(self.config.operand)
        return rows * self.scale if self.config.scales_queries else rows

    def find_keys(self, batch: int, head: int, first: int, count: Comptime[int], end: int | None = None) -> TokenRange:
        """A range of keys, with its places if there are pages."""
        if self.pages is None:
            return TokenRange(batch, head, first, count, end)
        places = self.pages.locate(batch, first, count, self.keys.shard.count if end is None else end)
        return TokenRange(batch, head, first, count, end, places)

    def read_keys(self, keys: TokenRange, x: Tensor[Float], width: Comptime[int]) -> Tile[Float]:
        """The rows of `k` or of `v`. Those past the sequence's end read as zeros."""
        return keys.read(self.up_to_last_key(x) if self.pages is None else x, width)

    def up_to_last_key(self, x: View) -> View:
        """The part of x[batch, head, key, feature] that ends with the sequence."""
        return x if self.extents is None else x[:, :, : self.keys.shard.count]

    def scaled(self, product: Tile[Float]) -> Tile[Float]:
        """Apply the scale to a product with the rows from `read_queries`, unless they had it already."""
        return product if self.config.scales_queries else product * self.scale
