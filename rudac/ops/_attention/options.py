"""The options that attention's programs share.

Each public signature spells them out too, for editors and `help`, and a test holds it to `Options`. The torch schemas
are derived from those signatures.
"""

from collections.abc import Callable

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Tensor, f64, u64

#: How many positions a query sees to its left and to its right. None leaves a side open.
Window = tuple[int | None, int | None] | None
#: An `@rd.func` from (score, batch, head, query, key) to a new score.
ScoreMod = Callable[[float, int, int, int, int], float]


@rd.struct
class Options:
    """As the caller gave them. The docstring of `attention` says what they mean."""

    layout: Comptime[str] = "bshd"
    scale: f64 | None = None
    causal: Comptime[bool] = False
    align: Comptime[str | None] = None
    window: Window = (None, None)
    softcap: f64 | None = None
    mask: Tensor[bool] | None = None
    bias: Tensor[Float] | None = None
    alibi_slopes: Tensor[Float] | None = None
    q_documents: Tensor[Integer] | None = None
    k_documents: Tensor[Integer] | None = None
    q_positions: Tensor[Integer] | None = None
    k_positions: Tensor[Integer] | None = None
    dropout: f64 = 0.0
    seed: u64 = 0
    offset: u64 = 0
    score_mod: Comptime[ScoreMod | None] = None


@rd.struct
class CacheOptions:
    """Where each sequence lies. The streaming steps do not take these."""

    k_lengths: Tensor[Integer] | None = None
    k_starts: Tensor[Integer] | None = None
    block_table: Tensor[Integer] | None = None
    cu_seqlens: Tensor[Integer] | None = None
