"""The forward pass: a cube holds a block of queries, and streams keys and values past it with an online softmax.

A softmax that is not finished is kept as a state. Each query has a row: its weighted values, its peak and its total.
"""

import math
from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._attention.blocks import Block, Folded, exp
from rudac.ops._attention.config import Tiling
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.reach import Reach, Run, find_reach


@rd.func
def _base(peak: Any) -> Any:
    """A row that has seen no key would compute exp(-inf + inf)."""
    return rd.where(peak == -math.inf, 0.0, peak)


@rd.struct
class Softmax:
    """So far, for a block of queries: each row's weighted values, highest score and sum of weights."""

    values: Tile[Any]
    peak: Tile[Any]
    total: Tile[Any]

    def attend(self, block: Block, q: Tile[Any], k: Tensor[Any], v: Tensor[Any], is_whole: bool) -> None:
        config = block.problem.config
        keys = block.keys.rows(k, config.key_size).astype(config.operand)
        scores = block.scores(q, keys, is_whole)[0]
        if not is_whole:
            scores = rd.where(block.visible(), scores, -math.inf)
        peak = rd.maximum(self.peak, scores.max(axis=1))
        base = _base(peak)
        weights, decay = exp(scores - base[:, None]), exp(self.peak - base)
        self.peak, self.total = peak, self.total * decay + weights.sum(axis=1)
        if block.problem.dropout is not None:
            weights *= block.dropout()
        values = block.keys.rows(v, config.value_size).astype(config.operand)
        self.values = block.add_product(self.values * decay[:, None], weights, values, is_whole)

    def sweep(self, problem: Problem, qkv: Any, queries: Any, reach: Reach, tiling: Comptime[Tiling]) -> None:
        """Attend to all the keys in reach."""
        q, k, v = problem.read_queries(queries, qkv[0]), qkv[1], qkv[2]
        batch, head = queries.batch, queries.head // problem.group
        has_two_loops = tiling.edge_keys is not None and problem.mask is None
        step, low, skipped = tiling.keys, 0, 0
        if has_two_loops:
            step = tiling.edge_keys or step
            low = reach.begin + rd.cdiv(reach.low - reach.begin, step) * step
            skipped = max(reach.high - low, 0) // tiling.keys * tiling.keys
            for first in range(low, low + skipped, tiling.keys):
                self.attend(Block(problem, queries, Run(batch, head, first, tiling.keys)), q, k, v, True)
        for at in range(reach.begin, reach.end - skipped, step):
            keys = Run(batch, head, at + rd.where(at < low, 0, skipped), step)
            block = Block(problem, queries, keys)
            is_touched, is_whole = block.survey(
                reach.touches(problem.keys, keys), not has_two_loops and reach.covers(keys)
            )
            if is_touched:
                self.attend(block, q, k, v, is_whole)

    def save(self, state: Mut[Tensor[Any]], first: int) -> None:
        size = self.values.shape[1]
        state.store((first, 0), self.values)
        state[:, size].store(first, self.peak)
        state[:, size + 1].store(first, self.total)


@rd.func
def _empty(count: Comptime[int], size: Comptime[int], wide: Any) -> Softmax:
    return Softmax(rd.zeros((count, size), wide), rd.full(count, -math.inf, wide), rd.zeros(count, wide))


@rd.func
def _own_queries(problem: Problem) -> Run:
    """Under a causal mask the last blocks take longest, so they start first."""
    count = problem.config.forward.queries
    return Run(rd.CUBE_POS_Z, rd.CUBE_POS_Y, (rd.CUBE_COUNT_X - 1 - rd.CUBE_POS_X) * count, count)


@rd.func
def _inverse(total: Any) -> Any:
    return rd.where(total == 0, 0.0, 1 / total)


@rd.launch(flush_denormals=True)
def attend(
    problem: Problem,
    q: Tensor[Any],
    k: Tensor[Any],
    v: Tensor[Any],
    out: Mut[Tensor[Any]],
    lse: Mut[Tensor[Any]] | None,
) -> None:
    config, queries = problem.config, _own_queries(problem)
    softmax = _empty(queries.count, config.value_size, config.wide)
    reach = find_reach(problem.queries, queries, problem.keys, config.scan)
    softmax.sweep(problem, (q, k, v), queries, reach, config.forward)
    out[queries.batch, queries.head].store((queries.first, 0), softmax.values * _inverse(softmax.total)[:, None])
    if lse is not None:
        lse[queries.batch, queries.head].store(queries.first, softmax.peak + rd.log(softmax.total))


@rd.launch(flush_denormals=True)
def attend_more(problem: Problem, q: Tensor[Any], k: Tensor[Any], v: Tensor[Any], state: Mut[Tensor[Any]]) -> None:
    """Go on from state[batch, head]."""
    config, queries = problem.config, _own_queries(problem)
    reach = find_reach(problem.queries, queries, problem.keys, config.scan)
    if reach.begin < reach.end:
        own, size = state[queries.batch, queries.head], config.value_size
        peak, total = [own[:, column].load(queries.first, queries.count) for column in (size, size + 1)]
        softmax = Softmax(queries.rows(state, size), rd.where(total == 0, -math.inf, peak), total)
        softmax.sweep(problem, (q, k, v), queries, reach, config.forward)
        softmax.save(own, queries.first)


@rd.launch(flush_denormals=True)
def attend_part(problem: Problem, q: Tensor[Any], k: Tensor[Any], v: Tensor[Any], states: Mut[Tensor[Any]]) -> None:
    """Decoding. The rows of states[part, batch, head of keys] are the queries of all heads that share those keys."""
    config, tiling, parts = problem.config, problem.config.decode, len(states)
    batch, head, part = rd.CUBE_POS_Z, rd.CUBE_POS_Y // parts, rd.CUBE_POS_Y % parts
    queries = Folded(batch, head * problem.group, q.shape[2], rd.CUBE_POS_X * tiling.queries, tiling.queries)
    reach = find_reach(problem.queries, Run(batch, 0, 0, tiling.queries), problem.keys, config.scan)
    each = rd.cdiv(max(reach.end - reach.begin, 0), parts * tiling.keys) * tiling.keys
    reach.begin += part * each
    reach.end = min(reach.end, reach.begin + each)
    softmax = _empty(tiling.queries, config.value_size, config.wide)
    softmax.sweep(problem, (q, k, v), queries, reach, Tiling(tiling.queries, tiling.keys))
    softmax.save(states[part, batch, head], queries.first)


@rd.launch(flush_denormals=True)
def finish(states: Tensor[Any], out: Mut[Tensor[Any]], lse: Mut[Tensor[Any]] | None, size: Comptime[int]) -> None:
    """Join one query's rows of states[part, batch, head, query]."""
    query, head, batch = rd.CUBE_POS_X, rd.CUBE_POS_Y, rd.CUBE_POS_Z
    rows = states[:, batch, head, query]
    peak, total, values = rd.cast(-math.inf, rows.dtype), rd.cast(0, rows.dtype), rd.zeros(size, rows.dtype)
    for part in range(len(rows)):
        peak = rd.maximum(peak, rows[part, size])
    for part in range(len(rows)):
        weight = exp(rows[part, size] - _base(peak))
        total += weight * rows[part, size + 1]
        values += weight * rows[part].load(0, size)
    out[batch, head, query].store(0, values * _inverse(total))
    if lse is not None:
        lse[batch, head, query] = peak + rd.log(total)


@rd.func
def block_cubes(problem: Problem, q: Any) -> tuple[int, int, int]:
    return rd.cdiv(q.shape[2], problem.config.forward.queries), q.shape[1], q.shape[0]


@rd.func
def forward(problem: Problem, q: Any, k: Any, v: Any, out: Any, lse: Any) -> None:
    config, (batch, heads, length, _), (_, key_heads, keys, _) = problem.config, q.shape, k.shape
    if length > config.decode.queries:
        attend(problem, q, k, v, out, lse, cubes=block_cubes(problem, q))
    else:
        # So few queries would leave most cores idle, so the keys are split.
        rows = problem.group * length
        blocks = rd.cdiv(rows, config.decode.queries)
        parts = max(min(config.cubes // max(blocks * key_heads * batch, 1), keys // config.least_keys), 1)
        states = rd.empty((parts, batch, heads, length, config.value_size + 2), config.wide, clear=False)
        folded = states.reshape(parts, batch, key_heads, rows, config.value_size + 2)
        attend_part(problem, q, k, v, folded, cubes=(blocks, parts * key_heads, batch))
        finish(states, out, lse, config.value_size, cubes=(length, heads, batch))
