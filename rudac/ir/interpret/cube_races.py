"""Finds an element that one cube of a tile kernel writes and another touches. Nothing orders the cubes of a launch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rudac.ir.arithmetic import Array
from rudac.ir.core import Value


class CubeRace(NamedTuple):
    """Cube number `other` had made an access of that `kind` to the element at `places[at]`."""

    at: int
    kind: str
    other: int


class CubeRaceDetector:
    """For each element it keeps the cube that wrote it, and the first that read it.

    Cubes run one after another, and each gets a higher stamp than all before it, in any launch. So the records of
    earlier launches need no clearing, and an access costs what it touches, however large the tensor is.
    """

    def __init__(self) -> None:
        self._pool: dict[Value, Array] = {}
        #: By the `id` of each watched buffer, a row of its writers' stamps and a row of its readers'.
        self._records: dict[int, Array] = {}
        # The stamps of the launch's first cube, and of the one that is running.
        self._first = 1
        self._stamp = 1

    def start_launch(self, written: Mapping[Value, Array]) -> None:
        """Watch these buffers. Each one's key names it from one launch to the next, so that its records are reused."""
        self._first = self._stamp + 1
        self._records = {}
        for key, buffer in written.items():
            if key not in self._pool or self._pool[key].shape[1] < len(buffer):
                self._pool[key] = np.zeros((2, len(buffer)), np.uint32)
            self._records[id(buffer)] = self._pool[key]

    def start_cube(self) -> None:
        self._stamp += 1

    def watches(self, buffer: Array) -> bool:
        return id(buffer) in self._records

    def access(self, buffer: Array, kind: str, places: Array) -> CubeRace | None:
        """Note that this cube reads or writes the buffer at `places`, and return a race if that makes one."""
        writers, readers = self._records[id(buffer)]
        conflicts = {"write": writers, "read": readers} if kind == "write" else {"write": writers}
        for earlier, records in conflicts.items():
            stamps = records[places]
            clashes = (stamps >= self._first) & (stamps != self._stamp)
            if clashes.any():
                at = int(clashes.argmax())
                return CubeRace(at, earlier, int(stamps[at]) - self._first)
        if kind == "write":
            writers[places] = self._stamp
        else:
            unread = places[readers[places] < self._first]
            readers[unread] = self._stamp
        return None
