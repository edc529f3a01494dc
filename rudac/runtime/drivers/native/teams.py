"""The threads that help a caller with its launches on Linux: the process's own, or those of another library."""

import ctypes
import mmap
import threading
from collections.abc import Callable
from functools import partial

from rudac.runtime import process
from rudac.runtime.drivers import native
from rudac.runtime.drivers.native.loading import native_code
from rudac.runtime.drivers.workers import Pool, thread_count


def _address(function: object) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value  # type: ignore[arg-type]


class _Team:
    def __init__(self, workers: int) -> None:
        """One of the workers is the caller."""
        libc = ctypes.CDLL(None)
        helpers = workers - 1
        try:
            # Its pages take no memory until a kernel touches them.
            self._memory = mmap.mmap(-1, mmap.PAGESIZE + helpers * native.WORKER_BYTES, mmap.MAP_PRIVATE)
        except OSError as error:
            raise MemoryError(f"there is no room for {helpers} threads' scratch memory") from error
        self.state = native.TeamState.from_buffer(self._memory)
        self.address = ctypes.addressof(self.state)
        self.state.syscall = _address(libc.syscall)
        self.state.clock_gettime = _address(libc.clock_gettime)
        self.state.scratch = self.address + mmap.PAGESIZE
        self.state.helpers = helpers


def _start_team(workers: int | None) -> _Team:
    team = _Team(workers or thread_count())
    libc = ctypes.CDLL(None)
    serve, thread = ctypes.c_void_p(native_code().functions.serve), ctypes.c_void_p()
    for started in range(team.state.helpers):
        if libc.pthread_create(ctypes.byref(thread), None, serve, ctypes.c_void_p(team.address)):
            # The process may have no more threads. Launches do not depend on any.
            team.state.helpers = started
            break
        libc.pthread_setname_np(thread, b"rudac-worker")
    return team


def own_team(workers: int | None) -> int:
    """The address of a team that the whole process shares. By default it has `thread_count()` workers.

    Its threads start at the first use, and never end.
    """
    return process.current.open_once((_Team, workers), partial(_start_team, workers)).address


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
