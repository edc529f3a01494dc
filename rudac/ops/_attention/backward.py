"""The backward pass. It recomputes each block's weights from the log-sum-exp.

No two cubes of a launch add to the same element, so the order of every sum is fixed, and results repeat bit for bit.
"""

import math
from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._attention.blocks import Block, exp
from rudac.ops._attention.lost_sums import is_coarse
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.reach import Run, bounds, find_reach

#: The queries whose sums one cube prepares.
_ROWS = 16
#: Up to this size, rounding a log-sum-exp changes a weight by about as much as the other roundings do.
_ACCURATE = 32.0


@rd.struct
class Saved:
    """sums[0] is the log-sum-exp, and sums[1] is grad . out, for each [batch, head, query].

    Beside a huge peak, the logarithm of the sum is rounded away. So where the problem shifts scores, the log-sum-exp
    is kept as two terms, and sums[2] is the second.
    """

    grad: Tensor[Any]
    q: Tensor[Any]
    k: Tensor[Any]
    v: Tensor[Any]
    sums: Tensor[Any]

    def of_queries(self, run: Run, problem: Problem) -> tuple[Any, ...]:
        q, grad = problem.read_queries(run, self.q), run.rows(self.grad, problem.config.value_size)
        lse, delta = [self.sums[at, run.batch, run.head].load(run.first, run.count) for at in (0, 1)]
        rest = self.sums[2, run.batch, run.head].load(run.first, run.count) if problem.shifts_scores() else None
        return q, grad.astype(problem.config.operand), lse, rest, delta

    def of_keys(self, run: Run, config: Comptime[Any]) -> tuple[Any, ...]:
        k, v = run.rows(self.k, config.key_size), run.rows(self.v, config.value_size)
        return k.astype(config.operand), v.astype(config.operand)


@rd.func
def _excess(scores: Tile[Any], lse: Tile[Any]) -> Tile[Any]:
    """A huge score may round otherwise than it did in the forward pass, but no weight is above 1."""
    excess = scores - lse
    return rd.where(excess > 0, 0.0, excess)


@rd.func
def _gradients(block: Block, of_queries: Any, of_keys: Any, is_whole: bool) -> tuple[Tile[Any], Tile[Any], Tile[Any]]:
    """The weights after dropout, the gradient of the bias, and that of the scaled products."""
    (q, grad, lse, rest, delta), (k, v) = of_queries, of_keys
    scores, cap_slope, mod_slope = block.scores(q, k, is_whole, slopes=True)
    excess = _excess(scores, block.by_query(lse))
    weights, pulls = exp(excess if rest is None else excess - block.by_query(rest)), block.products(grad, v)
    dropped, multiplier = weights, block.dropout()
    if multiplier is not None:
        dropped, pulls = weights * multiplier, pulls * multiplier
    by_bias = weights * (pulls - block.by_query(delta))
    if mod_slope is not None:
        # A score of -inf may have any slope.
        by_bias = rd.where(weights == 0, 0.0, by_bias * mod_slope.astype(weights.dtype))
    by_product = by_bias if cap_slope is None else by_bias * cap_slope
    if not is_whole:
        visible = block.visible()
        dropped, by_bias, by_product = [rd.where(visible, x, 0.0) for x in (dropped, by_bias, by_product)]
    return dropped, by_bias, by_product


@rd.func
def _write(x: Mut[Tensor[Any]], run: Run, tile: Tile[Any], adds: bool) -> None:
    if adds:
        tile += run.rows(x, tile.shape[1])
    x[run.batch, run.head].store((run.first, 0), tile)


@rd.launch
def prepare(
    grad: Tensor[Any],
    out: Tensor[Any],
    lse: Tensor[Any],
    sums: Mut[Tensor[Any]],
    dq: Mut[Tensor[Any]] | None,
    config: Comptime[Any],
    in_two_terms: Comptime[bool],
) -> None:
    """Fill `sums`, and clear `dq`. An empty row gets a log-sum-exp of infinity, which makes its weights zero."""
    run = Run(rd.CUBE_POS_Z, rd.CUBE_POS_Y, rd.CUBE_POS_X * _ROWS, _ROWS)
    grads, own = run.rows(grad, config.value_size).astype(config.wide), lse[run.batch, run.head]
    if lse.ndim == 4:
        peak, total = [own[:, own.shape[1] - back].load(run.first, _ROWS) for back in (2, 1)]
        logs, rest = rd.where(total == 0, -math.inf, peak), rd.where(total == 0, 0.0, rd.log(total))
        logs = logs if in_two_terms else logs + rest
    else:
        logs = own.load(run.first, _ROWS)
        # Unless `restore_sums` follows, nothing can tell such a row's weights.
        rest = rd.where(is_coarse(logs) & (grads != 0).any(axis=1), math.nan, rd.zeros_like(logs))
    sums[0, run.batch, run.head].store(run.first, rd.where(logs == -math.inf, math.inf, logs))
    sums[1, run.batch, run.head].store(run.first, (grads * run.rows(out, config.value_size)).sum(axis=1))
    if in_two_terms:
        sums[2, run.batch, run.head].store(run.first, rest)
    if dq is not None:
        _write(dq, run, rd.zeros((_ROWS, config.key_size), config.wide), False)


@rd.launch(flush_denormals=True)
def restore_sums(problem: Problem, q: Tensor[Any], k: Tensor[Any], sums: Mut[Tensor[Any]]) -> None:
    """Find what a large log-sum-exp lost in rounding: it is the logarithm of the sum of the weights that it gives."""
    config, tiling, batch, head = problem.config, problem.config.by_queries, rd.CUBE_POS_Z, rd.CUBE_POS_Y
    queries = Run(batch, head, rd.CUBE_POS_X * tiling.queries, tiling.queries)
    lse = sums[0, batch, head].load(queries.first, queries.count)
    is_large = rd.isfinite(lse) & (abs(lse) > _ACCURATE)
    if is_large.any():
        reach = find_reach(problem.queries, queries, problem.keys, config.scan)
        rows, total = problem.read_queries(queries, q), rd.zeros(queries.count, config.wide)
        for first in range(reach.begin, reach.end, tiling.keys):
            keys = Run(batch, head // problem.group, first, tiling.keys)
            block = Block(problem, queries, keys)
            if block.survey(reach.touches(problem.keys, keys), False)[0]:
                scores = block.scores(rows, keys.rows(k, config.key_size).astype(config.operand), False)[0]
                total += rd.where(block.visible(), exp(_excess(scores, lse[:, None])), 0.0).sum(axis=1)
        sums[2, batch, head].store(queries.first, rd.where(is_large & (total > 0), rd.log(total), 0.0))


@rd.func
def _stripe(begin: int, end: int, block: Comptime[int], stripes: int, turn: int) -> tuple[int, int]:
    """The first of this cube's blocks of queries between `begin` and `end`, and their number."""
    lowest = begin // block
    lowest += (rd.CUBE_POS_X + turn - lowest) % stripes
    return lowest, rd.cdiv(rd.cdiv(end, block) - lowest, stripes)


@rd.launch(flush_denormals=True)
def by_keys(
    problem: Problem,
    saved: Saved,
    dq: Mut[Tensor[Any]] | None,
    dk: Mut[Tensor[Any]],
    dv: Mut[Tensor[Any]],
    stripes: int,
    turn: int,
    adds: bool,
) -> None:
    """Hold a block of keys, and stream the queries of its heads past it.

    Blocks are dealt out to stripes. A cube takes one stripe of the keys, and in each `turn` another of the queries.
    """
    config, tiling, batch, head = problem.config, problem.config.by_keys, rd.CUBE_POS_Z, rd.CUBE_POS_Y
    for first in range(rd.CUBE_POS_X * tiling.keys, dk.shape[2], rd.CUBE_COUNT_X * tiling.keys):
        keys = Run(batch, head, first, tiling.keys)
        if problem.keys.documents is not None and adds:
            # A short document has no queries in most stripes.
            begin, _, _, end = bounds(problem.keys, keys, problem.queries)
            if _stripe(begin, end, tiling.queries, stripes, turn)[1] <= 0:
                continue
        reach = find_reach(problem.keys, keys, problem.queries, config.scan)
        is_full = first + tiling.keys <= dk.shape[2]
        lowest, trips = _stripe(reach.begin, reach.end, tiling.queries, stripes, turn)
        of_keys = saved.of_keys(keys, config)
        scaled = (of_keys[0] * problem.scale).astype(config.operand)
        own_dk = rd.zeros((tiling.keys, config.key_size), config.wide)
        own_dv = rd.zeros((tiling.keys, config.value_size), config.wide)
        for member in range(problem.group):
            for trip in range(trips):
                start = (lowest + trip * stripes) * tiling.queries
                queries = Run(batch, head * problem.group + member, start, tiling.queries)
                block = Block(problem, queries, keys, flipped=True)
                is_touched, is_whole = block.survey(
                    reach.touches(problem.queries, queries), is_full and reach.covers(queries)
                )
                if is_touched:
                    of_queries = saved.of_queries(queries, problem)
                    dropped, _, by_product = _gradients(block, of_queries, of_keys, is_whole)
                    own_dv = block.add_product(own_dv, dropped, of_queries[1], is_whole)
                    own_dk = block.add_product(own_dk, by_product, of_queries[0], is_whole)
                    if dq is not None:
                        before = queries.rows(dq, config.key_size)
                        _write(dq, queries, block.add_product(before, by_product, scaled, is_whole, True), False)
        _write(dk, keys, problem.scaled(own_dk), adds)
        _write(dv, keys, own_dv, adds)


@rd.launch(flush_denormals=True)
def by_queries(problem: Problem, saved: Saved, dq: Mut[Tensor[Any]], adds: bool) -> None:
    """Hold a block of queries, and stream the keys past it."""
    config, tiling, batch, head = problem.config, problem.config.by_queries, rd.CUBE_POS_Z, rd.CUBE_POS_Y
    queries = Run(batch, head, (rd.CUBE_COUNT_X - 1 - rd.CUBE_POS_X) * tiling.queries, tiling.queries)
    reach = find_reach(problem.queries, queries, problem.keys, config.scan)
    of_queries = saved.of_queries(queries, problem)
    own = rd.zeros((tiling.queries, config.key_size), config.wide)
    for first in range(reach.begin, reach.end, tiling.keys):
        keys = Run(batch, head // problem.group, first, tiling.keys)
        block = Block(problem, queries, keys)
        is_touched, is_whole = block.survey(reach.touches(problem.keys, keys), reach.covers(keys))
        if is_touched:
            of_keys = saved.of_keys(keys, config)
            own = block.add_product(own, _gradients(block, of_queries, of_keys, is_whole)[2], of_keys[0], is_whole)
    _write(dq, queries, own * problem.scale, adds)


@rd.func
def _owned(at: int, size: int, begin: int, end: int, step: Comptime[int] = 1) -> Any:
    """The blocks between `begin` and `end` that add to a cube's share of an axis: all of them, if it broadcasts."""
    if size != 1:
        begin, end = max(begin, at * step), min(end, (at + 1) * step)
    return begin // step * step, end if begin < end else 0, step


@rd.launch(flush_denormals=True)
def by_bias(problem: Problem, saved: Saved, dbias: Mut[Tensor[Any]], of_alibi: Comptime[bool]) -> None:
    """Hold a block of the bias, or of ALiBi's slopes, and visit every block of scores that it went into."""
    config, tiling, (batches, heads, length, _) = problem.config, problem.config.by_keys, saved.q.shape
    own_batch, own_head = divmod(rd.CUBE_POS_Z, dbias.shape[1])
    own = rd.zeros((tiling.queries, tiling.keys), config.wide)
    for batch in range(*_owned(own_batch, dbias.shape[0], 0, batches)):
        begin, end = 0, length
        if dbias.shape[3] != 1:
            own_keys = Run(batch, 0, rd.CUBE_POS_X * tiling.keys, tiling.keys)
            begin, _, _, end = bounds(problem.keys, own_keys, problem.queries)
        for start in range(*_owned(rd.CUBE_POS_Y, dbias.shape[2], begin, end, tiling.queries)):
            reach = find_reach(problem.queries, Run(batch, 0, start, tiling.queries), problem.keys, config.scan)
            for head in range(*_owned(own_head, dbias.shape[1], 0, heads)):
                for first in range(*_owned(rd.CUBE_POS_X, dbias.shape[3], reach.begin, reach.end, tiling.keys)):
                    queries = Run(batch, head, start, tiling.queries)
                    keys = Run(batch, head // problem.group, first, tiling.keys)
                    block = Block(problem, queries, keys)
                    found = _gradients(block, saved.of_queries(queries, problem), saved.of_keys(keys, config), False)[1]
                    own += -found * block.distances() if of_alibi else found
    if dbias.shape[2] == 1:
        own = rd.full(own.shape, own.sum(axis=0))
    if dbias.shape[3] == 1:
        own = rd.full(own.shape, own.sum(axis=1, keepdims=True))
    dbias[own_batch, own_head].store((rd.CUBE_POS_Y * tiling.queries, rd.CUBE_POS_X * tiling.keys), own)


@rd.func
def _stripes(problem: Problem, q: Any, k: Any) -> int:
    """Each stripe is one more cube for each head of keys, but also one more visit to each block of keys."""
    config, heads = problem.config, max(k.shape[0] * k.shape[1], 1)
    queries, keys = rd.cdiv(q.shape[2], config.by_keys.queries), rd.cdiv(k.shape[2], config.by_keys.keys)
    worthwhile = max(queries * problem.group // 12, rd.cdiv(4, heads))
    return max(min(rd.cdiv(config.cubes, heads), worthwhile, queries, keys), 1)


@rd.func
def backward(problem: Problem, tensors: Any, gradients: Any, adds: Comptime[bool]) -> Saved:
    """Write the gradients of q, k and v, or add to them. If the kernel is fused, they are of the wide type.

    `lse` may be a state of the forward pass, or its last two columns.
    """
    (grad, q, k, v, out, lse), (dq, dk, dv), config = tensors, gradients, problem.config
    (batch, heads, length, _), (_, key_heads, keys, _) = q.shape, k.shape
    rd.require(grad.shape == (*q.shape[:3], config.value_size), "'grad' must have the shape of the forward result")
    rd.require(out.shape == grad.shape, "'out' must have the shape of the forward result")
    rd.require(out.dtype in (q.dtype, config.wide), f"'out' holds {out.dtype}, but must hold {q.dtype}")
    fits = lse.shape[:3] == q.shape[:3] and (lse.ndim == 3 or (lse.ndim == 4 and lse.shape[3] >= 2))
    rd.require(fits, "'lse' must have the shape [batch, heads, queries], or be a state")
    rd.require(lse.dtype == config.wide, f"'lse' holds {lse.dtype}, but must hold {config.wide}")

    is_shifted = problem.shifts_scores()
    sums = rd.empty((3 if is_shifted else 2, batch, heads, length), config.wide, clear=False)
    cleared = dq if config.is_fused and not adds else None
    prepare(grad, out, lse, sums, cleared, config, is_shifted, cubes=(rd.cdiv(length, _ROWS), heads, batch))
    query_blocks = rd.cdiv(length, config.by_queries.queries), heads, batch
    if is_shifted and lse.ndim == 3 and keys == problem.keys.share.total:
        restore_sums(problem, q, k, sums, cubes=query_blocks)
    saved, tiling = Saved(grad, q, k, v, sums), config.by_keys
    if config.is_fused:
        stripes = _stripes(problem, q, k)
        for turn in range(stripes):
            by_keys(problem, saved, dq, dk, dv, stripes, turn, adds or turn > 0, cubes=(stripes, key_heads, batch))
    else:
        by_keys(problem, saved, None, dk, dv, 1, 0, adds, cubes=(rd.cdiv(keys, tiling.keys), key_heads, batch))
        by_queries(problem, saved, dq, adds, cubes=query_blocks)
    return saved


@rd.func
def _sum_by_pairs(problem: Problem, saved: Saved, sums: Any, of_alibi: Comptime[bool]) -> None:
    tiling = problem.config.by_keys
    blocks = rd.cdiv(sums.shape[3], tiling.keys), rd.cdiv(sums.shape[2], tiling.queries)
    by_bias(problem, saved, sums, of_alibi, cubes=(*blocks, sums.shape[0] * sums.shape[1]))


@rd.func
def bias_gradient(problem: Problem, saved: Saved, bias: Any) -> Any:
    dbias = rd.empty(bias.shape, bias.dtype, clear=False)
    _sum_by_pairs(problem, saved, dbias[(None,) * (4 - bias.ndim) + (...,)], False)
    return dbias


@rd.func
def alibi_gradient(problem: Problem, saved: Saved, slopes: Any) -> Any:
    sums = rd.empty(saved.q.shape[:3], problem.config.wide, clear=False)
    _sum_by_pairs(problem, saved, sums[..., None], True)
    for axis in (2, 0)[: 3 - slopes.ndim]:
        sums = sums.sum(axis=axis)
    return sums.astype(slopes.dtype)
