"""The threads that run a call on the CPU: how many there are, and which of IREE's schedulers has them."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from rudac.errors import DeviceError
from rudac.ir.signature import MAX_SCRATCH_BYTES
from rudac.runtime import process
from rudac.runtime.drivers import cgroups
from rudac.runtime.process import IreeObject

#: IREE's scheduler takes no more.
_MAX_WORKERS = 64
#: A kernel asks for a little more than its scratch memory, in order to align it, and IREE counts in pages.
_WORKER_MEMORY = MAX_SCRATCH_BYTES + 4096


def usable_cpus() -> int:
    """The CPUs that the process may run on, or as many as its quota of CPU time pays for."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cgroups.cpu_quota() or allowed)


def thread_count() -> int:
    """`RUDAC_THREADS`, or one for each CPU that the process may use."""
    setting = os.environ.get("RUDAC_THREADS")
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise DeviceError(f"RUDAC_THREADS must be a positive integer, not {setting!r}")
    return min(int(setting or usable_cpus()), _MAX_WORKERS)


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
            f"--task_worker_local_memory={_WORKER_MEMORY}",
        )
        return driver.create_default_device()


CALLING_THREAD = Scheduler("local-sync")
ALL_WORKERS = Scheduler("local-task")


class Team(Protocol):
    """Another library's pool of threads, with which our workers take turns on the cores."""

    threads: int

    def while_parked(self, call: Callable[[], None]) -> None:
        """Make a call while the team's threads sleep."""


class _Caller(threading.local):
    #: The team whose work this thread's launches are part of.
    team: Team | None = None


caller = _Caller()


def scheduler_beside(team_threads: int) -> Scheduler:
    """No more workers than a team has threads, unless `RUDAC_THREADS` says how many."""
    if team_threads >= thread_count() or os.environ.get("RUDAC_THREADS"):
        return ALL_WORKERS
    return CALLING_THREAD if team_threads == 1 else Scheduler("local-task", team_threads)
