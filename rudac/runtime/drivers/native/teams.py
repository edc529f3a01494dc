"""The threads that help a caller with its launches on Linux: the process's own, or those of another library."""

import ctypes
import mmap
import threading
import time
from collections.abc import Callable
from functools import cache, partial

from rudac.runtime import process
from rudac.runtime.drivers import native
from rudac.runtime.drivers.native.loading import c_address, native_code
from rudac.runtime.drivers.workers import WORKER_BYTES, Pool, thread_count

_STATE_BYTES = (ctypes.sizeof(native.TeamState) // mmap.PAGESIZE + 1) * mmap.PAGESIZE
#: Callers on several cores would otherwise move the helpers at each call.
_MOVE_AT_MOST_EVERY_SECONDS = 2e-3
#: The C library's `cpu_set_t`.
_CpuSet = ctypes.c_uint8 * 128


def _reserve(size: int) -> mmap.mmap:
    """Its pages take no memory until a kernel touches them."""
    try:
        return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"there is no room for {size} bytes of scratch memory") from error


class _Scratch(threading.local):
    """Each calling thread has its own."""

    address = 0

    def reserve(self) -> int:
        self._memory = ctypes.c_char.from_buffer(_reserve(WORKER_BYTES))
        self.address = ctypes.addressof(self._memory)
        return self.address


scratch = _Scratch()


class _Team:
    def __init__(self, workers: int) -> None:
        """One of the workers is the caller."""
        helpers = workers - 1
        self.state = native.TeamState.from_buffer(_reserve(_STATE_BYTES + helpers * WORKER_BYTES))
        self.address = ctypes.addressof(self.state)
        self.state.syscall = c_address("syscall")
        self.state.clock_gettime = c_address("clock_gettime")
        self.state.scratch = self.address + _STATE_BYTES
        self.state.helpers = helpers


class _OwnTeam(_Team):
    """Its threads never end."""

    def __init__(self, workers: int | None) -> None:
        super().__init__(workers or thread_count())
        self._libc = ctypes.PyDLL(None)
        self._threads: list[ctypes.c_void_p] = []
        self._avoided_cpu = -1
        self._moved_at = 0.0
        serve = ctypes.c_void_p(native_code().functions.serve)
        for _ in range(self.state.helpers):
            thread = ctypes.c_void_p()
            if self._libc.pthread_create(ctypes.byref(thread), None, serve, ctypes.c_void_p(self.address)):
                # The process may have no more threads. Launches do not depend on any.
                self.state.helpers = len(self._threads)
                break
            self._libc.pthread_setname_np(thread, b"rudac-worker")
            self._threads.append(thread)

    def avoid_callers_cpu(self) -> None:
        """In a virtual machine, Linux often wakes a thread on its waker's core, while others stay idle."""
        libc = self._libc
        cpu = libc.sched_getcpu()
        if cpu == self._avoided_cpu or time.monotonic() < self._moved_at + _MOVE_AT_MOST_EVERY_SECONDS:
            return
        self._avoided_cpu, self._moved_at = cpu, time.monotonic()
        allowed = _CpuSet()
        size = ctypes.c_size_t(len(allowed))
        if cpu >= 0 and libc.sched_getaffinity(0, size, allowed) == 0:
            allowed[cpu // 8] &= ~(1 << cpu % 8)
            for thread in self._threads if any(allowed) else ():
                libc.pthread_setaffinity_np(thread, size, allowed)


@cache
def _open_team(owner: process.Process, workers: int | None) -> _OwnTeam:
    return owner.open_once((_OwnTeam, workers), partial(_OwnTeam, workers))


def own_team(workers: int | None) -> int:
    """The address of a team that the whole process shares. By default it has `thread_count()` workers."""
    team = _open_team(process.current, workers)
    team.avoid_callers_cpu()
    return team.address


class _Borrowed(threading.local):
    #: A pool's threads are the calling thread's own, so each of those has a team for them.
    team: _Team | None = None


_borrowed = _Borrowed()


def with_borrowed_team(pool: Pool, workers: int, call: Callable[[int], None]) -> None:
    """Make a call with the address of a team of the pool's threads. They may be spinning already."""
    team = _borrowed.team
    if team is None or team.state.helpers != workers - 1:
        team = _borrowed.team = _Team(workers)
    team.state.arrived = team.state.is_dismissed = 0
    code, address = native_code(), team.address
    pool.lend(code.functions.serve, address, partial(call, address), partial(code.dismiss, address))
