"""The gradients of the bias, ALiBi's slopes and the sinks. Each is dS, summed over the axes along which it repeats."""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._attention.algorithm import block_gradients
from rudac.ops._attention.blocks import Block
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.saved import DELTA, LSE, LSE_REST, Saved
from rudac.ops._attention.schedule.ranges import estimate_visible_range, visible_keys
from rudac.ops._attention.scores import distances
from rudac.ops._attention.tokens import TokenRange


@rd.func
def _contributing(own_block: int, bias_size: int, begin: int, end: int, width: Comptime[int] = 1) -> range:
    """Along one axis, the starts of the blocks between `begin` and `end` that add to this cube's block of the bias.

    That is all of them if the bias broadcasts along the axis, and otherwise only `own_block`.
    """
    if bias_size != 1:
        begin = max(begin, own_block * width)
        end = min(end, (own_block + 1) * width)
    return range(begin // width * width, end if begin < end else 0, width)


@rd.launch(flush_denormals=True)
def by_bias(problem: Problem, saved: Saved, dbias: Mut[Tensor[Float]], for_alibi: Comptime[bool]) -> None:
    """Hold a block of the bias, or of ALiBi's slopes, and visit every block of scores that it went into."""
    tiling = problem.config.tilings.by_keys
    batches, heads, length, _ = saved.q.shape
    own_batch, own_head = divmod(rd.CUBE_POS_Z, dbias.shape[1])
    total = rd.zeros((tiling.queries, tiling.keys), problem.config.accumulator)
    for batch in _contributing(own_batch, dbias.shape[0], 0, batches):
        problem.select_sequence(batch)
        begin, end = 0, length
        if dbias.shape[3] != 1:
            own_keys = TokenRange(batch, 0, rd.CUBE_POS_X * tiling.keys, tiling.keys)
            estimate = estimate_visible_range(problem.keys, own_keys, problem.queries)
            begin, end = estimate.begin, estimate.end
        for first_query in _contributing(rd.CUBE_POS_Y, dbias.shape[2], begin, end, tiling.queries):
            visible = visible_keys(problem, TokenRange(batch, 0, first_query, tiling.queries))
            for head in _contributing(own_head, dbias.shape[1], 0, heads):
                for first_key in _contributing(rd.CUBE_POS_X, dbias.shape[3], visible.begin, visible.end, tiling.keys):
                    queries = TokenRange(batch, head, first_query, tiling.queries)
                    keys = TokenRange(batch, head // problem.group, first_key, tiling.keys)
                    block = Block(problem, queries, keys)
                    rows = saved.read_queries(problem, queries)
                    d_bias = block_gradients(block, rows, *saved.read_keys(problem, keys)).d_bias
                    total += -d_bias * distances(block) if for_alibi else d_bias
    if dbias.shape[2] == 1:
        total = rd.full(total.shape, total.sum(axis=0))
    if dbias.shape[3] == 1:
        total = rd.full(total.shape, total.sum(axis=1, keepdims=True))
    dbias[own_batch, own_head].store((rd.CUBE_POS_Y * tiling.queries, rd.CUBE_POS_X * tiling.keys), total)


@rd.func
def _launch(problem: Problem, saved: Saved, dbias: Mut[Tensor[Float]], for_alibi: Comptime[bool]) -> None:
    tiling = problem.config.tilings.by_keys
    batch, heads, queries, keys = dbias.shape
    cubes = rd.cdiv(keys, tiling.keys), rd.cdiv(queries, tiling.queries), batch * heads
    by_bias(problem, saved, dbias, for_alibi, cubes=cubes)


@rd.func
def bias_gradient(problem: Problem, saved: Saved, bias: Tensor[Float]) -> Tensor[Float]:
    """In the shape and the type of `bias`, as the caller gave it."""
    dbias = rd.empty(bias.shape, bias.dtype, clear=False)
    new_axes = (None,) * (4 - bias.ndim)
    _launch(problem, saved, dbias[*new_axes, ...], for_alibi=False)
    return dbias


@rd.func
def alibi_gradient(problem: Problem, saved: Saved, slopes: Tensor[Float]) -> Tensor[Float]:
    """In the shape and the type of `slopes`: [head], [batch, head] or [batch, head, query]."""
    sums = rd.empty(saved.q.shape[:3], problem.config.accumulator, clear=False)
    _launch(problem, saved, sums[..., None], for_alibi=True)
    missing_axes = (2, 0) if slopes.ndim == 1 else (2,) if slopes.ndim == 2 else ()
    for axis in missing_axes:
        sums = sums.sum(axis=axis)
    return sums.astype(slopes.dtype)


@rd.func
def sink_gradient(problem: Problem, saved: Saved, sinks: Tensor[Float]) -> Tensor[Float]:
    """A sink's value is 0, so its dS is -P D."""
    log_weights = sinks.astype(problem.config.accumulator)[:, None] - saved.sums[LSE]
    if problem.shifts_scores():
        log_weights -= saved.sums[LSE_REST]
    return (-rd.exp(log_weights) * saved.sums[DELTA]).sum(axis=(0, 2)).astype(sinks.dtype)
