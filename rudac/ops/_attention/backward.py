"""The backward pass. It recomputes each block's weights from the log-sum-exp.

No two cubes of a launch add to the same element, so the order of every sum is fixed, and results repeat bit for bit.
"""

import math
from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._attention.blocks import Block, exp
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.reach import Run, find_reach

#: The queries whose sums one cube prepares.
_ROWS = 16


@rd.struct
class Saved:
    """sums[0] is the log-sum-exp, and sums[1] is grad . out, for each [batch, head, query]."""

    grad: Tensor[Any]
    q: Tensor[Any]
    k: Tensor[Any]
    v: Tensor[Any]
    sums: Tensor[Any]

    def of_queries(self, run: Run, problem: Problem) -> tuple[Any, ...]:
        q, grad = problem.read_queries(run, self.q), run.rows(self.grad, problem.config.value_size)
        lse, delta = [self.sums[at, run.batch, run.head].load(run.first, run.count) for at in (0, 1)]
        return q, grad.astype(problem.config.operand), lse, delta

    def of_keys(self, run: Run, config: Comptime[Any]) -> tuple[Any, ...]:
        k, v = run.rows(self.k, config.key_size), run.rows(self.v, config.value_size)
        return k.astype(config.operand), v.astype(config.operand)


@rd.func
def _gradients(block: Block, of_queries: Any, of_keys: Any, is_whole: bool) -> tuple[Tile[Any], Tile[Any], Tile[Any]]:
    """The weights after dropout, the gradient of the bias, and that of the scaled products."""
    (q, grad, lse, delta), (k, v) = of_queries, of_keys
    scores, cap_slope, mod_slope = block.scores(q, k, slopes=True)
    excess = scores - block.by_query(lse)
    # A huge score may round otherwise than it did in the forward pass, but no weight is above 1.
    weights, pulls = exp(rd.where(excess > 0, 0.0, excess)), block.products(grad, v)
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
) -> None:
    """Fill `sums`, and clear `dq`. An empty row gets a log-sum-exp of infinity, which makes its weights zero."""
    run = Run(rd.CUBE_POS_Z, rd.CUBE_POS_Y, rd.CUBE_POS_X * _ROWS, _ROWS)
    logs = lse[run.batch, run.head].load(run.first, _ROWS)
    terms = run.rows(grad, config.value_size).astype(config.wide) * run.rows(out, config.value_size)
    sums[0, run.batch, run.head].store(run.first, rd.where(logs == -math.inf, math.inf, logs))
    sums[1, run.batch, run.head].store(run.first, terms.sum(axis=1))
    if dq is not None:
        _write(dq, run, rd.zeros((_ROWS, config.key_size), config.wide), False)


@rd.launch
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
        reach = find_reach(problem.keys, keys, problem.queries, config.scan)
        is_full = first + tiling.keys <= dk.shape[2]
        lowest = reach.begin // tiling.queries
        lowest += (rd.CUBE_POS_X + turn - lowest) % stripes
        trips = rd.cdiv(rd.cdiv(reach.end, tiling.queries) - lowest, stripes)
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


@rd.launch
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
def _owned(at: int, size: int, wanted: int, step: Comptime[int] = 1) -> Any:
    """The indices that add to a cube's share of an axis of the bias. That is all of them if the axis broadcasts."""
    return (0, wanted, step) if size == 1 else (at * step, at * step + 1, step)


@rd.launch
def by_bias(problem: Problem, saved: Saved, dbias: Mut[Tensor[Any]]) -> None:
    """Hold a block of the bias, and visit every block of scores that it was added to."""
    config, tiling, (batches, heads, length, _) = problem.config, problem.config.by_keys, saved.q.shape
    own_batch, own_head = divmod(rd.CUBE_POS_Z, dbias.shape[1])
    own = rd.zeros((tiling.queries, tiling.keys), config.wide)
    for batch in range(*_owned(own_batch, dbias.shape[0], batches)):
        for start in range(*_owned(rd.CUBE_POS_Y, dbias.shape[2], length, tiling.queries)):
            reach = find_reach(problem.queries, Run(batch, 0, start, tiling.queries), problem.keys, config.scan)
            for head in range(*_owned(own_head, dbias.shape[1], heads)):
                for first in range(*_owned(rd.CUBE_POS_X, dbias.shape[3], saved.k.shape[2], tiling.keys)):
                    if reach.begin < first + tiling.keys and first < reach.end:
                        queries = Run(batch, head, start, tiling.queries)
                        keys = Run(batch, head // problem.group, first, tiling.keys)
                        rows = saved.of_queries(queries, problem), saved.of_keys(keys, config)
                        own += _gradients(Block(problem, queries, keys), *rows, False)[1]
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
def backward(problem: Problem, tensors: Any, gradients: Any, dbias: Any, adds: Comptime[bool]) -> None:
    """Write the gradients of q, k and v, or add to them. If the kernel is fused, they are of the wide type."""
    (grad, q, k, v, out, lse), (dq, dk, dv), config = tensors, gradients, problem.config
    (batch, heads, length, _), (_, key_heads, keys, _) = q.shape, k.shape
    rd.require(grad.shape == (*q.shape[:3], config.value_size), "'grad' must have the shape of the forward result")
    rd.require(out.shape == grad.shape, "'out' must have the shape of the forward result")
    rd.require(out.dtype in (q.dtype, config.wide), f"'out' holds {out.dtype}, but must hold {q.dtype}")
    rd.require(lse.shape == q.shape[:3], "'lse' must have the shape [batch, heads, queries]")
    rd.require(lse.dtype == config.wide, f"'lse' holds {lse.dtype}, but must hold {config.wide}")

    sums = rd.empty((2, batch, heads, length), config.wide)
    cleared = dq if config.is_fused and not adds else None
    prepare(grad, out, lse, sums, cleared, config, cubes=(rd.cdiv(length, _ROWS), heads, batch))
    saved, tiling = Saved(grad, q, k, v, sums), config.by_keys
    if config.is_fused:
        stripes = _stripes(problem, q, k)
        for turn in range(stripes):
            by_keys(problem, saved, dq, dk, dv, stripes, turn, adds or turn > 0, cubes=(stripes, key_heads, batch))
    else:
        by_keys(problem, saved, None, dk, dv, 1, 0, adds, cubes=(rd.cdiv(keys, tiling.keys), key_heads, batch))
        by_queries(problem, saved, dq, adds, cubes=(rd.cdiv(length, config.by_queries.queries), heads, batch))
    if dbias is not None:
        blocks = rd.cdiv(dbias.shape[3], tiling.keys), rd.cdiv(dbias.shape[2], tiling.queries)
        by_bias(problem, saved, dbias, cubes=(*blocks, dbias.shape[0] * dbias.shape[1]))
