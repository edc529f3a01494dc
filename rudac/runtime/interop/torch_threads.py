"""Sharing the cores with torch's team of OpenMP threads.

After each of torch's ops its threads spin for some milliseconds, in case another follows. Threads of ours would get
half of each core in that time. So a call is made inside a parallel region, in which torch's threads help it, or sleep.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache, partial

from rudac.runtime.drivers.workers import caller

#: Linux's flag for a process that has forked and not called `exec`, and its place in /proc/PID/stat after the name.
_FORKED_FLAG, _FLAGS_FIELD = 0x40, 6
#: Room for a `pthread_rwlock_t`, which starts as zeros.
_Lock = ctypes.c_int64 * 32


@cache
def _openmp(pid: int) -> ctypes.CDLL | None:
    """torch's own OpenMP and the C library, or None. In a forked child, GNU's would wait for threads that are gone."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            fields = stat.read().rpartition(")")[2].split()
        if int(fields[_FLAGS_FIELD]) & _FORKED_FLAG:
            return None
        library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    except OSError:
        return None
    return library if hasattr(library, "GOMP_parallel_start") and hasattr(library, "pthread_rwlock_rdlock") else None


@cache
def _entry_points(library: ctypes.CDLL) -> tuple[Callable[[int, int, int], None], Callable[[], None]]:
    """Unlike `GOMP_parallel`, the first returns while the other threads run the function. The second waits for them."""
    start = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_uint)(("GOMP_parallel_start", library))
    return start, ctypes.CFUNCTYPE(None)(("GOMP_parallel_end", library))


def can_lend() -> bool:
    return _openmp(os.getpid()) is not None


def lend(function: int, argument: int, call: Callable[[], None], release: Callable[[], object]) -> None:
    start, end = _entry_points(_openmp(os.getpid()))
    try:
        start(function, argument, 0)
        call()
    finally:
        try:
            release()
        finally:
            end()


def while_parked(call: Callable[[], None]) -> None:
    """Make a call while torch's threads wait for a lock."""
    library = _openmp(os.getpid())
    if library is None:
        call()
        return
    lock = _Lock()
    library.pthread_rwlock_wrlock(lock)
    wait = ctypes.c_int64.from_buffer(library.pthread_rwlock_rdlock).value
    lend(wait, ctypes.addressof(lock), call, partial(library.pthread_rwlock_unlock, lock))


class following_torch:
    """Inside it, this thread's calls on the CPU run on torch's threads, and use no more than torch does.

    It is the `workers.Pool` of those calls.
    """

    can_lend = staticmethod(can_lend)
    lend = staticmethod(lend)
    while_parked = staticmethod(while_parked)

    @property
    def threads(self) -> int:
        return sys.modules["torch"].get_num_threads()

    def __enter__(self) -> None:
        self._outer = caller.pool
        caller.pool = self

    def __exit__(self, *_: object) -> None:
        caller.pool = self._outer
