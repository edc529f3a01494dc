"""Prefetching a tile a little at a time, in the pauses of a product, where waiting for memory costs nothing."""

import math
from typing import NamedTuple

from rudac.ir.dtypes import U64
from rudac.lower.cpu.memory import Window, advance
from rudac.lower.mlir.text import Register, select
from rudac.targets.cpus import CACHE_LINE

#: A piece of a row has at most this many lines.
_PIECE = 5
#: Read into the second-level cache.
_HINTS = "rw = 0 : i32, hint = 2 : i32, cache = 1 : i32"


class Upcoming(NamedTuple):
    """A tile that is about to be loaded."""

    window: Window
    shape: tuple[int, ...]


class Sweep:
    """A tile in pieces, in the order of its rows, shared out among so many pauses."""

    def __init__(self, tile: Upcoming, pauses: int | Register) -> None:
        self._window = tile.window
        self._unit = max(axis for axis, stride in enumerate(tile.window.strides) if stride == 1)
        self._outer = [1 if axis == self._unit else size for axis, size in enumerate(tile.shape)]
        self._line = CACHE_LINE // tile.window.dtype.itemsize
        # A row need not start on a line, so it may end in one more.
        lines = -(-(tile.shape[self._unit] - 1) // self._line) + 1
        self._parts = -(-lines // _PIECE)
        self._lines, self._pieces = -(-lines // self._parts), math.prod(self._outer) * self._parts
        self._length = tile.shape[self._unit]
        self._each = tile.window.pointer.code.integer(pauses + (self._pieces - 1)) // pauses

    def pause(self, number: int | Register) -> None:
        """An address that holds nothing is no fault."""
        code, outer = self._window.pointer.code, self._outer
        first = self._each * number
        with code.loop(first, select(first + self._each < self._pieces, first + self._each, self._pieces)) as index:
            piece = index.bitcast(U64)  # Unsigned division is cheaper.
            indices = [piece // (self._parts * math.prod(outer[at + 1 :])) % size for at, size in enumerate(outer)]
            along = piece % self._parts * (self._lines * self._line)
            # The last piece is moved back, so that it ends with the row.
            last = self._length - 1 - (self._lines - 1) * self._line
            indices[self._unit] = select(along > last, last, along) if self._parts > 1 else 0
            start = self._window.moved(tuple(indices)).pointer
            for line in range(self._lines):
                pointer = advance(start, min(line * self._line, self._length - 1), self._window.dtype)
                code.emit(f'"llvm.intr.prefetch"({pointer}) <{{{_HINTS}}}> : (!llvm.ptr) -> ()')
