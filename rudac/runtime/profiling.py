"""`rd.profile`: the time of each launch, with the line of the user's that made it."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePath
from types import FrameType
from typing import NamedTuple

from rudac.errors import Location

#: The packages whose Python stands between the user's line and a launch.
_LIBRARIES = ("rudac", "torch")


class Launch(NamedTuple):
    """One run of a kernel."""

    name: str
    seconds: float
    file: str
    line: int


class Profile:
    """The launches so far, in the order in which they ran. As text, it is a table of their sums by kernel and line."""

    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._is_open = True

    def __str__(self) -> str:
        times: defaultdict[tuple[str, str, int], list[float]] = defaultdict(list)
        for name, seconds, file, line in self.launches:
            times[name, file, line].append(seconds)
        total = sum(launch.seconds for launch in self.launches)

        def row(seconds: float, count: int, name: str, place: str) -> tuple[str, ...]:
            return f"{1e3 * seconds:.3f}", f"{seconds / total if total else 0:.1%}", str(count), name, place

        rows: list[tuple[str, ...]] = [("ms", "share", "launches", "kernel", "line")]
        for (name, file, line), each in sorted(times.items(), key=lambda group: sum(group[1]), reverse=True):
            rows.append(row(sum(each), len(each), name, f"{PurePath(file).name}:{line}"))
        rows.append(row(total, len(self.launches), "total", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        aligned = (map("{:{}{}}".format, cells, ">>><<", widths) for cells in rows)
        return "\n".join("  ".join(cells).rstrip() for cells in aligned)


#: The profiles that this thread or task has opened. A task that began in one may outlive it.
active: ContextVar[tuple[Profile, ...]] = ContextVar("profiles", default=())


@contextmanager
def profile() -> Iterator[Profile]:
    """Time each launch of this thread, on any device. A program then waits for each before it starts the next."""
    opened = Profile()
    # Resetting to a token would go wrong if two were closed in the order in which they were opened.
    active.set((*active.get(), opened))
    try:
        yield opened
    finally:
        opened._is_open = False
        active.set(tuple(other for other in active.get() if other._is_open))


@contextmanager
def paused() -> Iterator[None]:
    """For launches that the user has not asked for."""
    token = active.set(())
    try:
        yield
    finally:
        active.reset(token)


def _is_in_library(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES


def _calling_line() -> tuple[str, int]:
    frame = sys._getframe()
    while _is_in_library(frame) and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def record(name: str, seconds: float, location: Location | None) -> None:
    """Add a launch to the open profiles. Without a location, its line is the one that called from Python."""
    file, line = (location.file, location.line) if location else _calling_line()
    for profile in active.get():
        if profile._is_open:
            profile.launches.append(Launch(name, seconds, file, line))
