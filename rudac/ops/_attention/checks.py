"""From a call's arguments to a `Problem`, refusing those that make no sense."""

from typing import TypeVar

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Tensor, f32, i64
from rudac.ops._attention.cache import Extents, Pages, measure, pages_of, require_one_for_each
from rudac.ops._attention.options import CacheOptions, Options
from rudac.ops._attention.problem import Dropout, Problem
from rudac.ops._attention.schedule.documents import index_documents
from rudac.ops._attention.tiling import configure
from rudac.ops._attention.tokens import MAX_TOKENS, Shard, Tokens
from rudac.ops._common.checks import check_layout
from rudac.ops._common.sequences import sequences_of
from rudac.ops._common.types import FloatType, View

T = TypeVar("T")

MAX_FEATURES = 4096
#: What `@rd.func` makes.
_Func = type(configure)


@rd.func
def heads_first(x: View, name: Comptime[str], layout: Comptime[str]) -> View:
    """The view [batch, head, token, feature], which is how every kernel sees its tensors."""
    check_layout(layout)
    rd.require(x.ndim == 4, f"'{name}' must have 4 axes, in the order '{layout}', but it has {x.ndim}")
    return x.transpose(0, 2, 1, 3) if layout == "bshd" else x


@rd.func
def qkv_heads_first(q: View, k: View, v: View, layout: Comptime[str]) -> tuple[View, View, View]:
    return heads_first(q, "q", layout), heads_first(k, "k", layout), heads_first(v, "v", layout)


@rd.func
def new_result(shape: tuple[int, ...], dtype: FloatType, layout: Comptime[str]) -> tuple[View, View]:
    """A new tensor in the caller's layout, and the view of it that has `shape`, with the heads first."""
    batch, heads, length, size = shape
    x = rd.empty((batch, length, heads, size) if layout == "bshd" else shape, dtype, clear=False)
    return x, heads_first(x, "", layout)


@rd.func
def checked_shard(name: Comptime[str], start: int, count: int, total: int | None) -> Shard:
    """For the options `name_start` and `name_total` of a streaming step."""
    if total is None:
        rd.require(start == 0, f"'{name}_start' needs '{name}_total'")
        return Shard(0, count, count)
    rd.require(0 <= total <= MAX_TOKENS, f"'{name}_total' must be between 0 and 2**60")
    rd.require(0 <= start <= total - count, f"the block at '{name}_start' must lie between 0 and '{name}_total'")
    return Shard(start, count, total)


@rd.func
def repeat_packed(q: Tensor[Float], options: Options, cu_seqlens: Tensor[Integer]) -> Tensor[Float]:
    """A view of packed queries that repeats their row for each sequence. It does the same to their positions."""
    sequences = sequences_of(q.swapaxes(1, 2), cu_seqlens).count
    rd.require(options.q_documents is None, "'cu_seqlens' and 'q_documents' do not go together")
    if options.q_positions is not None:
        _check_labels(options.q_positions, "q_positions", 1, q.shape[2])
        options.q_positions = rd.broadcast_to(options.q_positions, (sequences, q.shape[2]))
    return rd.broadcast_to(q, (sequences, *q.shape[1:]))


@rd.func
def describe_whole(
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    options: Options,
    cache: CacheOptions,
    sinks: Tensor[Float] | None,
) -> Problem:
    """`describe` for a call that holds all the heads, queries and keys."""
    sequences, capacity = len(q), k.shape[2]
    pages = extents = None
    if cache.block_table is not None:
        pages, capacity = pages_of(cache.block_table, sequences, k)
    has_own_ends = any(x is not None for x in (cache.k_lengths, cache.block_table, cache.cu_seqlens))
    if has_own_ends or cache.k_starts is not None:
        require_one_for_each(cache.k_lengths, "k_lengths", sequences)
        require_one_for_each(cache.k_starts, "k_starts", sequences)
        bounds = rd.empty((sequences, 4), i64, clear=False)
        measure(cache.k_starts, cache.k_lengths, cache.cu_seqlens, pages, q.shape[2], capacity, bounds, cubes=sequences)
        extents = Extents(bounds, has_key_starts=cache.k_starts is not None, is_packed=cache.cu_seqlens is not None)
    if sinks is not None:
        rd.require(sinks.ndim == 1 and len(sinks) == q.shape[1], "'sinks' must have the shape [heads]")
    heads, queries, keys = [Shard(0, size, size) for size in (q.shape[1], q.shape[2], capacity)]
    return describe(q, k, v, options, heads, queries, keys, sinks, extents, pages, has_own_ends)


@rd.func
def describe(
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    options: Options,
    heads: Shard,
    queries: Shard,
    keys: Shard,
    sinks: Tensor[Float] | None = None,
    extents: Extents | None = None,
    pages: Pages | None = None,
    has_own_ends: Comptime[bool] = False,
) -> Problem:
    """Check a call whose tensors have their heads first, and hold these shards of the whole problem.

    `has_own_ends` says that the shapes do not tell where a sequence's queries or keys end.
    """
    _check_sizes(q, k, v, is_paged=pages is not None)
    left, right = _checked_window(options, queries, keys, has_own_ends)
    has_documents = options.q_documents is not None
    rd.require(has_documents == (options.k_documents is not None), "'q_documents' and 'k_documents' go together")
    is_func = options.score_mod is None or isinstance(options.score_mod, _Func)
    rd.require(is_func, "'score_mod' must be a function marked @rd.func")
    rate = rd.static(options.dropout)
    rd.require(0 <= rate <= 1, "'dropout' must be between 0 and 1")

    has_edges = left is not None or right is not None or has_documents
    config = configure(rd.static(q.shape[3]), rd.static(v.shape[3]), q.dtype, has_edges, pages is not None)
    scale = rd.cast(config.key_size**-0.5 if options.scale is None else options.scale, config.accumulator)
    rd.require(rd.isfinite(scale), "'scale' must be finite")
    softcap = None
    if options.softcap is not None:
        softcap = rd.cast(options.softcap, config.accumulator)
        rd.require(1e-30 <= softcap <= 1e30, "'softcap' must be positive and finite, or None")

    diagonal = keys.total - queries.total if options.align == "bottom_right" else 0
    q_documents = q_spans = k_documents = k_spans = None
    if options.q_documents is not None and options.k_documents is not None:
        _check_labels(options.q_documents, "q_documents", len(q), queries.count)
        _check_labels(options.k_documents, "k_documents", len(q), keys.count)
        (q_documents, q_spans), (k_documents, k_spans) = index_documents(options.q_documents, options.k_documents)
    _check_labels(options.q_positions, "q_positions", len(q), queries.count)
    _check_labels(options.k_positions, "k_positions", len(q), keys.count)
    first_key = 0 if extents is not None and extents.has_key_starts else None
    return Problem(
        config=config,
        heads=heads,
        group=q.shape[1] // max(k.shape[1], 1),
        queries=Tokens(queries, q_documents, q_spans, options.q_positions, queries.start + diagonal, left, right),
        keys=Tokens(keys, k_documents, k_spans, options.k_positions, keys.start, right, left, first_key),
        mask=_per_pair(options.mask, "mask", q, keys.count),
        bias=_per_pair(options.bias, "bias", q, keys.count),
        alibi_slopes=_per_query(options.alibi_slopes, q),
        scale=scale,
        softcap=softcap,
        score_mod=options.score_mod,
        dropout=Dropout(f32(rate), options.seed, options.offset) if f32(rate) > 0 else None,
        sinks=sinks,
        extents=extents,
        pages=pages,
        aligns_ends=options.align == "bottom_right",
    )


@rd.func
def _check_sizes(q: Tensor[Float], k: Tensor[Float], v: Tensor[Float], is_paged: Comptime[bool]) -> None:
    rd.require(0 < rd.static(q.shape[3]) <= MAX_FEATURES, f"'q' must have between 1 and {MAX_FEATURES} features")
    rd.require(0 < rd.static(v.shape[3]) <= MAX_FEATURES, f"'v' must have between 1 and {MAX_FEATURES} features")
    rd.require(rd.static(k.shape[3]) == rd.static(q.shape[3]), "'k' must have as many features as 'q'")
    if not is_paged:
        rd.require(k.shape[0] == q.shape[0], "'k' must have the batch size of 'q'")
    rd.require(v.shape[:3] == k.shape[:3], "'v' must have the batch size, heads and length of 'k'")
    divides = q.shape[1] % max(k.shape[1], 1) == 0 and (k.shape[1] > 0 or q.shape[1] == 0)
    rd.require(divides, "the heads of 'k' must divide the heads of 'q'")


@rd.func
def _checked_window(
    options: Options, queries: Shard, keys: Shard, has_own_ends: Comptime[bool]
) -> tuple[int | None, int | None]:
    """How far a query sees to its left and to its right, by `window` and `causal` together."""
    align = options.align
    rd.require(
        align in (None, "top_left", "bottom_right"), f"'align' must be 'top_left' or 'bottom_right', not {align!r}"
    )
    left, right = (None, None) if options.window is None else options.window
    for side in left, right:
        rd.require(side is None or side >= 0, "a side of 'window' must not be negative; None leaves it open")
    if options.causal:
        right = 0

    has_window = left is not None or right is not None
    has_positions = options.q_positions is not None or options.k_positions is not None
    if (has_window or options.alibi_slopes is not None) and align is None and not has_positions:
        option = "causal" if options.causal else "window" if has_window else "alibi_slopes"
        remedy = f"so '{option}' needs align='top_left' or align='bottom_right', or positions"
        rd.require(not has_own_ends, f"each sequence has its own length, {remedy}")
        rd.require(queries.total == keys.total, f"'q' and 'k' differ in length, {remedy}")
    return left, right


@rd.func
def _check_labels(labels: Tensor[Integer] | None, name: Comptime[str], batch: int, tokens: int) -> None:
    if labels is not None:
        rd.require(labels.shape == (batch, tokens), f"'{name}' must have the shape [batch, tokens]")


@rd.func
def _per_pair(x: Tensor[T] | None, name: Comptime[str], q: Tensor[Float], keys: int) -> Tensor[T] | None:
    """A mask or a bias as [batch, head, query, key]."""
    if x is None:
        return None
    message = f"'{name}' must broadcast to [batch, heads, queries, keys]"
    rd.require(x.ndim <= 4, message)
    new_axes = (None,) * (4 - x.ndim)
    view = x[*new_axes, ...]
    shape = (*q.shape[:3], keys)
    rd.require(all(size in (1, wanted) for size, wanted in zip(view.shape, shape, strict=True)), message)
    return view


@rd.func
def _per_query(slopes: Tensor[Float] | None, q: Tensor[Float]) -> Tensor[Float] | None:
    """ALiBi's slopes as [batch, head, query]."""
    if slopes is None:
        return None
    message = "'alibi_slopes' must have the shape [heads], [batch, heads] or [batch, heads, queries]"
    if slopes.ndim == 1:
        rd.require(slopes.shape == q.shape[1:2], message)
        return slopes[None, :, None]
    rd.require(slopes.ndim in (2, 3) and slopes.shape == q.shape[: slopes.ndim], message)
    return slopes[..., None] if slopes.ndim == 2 else slopes


@rd.func
def check_forward_results(
    problem: Problem, q: Tensor[Float], grad: Tensor[Float], out: Tensor[Float], lse: Tensor[Float]
) -> None:
    """The arguments that a backward pass has beyond those of its forward pass."""
    accumulator = problem.config.accumulator
    shape = (*q.shape[:3], problem.config.value_size)
    rd.require(grad.shape == shape, "'grad' must have the shape of the forward result")
    rd.require(out.shape == grad.shape, "'out' must have the shape of the forward result")
    rd.require(out.dtype in (q.dtype, accumulator), f"'out' holds {out.dtype}, but must hold {q.dtype}")
    fits = lse.shape[:3] == q.shape[:3] and (lse.ndim == 3 or (lse.ndim == 4 and lse.shape[3] >= 2))
    rd.require(fits, "'lse' must have the shape [batch, heads, queries], or be a state")
    rd.require(lse.dtype == accumulator, f"'lse' holds {lse.dtype}, but must hold {accumulator}")
