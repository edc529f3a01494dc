"""Finds an element that one cube of a tile kernel writes and another touches. Nothing orders the cubes of a launch."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np


class CubeRace(NamedTuple):
    """The cube of number `other` had touched the access's element number `at`, in the way `kind`."""

    at: int
    kind: str
    other: int


class CubeRaceDetector:
    """For each element it keeps the cube that wrote it, and the first that read it.

    Cubes run one after another, and each gets a higher stamp than all before it, in any launch. So the records of
    earlier launches need no clearing, and an access costs what it touches, however large the tensor is.
    """

    def __init__(self) -> None:
        self._pool: dict[Hashable, Any] = {}
        self._records: dict[int, Any] = {}
        self._first = self._stamp = 1

    def start_launch(self, written: dict[Hashable, Any]) -> None:
        """Watch these buffers. Each one's key names it from one launch to the next, so that its records are reused."""
        self._first, self._records = self._stamp + 1, {}
        for key, buffer in written.items():
            if key not in self._pool or self._pool[key].shape[1] < len(buffer):
                self._pool[key] = np.zeros((2, len(buffer)), np.uint32)
            self._records[id(buffer)] = self._pool[key]

    def start_cube(self) -> None:
        self._stamp += 1

    def watches(self, buffer: Any) -> bool:
        return id(buffer) in self._records

    def access(self, buffer: Any, kind: str, places: Any) -> CubeRace | None:
        """Note that this cube reads or writes the buffer at `places`, and return a race if that makes one."""
        writers, readers = self._records[id(buffer)]
        for earlier, records in [("write", writers), ("read", readers)] if kind == "write" else [("write", writers)]:
            stamps = records[places]
            if (clashes := (stamps >= self._first) & (stamps != self._stamp)).any():
                return CubeRace(at := int(clashes.argmax()), earlier, int(stamps[at]) - self._first)
        if kind == "write":
            writers[places] = self._stamp
        else:
            readers[places[readers[places] < self._first]] = self._stamp
        return None
