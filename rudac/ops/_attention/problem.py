"""A call's options, checked and put in the one form that the kernels read."""

from typing import Any

import rudac as rd
from rudac import Comptime, Tensor, Tile, f32, f64, i32, u64
from rudac.ops._attention.config import Config, configure
from rudac.ops._attention.documents import index_documents
from rudac.ops._rows import check_layout

Window = tuple[int | None, int | None] | None

#: Ordinals are below this, so that sums of a few of them cannot overflow.
MAX_TOKENS = 1 << 60
_FUNC = type(configure)


@rd.struct
class Share:
    """The part of an axis that a call holds: `count` items, from `start`, of `total`."""

    start: int
    count: int
    total: int


@rd.struct
class Tokens:
    """The queries or the keys. Without `positions`, token i is at `origin + i`.

    It meets the other side's tokens from `before` positions earlier to `after` positions later. With
    documents, those all lie from `spans[batch, 0, token]` to before `spans[batch, 1, token]`.
    """

    share: Share
    documents: Tensor[i32] | None
    spans: Tensor[i32] | None
    positions: Tensor[Any] | None
    origin: int
    before: int | None
    after: int | None


@rd.struct
class Dropout:
    rate: Comptime[float]
    seed: u64
    offset: u64


@rd.struct
class Problem:
    """All of a call but q, k and v. `mask` and `bias` have four axes, and `group` heads share each head of keys.

    `alibi_slopes` are [batch, head, query], where the batch and the queries may broadcast.
    """

    config: Comptime[Config]
    heads: Share
    group: int
    queries: Tokens
    keys: Tokens
    mask: Tensor[bool] | None
    bias: Tensor[Any] | None
    alibi_slopes: Tensor[Any] | None
    scale: Any
    softcap: Any
    score_mod: Comptime[Any]
    dropout: Dropout | None

    def shifts_scores(self) -> bool:
        """Whether a whole row of scores may be far from 0, which is how many models hide it."""
        return self.bias is not None or self.score_mod is not None

    def read_queries(self, run: Any, q: Tensor[Any]) -> Tile[Any]:
        rows = run.rows(q, self.config.key_size).astype(self.config.operand)
        return rows * self.scale if self.config.scales_queries else rows

    def scaled(self, product: Tile[Any]) -> Tile[Any]:
        """For a product with what `read_queries` gave."""
        return product if self.config.scales_queries else product * self.scale


@rd.func
def heads_first(x: Any, name: Comptime[str], layout: Comptime[str]) -> Any:
    """The view [batch, head, token, feature], which is how every kernel sees its tensors."""
    check_layout(layout)
    rd.require(x.ndim == 4, f"'{name}' must have 4 axes, in the order '{layout}', but it has {x.ndim}")
    return x.transpose(0, 2, 1, 3) if layout == "bshd" else x


@rd.func
def laid_out(shape: Any, dtype: Any, layout: Comptime[str]) -> tuple[Any, Any]:
    """A new tensor in the caller's layout, and its view of this shape."""
    batch, heads, length, size = shape
    x = rd.empty((batch, length, heads, size) if layout == "bshd" else shape, dtype, clear=False)
    return x, heads_first(x, "", layout)


@rd.func
def whole(size: int) -> Share:
    return Share(0, size, size)


@rd.func
def _per_token(x: Any, name: Comptime[str], owner: Any) -> Any:
    if x is not None:
        rd.require(x.shape == (owner.shape[0], owner.shape[2]), f"'{name}' must have the shape [batch, tokens]")
    return x


@rd.func
def per_pair(x: Any, name: Comptime[str], shape: Any) -> Any:
    """The view with four axes."""
    if x is None:
        return None
    message = f"'{name}' must broadcast to [batch, heads, queries, keys]"
    rd.require(x.ndim <= 4, message)
    x = x[(None,) * (4 - x.ndim) + (...,)]
    rd.require(all(size in (1, wanted) for size, wanted in zip(x.shape, shape, strict=True)), message)
    return x


@rd.func
def _per_query(slopes: Any, q: Any) -> Any:
    if slopes is None:
        return None
    fits = 0 < slopes.ndim <= 3 and slopes.shape == (q.shape[1:2] if slopes.ndim == 1 else q.shape[: slopes.ndim])
    rd.require(fits, "'alibi_slopes' must have the shape [heads], [batch, heads] or [batch, heads, queries]")
    return slopes[None, :, None] if slopes.ndim == 1 else slopes[..., None] if slopes.ndim == 2 else slopes


@rd.func
def _documents_and_spans(documents: Any, q: Any, k: Any) -> Any:
    if documents[0] is None:
        return (None, None), (None, None)
    sides = index_documents(_per_token(documents[0], "q_documents", q), _per_token(documents[1], "k_documents", k))
    return [(labels[:, 0], labels[:, 1:]) for labels in sides]


@rd.func
def _check_sizes(q: Any, k: Any, v: Any) -> None:
    rd.require(0 < rd.static(q.shape[3]) <= 4096, "'q' must have between 1 and 4096 features")
    rd.require(0 < rd.static(v.shape[3]) <= 4096, "'v' must have between 1 and 4096 features")
    rd.require(rd.static(k.shape[3]) == rd.static(q.shape[3]), "'k' must have as many features as 'q'")
    rd.require(k.shape[0] == q.shape[0], "'k' must have the batch size of 'q'")
    rd.require(v.shape[:3] == k.shape[:3], "'v' must have the batch size, heads and length of 'k'")
    divides = q.shape[1] % max(k.shape[1], 1) == 0 and (k.shape[1] > 0 or q.shape[1] == 0)
    rd.require(divides, "the heads of 'k' must divide the heads of 'q'")


@rd.func
def describe(
    qkv: Any,
    shares: tuple[Share, Share, Share],
    scale: f64 | None,
    causal: Comptime[bool],
    align: Comptime[str | None],
    window: Window,
    softcap: f64 | None,
    pairs: Any,
    documents: Any,
    positions: Any,
    dropout: tuple[f64, u64, u64],
    score_mod: Comptime[Any],
) -> Problem:
    """`shares` are of the heads, the queries and the keys. `pairs` is the mask, the bias and ALiBi's slopes."""
    (q, k, v), (heads, queries, keys), (mask, bias, slopes) = qkv, shares, pairs
    _check_sizes(q, k, v)
    rd.require(
        align in (None, "top_left", "bottom_right"), f"'align' must be 'top_left' or 'bottom_right', not {align!r}"
    )
    left, right = (None, None) if window is None else window
    for side in left, right:
        rd.require(side is None or side >= 0, "a side of 'window' must not be negative; None leaves it open")
    right = 0 if causal else right
    banded = left is not None or right is not None
    if (banded or slopes is not None) and align is None and positions[0] is None and positions[1] is None:
        option = "causal" if causal else "window" if banded else "alibi_slopes"
        rd.require(
            queries.total == keys.total,
            f"'q' and 'k' differ in length, so '{option}' needs align='top_left' or align='bottom_right', or positions",
        )
    rd.require((documents[0] is None) == (documents[1] is None), "'q_documents' and 'k_documents' go together")
    rd.require(score_mod is None or isinstance(score_mod, _FUNC), "'score_mod' must be a function marked @rd.func")
    rate = rd.static(dropout[0])
    rd.require(0 <= rate <= 1, "'dropout' must be between 0 and 1")

    config = configure(rd.static(q.shape[3]), rd.static(v.shape[3]), q.dtype, banded or documents[0] is not None)
    scale = rd.cast(config.key_size**-0.5 if scale is None else scale, config.wide)
    rd.require(rd.isfinite(scale), "'scale' must be finite")
    if softcap is not None:
        softcap = rd.cast(softcap, config.wide)
        rd.require(1e-30 <= softcap <= 1e30, "'softcap' must be positive and finite, or None")
    diagonal = keys.total - queries.total if align == "bottom_right" else 0
    shape = (*q.shape[:3], k.shape[2])
    (q_documents, q_spans), (k_documents, k_spans) = _documents_and_spans(documents, q, k)
    q_labels = q_documents, q_spans, _per_token(positions[0], "q_positions", q)
    k_labels = k_documents, k_spans, _per_token(positions[1], "k_positions", k)
    return Problem(
        config,
        heads,
        q.shape[1] // max(k.shape[1], 1),
        Tokens(queries, *q_labels, queries.start + diagonal, left, right),
        Tokens(keys, *k_labels, keys.start, right, left),
        per_pair(mask, "mask", shape),
        per_pair(bias, "bias", shape),
        _per_query(slopes, q),
        scale,
        softcap,
        score_mod,
        Dropout(f32(rate), *dropout[1:]) if f32(rate) > 0 else None,
    )
