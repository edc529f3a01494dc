"""The kernels of the forward pass. Each cube takes one block of queries.

An online softmax that is not finished is kept in memory as a *state*. That has a row for each query: the output so far,
and then a column each for the maximum and the total.
"""

import math

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._attention.algorithm import OnlineSoftmax
from rudac.ops._attention.blocks import Block
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.schedule.ranges import AllKeyBlocks, VisibleRange, visible_keys
from rudac.ops._attention.scores import exp, reciprocal_or_zero, shift_for
from rudac.ops._attention.tiling import Config, Tiling
from rudac.ops._attention.tokens import PackedQueries, Queries, TokenRange

#: The columns of a state that follow the output.
STATE_COLUMNS = 2


@rd.struct
class FullKeyBlocks:
    """The `KeyBlocks` of `length` keys from `begin`, which all the queries see. They need no masking."""

    problem: Problem
    queries: Queries
    key_head: int
    begin: int
    length: int
    width: Comptime[int]

    def first_keys(self) -> range:
        return range(self.begin, self.begin + self.length, self.width)

    def at(self, first: int) -> Block:
        keys = self.problem.find_keys(self.queries.batch, self.key_head, first, self.width)
        return Block(self.problem, self.queries, keys, is_full=True)


@rd.struct
class EdgeKeyBlocks:
    """The `KeyBlocks` of the visible range that lie on either side of the `full` ones."""

    full: FullKeyBlocks
    visible: VisibleRange
    width: Comptime[int]

    def first_keys(self) -> range:
        """One loop takes both edges, so it counts as if the full blocks were cut out."""
        return range(self.visible.begin, self.visible.end - self.full.length, self.width)

    def at(self, first: int) -> Block:
        full = self.full
        first += rd.where(first < full.begin, 0, full.length)
        # A CPU skips what lies past the end, so its blocks at an edge can be as wide as the others.
        end = None if rd.ON_GPU else self.visible.end
        keys = full.problem.find_keys(full.queries.batch, full.key_head, first, self.width, end)
        has_visible = self.visible.may_meet(full.problem.keys, keys)
        return Block(full.problem, full.queries, keys, has_visible=has_visible)


@rd.func
def _attend_to_range(
    softmax: OnlineSoftmax,
    problem: Problem,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    queries: Queries,
    visible: VisibleRange,
    tiling: Comptime[Tiling],
) -> None:
    """Run the algorithm on the visible keys. Where it is known which blocks are full, those get a loop of their own."""
    rows = problem.read_queries(queries, q)
    key_head = queries.head // problem.group
    if tiling.edge_keys is None or problem.mask is not None:
        softmax.attend(rows, k, v, AllKeyBlocks(problem, queries, visible, tiling.keys))
    else:
        # The full blocks start where an edge block ends.
        begin = visible.begin + rd.cdiv(visible.full_begin - visible.begin, tiling.edge_keys) * tiling.edge_keys
        length = max(visible.full_end - begin, 0) // tiling.keys * tiling.keys
        full = FullKeyBlocks(problem, queries, key_head, begin, length, tiling.keys)
        softmax.attend(rows, k, v, full)
        softmax.attend(rows, k, v, EdgeKeyBlocks(full, visible, tiling.edge_keys))


@rd.func
def empty_softmax(count: Comptime[int], config: Comptime[Config]) -> OnlineSoftmax:
    return OnlineSoftmax(
        output=rd.zeros((count, config.value_size), config.accumulator),
        maximum=rd.full(count, -math.inf, config.accumulator),
        total=rd.zeros(count, config.accumulator),
    )


@rd.func
def _load_softmax(state: Tensor[Float], queries: TokenRange, size: Comptime[int]) -> OnlineSoftmax:
    """From state[batch, head, query, column]. A state starts as zeros, so a total of 0 means no maximum yet."""
    rows = state[queries.batch, queries.head]
    maximum, total = [rows[:, column].load(queries.first, queries.count) for column in (size, size + 1)]
    return OnlineSoftmax(queries.read(state, size), rd.where(total == 0, -math.inf, maximum), total)


@rd.func
def store_softmax(softmax: OnlineSoftmax, rows: Mut[Tensor[Float]], first: int) -> None:
    """To one head of a state."""
    size = softmax.output.shape[1]
    rows.store((first, 0), softmax.output)
    rows[:, size].store(first, softmax.maximum)
    rows[:, size + 1].store(first, softmax.total)


@rd.func
def own_queries(count: Comptime[int]) -> TokenRange:
    """This cube's block of queries. Under a causal mask the last blocks take longest, so they start first."""
    return TokenRange(rd.CUBE_POS_Z, rd.CUBE_POS_Y, (rd.CUBE_COUNT_X - 1 - rd.CUBE_POS_X) * count, count)


@rd.func
def _even_share(length: int, config: Comptime[Config]) -> TokenRange:
    """This cube's block of queries, if all are cut to one length. With few blocks, a short one would idle a core."""
    queries = own_queries(config.tilings.forward.queries)
    if config.query_step is None:
        return queries
    share = rd.cdiv(length, rd.CUBE_COUNT_X * config.query_step) * config.query_step
    share = min(share, queries.count)
    first = (rd.CUBE_COUNT_X - 1 - rd.CUBE_POS_X) * share
    return TokenRange(queries.batch, queries.head, first, queries.count, min(first + share, length))


@rd.func
def attend_to_all(
    problem: Problem, q: Tensor[Float], k: Tensor[Float], v: Tensor[Float], queries: TokenRange
) -> OnlineSoftmax:
    """The softmax over all the keys and the sink."""
    config = problem.config
    softmax = empty_softmax(queries.count, config)
    if problem.sinks is not None:
        softmax.maximum = rd.full(queries.count, problem.sinks[queries.head], config.accumulator)
        softmax.total += 1
    _attend_to_range(softmax, problem, q, k, v, queries, visible_keys(problem, queries), config.tilings.forward)
    return softmax


@rd.func
def write_results(
    softmax: OnlineSoftmax, queries: TokenRange, out: Mut[Tensor[Float]], lse: Mut[Tensor[Float]] | None
) -> None:
    queries.write(out, softmax.result())
    if lse is not None:
        lse[queries.batch, queries.head, : queries.end].store(queries.first, softmax.log_sum_exp())


@rd.launch(flush_denormals=True)
def attend(
    problem: Problem,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    out: Mut[Tensor[Float]],
    lse: Mut[Tensor[Float]] | None,
) -> None:
    """Attend to all the keys, and write the results."""
    queries = _even_share(q.shape[2], problem.config)
    problem.select_sequence(queries.batch)
    write_results(attend_to_all(problem, q, k, v, queries), queries, out, lse)


@rd.launch(flush_denormals=True)
def attend_more(
    problem: Problem, q: Tensor[Float], k: Tensor[Float], v: Tensor[Float], state: Mut[Tensor[Float]]
) -> None:
    """Streaming: resume the softmax that `state` holds, attend to these keys, and store it again."""
    tiling = problem.config.tilings.forward
    queries = own_queries(tiling.queries)
    visible = visible_keys(problem, queries)
    if visible.begin < visible.end:
        softmax = _load_softmax(state, queries, problem.config.value_size)
        _attend_to_range(softmax, problem, q, k, v, queries, visible, tiling)
        store_softmax(softmax, state[queries.batch, queries.head], queries.first)


@rd.func
def visible_split(
    problem: Problem, queries: PackedQueries, split: int, splits: int, tiling: Comptime[Tiling]
) -> VisibleRange:
    """One of so many equal parts of the visible keys. The full range is not cut to it."""
    # One block would hold all the queries of a head, and every head sees the same keys.
    first_query = 0 if queries.start is None else queries.start
    visible = visible_keys(problem, TokenRange(queries.batch, 0, first_query, tiling.queries))
    split_length = rd.cdiv(max(visible.end - visible.begin, 0), splits * tiling.keys) * tiling.keys
    visible.begin += split * split_length
    visible.end = min(visible.end, visible.begin + split_length)
    return visible


@rd.func
def attend_to_split(
    problem: Problem,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    queries: PackedQueries,
    split: int,
    splits: int,
    tiling: Comptime[Tiling],
) -> OnlineSoftmax:
    """The softmax over one of so many equal parts of the visible keys."""
    visible = visible_split(problem, queries, split, splits, tiling)
    softmax = empty_softmax(tiling.queries, problem.config)
    # The full range has not been cut to this split, so the full blocks cannot have a loop of their own.
    _attend_to_range(softmax, problem, q, k, v, queries, visible, Tiling(tiling.queries, tiling.keys))
    return softmax


@rd.launch(flush_denormals=True)
def attend_part(
    problem: Problem,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    states: Mut[Tensor[Float]],
    tiling: Comptime[Tiling],
) -> None:
    """Decoding: attend to one split of the keys, and leave a state for `finish` to combine with the other splits'.

    The rows of states[split, batch, head of keys] are the queries of all the heads that share those keys.
    """
    splits = len(states)
    batch = rd.CUBE_POS_Z
    key_head = rd.CUBE_POS_Y // splits
    split = rd.CUBE_POS_Y % splits
    first_head = key_head * problem.group
    queries = PackedQueries(batch, first_head, q.shape[2], rd.CUBE_POS_X * tiling.queries, tiling.queries)
    softmax = attend_to_split(problem, q, k, v, queries, split, splits, tiling)
    store_softmax(softmax, states[split, batch, key_head], queries.first)


@rd.func
def combine_splits(
    rows: Tensor[Float],
    sinks: Tensor[Float] | None,
    out: Mut[Tensor[Float]],
    lse: Mut[Tensor[Float]] | None,
    place: tuple[int, int, int],
    size: Comptime[int],
) -> None:
    """Write one query's results from its row of each split's state, rescaled to their highest maximum."""
    batch, head, query = place
    maximum = sink = rd.cast(-math.inf if sinks is None else sinks[head], rows.dtype)
    total = rd.cast(0, rows.dtype)
    output = rd.zeros(size, rows.dtype)
    for split in range(len(rows)):
        maximum = rd.maximum(maximum, rows[split, size])
    if sinks is not None:
        total = exp(sink - shift_for(maximum))
    for split in range(len(rows)):
        weight = exp(rows[split, size] - shift_for(maximum))
        total += weight * rows[split, size + 1]
        output += weight * rows[split].load(0, size)
    out[batch, head, query].store(0, output * reciprocal_or_zero(total))
    if lse is not None:
        lse[batch, head, query] = maximum + rd.log(total)


@rd.launch(flush_denormals=True)
def finish(
    states: Tensor[Float],
    sinks: Tensor[Float] | None,
    out: Mut[Tensor[Float]],
    lse: Mut[Tensor[Float]] | None,
    size: Comptime[int],
) -> None:
    """Combine one query's rows of states[split, batch, head, query]."""
    query, head, batch = rd.CUBE_POS_X, rd.CUBE_POS_Y, rd.CUBE_POS_Z
    combine_splits(states[:, batch, head, query], sinks, out, lse, (batch, head, query), size)


@rd.func
def forward_cubes(problem: Problem, q: Tensor[Float]) -> tuple[int, int, int]:
    """The grid of `attend` and `attend_more`."""
    batch, heads, length, _ = q.shape
    return rd.cdiv(length, problem.config.tilings.forward.queries), heads, batch


@rd.func
def forward(
    problem: Problem,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    out: Mut[Tensor[Float]],
    lse: Mut[Tensor[Float]] | None,
) -> None:
    """Launch the forward pass."""
    config = problem.config
    batch, heads, length, _ = q.shape
    _, key_heads, keys, _ = k.shape
    decode, thin = config.tilings.decode, config.tilings.thin_decode
    rows = problem.group * length
    is_thin = thin is not None and rows <= thin.queries
    # A CPU's blocks stop at the last query, so `attend` will do if keys are neither shared nor worth splitting.
    is_short = not rd.ON_GPU and problem.group == 1 and keys < 2 * config.min_split_keys
    if length > decode.queries or (is_short and not is_thin):
        attend(problem, q, k, v, out, lse, cubes=forward_cubes(problem, q))
    else:
        # So few queries would leave most cores idle, so decoding splits the keys across them.
        blocks = rd.cdiv(rows, decode.queries)
        wanted_splits = config.target_cubes // max(blocks * key_heads * batch, 1)
        splits = max(min(wanted_splits, keys // config.min_split_keys), 1)
        columns = config.value_size + STATE_COLUMNS
        states = rd.empty((splits, batch, heads, length, columns), config.accumulator, clear=False)
        packed_states = states.reshape(splits, batch, key_heads, rows, columns)
        cubes = blocks, splits * key_heads, batch
        if thin is not None and is_thin:
            attend_part(problem, q, k, v, packed_states, thin, cubes=cubes)
        else:
            attend_part(problem, q, k, v, packed_states, decode, cubes=cubes)
        finish(states, problem.sinks, out, lse, config.value_size, cubes=(length, heads, batch))
