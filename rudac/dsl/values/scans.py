"""Scans and reductions of tiles with any associative function, from slices and joins. Operands keep their order."""

import math
from collections.abc import Callable, Sequence

from rudac.dsl.state.trace import builder, current
from rudac.dsl.values.shapes import reshape
from rudac.dsl.values.tiles import concatenate, extract, insert, repeat, slice_axis
from rudac.ir.core import Value, constant

#: Takes the earlier and the later operand, each a list of tiles or scalars, and gives such a list.
Combine = Callable[[Sequence[Value], Sequence[Value]], list[Value]]

#: So many lines fill a CPU's vectors, and then nothing is gained by working on several parts of a line at once.
_ENOUGH_LINES = 4


def _part(tiles: Sequence[Value], axis: int, span: range) -> list[Value]:
    return [slice_axis(tile, axis, span) for tile in tiles]


def _joined(firsts: Sequence[Value], seconds: Sequence[Value], axis: int) -> list[Value]:
    return [concatenate([first, second], axis) for first, second in zip(firsts, seconds, strict=True)]


def _kept(tiles: Sequence[Value]) -> list[Value]:
    """A GPU would otherwise compute an element's whole tree in each unit that wants it."""
    if not current().machine.is_gpu:
        return list(tiles)
    return [builder().value("materialise", [tile], tile.type) for tile in tiles]


def reduce(combine: Combine, tiles: Sequence[Value], axis: int) -> list[Value]:
    """Each round combines neighbours. The results have size 1 on the axis."""
    while (size := tiles[0].shape[axis]) > 1:
        pairs = combine(_part(tiles, axis, range(0, size - 1, 2)), _part(tiles, axis, range(1, size, 2)))
        tiles = _kept(_joined(pairs, _part(tiles, axis, range(size - 1, size)), axis) if size % 2 else pairs)
    return list(tiles)


def _scan_in_order(combine: Combine, tiles: Sequence[Value], axis: int) -> list[Value]:
    """A loop, which carries the latest totals and the tiles that it fills."""
    count = len(tiles)

    def step(index: Value, *carried: Value) -> list[Value]:
        totals = combine(carried[:count], [extract(tile, axis, index) for tile in tiles])
        filled = zip(carried[count:], totals, strict=True)
        return [*totals, *(insert(tile, axis, index, total) for tile, total in filled)]

    firsts = [extract(tile, axis, constant(0)) for tile in tiles]
    return repeat(1, tiles[0].shape[axis], [*firsts, *tiles], step)[count:]


def _scan_by_doubling(combine: Combine, tiles: Sequence[Value], axis: int) -> list[Value]:
    """The Hillis-Steele scan: each element takes in the one that is 1 before it, then 2, 4 and so on."""
    size, distance = tiles[0].shape[axis], 1
    tiles = _kept(tiles)
    while distance < size:
        later = combine(_part(tiles, axis, range(size - distance)), _part(tiles, axis, range(distance, size)))
        tiles = _kept(_joined(_part(tiles, axis, range(distance)), later, axis))
        distance *= 2
    return list(tiles)


def scan(combine: Combine, tiles: Sequence[Value], axis: int) -> list[Value]:
    trace, shape = current(), tiles[0].shape
    has_many_lines = math.prod(shape) >= _ENOUGH_LINES * shape[axis]
    is_in_order = trace.units is not None or (has_many_lines and not trace.machine.is_gpu)
    return _scan_in_order(combine, tiles, axis) if is_in_order else _scan_by_doubling(combine, tiles, axis)


def without_axis(tile: Value, axis: int) -> Value:
    return reshape(tile, tile.shape[:axis] + tile.shape[axis + 1 :])
