"""The nests of ops that work along an axis: reductions, running sums and changes of layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from rudac.ir.core import Op
from rudac.lower.cpu.loops import points, rows, strips
from rudac.lower.cpu.memory import Point, Ramp
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.mlir.arithmetic import RULES
from rudac.lower.mlir.text import Register, select

#: Separate running totals, so that one addition need not wait for the one before it.
_CHAINS = 4


def _lines(tiles: Tiles, op: Op) -> Iterator[Point]:
    """The start of each line along the op's axis, with a vector of lines at a time unless that axis has the lanes."""
    tile, axis = op.args[0], op.attrs["axis"]
    shape = tuple(1 if other == axis else size for other, size in enumerate(tile.shape))
    lanes = None if axis == tile.type.lanes else tile.type.lanes
    return points(tiles.code, shape, tiles.needed or shape, lanes, tiles.width)


def _along(tiles: Tiles, op: Op, line: Point, position: int | Register, remaining: int) -> Point:
    axis = op.attrs["axis"]
    if axis != op.args[0].type.lanes:
        return line.moved(axis, position)
    return replace(line.moved(axis, Ramp(position)), count=min(remaining, tiles.width))


def reduction(tiles: Tiles, op: Op) -> None:
    (tile,), axis, kind, code = op.args, op.attrs["axis"], op.attrs["kind"], tiles.code
    across, combine = axis == tile.type.lanes, RULES[kind]
    step, neutral = tiles.width if across else 1, {"add": -0.0, "min": tile.dtype.max, "max": tile.dtype.min}[kind]
    chains = min(_CHAINS, -(-tile.shape[axis] // step))
    for line in _lines(tiles, op):
        totals = [code.constant(neutral, tile.dtype, tiles.width)] * chains
        for start, length in strips(code, tile.shape[axis], step * chains, tile.shape[axis], totals):
            for chain, offset in enumerate(range(0, length, step)):
                point = _along(tiles, op, line, start + offset, length - offset)
                term = tiles.read(tile, point)
                term = select(point.mask(code), term, neutral) if across and point.count < step else term
                totals[chain] = combine(totals[chain], term)
        total = reduce(combine, totals)
        total = total.fold(combine) if across else total
        if op.result.shape:
            tiles.windows[op.result].write(line.without_axis(axis), total)
        else:
            tiles.scalars[op.result] = total


def running_sum(tiles: Tiles, op: Op) -> None:
    (tile,), axis, width = op.args, op.attrs["axis"], tiles.width
    across = axis == tile.type.lanes
    for line in _lines(tiles, op):
        before = [tiles.code.constant(-0.0, tile.dtype, width)]
        for start, length in strips(tiles.code, tile.shape[axis], width if across else 1, tile.shape[axis], before):
            point = _along(tiles, op, line, start, length)
            sums = tiles.read(tile, point)
            for shift in _doublings(width) if across else ():
                sums += sums.shuffle([lane - shift if lane >= shift else width for lane in range(width)], -0.0)
            sums += before[0]
            before[0] = sums.shuffle([width - 1] * width) if across else sums
            tiles.windows[op.result].write(point, sums)


def _doublings(width: int) -> list[int]:
    return [1 << power for power in range(width.bit_length() - 1)]


def _transposed(block: list[Register]) -> list[Register]:
    """Swap the off-diagonal quarters of the square, then those of each quarter, and so on."""
    width = len(block)
    for size in reversed(_doublings(width)):
        low = [lane - size + width if lane & size else lane for lane in range(width)]
        high = [lane + width if lane & size else lane + size for lane in range(width)]
        block = [block[at & ~size].shuffle(high if at & size else low, block[at | size]) for at in range(width)]
    return block


def relayout(tiles: Tiles, op: Op) -> None:
    (tile,), code, width, window = op.args, tiles.code, tiles.width, tiles.windows[op.result]
    old, new, needed = tile.type.lanes, op.result.type.lanes, tiles.needed or tile.shape
    assert old is not None and new is not None
    for indices in rows(code, tile.shape, needed, old, new):
        for top, height in strips(code, tile.shape[new], width, needed[new]):
            for left, length in strips(code, tile.shape[old], width, needed[old]):
                block = []
                for row in range(height):
                    indices[old], indices[new] = Ramp(left), top + row
                    block.append(tiles.read(tile, Point(tuple(indices), length, width)))
                for column, vector in enumerate(_transposed(block + block[-1:] * (width - height))[:length]):
                    indices[old], indices[new] = left + column, Ramp(top)
                    window.write(Point(tuple(indices), height, width), vector)
