"""Sharing the cores with torch's team of OpenMP threads.

After each of torch's ops its threads spin for some milliseconds, in case another follows. A call on our workers in that
time gets half of each core. So such a call is made inside a parallel region in which torch's threads wait for a lock.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from rudac.runtime.devices import thread_count

#: The kernel's flag for a process that has forked and not called `exec`.
_FORKED = 0x40
#: Room for a `pthread_rwlock_t`, which starts as zeros.
_Lock = ctypes.c_int64 * 32


class _Caller(threading.local):
    threads: int | None = None


caller = _Caller()


class following_torch:
    """Inside it, this thread's calls on the CPU take turns with torch's threads, and use no more than torch does."""

    def __enter__(self) -> None:
        self._outer, caller.threads = caller.threads, sys.modules["torch"].get_num_threads()

    def __exit__(self, *_: object) -> None:
        caller.threads = self._outer


def driver_beside(torch_threads: int) -> str:
    """IREE's driver with no more workers than torch has threads, unless `RUDAC_THREADS` says how many."""
    if torch_threads >= thread_count() or os.environ.get("RUDAC_THREADS"):
        return "local-task"
    return "local-sync" if torch_threads == 1 else f"local-task:{torch_threads}"


@cache
def _openmp(pid: int) -> Any:
    """torch's own OpenMP and the C library, or None. In a forked child, GNU's would wait for threads that are gone."""
    try:
        with open(f"/proc/{pid}/stat") as stat:
            if int(stat.read().rpartition(")")[2].split()[6]) & _FORKED:
                return None
        library = ctypes.CDLL(sys.modules["torch"]._C.__file__)
    except OSError:
        return None
    return library if hasattr(library, "GOMP_parallel_start") and hasattr(library, "pthread_rwlock_rdlock") else None


def while_parked(call: Callable[..., None], *arguments: Any) -> None:
    if (library := _openmp(os.getpid())) is None:
        return call(*arguments)
    lock = _Lock()
    library.pthread_rwlock_wrlock(lock)
    try:
        # Unlike `GOMP_parallel`, this returns while the other threads run the function.
        library.GOMP_parallel_start(library.pthread_rwlock_rdlock, lock, 0)
        call(*arguments)
    finally:
        library.pthread_rwlock_unlock(lock)
        library.GOMP_parallel_end()
