"""Finds accesses to one element, by different units, that no barrier or plane operation puts in order."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from rudac.ir.arithmetic import Array
from rudac.ir.interpret.cube_races import CONFLICTS

#: The cube, the range of units and the time of the latest accesses to an element. The time is 0 if there was none.
_RECORD = np.dtype([("cube", "i4"), ("lowest", "i2"), ("highest", "i2"), ("time", "i8")])
#: The `lowest` of a record whose range of units is still empty.
_NO_UNIT = np.iinfo("i2").max


class UnitRace(NamedTuple):
    """`unit` reached an element on which unit `other` of cube number `cube` had made an access of that `kind`."""

    unit: int
    kind: str
    other: int
    cube: int


class UnitRaceDetector:
    """For each element and kind of access, a record spans the units whose accesses may still be unordered.

    Time advances at each barrier.
    """

    def __init__(self, planes: int, plane_dim: int) -> None:
        self._plane_dim = plane_dim
        self._records: dict[tuple[Hashable, str], Array] = {}
        self._cube = 0
        self._now = 1
        # The times of the cube's last barrier, and of each plane's.
        self._cube_synced = 0
        self._plane_synced = np.zeros(planes, np.int64)

    def start_cube(self, number: int) -> None:
        self._cube = number

    def forget(self, buffer: Hashable) -> None:
        for kind in CONFLICTS:
            self._records.pop((buffer, kind), None)

    def sync_cube(self) -> None:
        self._now += 1
        self._cube_synced = self._now

    def sync_planes(self, which: Array) -> None:
        self._now += 1
        self._plane_synced[which] = self._now

    def _is_before(self, records: Array, units: Array) -> Array:
        """Whether all that each record stands for is certain to happen before what its unit does now."""
        plane = units // self._plane_dim
        in_plane = (records["lowest"] // self._plane_dim == plane) & (records["highest"] // self._plane_dim == plane)
        last_barrier = np.maximum(self._cube_synced, np.where(in_plane, self._plane_synced[plane], 0))
        synced = records["time"] < last_barrier
        return (records["time"] == 0) | (synced & (records["cube"] == self._cube))

    def _record(self, records: Array, places: Array, units: Array) -> None:
        stale = self._is_before(records[places], units)
        # One unit that is not ordered after the old accesses keeps them on record.
        renewed = places if stale.all() else np.setdiff1d(places[stale], places[~stale])
        records[renewed] = (self._cube, _NO_UNIT, 0, self._now)
        ours = records["cube"][places] == self._cube
        np.minimum.at(records["lowest"], places[ours], units[ours])
        np.maximum.at(records["highest"], places[ours], units[ours])
        records["time"][places[ours]] = self._now

    def access(self, buffer: Hashable, size: int, kind: str, places: Array, units: Array) -> UnitRace | None:
        """Note that each of `units` reaches its element of `places`, and return a race if that makes one."""
        if (buffer, kind) not in self._records:
            self._records[buffer, kind] = np.zeros(size, _RECORD)
        self._record(self._records[buffer, kind], places, units)
        for earlier in CONFLICTS[kind]:
            if (buffer, earlier) in self._records:
                seen = self._records[buffer, earlier][places]
                others = np.where(seen["lowest"] == units, seen["highest"], seen["lowest"])
                clashes = ~self._is_before(seen, units) & ((others != units) | (seen["cube"] != self._cube))
                if clashes.any():
                    at = clashes.argmax()
                    return UnitRace(int(units[at]), earlier, int(others[at]), int(seen["cube"][at]))
        return None
