"""Prefetching a tile a little at a time, between the multiplications of a product, where waiting costs nothing."""

import math
from typing import NamedTuple

from rudac.ir.dtypes import U64
from rudac.lower.cpu.memory import Number, Point, StridedPointer, advance, prefetch
from rudac.lower.mlir.code import Register, select
from rudac.lower.rounding import ceil_div
from rudac.targets.cpus import CACHE_LINE

#: A row is cut into segments of at most this many cache lines.
_MAX_SEGMENT_LINES = 5
#: Gathered rows that touch each other are prefetched from so many places in turn, which the hardware follows at once.
_STREAMS = 4
#: If gathered rows come in runs, `translate_rows` takes one in so many.
_RUN_LENGTH = 8


class UpcomingTile(NamedTuple):
    """A tile that is about to be loaded."""

    memory: StridedPointer
    shape: tuple[int, ...]
    #: Along each axis, the distance from the tile's start to the tensor's end.
    room: list[Register]
    #: For a gather, which row of `memory` each of the tile's is.
    rows: StridedPointer | None = None


def translate_rows(tile: UpcomingTile) -> None:
    """Prefetch a line from each place that a gather goes to.

    A prefetch that misses the TLB holds up all that follows it. Several in a row wait for the page tables together.
    """
    rows, code, count = tile.rows, tile.memory.pointer.code, tile.shape[0]
    assert rows is not None
    first, second, third = (rows.read(Point.scalar(at)) for at in range(3))

    def take_every(step: int) -> None:
        with code.for_loop(0, count, step) as at:
            prefetch(tile.memory.starting_at(rows.read(Point.scalar(at)), 0).pointer, level=2)

    code.if_else((second - first).equals(third - second), lambda: take_every(_RUN_LENGTH), lambda: take_every(1))


class Prefetcher:
    """Cuts a tile's rows into segments, and shares those out in order among so many `rounds` of prefetching."""

    def __init__(self, tile: UpcomingTile, rounds: Number) -> None:
        self._memory, self._rows = tile.memory, tile.rows
        self._code = tile.memory.pointer.code
        self._row_axis = max(axis for axis, stride in enumerate(tile.memory.strides) if stride == 1)
        self._row_length = tile.shape[self._row_axis]
        self._outer_shape = [1 if axis == self._row_axis else size for axis, size in enumerate(tile.shape)]
        self._line_length = CACHE_LINE // tile.memory.dtype.itemsize
        # A row need not start on a line, so it may end in one more.
        lines_per_row = ceil_div(self._row_length - 1, self._line_length) + 1
        self._segments_per_row = ceil_div(lines_per_row, _MAX_SEGMENT_LINES)
        self._lines_per_segment = ceil_div(lines_per_row, self._segments_per_row)
        self._segments = self._rows_inside(tile.room) * self._segments_per_row
        self._segments_per_round = (self._segments + (rounds - 1)) // rounds
        self._has_streams = None
        if tile.rows is not None and tile.shape[0] % _STREAMS == 0 and tile.shape[0] > _RUN_LENGTH:
            first, second = (tile.rows.read(Point.scalar(at)) for at in range(2))
            self._has_streams = ((second - first) * tile.memory.strides[0]).equals(self._row_length)

    def _rows_inside(self, room: list[Register]) -> Register:
        """How many rows there are up to the last that may be in the tensor. Those beyond would only miss the TLB."""
        rows = self._code.integer(math.prod(self._outer_shape))
        for axis, size in enumerate(self._outer_shape):
            if size > 1:
                rows = select(room[axis] < size, room[axis] * math.prod(self._outer_shape[axis + 1 :]), rows)
                break
        for distance in room:
            rows = select(distance > 0, rows, 0)
        return rows

    def emit_round(self, number: Number) -> None:
        count, total = self._segments_per_round, self._segments
        first = count * number
        with self._code.for_loop(first, select(first + count < total, first + count, total)) as segment:
            start = self._segment_start(segment.bitcast(U64))  # Unsigned division is cheaper.
            for line in range(self._lines_per_segment):
                pointer = advance(start, min(line * self._line_length, self._row_length - 1), self._memory.dtype)
                prefetch(pointer, level=2)

    def _segment_start(self, segment: Register) -> Register:
        indices: list[Number] = [
            segment // (self._segments_per_row * math.prod(self._outer_shape[axis + 1 :])) % size
            for axis, size in enumerate(self._outer_shape)
        ]
        column = segment % self._segments_per_row * (self._lines_per_segment * self._line_length)
        if self._segments_per_row > 1:
            # The last segment is moved back, so that it ends with the row.
            last = self._row_length - 1 - (self._lines_per_segment - 1) * self._line_length
            indices[self._row_axis] = select(column > last, last, column)
        else:
            indices[self._row_axis] = 0
        if self._has_streams is not None:
            in_turn = indices[0] % _STREAMS * (self._outer_shape[0] // _STREAMS) + indices[0] // _STREAMS
            indices[0] = select(self._has_streams, in_turn, indices[0])
        if self._rows is not None:
            indices[0] = self._rows.read(Point.scalar(indices[0]))
        return self._memory.starting_at(*indices).pointer
