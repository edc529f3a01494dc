"""Sharing the cores with torch's team of OpenMP threads.

After each of torch's ops its threads spin for some milliseconds, in case another follows. A call on our workers in that
time gets half of each core. So such a call is made inside a parallel region in which torch's threads wait for a lock.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from functools import cache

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


def while_parked(call: Callable[[], None]) -> None:
    """Make a call while torch's threads sleep."""
    library = _openmp(os.getpid())
    if library is None:
        call()
        return
    lock = _Lock()
    library.pthread_rwlock_wrlock(lock)
    try:
        # Unlike `GOMP_parallel`, this returns while the other threads run the function.
        library.GOMP_parallel_start(library.pthread_rwlock_rdlock, lock, 0)
        call()
    finally:
        library.pthread_rwlock_unlock(lock)
        library.GOMP_parallel_end()


class following_torch:
    """Inside it, this thread's calls on the CPU take turns with torch's threads, and use no more than torch does.

    It is the `workers.Team` of those calls.
    """

    while_parked = staticmethod(while_parked)

    def __enter__(self) -> None:
        self.threads: int = sys.modules["torch"].get_num_threads()
        self._outer = caller.team
        caller.team = self

    def __exit__(self, *_: object) -> None:
        caller.team = self._outer
