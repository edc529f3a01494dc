"""The little native code that calls on the CPU need: a team of threads, and a quick way to fill a list of arguments.

It is one module of IREE's for each architecture, so installing needs no C compiler and loading none of IREE's. Its
source is in `tools/native`, and `python -m tools.native` builds it. This file has what both sides must agree on.
"""

import ctypes
import sys
from enum import IntEnum
from pathlib import Path

from rudac.runtime.drivers.workers import MAX_WORKERS
from rudac.targets.cpus import CACHE_LINE

#: So many launches can have a team's help at one time. Any more run on their own threads alone.
JOBS = 8

_Address = ctypes.c_int64


def runs_host_code() -> bool:
    """Whether a module's native host code can run here. It needs a team, which needs Linux's system calls."""
    return sys.platform == "linux"


def path(architecture: str) -> Path:
    return Path(__file__).with_name(f"{architecture}.vmfb")


class Functions(ctypes.Structure):
    """What the module's function `locate` fills in."""

    _fields_ = (("fork", _Address), ("serve", _Address), ("dismiss", _Address))


class Job(ctypes.Structure):
    """A launch that helpers may join. After its first cache line, each worker's queue of cubes has one."""

    _fields_ = (
        ("state", ctypes.c_int32),
        ("sleepers", ctypes.c_int32),
        ("body", _Address),
        ("frame", _Address),
        ("workers", ctypes.c_int64),
        ("padding", ctypes.c_byte * 32),
        ("counters", ctypes.c_byte * (CACHE_LINE * MAX_WORKERS)),
    )


class TeamState(ctypes.Structure):
    """What a team's threads share. What they write often has a cache line of its own."""

    _fields_ = (
        # The C library's functions of these names.
        ("syscall", _Address),
        ("clock_gettime", _Address),
        ("scratch", _Address),
        ("helpers", ctypes.c_int64),
        ("arrived", ctypes.c_int32),
        ("is_dismissed", ctypes.c_int32),
        ("padding", ctypes.c_byte * 24),
        # It counts the jobs that have been opened.
        ("epoch", ctypes.c_int32),
        ("sleepers", ctypes.c_int32),
        ("more_padding", ctypes.c_byte * 56),
        ("jobs", Job * JOBS),
    )


class Seat(ctypes.Structure):
    """What a module's native host code is given the address of. It calls `fork`, and the rest is for that to read."""

    #: With no team, a launch runs on the calling thread alone. The scratch memory is that thread's.
    _fields_ = (("fork", _Address), ("team", _Address), ("scratch", _Address))


class Item(IntEnum):
    """What the module's function `assign` reads for one item of a list: one word, or a buffer's three."""

    INTEGER = 0
    FLOAT = 1
    #: An address, the distance from there to the buffer's start, and its size.
    BUFFER = 2
