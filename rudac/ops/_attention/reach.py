"""Which of the other side's tokens a run of tokens can meet. It is the same search from queries and from keys."""

from typing import Any

import rudac as rd
from rudac import Comptime, Tensor, Tile, i32, i64
from rudac.ops._attention.documents import NOWHERE
from rudac.ops._attention.problem import MAX_TOKENS, Tokens

_LOWEST, _HIGHEST = -(1 << 63), (1 << 63) - 1


@rd.struct
class Run:
    """`count` consecutive tokens of one head, of which the last may not exist."""

    batch: int
    head: int
    first: int
    count: Comptime[int]

    def indices(self) -> Tile[int]:
        return self.first + rd.arange(self.count)

    def heads(self) -> Any:
        return self.head

    def labels(self, x: Tensor[Any]) -> Tile[int]:
        """From x[batch, token]."""
        return x[self.batch].load(self.first, self.count).astype(i64)

    def rows(self, x: Tensor[Any], width: Comptime[int]) -> Tile[Any]:
        """From x[batch, head, token, feature]."""
        return x[self.batch, self.head].load((self.first, 0), (self.count, width))


@rd.func
def positions(tokens: Tokens, run: Any) -> Tile[int]:
    return tokens.origin + run.indices() if tokens.positions is None else run.labels(tokens.positions)


@rd.func
def earliest(tokens: Tokens, position: Any) -> Any:
    """The first position that a token meets. A subtraction alone could wrap."""
    return _LOWEST if tokens.before is None else rd.maximum(position, _LOWEST + tokens.before) - tokens.before


@rd.func
def latest(tokens: Tokens, position: Any) -> Any:
    return _HIGHEST if tokens.after is None else rd.minimum(position, _HIGHEST - tokens.after) + tokens.after


@rd.struct
class Extent:
    """The lowest and highest documents and positions in a run, and whether all of it is one document."""

    tokens: Tokens
    documents: tuple[int, int]
    positions: tuple[int, int]
    is_one_document: bool

    def meets(self, others: Tokens, run: Run) -> tuple[Tile[bool], Tile[bool]]:
        """For each token of the other side: whether some of ours may meet it, and whether all of them do."""
        some = every = run.indices() < others.share.count
        if others.documents is not None:
            document = run.labels(others.documents)
            some &= (self.documents[0] <= document) & (document <= self.documents[1])
            every = some & self.is_one_document
        if others.before is not None or others.after is not None:
            (low, high), position = self.positions, positions(others, run)
            some &= (earliest(self.tokens, low) <= position) & (position <= latest(self.tokens, high))
            every &= (earliest(self.tokens, high) <= position) & (position <= latest(self.tokens, low))
        return some, every


@rd.func
def _extent(tokens: Tokens, run: Run) -> Extent:
    present = run.indices() < tokens.share.count
    document = rd.zeros(run.count, i64) if tokens.documents is None else run.labels(tokens.documents)
    live = present & (document >= 0)
    documents, places = [
        (rd.where(live, labels, _HIGHEST).min(), rd.where(live, labels, _LOWEST).max())
        for labels in (document, positions(tokens, run))
    ]
    return Extent(tokens, documents, places, documents[0] == documents[1] and (live == present).all())


@rd.struct
class Reach:
    """A run meets no token outside [begin, end), and, but for a mask, all of it meets those in [low, high).

    There is an `extent` if documents or positions may leave gaps between `begin` and `end`.
    """

    begin: int
    low: int
    high: int
    end: int
    extent: Extent | None

    def covers(self, run: Run) -> bool:
        return self.low <= run.first and run.first + run.count <= self.high

    def touches(self, others: Tokens, run: Run) -> bool:
        return self.extent is None or self.covers(run) or self.extent.meets(others, run)[0].any()


@rd.func
def _search(extent: Extent, others: Tokens, batch: int, start: int, stop: int, scan: Comptime[int]) -> Reach:
    begin, low, high, end, common = stop, stop, start, start, 0
    for first in range(start, stop, scan):
        some, every = extent.meets(others, Run(batch, 0, first, scan))
        if some.any():
            at = rd.arange(scan, dtype=i32)
            begin = min(begin, first + rd.where(some, at, scan).min())
            end = first + rd.where(some, at, 0).max() + 1
            if every.any():
                low = min(low, first + rd.where(every, at, scan).min())
                high, common = first + rd.where(every, at, 0).max() + 1, common + every.sum()
    return Reach(begin, low, high if high - low == common else low, end, extent)


@rd.func
def _is_placed(tokens: Tokens, others: Tokens) -> bool:
    """Whether a band follows given positions, and not the tokens' order."""
    banded = tokens.before is not None or tokens.after is not None
    return banded and (tokens.positions is not None or others.positions is not None)


@rd.func
def bounds(tokens: Tokens, run: Run, others: Tokens) -> tuple[int, int, int, int]:
    """The four numbers of a `Reach`, as far as they are known without a search. `begin` and `end` always hold."""
    length = others.share.count
    begin, low, high, end = 0, 0, length, length
    if not _is_placed(tokens, others):
        first = tokens.origin + run.first - others.origin
        last = first + min(run.count, tokens.share.count - run.first) - 1
        if tokens.before is not None:
            begin, low = [min(max(at - min(tokens.before, 4 * MAX_TOKENS), 0), length) for at in (first, last)]
        if tokens.after is not None:
            high, end = [min(max(at + min(tokens.after, 4 * MAX_TOKENS) + 1, 0), length) for at in (first, last)]
    if tokens.spans is not None:
        begin = max(begin, i64(tokens.spans[run.batch, 0].load(run.first, run.count, fill=NOWHERE).min()))
        end = min(end, i64(tokens.spans[run.batch, 1].load(run.first, run.count).max()))
        begin = min(begin, end)
    return begin, low, high, end


@rd.func
def find_reach(tokens: Tokens, run: Run, others: Tokens, scan: Comptime[int]) -> Reach:
    begin, low, high, end = bounds(tokens, run, others)
    if _is_placed(tokens, others) or tokens.documents is not None:
        return _search(_extent(tokens, run), others, run.batch, begin, end, scan)
    return Reach(begin, low, high, end, None)
