"""Loops over a tile's axes. Each is a generator: what its consumer emits becomes the loop's body."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from rudac.lower.cpu.memory import Index, Point, Ramp
from rudac.lower.mlir.text import ROLLED, Code, Register, select

Number = int | Register
Strips = Iterator[tuple[Number, int]]
State = list[Register] | None


def _run(
    code: Code, start: int, trips: int, step: int, needed: Number, state: State = None, rolled: bool = False
) -> Strips:
    stop = start + trips * step
    if isinstance(needed, Register) or trips > 1:
        limit = select(needed < stop, needed, stop) if isinstance(needed, Register) else min(needed, stop)
        with code.loop(start, limit, step, state, ROLLED * rolled) as index:
            yield index if trips > 1 else start, step
    elif start < needed:
        yield start, step


def strips(code: Code, size: int, step: int, needed: Number, state: State = None, rolled: bool = False) -> Strips:
    """The start and length of each strip of an axis: a loop over the whole ones, and then the remainder.

    Strips that start at `needed` or later are skipped. LLVM does not unroll a loop that is `rolled`.
    """
    if size >= step:
        yield from _run(code, 0, size // step, step, needed, state, rolled)
    if size % step:
        yield from _run(code, size - size % step, 1, size % step, needed, state)


def even_strips(
    code: Code,
    size: int,
    longest: int,
    needed: Number,
    state: State,
    first_apart: bool = False,
    last_apart: bool = False,
) -> Strips:
    """Like `strips`, but lengths differ by one at most, so that no strip is too short to fill the pipeline.

    A strip that is kept apart has a constant start.
    """
    count = -(-size // longest)
    length, longer = divmod(size, count)
    for first, last in pairwise(sorted({0, int(first_apart), longer, count - last_apart, count})):
        yield from _run(
            code, first * length + min(first, longer), last - first, length + (first < longer), needed, state
        )


def rows(code: Code, shape: tuple[int, ...], needed: Sequence[Number], *skipped: int | None) -> Iterator[list[Index]]:
    """Every position along the axes that are not skipped. Those get index 0."""
    if not shape:
        yield []
        return
    last = len(shape) - 1
    for outer in rows(code, shape[:-1], needed, *skipped):
        for index, _ in [(0, 1)] if last in skipped else strips(code, shape[last], 1, needed[last]):
            yield [*outer, index]


def points(
    code: Code, shape: tuple[int, ...], needed: Sequence[Number], lanes: int | None, width: int, unroll: int = 1
) -> Iterator[Point]:
    """Every vector along the axis `lanes`, or every element if that is None.

    Unrolling makes vectors of several registers, whose instructions LLVM then interleaves.
    """
    for indices in rows(code, shape, needed, lanes):
        if lanes is None:
            yield Point(tuple(indices), width, width)
            continue
        for start, length in strips(code, shape[lanes], width * unroll, needed[lanes]):
            span = length if length == width * unroll else width
            for offset in range(0, length, span):
                indices[lanes] = Ramp(start + offset)
                yield Point(tuple(indices), min(span, length - offset), span)
