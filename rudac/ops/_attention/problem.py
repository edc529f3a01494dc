"""A call's options, in the one form that the kernels read."""

import rudac.language as rd
from rudac.language import Comptime, Float, Tensor, Tile, u64
from rudac.ops._attention.options import ScoreMod
from rudac.ops._attention.tiling import Config
from rudac.ops._attention.tokens import Queries, Shard, Tokens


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

    def scaled(self, product: Tile[Float]) -> Tile[Float]:
        """Apply the scale to a product with the rows from `read_queries`, unless they had it already."""
        return product if self.config.scales_queries else product * self.scale
