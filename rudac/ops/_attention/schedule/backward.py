"""The kernels of the backward pass that find dq, dk and dv.

No two cubes of a launch add to the same element, so the order of every sum is fixed, and results repeat bit for bit.
"""

import math

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile, f64
from rudac.ops._attention.algorithm import key_gradients, query_gradient
from rudac.ops._attention.blocks import Block
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.saved import DELTA, LSE, LSE_REST, Saved, log_weights
from rudac.ops._attention.schedule.forward import own_queries
from rudac.ops._attention.schedule.ranges import (
    AllKeyBlocks,
    VisibleRange,
    estimate_visible_range,
    visible_keys,
    visible_queries,
)
from rudac.ops._attention.scores import compute_scores, exp
from rudac.ops._attention.tiling import Config
from rudac.ops._attention.tokens import TokenRange
from rudac.ops._common.types import ScalarOrTile

#: The queries whose sums one cube prepares.
_PREPARED_QUERIES = 16
#: Up to this size, rounding a log-sum-exp changes a weight by about as much as the other roundings do.
_ACCURATE_LSE = 32.0


@rd.func
def is_coarse(lse: ScalarOrTile) -> ScalarOrTile:
    """Whether rounding may have changed a row's weights by 0.4% or more."""
    return rd.isfinite(lse) & (abs(lse) >= 2.0 ** (45 if lse.dtype == f64 else 16))


@rd.launch
def prepare(
    grad: Tensor[Float],
    out: Tensor[Float],
    lse: Tensor[Float],
    sums: Mut[Tensor[Float]],
    dq: Mut[Tensor[Float]] | None,
    config: Comptime[Config],
    has_lse_rest: Comptime[bool],
) -> None:
    """Fill `sums` with L and D = rowsum(dO * O), and clear `dq`. `lse` may be the last columns of a state."""
    batch, head = rd.CUBE_POS_Z, rd.CUBE_POS_Y
    queries = TokenRange(batch, head, rd.CUBE_POS_X * _PREPARED_QUERIES, _PREPARED_QUERIES)
    grads = queries.read(grad, config.value_size).astype(config.accumulator)
    given = lse[batch, head]
    if lse.ndim == 4:
        maximum, total = [given[:, given.shape[1] - from_end].load(queries.first, queries.count) for from_end in (2, 1)]
        main = rd.where(total == 0, -math.inf, maximum)
        rest = rd.where(total == 0, 0.0, rd.log(total))
        if not has_lse_rest:
            main += rest
    else:
        main = given.load(queries.first, queries.count)
        # Unless `restore_sums` follows, nothing can tell such a row's weights.
        rest = rd.where(is_coarse(main) & (grads != 0).any(axis=1), math.nan, rd.zeros_like(main))
    # A query that sees no key gets a log-sum-exp of infinity, which makes its weights zero.
    sums[LSE, batch, head].store(queries.first, rd.where(main == -math.inf, math.inf, main))
    sums[DELTA, batch, head].store(queries.first, (grads * queries.read(out, config.value_size)).sum(axis=1))
    if has_lse_rest:
        sums[LSE_REST, batch, head].store(queries.first, rest)
    if dq is not None:
        queries.write(dq, rd.zeros((queries.count, config.key_size), config.accumulator))


@rd.launch(flush_denormals=True)
def restore_sums(problem: Problem, q: Tensor[Float], k: Tensor[Float], sums: Mut[Tensor[Float]]) -> None:
    """Find what a large log-sum-exp lost in rounding: it is the logarithm of the sum of the weights that it gives."""
    tiling = problem.config.tilings.by_queries
    batch, head = rd.CUBE_POS_Z, rd.CUBE_POS_Y
    queries = TokenRange(batch, head, rd.CUBE_POS_X * tiling.queries, tiling.queries)
    lse = sums[LSE, batch, head].load(queries.first, queries.count)
    is_large = rd.isfinite(lse) & (abs(lse) > _ACCURATE_LSE)
    if is_large.any():
        problem.select_sequence(batch)
        visible = visible_keys(problem, queries)
        rows = problem.read_queries(queries, q)
        total = rd.zeros(queries.count, problem.config.accumulator)
        if problem.sinks is not None:
            total += exp(rd.cast(problem.sinks[head], lse.dtype) - lse)
        for first in range(visible.begin, visible.end, tiling.keys):
            keys = TokenRange(batch, head // problem.group, first, tiling.keys)
            block = Block(problem, queries, keys)
            if block.classified(visible.may_meet(problem.keys, keys), is_full=False).has_visible:
                scores = compute_scores(block, block.products(rows, block.read_keys(k))).values
                total += rd.where(block.visible(), exp(log_weights(scores, lse[:, None])), 0.0).sum(axis=1)
        sums[LSE_REST, batch, head].store(queries.first, rd.where(is_large & (total > 0), rd.log(total), 0.0))


@rd.func
def _write_or_add(x: Mut[Tensor[Float]], tokens: TokenRange, rows: Tile[Float], adds: bool) -> None:
    if adds:
        rows += tokens.read(x, rows.shape[1])
    tokens.write(x, rows)


@rd.func
def _blocks_in_stripe(visible: VisibleRange, width: Comptime[int], stripes: int, turn: int) -> tuple[int, int]:
    """The first of the visible blocks of queries that this cube takes in this turn, and how many it takes."""
    first = visible.begin // width
    first += (rd.CUBE_POS_X + turn - first) % stripes
    return first, rd.cdiv(rd.cdiv(visible.end, width) - first, stripes)


@rd.struct
class StripeOfQueries:
    """The `QueryBlocks` of one stripe: every `stripes`-th block of `width` queries, from `first_block` on."""

    problem: Problem
    keys: TokenRange
    #: Whether none of the keys lies past the end.
    all_keys_exist: bool
    visible: VisibleRange
    first_block: int
    count: int
    stripes: int
    width: Comptime[int]

    def queries(self, head_in_group: int, number: int) -> TokenRange:
        first = (self.first_block + number * self.stripes) * self.width
        return TokenRange(self.keys.batch, self.keys.head * self.problem.group + head_in_group, first, self.width)

    def at(self, queries: TokenRange) -> Block:
        has_visible = self.visible.may_meet(self.problem.queries, queries)
        is_full = self.all_keys_exist and self.visible.meets_all(queries)
        return Block(self.problem, queries, self.keys, is_transposed=True).classified(has_visible, is_full)


@rd.launch(flush_denormals=True)
def by_keys(
    problem: Problem,
    saved: Saved,
    dq: Mut[Tensor[Float]] | None,
    dk: Mut[Tensor[Float]],
    dv: Mut[Tensor[Float]],
    stripes: int,
    turn: int,
    adds: bool,
) -> None:
    """Find dk and dv, and add to `dq` if there is one.

    Cubes that hold different keys must not add to the same rows of `dq` at once. So block i of the queries belongs to
    stripe i % `stripes`, and the kernel is launched once for each `turn`. In each, a cube takes another stripe.
    """
    tiling = problem.config.tilings.by_keys
    batch, key_head = rd.CUBE_POS_Z, rd.CUBE_POS_Y
    problem.select_sequence(batch)
    dk, dv = problem.up_to_last_key(dk), problem.up_to_last_key(dv)
    start = rd.CUBE_POS_X * tiling.keys
    if problem.keys.begin is not None:
        start += problem.keys.begin
    for first in range(start, dk.shape[2], rd.CUBE_COUNT_X * tiling.keys):
        keys = TokenRange(batch, key_head, first, tiling.keys)
        if problem.keys.documents is not None and adds:
            # A short document has no queries in most stripes.
            estimate = estimate_visible_range(problem.keys, keys, problem.queries)
            _, at_most = _blocks_in_stripe(estimate, tiling.queries, stripes, turn)
            if at_most <= 0:
                continue
        visible = visible_queries(problem, keys)
        all_keys_exist = first + tiling.keys <= dk.shape[2]
        first_block, count = _blocks_in_stripe(visible, tiling.queries, stripes, turn)
        blocks = StripeOfQueries(problem, keys, all_keys_exist, visible, first_block, count, stripes, tiling.queries)
        own_dk, own_dv = key_gradients(problem, saved, keys, blocks, dq)
        _write_or_add(dk, keys, own_dk, adds)
        _write_or_add(dv, keys, own_dv, adds)


@rd.launch(flush_denormals=True)
def by_queries(problem: Problem, saved: Saved, dq: Mut[Tensor[Float]], adds: bool) -> None:
    """Find dq, where `by_keys` does not."""
    tiling = problem.config.tilings.by_queries
    queries = own_queries(tiling.queries)
    problem.select_sequence(queries.batch)
    visible = visible_keys(problem, queries)
    rows = saved.read_queries(problem, queries)
    blocks = AllKeyBlocks(problem, queries, visible, tiling.keys)
    _write_or_add(dq, queries, query_gradient(problem, saved, rows, blocks), adds)


@rd.func
def _count_stripes(problem: Problem, q: Tensor[Float], k: Tensor[Float]) -> int:
    """Each stripe is one more cube for each head of keys, but also one more visit to each block of keys."""
    tiling = problem.config.tilings.by_keys
    key_heads = max(k.shape[0] * k.shape[1], 1)
    query_blocks = rd.cdiv(q.shape[2], tiling.queries)
    key_blocks = rd.cdiv(k.shape[2], tiling.keys)
    worthwhile = max(query_blocks * problem.group // 12, rd.cdiv(4, key_heads))
    return max(min(rd.cdiv(problem.config.target_cubes, key_heads), worthwhile, query_blocks, key_blocks), 1)


@rd.func
def backward(
    problem: Problem,
    grad: Tensor[Float],
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    out: Tensor[Float],
    lse: Tensor[Float],
    gradients: tuple[Mut[Tensor[Float]], Mut[Tensor[Float]], Mut[Tensor[Float]]],
    adds: Comptime[bool],
) -> Saved:
    """Launch the backward pass, which writes the `gradients` of q, k and v, or `adds` to them.

    If one kernel finds all three, they must have the accumulator's type. `lse` may be a state of the forward pass, or
    its last two columns.
    """
    config = problem.config
    dq, dk, dv = gradients
    batch, heads, length, _ = q.shape
    _, key_heads, keys, _ = k.shape

    has_lse_rest = problem.shifts_scores()
    sums = rd.empty((3 if has_lse_rest else 2, batch, heads, length), config.accumulator, clear=False)
    to_clear = dq if config.fuses_dq and not adds else None
    cubes = rd.cdiv(length, _PREPARED_QUERIES), heads, batch
    prepare(grad, out, lse, sums, to_clear, config, has_lse_rest, cubes=cubes)
    query_cubes = rd.cdiv(length, config.tilings.by_queries.queries), heads, batch
    if has_lse_rest and lse.ndim == 3 and keys == problem.keys.shard.total:
        restore_sums(problem, q, k, sums, cubes=query_cubes)

    if problem.extents is not None and not adds:
        # No cube takes the keys outside a sequence.
        dk[...] = 0
        dv[...] = 0

    saved = Saved(grad, q, k, v, sums)
    if config.fuses_dq:
        stripes = _count_stripes(problem, q, k)
        for turn in range(stripes):
            by_keys(problem, saved, dq, dk, dv, stripes, turn, adds or turn > 0, cubes=(stripes, key_heads, batch))
    else:
        key_cubes = rd.cdiv(keys, config.tilings.by_keys.keys), key_heads, batch
        by_keys(problem, saved, None, dk, dv, stripes=1, turn=0, adds=adds, cubes=key_cubes)
        by_queries(problem, saved, dq, adds, cubes=query_cubes)
    return saved
