"""Strip-mined loops over a tile's axes.

Each is a generator, and what its consumer emits becomes the loop's body. It may yield several times: once for the main
loop, and again for a remainder. A `limit` is where an axis may stop early: strips from there on are skipped.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from rudac.lower.cpu.memory import Index, Number, Point, Ramp
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.syntax import ROLLED
from rudac.lower.rounding import ceil_div

#: The registers that a loop carries. Its items are replaced on the way in and out.
State = list[Register] | None


class Strip(NamedTuple):
    """Consecutive indices of an axis."""

    start: Number
    length: int


def _equal_strips(
    code: Code, start: int, count: int, length: int, limit: Number, state: State, rolled: bool = False
) -> Iterator[Strip]:
    """`count` strips of one length. A single strip has a constant start, and needs a loop only to test the limit."""
    if count == 1 and isinstance(limit, int):
        if start < limit:
            yield Strip(start, length)
        return
    end = start + count * length
    stop = min(limit, end) if isinstance(limit, int) else select(limit < end, limit, end)
    with code.for_loop(start, stop, length, state, ROLLED if rolled else "") as index:
        yield Strip(index if count > 1 else start, length)


def strip_mine(
    code: Code, size: int, length: int, limit: Number | None = None, state: State = None, rolled: bool = False
) -> Iterator[Strip]:
    """A loop over the whole strips of an axis, and then the remainder. LLVM does not unroll a loop that is `rolled`."""
    limit = size if limit is None else limit
    count, remainder = divmod(size, length)
    if count:
        yield from _equal_strips(code, 0, count, length, limit, state, rolled)
    if remainder:
        yield from _equal_strips(code, size - remainder, 1, remainder, limit, state)


def strip_mine_evenly(
    code: Code, size: int, longest: int, limit: Number, state: State, peel_first: bool = False, peel_last: bool = False
) -> Iterator[Strip]:
    """Like `strip_mine`, but lengths differ by one at most, so that no strip is too short to fill the pipeline.

    A strip that is peeled has a constant start.
    """
    count = ceil_div(size, longest)
    short_length, long_strips = divmod(size, count)
    # Each loop takes the strips between two cuts. The longer strips come first.
    cuts = {0, long_strips, count}
    if peel_first:
        cuts.add(1)
    if peel_last:
        cuts.add(count - 1)
    for first, end in pairwise(sorted(cuts)):
        start = first * short_length + min(first, long_strips)
        length = short_length + 1 if first < long_strips else short_length
        yield from _equal_strips(code, start, end - first, length, limit, state)


def outer_loops(
    code: Code, shape: tuple[int, ...], limits: Sequence[Number], skipped: Collection[int]
) -> Iterator[list[Index]]:
    """Every position along the axes that are not skipped. Those get index 0."""
    if not shape:
        yield []
        return
    last = len(shape) - 1
    for outer in outer_loops(code, shape[:last], limits, skipped):
        if last in skipped:
            yield [*outer, 0]
        else:
            for strip in strip_mine(code, shape[last], 1, limits[last]):
                yield [*outer, strip.start]


def points(
    code: Code, shape: tuple[int, ...], limits: Sequence[Number], lane_axis: int | None, width: int, unroll: int = 1
) -> Iterator[Point]:
    """Every vector along the lane axis, or every element if there is none.

    Unrolling makes vectors of several registers, whose instructions LLVM then interleaves.
    """
    if lane_axis is None:
        for indices in outer_loops(code, shape, limits, skipped=()):
            yield Point(tuple(indices), width, width)
        return
    unrolled_width = width * unroll
    for indices in outer_loops(code, shape, limits, skipped=[lane_axis]):
        for start, length in strip_mine(code, shape[lane_axis], unrolled_width, limits[lane_axis]):
            vector_width = unrolled_width if length == unrolled_width else width
            for offset in range(0, length, vector_width):
                indices[lane_axis] = Ramp(start + offset)
                yield Point(tuple(indices), min(vector_width, length - offset), vector_width)
