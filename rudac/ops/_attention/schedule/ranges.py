"""Which of the other side's tokens a range of tokens can meet. It is the same search from queries and from keys."""

from typing import NamedTuple

import rudac.language as rd
from rudac.language import Comptime, Tile, i32, i64
from rudac.ops._attention.blocks import Block
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.schedule.documents import NO_TOKEN
from rudac.ops._attention.tokens import HIGHEST, LOWEST, MAX_TOKENS, Queries, TokenRange, Tokens


class Meetings(NamedTuple):
    """For each token of the other side: whether `some` of ours may meet it, and whether `every` one does."""

    some: Tile[bool]
    every: Tile[bool]


@rd.struct
class LabelBounds:
    """The lowest and the highest document and position in a range of tokens, padding aside."""

    side: Tokens
    documents: tuple[int, int]
    positions: tuple[int, int]
    is_one_document: bool

    def meetings(self, other_side: Tokens, others: TokenRange) -> Meetings:
        some = every = others.indices() < other_side.shard.count
        if other_side.documents is not None:
            lowest, highest = self.documents
            document = others.labels(other_side.documents)
            some &= (lowest <= document) & (document <= highest)
            every = some & self.is_one_document
        if other_side.has_window():
            lowest, highest = self.positions
            position = other_side.positions_of(others)
            some &= (self.side.earliest(lowest) <= position) & (position <= self.side.latest(highest))
            every &= (self.side.earliest(highest) <= position) & (position <= self.side.latest(lowest))
        return Meetings(some, every)


@rd.func
def _min_and_max(labels: Tile[int], is_real: Tile[bool]) -> tuple[int, int]:
    return rd.where(is_real, labels, HIGHEST).min(), rd.where(is_real, labels, LOWEST).max()


@rd.func
def _label_bounds(side: Tokens, tokens: TokenRange) -> LabelBounds:
    exists = tokens.indices() < side.shard.count
    document = rd.zeros(tokens.count, i64) if side.documents is None else tokens.labels(side.documents)
    is_real = exists & (document >= 0)
    position = side.positions_of(tokens)
    documents = _min_and_max(document, is_real)
    positions = _min_and_max(position, is_real)
    is_one_document = documents[0] == documents[1] and (is_real == exists).all()
    return LabelBounds(side, documents, positions, is_one_document)


@rd.struct
class VisibleRange:
    """Our tokens meet none of the other side's outside [begin, end), and all of those in [full_begin, full_end).

    It takes no account of the `mask`.
    """

    begin: int
    full_begin: int
    full_end: int
    end: int
    #: Ours, if documents or positions may leave gaps between `begin` and `end`.
    labels: LabelBounds | None = None

    def meets_all(self, others: TokenRange) -> bool:
        return self.full_begin <= others.first and others.first + others.count <= self.full_end

    def may_meet(self, other_side: Tokens, others: TokenRange) -> bool:
        """`others` start between `begin` and `end`."""
        return self.labels is None or self.meets_all(others) or self.labels.meetings(other_side, others).some.any()


@rd.func
def _follows_positions(side: Tokens, other_side: Tokens) -> bool:
    """Whether there is a window that follows given positions, and not the tokens' order."""
    return side.has_window() and (side.positions is not None or other_side.positions is not None)


@rd.func
def estimate_visible_range(side: Tokens, tokens: TokenRange, other_side: Tokens) -> VisibleRange:
    """As far as it is known without a search. `begin` and `end` always hold, but the full range may be too wide."""
    length = other_side.shard.count
    begin = full_begin = 0 if other_side.begin is None else other_side.begin
    full_end = end = length
    if not _follows_positions(side, other_side):
        # Where our first and last tokens lie, as indices of the other side.
        first = side.origin + tokens.first - other_side.origin
        last = first + min(tokens.wanted(), side.shard.count - tokens.first) - 1
        # A window of 4 * MAX_TOKENS sees as much as any wider one, and cannot overflow.
        if side.before is not None:
            before = min(side.before, 4 * MAX_TOKENS)
            begin = other_side.clamp(first - before)
            full_begin = other_side.clamp(last - before)
        if side.after is not None:
            after = min(side.after, 4 * MAX_TOKENS)
            full_end = other_side.clamp(first + after + 1)
            end = other_side.clamp(last + after + 1)
    if side.spans is not None:
        begin = max(begin, i64(side.spans[tokens.batch, 0].load(tokens.first, tokens.count, fill=NO_TOKEN).min()))
        end = min(end, i64(side.spans[tokens.batch, 1].load(tokens.first, tokens.count).max()))
        begin = min(begin, end)
    return VisibleRange(begin, full_begin, full_end, end)


@rd.func
def _search(
    labels: LabelBounds, other_side: Tokens, batch: int, start: int, stop: int, width: Comptime[int]
) -> VisibleRange:
    """Read the other side's labels from `start` to `stop`, `width` at a time."""
    begin, full_begin, full_end, end = stop, stop, start, start
    met_by_all = 0
    for first in range(start, stop, width):
        some, every = labels.meetings(other_side, TokenRange(batch, 0, first, width))
        if some.any():
            offset = rd.arange(width, dtype=i32)
            begin = min(begin, first + rd.where(some, offset, width).min())
            end = first + rd.where(some, offset, 0).max() + 1
            if every.any():
                full_begin = min(full_begin, first + rd.where(every, offset, width).min())
                full_end = first + rd.where(every, offset, 0).max() + 1
                met_by_all += every.sum()
    has_no_gaps = full_end - full_begin == met_by_all
    return VisibleRange(begin, full_begin, full_end if has_no_gaps else full_begin, end, labels)


@rd.func
def _find_visible_range(side: Tokens, tokens: TokenRange, other_side: Tokens, width: Comptime[int]) -> VisibleRange:
    estimate = estimate_visible_range(side, tokens, other_side)
    if _follows_positions(side, other_side) or side.documents is not None:
        return _search(_label_bounds(side, tokens), other_side, tokens.batch, estimate.begin, estimate.end, width)
    return estimate


@rd.func
def visible_keys(problem: Problem, queries: TokenRange) -> VisibleRange:
    """The keys that these queries see."""
    return _find_visible_range(problem.queries, queries, problem.keys, problem.config.search_width)


@rd.func
def visible_queries(problem: Problem, keys: TokenRange) -> VisibleRange:
    """The queries that see these keys."""
    return _find_visible_range(problem.keys, keys, problem.queries, problem.config.search_width)


@rd.struct
class AllKeyBlocks:
    """The `KeyBlocks` of the whole visible range, in order, with `width` keys in each."""

    problem: Problem
    queries: Queries
    visible: VisibleRange
    width: Comptime[int]

    def first_keys(self) -> range:
        return range(self.visible.begin, self.visible.end, self.width)

    def at(self, first: int) -> Block:
        keys = self.problem.find_keys(self.queries.batch, self.queries.head // self.problem.group, first, self.width)
        block = Block(self.problem, self.queries, keys)
        return block.classified(self.visible.may_meet(self.problem.keys, keys), self.visible.meets_all(keys))
