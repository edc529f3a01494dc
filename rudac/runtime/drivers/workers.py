"""The threads that run a call on the CPU: how many there are, and whose they are."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

from rudac.errors import DeviceError
from rudac.ir.signature import MAX_SCRATCH_BYTES
from rudac.runtime import process
from rudac.runtime.drivers import cgroups
from rudac.runtime.process import IreeObject

#: IREE's scheduler takes no more.
MAX_WORKERS = 64
#: The scratch memory of each. A kernel asks for a little more than it uses, to align it, and IREE counts in pages.
WORKER_BYTES = MAX_SCRATCH_BYTES + 4096


def usable_cpus() -> int:
    """The CPUs that the process may run on, or as many as its quota of CPU time pays for."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cgroups.cpu_quota() or allowed)


def thread_count() -> int:
    """`RUDAC_THREADS`, or one for each CPU that the process may use."""
    setting = os.environ.get("RUDAC_THREADS")
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise DeviceError(f"RUDAC_THREADS must be a positive integer, not {setting!r}")
    return min(int(setting or usable_cpus()), MAX_WORKERS)


class Scheduler(NamedTuple):
    """One of IREE's CPU drivers, and its number of workers if that is not `thread_count()`."""

    driver: str
    workers: int | None = None

    def hal_device(self) -> IreeObject:
        return process.current.open_once(self, self._create_device)

    def _create_device(self) -> IreeObject:
        driver = process.current.hal_driver(
            self.driver,
            f"--task_topology_group_count={self.workers or thread_count()}",
            f"--task_worker_local_memory={WORKER_BYTES}",
        )
        return driver.create_default_device()


CALLING_THREAD = Scheduler("local-sync")


class Pool(Protocol):
    """Another library's threads, which spin between its own operations. Ours would have to compete with them."""

    @property
    def threads(self) -> int: ...

    def can_lend(self) -> bool: ...

    def lend(self, function: int, argument: int, call: Callable[[], None], release: Callable[[], object]) -> None:
        """Make a call while the other threads run the C function at an address. `release` makes that return."""

    def while_parked(self, call: Callable[[], None]) -> None:
        """Make a call while the other threads sleep."""


class _Caller(threading.local):
    #: The pool whose work this thread's launches are part of.
    pool: Pool | None = None


caller = _Caller()


@cache
def _default_count(_: process.Process) -> int:
    """0 if `RUDAC_THREADS` has set it."""
    return 0 if os.environ.get("RUDAC_THREADS") else thread_count()


def count_beside(pool_threads: int) -> int | None:
    """No more workers than a pool has threads. It is None if `RUDAC_THREADS` says how many."""
    return min(pool_threads, _default_count(process.current)) or None
