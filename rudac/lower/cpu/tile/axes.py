"""The loop nests of ops that work along an axis: reductions, running sums, sorts and changes of layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from rudac.ir.arithmetic import neutral
from rudac.ir.core import Op
from rudac.lower.cpu.loops import outer_loops, points, strip_mine
from rudac.lower.cpu.memory import Number, Point, Ramp, StridedPointer
from rudac.lower.cpu.tile.emitter import TileEmitter
from rudac.lower.mlir.arithmetic import RULES
from rudac.lower.mlir.code import Register, select
from rudac.lower.rounding import ceil_div

#: A reduction keeps so many partial results, so that one addition need not wait for the one before it.
_ACCUMULATORS = 4


class _Lines:
    """The lines of an op's operand along its axis.

    If that axis has the lanes, the op is horizontal: a vector holds part of one line. Otherwise a vector holds one
    element each of several lines.
    """

    def __init__(self, emitter: TileEmitter, op: Op) -> None:
        self._emitter = emitter
        (self.tile,) = op.args
        self.axis: int = op.attrs["axis"]
        self.length = self.tile.shape[self.axis]
        self.is_horizontal = self.axis == self.tile.type.lanes
        #: How far along a line one vector goes.
        self.step = emitter.width if self.is_horizontal else 1

    def starts(self) -> Iterator[Point]:
        emitter = self._emitter
        shape = tuple(1 if axis == self.axis else size for axis, size in enumerate(self.tile.shape))
        lane_axis = None if self.is_horizontal else self.tile.type.lanes
        limits = [1 if axis == self.axis else limit for axis, limit in enumerate(emitter.limits(shape))]
        return points(emitter.code, shape, limits, lane_axis, emitter.width)

    def point(self, line: Point, position: Number, remaining: int) -> Point:
        """The vector at a position along a line, of which `remaining` elements are left."""
        if self.is_horizontal:
            return replace(line.replace_axis(self.axis, Ramp(position)), count=min(remaining, self.step))
        return line.replace_axis(self.axis, position)


def reduction(emitter: TileEmitter, op: Op) -> None:
    code = emitter.code
    lines = _Lines(emitter, op)
    dtype = lines.tile.dtype
    combine = RULES[op.attrs["kind"]]
    identity = neutral(op.attrs["kind"], dtype)
    count = min(_ACCUMULATORS, ceil_div(lines.length, lines.step))
    limit = emitter.limits(lines.tile.shape)[lines.axis]
    initial = code.constant(identity, dtype, emitter.width)
    if op.attrs["kind"] == "add" and dtype.is_float and limit != lines.length:
        # What a sum skips is +0.0, which makes a sum of -0.0 positive.
        initial = select(code.integer(limit) < lines.length, 0.0, initial)
    for line in lines.starts():
        accumulators = [initial] * count
        for start, length in strip_mine(code, lines.length, lines.step * count, limit, accumulators):
            for number, offset in enumerate(range(0, length, lines.step)):
                point = lines.point(line, start + offset, length - offset)
                term = emitter.vector_at(lines.tile, point)
                if lines.is_horizontal and point.count < emitter.width:
                    term = select(point.mask(code), term, identity)
                accumulators[number] = combine(accumulators[number], term)
        total = reduce(combine, accumulators)
        if lines.is_horizontal:
            total = total.reduce(combine)
        if op.result.shape:
            emitter.storage[op.result].write(line.drop_axis(lines.axis), total)
        else:
            emitter.scalars[op.result] = total


def _powers_of_two(below: int) -> list[int]:
    return [1 << power for power in range(below.bit_length() - 1)]


def _prefix_sums(vector: Register) -> Register:
    """The Hillis-Steele scan: add the vector to itself, shifted by 1 lane, then by 2, 4 and so on."""
    width = vector.lanes
    for shift in _powers_of_two(below=width):
        vector += vector.shuffle([lane - shift if lane >= shift else width for lane in range(width)], -0.0)
    return vector


def running_sum(emitter: TileEmitter, op: Op) -> None:
    lines = _Lines(emitter, op)
    width = emitter.width
    for line in lines.starts():
        carry = [emitter.code.constant(-0.0, lines.tile.dtype, width)]
        for start, length in strip_mine(emitter.code, lines.length, lines.step, state=carry):
            point = lines.point(line, start, length)
            sums = emitter.vector_at(lines.tile, point)
            if lines.is_horizontal:
                sums = _prefix_sums(sums) + carry[0]
                carry[0] = sums.shuffle([width - 1] * width)
            else:
                sums = carry[0] = sums + carry[0]
            emitter.storage[op.result].write(point, sums)


def take(emitter: TileEmitter, op: Op) -> None:
    tile, indices = op.args
    axis = op.attrs["axis"]
    last = tile.shape[axis] - 1
    for point in emitter.points(op.result):
        index = emitter.value_at(indices, point)
        nearest = select(index < 0, 0, select(index > last, last, index))
        emitter.storage[op.result].write(point, emitter.value_at(tile, point.replace_axis(axis, nearest)))


def _exchange_vectors(lines: _Lines, memory: StridedPointer, line: Point, size: int, distance: int) -> None:
    """A stage of the bitonic network, whose pairs are a vector or more apart. Odd blocks of `size` elements fall."""
    for pair, count in strip_mine(memory.pointer.code, lines.length // 2, lines.step, rolled=True):
        low = pair + (pair & -distance)
        first, second = (memory.read(lines.point(line, place, count)) for place in (low, low + distance))
        swap = (low & size) // (size // distance)
        memory.write(lines.point(line, low + swap, count), RULES["min"](first, second))
        memory.write(lines.point(line, low + distance - swap, count), RULES["max"](first, second))


def _exchange_lanes(lines: _Lines, memory: StridedPointer, line: Point, size: int) -> None:
    """The stages for one size of block whose pairs lie within a vector."""
    code, lanes = memory.pointer.code, range(lines.step)
    for start, count in strip_mine(code, lines.length, lines.step, rolled=True):
        point = lines.point(line, start, count)
        vector = memory.read(point)
        # Flipping every bit reverses the order, so a falling block takes the same steps as a rising one.
        flip = (-((code.integer(start) & size) // size)).resize(vector.dtype)
        vector ^= flip
        for distance in reversed(_powers_of_two(below=min(size, lines.step))):
            partner = vector.shuffle([lane ^ distance for lane in lanes])
            picks = [lane + lines.step * (bool(lane & distance) != bool(lane & size)) for lane in lanes]
            vector = RULES["min"](vector, partner).shuffle(picks, RULES["max"](vector, partner))
        memory.write(point, vector ^ flip)


def sort(emitter: TileEmitter, op: Op) -> None:
    """Batcher's bitonic sort, in the result's memory."""
    lines, memory = _Lines(emitter, op), emitter.storage[op.result]
    emitter.copy(lines.tile, memory)
    for line in lines.starts():
        for half in _powers_of_two(below=lines.length):
            for distance in reversed(_powers_of_two(below=2 * half)):
                if distance >= lines.step:
                    _exchange_vectors(lines, memory, line, 2 * half, distance)
            if lines.is_horizontal:
                _exchange_lanes(lines, memory, line, 2 * half)


def _transpose_square(rows: list[Register]) -> list[Register]:
    """Swap the off-diagonal quarters of the square, then those of each quarter, and so on."""
    width = len(rows)
    for half in reversed(_powers_of_two(below=width)):
        upper = [lane - half + width if lane & half else lane for lane in range(width)]
        lower = [lane + width if lane & half else lane + half for lane in range(width)]
        rows = [rows[row & ~half].shuffle(lower if row & half else upper, rows[row | half]) for row in range(width)]
    return rows


def relayout(emitter: TileEmitter, op: Op) -> None:
    """Move the lanes to another axis, by transposing squares of vectors in registers."""
    code, width = emitter.code, emitter.width
    (tile,) = op.args
    old_axis, new_axis = tile.type.lanes, op.result.type.lanes
    assert old_axis is not None and new_axis is not None
    limits = emitter.limits(tile.shape)
    for indices in outer_loops(code, tile.shape, limits, skipped=[old_axis, new_axis]):
        for top, height in strip_mine(code, tile.shape[new_axis], width, limits[new_axis]):
            for left, length in strip_mine(code, tile.shape[old_axis], width, limits[old_axis]):
                rows = []
                for row in range(height):
                    indices[old_axis], indices[new_axis] = Ramp(left), top + row
                    rows.append(emitter.vector_at(tile, Point(tuple(indices), length, width)))
                padding = [rows[-1]] * (width - height)
                columns = _transpose_square(rows + padding)
                for column in range(length):
                    indices[old_axis], indices[new_axis] = left + column, Ramp(top)
                    emitter.storage[op.result].write(Point(tuple(indices), height, width), columns[column])
