"""The forward pass over sequences of unequal lengths.

The host does not know the lengths, so a first kernel shares out the work. A sequence with few queries is *decoded*: its
keys are cut into splits, more of them the longer it is. Any other has its queries cut into blocks. The splits of all
the sequences are numbered together, and so are the blocks. The host launches as many cubes as there can be, and each
looks up whose its number is.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile, i64
from rudac.ops._attention.cache import KEY_BEGIN, KEY_END, QUERY_BEGIN, QUERY_END, Extents
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.schedule.forward import (
    STATE_COLUMNS,
    attend,
    attend_to_all,
    attend_to_split,
    combine_splits,
    forward_cubes,
    store_softmax,
    visible_split,
    write_results,
)
from rudac.ops._attention.schedule.interleaved import InterleavedSoftmax, Workspace, new_workspace
from rudac.ops._attention.tiling import Config, Tiling
from rudac.ops._attention.tokens import PackedQueries, TokenRange

#: The sequences that are planned at a time.
_PLANNED_SEQUENCES = 32
#: The most queries of a packed sequence that is decoded. Every split has room for so many in its state.
_MAX_PACKED_QUERIES = 8


@rd.struct
class Numbering:
    """Sequence b has the splits, or the blocks, from firsts[b] to before firsts[b + 1]."""

    firsts: Tensor[i64]

    def total(self) -> int:
        return self.firsts[len(self.firsts) - 1]

    def span(self, sequence: int) -> tuple[int, int]:
        return self.firsts[sequence], self.firsts[sequence + 1]

    def sequence_of(self, number: int) -> int:
        low, high = 0, len(self.firsts) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if self.firsts[middle] <= number:
                low = middle
            else:
                high = middle
        return low


@rd.func
def _count_tokens(extents: Extents, first: int) -> tuple[Tile[int], Tile[int]]:
    """The queries and the keys of the sequences from `first` on."""
    query_begin, query_end, key_begin, key_end = [
        extents.bounds[:, column].load(first, _PLANNED_SEQUENCES)
        for column in (QUERY_BEGIN, QUERY_END, KEY_BEGIN, KEY_END)
    ]
    return query_end - query_begin, key_end - key_begin


@rd.launch
def plan(
    extents: Extents,
    most_queries: int,
    wanted_splits: int,
    min_split_keys: int,
    config: Comptime[Config],
    splits: Mut[Tensor[i64]],
    blocks: Mut[Tensor[i64]] | None,
) -> None:
    """Number the splits and the blocks. There are at most `wanted_splits`, and one more for each sequence."""
    decoded_keys = 0
    for first in range(0, len(extents.bounds), _PLANNED_SEQUENCES):
        queries, keys = _count_tokens(extents, first)
        decoded_keys += rd.where((queries > 0) & (queries <= most_queries), keys, 0).sum()
    split_keys = max(rd.cdiv(decoded_keys, wanted_splits), min_split_keys)
    earlier_splits = earlier_blocks = 0
    splits[0] = 0
    if blocks is not None:
        blocks[0] = 0
    for first in range(0, len(extents.bounds), _PLANNED_SEQUENCES):
        queries, keys = _count_tokens(extents, first)
        counts = rd.where((queries > 0) & (queries <= most_queries), rd.maximum(rd.cdiv(keys, split_keys), 1), 0)
        splits.store(first + 1, earlier_splits + rd.cumsum(counts))
        earlier_splits += counts.sum()
        if blocks is not None:
            counts = rd.where(queries > most_queries, rd.cdiv(queries, config.tilings.forward.queries), 0)
            blocks.store(first + 1, earlier_blocks + rd.cumsum(counts))
            earlier_blocks += counts.sum()


@rd.launch(flush_denormals=True)
def attend_packed(
    problem: Problem,
    extents: Extents,
    blocks: Numbering,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    out: Mut[Tensor[Float]],
    lse: Mut[Tensor[Float]] | None,
) -> None:
    """`attend` for one block of packed queries. Under a causal mask the last take longest, so they start first."""
    count = problem.config.tilings.forward.queries
    number = blocks.total() - 1 - rd.CUBE_POS_X
    sequence = blocks.sequence_of(number)
    begin, end = extents.queries(sequence)
    first = begin + (number - blocks.firsts[sequence]) * count
    if number >= 0:
        problem.select_sequence(sequence)
        softmax = attend_to_all(problem, q, k, v, TokenRange(sequence, rd.CUBE_POS_Y, first, count, end))
        write_results(softmax, TokenRange(0, rd.CUBE_POS_Y, first, count, end), out, lse)


@rd.struct
class Split:
    """One of the splits of a sequence, whose queries lie from `begin` to before `end`."""

    sequence: int
    begin: int
    end: int
    #: The queries of all the heads that share their keys.
    rows: int
    #: Whether the split exists, and its rows lie within the launch's `row_counts`.
    is_served: bool

    def queries(self, extents: Extents, head: int, first_row: int, count: Comptime[int]) -> PackedQueries:
        start = self.begin if extents.is_packed else None
        return PackedQueries(self.sequence, head, self.end - self.begin, first_row, count, start)


@rd.func
def _find_split(
    problem: Problem, extents: Extents, splits: Numbering, number: int, row_counts: tuple[int, int]
) -> Split:
    sequence = splits.sequence_of(number)
    begin, end = extents.queries(sequence)
    rows = problem.group * (end - begin)
    return Split(sequence, begin, end, rows, number < splits.total() and row_counts[0] <= rows <= row_counts[1])


@rd.launch(flush_denormals=True)
def attend_split(
    problem: Problem,
    extents: Extents,
    splits: Numbering,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    states: Mut[Tensor[Float]],
    tiling: Comptime[Tiling],
    row_counts: tuple[int, int],
) -> None:
    """`attend_part` for one split, with states[split, head of keys, row].

    It leaves a sequence to another launch unless its number of rows lies within `row_counts`, ends included.
    """
    number, key_head, first_row = rd.CUBE_POS_Z, rd.CUBE_POS_Y, rd.CUBE_POS_X * tiling.queries
    split = _find_split(problem, extents, splits, number, row_counts)
    if split.is_served and first_row < split.rows:
        problem.select_sequence(split.sequence)
        queries = split.queries(extents, key_head * problem.group, first_row, tiling.queries)
        first_split, end_split = splits.span(split.sequence)
        softmax = attend_to_split(problem, q, k, v, queries, number - first_split, end_split - first_split, tiling)
        store_softmax(softmax, states[number, key_head, : split.rows], first_row)


@rd.launch(flush_denormals=True)
def attend_interleaved(
    problem: Problem,
    extents: Extents,
    splits: Numbering,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    states: Mut[Tensor[Float]],
    tiling: Comptime[Tiling],
    row_counts: tuple[int, int],
    workspace: Workspace,
) -> None:
    """`attend_split` for several heads of keys, whose rows fit one block each."""
    number, share = rd.CUBE_POS_Y, rd.cdiv(k.shape[1], rd.CUBE_COUNT_X)
    heads = rd.CUBE_POS_X * share, min((rd.CUBE_POS_X + 1) * share, k.shape[1])
    split = _find_split(problem, extents, splits, number, row_counts)
    if split.is_served:
        problem.select_sequence(split.sequence)
        queries = split.queries(extents, 0, 0, tiling.queries)
        first_split, end_split = splits.span(split.sequence)
        visible = visible_split(problem, queries, number - first_split, end_split - first_split, tiling)
        softmaxes = InterleavedSoftmax(problem, queries, heads, workspace.of_split(number), tiling)
        softmaxes.attend(q, k, v, visible)
        for head in range(*heads):
            store_softmax(softmaxes.load(head), states[number, head, : split.rows], 0)


@rd.launch(flush_denormals=True)
def finish_splits(
    extents: Extents,
    splits: Numbering,
    states: Tensor[Float],
    sinks: Tensor[Float] | None,
    out: Mut[Tensor[Float]],
    lse: Mut[Tensor[Float]] | None,
    size: Comptime[int],
) -> None:
    """`finish` for one head of a sequence, if that was decoded."""
    head, sequence = rd.CUBE_POS_X, rd.CUBE_POS_Y
    first_split, end_split = splits.span(sequence)
    begin, end = extents.queries(sequence)
    key_head, head_in_group = divmod(head, out.shape[1] // states.shape[1])
    batch = 0 if extents.is_packed else sequence
    for query in range(begin, end if first_split < end_split else begin):
        rows = states[first_split:end_split, key_head, head_in_group * (end - begin) + query - begin]
        combine_splits(rows, sinks, out, lse, (batch, head, query), size)


@rd.func
def forward_uneven(
    problem: Problem,
    extents: Extents,
    q: Tensor[Float],
    k: Tensor[Float],
    v: Tensor[Float],
    out: Mut[Tensor[Float]],
    lse: Mut[Tensor[Float]] | None,
    is_interleaved: Comptime[bool],
) -> None:
    """Launch the forward pass. If the queries are packed, `q` repeats their row for each sequence.

    `is_interleaved` says that a token's heads are expected to lie side by side in `k` and `v`.
    """
    config = problem.config
    sequences, heads, length, _ = q.shape
    key_heads = k.shape[1]
    decode = config.tilings.decode
    if not extents.is_packed and length > decode.queries:
        attend(problem, q, k, v, out, lse, cubes=forward_cubes(problem, q))
        return

    most_queries = min(length, _MAX_PACKED_QUERIES, decode.queries) if extents.is_packed else length
    most_rows = problem.group * most_queries
    fewest_rows = problem.group if extents.is_packed else most_rows
    interleaved = config.tilings.interleaved if is_interleaved and problem.mask is None else ()
    wanted_splits = max(config.target_cubes // max(rd.cdiv(fewest_rows, decode.queries) * key_heads, 1), 1)
    min_split_keys = config.min_split_keys
    if interleaved and fewest_rows <= interleaved[-1].queries:
        # A cube then has several heads, so the keys are cut finer.
        cube_heads = min(max(key_heads, 1), config.cube_heads)
        wanted_splits, min_split_keys = 2 * cube_heads * wanted_splits, rd.cdiv(min_split_keys, cube_heads)
    first_splits = rd.empty(sequences + 1, i64, clear=False)
    first_blocks = rd.empty(sequences + 1, i64, clear=False) if extents.is_packed else None
    plan(extents, most_queries, wanted_splits, min_split_keys, config, first_splits, first_blocks, cubes=1)

    if first_blocks is not None:
        most_blocks = length // config.tilings.forward.queries + min(sequences, length // (most_queries + 1))
        attend_packed(problem, extents, Numbering(first_blocks), q, k, v, out, lse, cubes=(most_blocks, heads))

    splits_of_longest = min(max(rd.cdiv(problem.keys.shard.total, min_split_keys), 1), wanted_splits)
    splits, most_splits = Numbering(first_splits), min(sequences + wanted_splits, sequences * splits_of_longest)
    shape = most_splits, key_heads, most_rows, config.value_size + STATE_COLUMNS
    states = rd.empty(shape, config.accumulator, clear=False)
    # Each sequence gets the smallest tiling that holds its rows, or else several blocks of the largest.
    served_rows = 0
    for tiling in *(interleaved or (config.tilings.thin_decode, config.tilings.half_decode)), decode:
        if tiling is not None:
            limit = most_rows if tiling == decode else min(tiling.queries, most_rows)
            if served_rows < limit and fewest_rows <= limit:
                arguments = problem, extents, splits, q, k, v, states, tiling, (served_rows + 1, limit)
                if tiling.strip_keys is None:
                    attend_split(*arguments, cubes=(rd.cdiv(limit, tiling.queries), key_heads, most_splits))
                else:
                    cubes = rd.cdiv(key_heads, config.cube_heads), most_splits
                    attend_interleaved(*arguments, new_workspace(most_splits, key_heads, config, tiling), cubes=cubes)
            served_rows = limit
    finish_splits(extents, splits, states, problem.sinks, out, lse, config.value_size, cubes=(heads, sequences))
