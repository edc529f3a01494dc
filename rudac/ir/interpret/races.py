"""Finds accesses to one element, by different units, that no barrier or plane operation puts in order."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

_CONFLICTS = {"read": ("write", "atomic"), "write": ("write", "read", "atomic"), "atomic": ("write", "read")}
_RECORD = np.dtype([("cube", "i4"), ("lowest", "i2"), ("highest", "i2"), ("time", "i8")])


class Race(NamedTuple):
    """`unit` touched something that `other` of cube number `cube` had touched, in the way `kind`."""

    unit: int
    kind: str
    other: int
    cube: int


class RaceDetector:
    """For each element and kind of access, a record spans the units whose accesses may still be unordered."""

    def __init__(self, planes: int, plane_dim: int) -> None:
        self._plane_dim = plane_dim
        self._records: dict[tuple[Hashable, str], Any] = {}
        self._cube, self._now, self._cube_synced = 0, 1, 0
        self._plane_synced = np.zeros(planes, np.int64)

    def start_cube(self, number: int) -> None:
        self._cube = number

    def forget(self, buffer: Hashable) -> None:
        for kind in _CONFLICTS:
            self._records.pop((buffer, kind), None)

    def sync_cube(self) -> None:
        self._cube_synced = self._now = self._now + 1

    def sync_planes(self, which: Any) -> None:
        self._plane_synced[which] = self._now = self._now + 1

    def _is_before(self, records: Any, units: Any) -> Any:
        plane = units // self._plane_dim
        in_plane = (records["lowest"] // self._plane_dim == plane) & (records["highest"] // self._plane_dim == plane)
        synced = records["time"] < np.maximum(self._cube_synced, in_plane * self._plane_synced[plane])
        return (records["time"] == 0) | (synced & (records["cube"] == self._cube))

    def access(self, buffer: Hashable, size: int, kind: str, places: Any, units: Any) -> Race | None:
        """Note that each of `units` touches its element of `places`, and return a race if that makes one."""
        if (buffer, kind) not in self._records:
            self._records[buffer, kind] = np.zeros(size, _RECORD)
        records = self._records[buffer, kind]
        stale = self._is_before(records[places], units)
        # One unit that is not ordered after the old accesses keeps them on record.
        records[np.setdiff1d(places[stale], places[~stale])] = (self._cube, np.iinfo("i2").max, 0, self._now)
        ours = records["cube"][places] == self._cube
        np.minimum.at(records["lowest"], places[ours], units[ours])
        np.maximum.at(records["highest"], places[ours], units[ours])
        records["time"][places[ours]] = self._now
        for earlier in _CONFLICTS[kind]:
            if (buffer, earlier) in self._records:
                seen = self._records[buffer, earlier][places]
                others = np.where(seen["lowest"] == units, seen["highest"], seen["lowest"])
                clashes = ~self._is_before(seen, units) & ((others != units) | (seen["cube"] != self._cube))
                if clashes.any():
                    at = clashes.argmax()
                    return Race(int(units[at]), earlier, int(others[at]), int(seen["cube"][at]))
        return None
