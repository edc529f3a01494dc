"""Prefetching a tile a little at a time, from inside a product's inner loop, where waiting for memory costs nothing."""

import math
from typing import NamedTuple

from rudac.lower.cpu.memory import Window, advance
from rudac.lower.mlir import Register
from rudac.lower.targets import CACHE_LINE

#: More prefetches than this in each trip would slow the loop more than they save.
_MAX_STREAMS = 4


class Upcoming(NamedTuple):
    """A tile that is about to be loaded."""

    window: Window
    shape: tuple[int, ...]


class Sweep:
    """One block's share of a tile: a few pieces of rows, along which each trip of its inner loop moves by `pace`."""

    def __init__(self, tile: Upcoming, block: int | Register, blocks: int, trips: int) -> None:
        window, self._dtype = tile.window, tile.window.dtype
        unit = max(axis for axis, stride in enumerate(window.strides) if stride == 1)
        outer = [1 if axis == unit else size for axis, size in enumerate(tile.shape)]
        # A row need not start on a line, so it may end in one more.
        line = CACHE_LINE // self._dtype.itemsize
        length = tile.shape[unit] + line
        parts = -(-length // (trips * line))
        pieces, self._pace = math.prod(outer) * parts, -(-length // (parts * trips))
        each, self._starts = -(-pieces // blocks), []
        for share in range(min(each, _MAX_STREAMS)):
            piece = (block * each + share) % pieces
            indices = [piece // (parts * math.prod(outer[axis + 1 :])) % size for axis, size in enumerate(outer)]
            indices[unit] = piece % parts * (self._pace * trips)
            self._starts.append(window.moved(tuple(indices)).pointer)

    def step(self, trip: int | Register) -> None:
        """Ask for lines in the second-level cache. An address that holds nothing is no fault."""
        for start in self._starts:
            pointer, hints = (
                advance(start, trip * self._pace, self._dtype),
                "rw = 0 : i32, hint = 2 : i32, cache = 1 : i32",
            )
            start.code.emit(f'"llvm.intr.prefetch"({pointer}) <{{{hints}}}> : (!llvm.ptr) -> ()')
