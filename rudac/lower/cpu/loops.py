"""Loops over a tile's axes. Each is a generator: what its consumer emits becomes the loop's body."""

from collections.abc import Iterator

from rudac.lower.cpu.memory import Index, Point, Ramp
from rudac.lower.mlir import Code, Register

Strips = Iterator[tuple[int | Register, int]]


def _run(code: Code, start: int, trips: int, step: int, state: list[Register] | None = None) -> Strips:
    if trips > 1:
        with code.loop(start, start + trips * step, step, state) as index:
            yield index, step
    elif trips and step:
        yield start, step


def strips(code: Code, size: int, step: int, state: list[Register] | None = None) -> Strips:
    """The start and length of each strip of an axis: a loop over the whole ones, and then the remainder."""
    yield from _run(code, 0, size // step, step, state)
    yield from _run(code, size - size % step, 1, size % step)


def even_strips(code: Code, size: int, longest: int, peel: bool = False) -> Strips:
    """Like `strips`, but lengths differ by one at most, so that no strip is too short to fill the pipeline.

    With `peel`, the last strip is outside the loops.
    """
    count = -(-size // longest)
    length, longer = divmod(size, count)
    yield from _run(code, 0, longer, length + 1)
    yield from _run(code, longer * (length + 1), count - longer - peel, length)
    yield from _run(code, size - length, peel, length)


def rows(code: Code, shape: tuple[int, ...], *skipped: int | None) -> Iterator[list[Index]]:
    """Every position along the axes that are not skipped. Those get index 0."""
    if not shape:
        yield []
        return
    for outer in rows(code, shape[:-1], *skipped):
        for index, _ in strips(code, 1 if len(shape) - 1 in skipped else shape[-1], 1):
            yield [*outer, index]


def points(code: Code, shape: tuple[int, ...], lanes: int | None, width: int, unroll: int = 1) -> Iterator[Point]:
    """Every vector along the axis `lanes`, or every element if that is None."""
    for indices in rows(code, shape, lanes):
        if lanes is None:
            yield Point(tuple(indices), width, width)
            continue
        for start, length in strips(code, shape[lanes], width * unroll):
            for offset in range(0, length, width):
                indices[lanes] = Ramp(start + offset)
                yield Point(tuple(indices), min(width, length - offset), width)
