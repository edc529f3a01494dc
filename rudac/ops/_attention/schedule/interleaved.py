"""Decoding on a CPU from a cache in which a token's heads lie side by side.

A cube with one head would read a small part of each page of memory. So a cube has several, and its products go through
a block a *strip* of keys at a time, with every head in turn. That reads memory almost in order.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._attention.algorithm import OnlineSoftmax
from rudac.ops._attention.blocks import Block
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.schedule.forward import empty_softmax
from rudac.ops._attention.schedule.ranges import VisibleRange
from rudac.ops._attention.tiling import Config, Tiling
from rudac.ops._attention.tokens import PackedQueries, Places, TokenRange


@rd.struct
class Workspace:
    """The tiles of each head, which a loop over heads cannot carry. Each tensor is [split, head of keys, row, ...]."""

    queries: Mut[Tensor[Float]]
    #: A block's Q K^T, and then its P.
    scores: Mut[Tensor[Float]]
    output: Mut[Tensor[Float]]
    maximum: Mut[Tensor[Float]]
    total: Mut[Tensor[Float]]

    def of_split(self, number: int) -> "Workspace":
        parts = self.queries, self.scores, self.output, self.maximum, self.total
        return Workspace(*[part[number] for part in parts])


@rd.func
def new_workspace(splits: int, key_heads: int, config: Comptime[Config], tiling: Comptime[Tiling]) -> Workspace:
    rows = splits, key_heads, tiling.queries
    shapes = (*rows, config.key_size), (*rows, tiling.keys), (*rows, config.value_size), rows, rows
    return Workspace(*[rd.empty(shape, config.accumulator, clear=False) for shape in shapes])


@rd.struct
class Strips:
    """The `count` strips of a block that reach visible keys, and the one after them, which is prefetched."""

    batch: int
    first: int
    count: int
    width: Comptime[int]
    #: [strip, key], if there are pages.
    places: Places | None

    def at(self, number: int, head: int) -> TokenRange:
        places = None if self.places is None else Places(self.places.pages[number], self.places.tokens[number])
        return TokenRange(self.batch, head, self.first + number * self.width, self.width, None, places)

    def touch_pages(self, k: Tensor[Float], v: Tensor[Float], head: int, page_size: int) -> None:
        """Prefetch a line from about every page, all at once, so that their misses of the TLB overlap."""
        assert self.places is not None
        pages, tokens = self.places.pages[1:], self.places.tokens[1:]
        if 2 * page_size >= self.width:
            for x in k, v:
                rd.prefetch(x[:, head, :, 0], (pages[:, 0], tokens[:, 0]))
        else:
            for x in k, v:
                rd.prefetch(x[:, head, :, 0], (pages, tokens))


@rd.func
def _find_strips(problem: Problem, keys: TokenRange, end: int, width: Comptime[int]) -> Strips:
    places = problem.find_keys(keys.batch, keys.head, keys.first, keys.count + width).places
    if places is not None:
        places = Places(places.pages.reshape(-1, width), places.tokens.reshape(-1, width))
    return Strips(keys.batch, keys.first, rd.cdiv(min(end - keys.first, keys.count), width), width, places)


@rd.struct
class InterleavedSoftmax:
    """An `OnlineSoftmax` for each of a range of `heads` of keys. There is no `mask`, so all see the same keys."""

    problem: Problem
    #: Those of head 0.
    queries: PackedQueries
    heads: tuple[int, int]
    work: Workspace
    tiling: Comptime[Tiling]

    def attend(self, q: Tensor[Float], k: Tensor[Float], v: Tensor[Float], visible: VisibleRange) -> None:
        problem, tiling, config = self.problem, self.tiling, self.problem.config
        assert tiling.strip_keys is not None
        for head in range(*self.heads):
            self.work.queries[head].store((0, 0), problem.read_queries(self._queries_of(head), q))
            self.work.scores[head].store((0, 0), rd.zeros((tiling.queries, tiling.keys), config.accumulator))
            self._store(head, empty_softmax(tiling.queries, config))
        for first in range(visible.begin, visible.end, tiling.keys):
            keys = TokenRange(self.queries.batch, 0, first, tiling.keys)
            if visible.may_meet(problem.keys, keys):
                strips, is_full = _find_strips(problem, keys, visible.end, tiling.strip_keys), visible.meets_all(keys)
                if problem.pages is not None:
                    strips.touch_pages(k, v, self.heads[0], problem.pages.size)
                self._multiply_keys(k, strips)
                self._weigh(keys, is_full)
                self._add_values(v, strips, is_full)

    def load(self, head: int) -> OnlineSoftmax:
        work, count = self.work, self.queries.count
        output = work.output[head].load((0, 0), (count, self.problem.config.value_size))
        return OnlineSoftmax(output, work.maximum[head].load(0, count), work.total[head].load(0, count))

    def _store(self, head: int, softmax: OnlineSoftmax) -> None:
        self.work.output[head].store((0, 0), softmax.output)
        self.work.maximum[head].store(0, softmax.maximum)
        self.work.total[head].store(0, softmax.total)

    def _queries_of(self, head: int) -> PackedQueries:
        own = self.queries
        return PackedQueries(own.batch, head * self.problem.group, own.length, own.first, own.count, own.start)

    def _scores_of(self, head: int) -> Mut[Tensor[Float]]:
        """Only the rows that have a query, so that the others are not computed."""
        return self.work.scores[head, : self.problem.group * self.queries.length]

    def _multiply_keys(self, k: Tensor[Float], strips: Strips) -> None:
        for number in range(strips.count):
            for head in range(*self.heads):
                strip = Block(self.problem, self.queries, strips.at(number, head))
                rows = self.work.queries[head].load((0, 0), (self.queries.count, self.problem.config.key_size))
                strips.at(number + 1, head).prefetch(k)
                self._scores_of(head).store((0, number * strips.width), strip.products(rows, strip.read_keys(k)))

    def _weigh(self, keys: TokenRange, is_full: bool) -> None:
        for head in range(*self.heads):
            softmax = self.load(head)
            products = self.work.scores[head].load((0, 0), (self.queries.count, keys.count))
            weights, decay = softmax.weigh(Block(self.problem, self._queries_of(head), keys, is_full=is_full), products)
            self._scores_of(head).store((0, 0), weights)
            softmax.output *= decay[:, None]
            self._store(head, softmax)

    def _add_values(self, v: Tensor[Float], strips: Strips, is_full: bool) -> None:
        """This is `Block.add_product`, with the store in each branch so that the output is updated in place."""
        shape = self.queries.count, self.problem.config.value_size
        for number in range(strips.count):
            for head in range(*self.heads):
                strip, output = Block(self.problem, self.queries, strips.at(number, head)), self.work.output[head]
                weights = self.work.scores[head].load((0, number * strips.width), (self.queries.count, strips.width))
                if is_full or strip.can_multiply(strip.read_values(v)):
                    strips.at(number + 1, head).prefetch(v)
                    output.store((0, 0), output.load((0, 0), shape) + weights @ strip.read_values(v))
                else:
                    total = output.load((0, 0), shape)
                    output.store((0, 0), strip.add_visible(total, weights, strip.read_values(v), strip.visible()))
