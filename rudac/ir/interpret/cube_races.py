"""Finds an element that one cube of a tile kernel writes and another touches. Nothing orders the cubes of a launch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rudac.ir.arithmetic import Array
from rudac.ir.core import Value

#: For each kind of access, how a message says it, and the kinds that it races with.
VERBS = {"write": "writes", "read": "reads", "atomic": "atomically updates"}
CONFLICTS = {"read": ("write", "atomic"), "write": ("write", "read", "atomic"), "atomic": ("write", "read")}


class CubeRace(NamedTuple):
    """Cube number `other` had made an access of that `kind` to the element at `places[at]`."""

    at: int
    kind: str
    other: int


class CubeRaceDetector:
    """For each element it keeps the first cube that made each kind of access to it.

    Cubes run one after another, and each gets a higher stamp than all before it, in any launch. So the records of
    earlier launches need no clearing, and an access costs what it touches, however large the tensor is.
    """

    def __init__(self) -> None:
        self._pool: dict[Value, Array] = {}
        #: By the `id` of each watched buffer, a row of stamps for each kind of access.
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
                self._pool[key] = np.zeros((len(VERBS), len(buffer)), np.uint32)
            self._records[id(buffer)] = self._pool[key]

    def start_cube(self) -> None:
        self._stamp += 1

    def watches(self, buffer: Array) -> bool:
        return id(buffer) in self._records

    def access(self, buffer: Array, kind: str, places: Array) -> CubeRace | None:
        """Note that this cube reaches the buffer at `places`, and return a race if that makes one."""
        records = dict(zip(VERBS, self._records[id(buffer)], strict=True))
        for earlier in CONFLICTS[kind]:
            stamps = records[earlier][places]
            clashes = (stamps >= self._first) & (stamps != self._stamp)
            if clashes.any():
                at = int(clashes.argmax())
                return CubeRace(at, earlier, int(stamps[at]) - self._first)
        untouched = places[records[kind][places] < self._first]
        records[kind][untouched] = self._stamp
        return None
