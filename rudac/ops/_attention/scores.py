"""A block's scores, with the options that change them, and the arithmetic of a softmax over those."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Tensor, Tile, f32, f64, i64, u64
from rudac.ops._attention.blocks import Block
from rudac.ops._attention.options import ScoreMod
from rudac.ops._attention.tokens import PackedQueries
from rudac.ops._common.types import FloatType, ScalarOrTile

_LARGEST_F32 = float(np.finfo(np.float32).max)


@rd.func
def exp(x: ScalarOrTile) -> ScalarOrTile:
    """Cheaper than `rd.exp`, and as good for weights: it loses digits only where the result is tiny."""
    return rd.exp2(x * math.log2(math.e))


@rd.func
def shift_for(maximum: ScalarOrTile) -> ScalarOrTile:
    """What a softmax subtracts from its scores: their maximum, unless that would lead to exp(-inf + inf)."""
    return rd.where(maximum == -math.inf, 0.0, maximum)


@rd.func
def reciprocal_or_zero(total: ScalarOrTile) -> ScalarOrTile:
    """A query that has seen no key gives 0."""
    return rd.where(total == 0, 0.0, 1 / total)


class Scores(NamedTuple):
    """With the derivatives of the soft cap and of `score_mod`, where the problem has those."""

    values: Tile[Float]
    softcap_slope: Tile[Float] | None
    score_mod_slope: Tile[Float] | None


@rd.func
def compute_scores(block: Block, products: Tile[Float], with_slopes: Comptime[bool] = False) -> Scores:
    """S = score_mod(softcap * tanh(scale Q K^T / softcap) + bias - alibi_slope * distance)

    `products` is Q K^T. Only `with_slopes` is `score_mod` differentiated.
    """
    problem = block.problem
    scores = problem.scaled(products)
    softcap_slope = score_mod_slope = None
    if problem.softcap is not None:
        squashed = rd.tanh(scores * (1 / problem.softcap))
        scores = squashed * problem.softcap
        softcap_slope = 1 - squashed * squashed
    if problem.bias is not None:
        scores += _as_score(block.read_pairs(problem.bias), problem.config.accumulator)
    if problem.alibi_slopes is not None:
        scores -= _alibi_penalty(block, problem.alibi_slopes)
    if problem.score_mod is not None:
        scores, score_mod_slope = _apply_score_mod(block, problem.score_mod, scores, with_slopes)
    return Scores(_as_score(scores, problem.config.accumulator), softcap_slope, score_mod_slope)


@rd.func
def score_gradients(scores: Scores, weights: Tile[Float], d_scores: Tile[Float]) -> tuple[Tile[Float], Tile[Float]]:
    """The chain rule back through `compute_scores`: the gradients of the bias and of `scale Q K^T`."""
    d_bias = d_scores
    if scores.score_mod_slope is not None:
        # A score of -inf may have any slope.
        d_bias = rd.where(weights == 0, 0.0, d_scores * scores.score_mod_slope.astype(weights.dtype))
    d_products = d_bias if scores.softcap_slope is None else d_bias * scores.softcap_slope
    return d_bias, d_products


@rd.func
def _as_score(x: Tile[Float] | Tile[Integer], accumulator: FloatType) -> Tile[Float]:
    """Convert without overflow: a row of the lowest f64 has a softmax, and a row of minus infinity has none."""
    if x.dtype == f64 and accumulator == f32:
        x = rd.where(rd.isfinite(x), rd.clip(x, -_LARGEST_F32, _LARGEST_F32), x)
    return x.astype(accumulator)


@rd.func
def distances(block: Block) -> Tile[Float]:
    """How many positions lie between each query and key. Unsigned, the difference cannot wrap."""
    query_position = block.by_query(block.problem.queries.positions_of(block.queries))
    key_position = block.by_key(block.problem.keys.positions_of(block.keys))
    later = rd.maximum(query_position, key_position).astype(u64)
    earlier = rd.minimum(query_position, key_position).astype(u64)
    return (later - earlier).astype(block.problem.config.accumulator)


@rd.func
def _alibi_penalty(block: Block, slopes: Tensor[Float]) -> Tile[Float]:
    queries = block.queries
    slopes = slopes[min(queries.batch, len(slopes) - 1)]
    heads = queries.heads() + rd.zeros(queries.count, i64)
    slope = slopes.gather((heads, rd.minimum(queries.indices(), slopes.shape[1] - 1)))
    return block.by_query(slope.astype(block.problem.config.accumulator)) * distances(block)


@rd.func
def _apply_score_mod(
    block: Block, score_mod: Comptime[ScoreMod], scores: Tile[Float], with_slope: Comptime[bool]
) -> tuple[Tile[Float], Tile[Float] | None]:
    # Even a full block may have rows past the last query or head, so the indices are clamped.
    problem = block.problem
    head, query = block.global_indices()
    head = rd.minimum(head, problem.heads.start + problem.heads.count - 1)
    query = rd.minimum(query, problem.queries.shard.start + problem.queries.shard.count - 1)
    if problem.queries.begin is not None:
        query -= problem.queries.begin
    key = problem.keys.shard.start + rd.minimum(block.keys.indices(), problem.keys.shard.count - 1)
    if isinstance(block.queries, PackedQueries):
        head = block.by_query(head)
    indices = block.queries.batch, head, block.by_query(query), block.by_key(key)
    if block.is_full:
        return _for_each_pair(score_mod, (scores, *indices), with_slope)
    return _for_each_pair(_if_visible, (scores, score_mod, block.visible(), *indices), with_slope)


@rd.func
def _if_visible(
    score: Float, score_mod: Comptime[ScoreMod], is_visible: bool, b: int, h: int, i: int, j: int
) -> object:
    """A `score_mod` may well divide by zero for a pair that is hidden. Its result may be of any type."""
    return score_mod(score, b, h, i, j) if is_visible else 0


@rd.func
def _for_each_pair(
    function: Callable[..., object], operands: tuple[object, ...], with_slope: Comptime[bool]
) -> tuple[Tile[Float], Tile[Float] | None]:
    if with_slope:
        return rd.differentiate(function, *operands)
    return rd.elementwise(function, *operands), None
