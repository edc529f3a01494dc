"""Critical sections that a fork, or the end of the process, waits for the other threads to leave."""

import atexit
import os
import threading
import time
from threading import RLock
from weakref import WeakSet


class Section:
    """Any number of threads can be inside, each holding a lock of its own. Taking all the locks shuts them out."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.forget_threads()

    def forget_threads(self) -> None:
        self._thread = threading.local()
        #: Held to add a thread's lock, so that no new thread gets in while the section is shut.
        self._joining = RLock()
        self._locks: WeakSet[RLock] = WeakSet()
        self._taken: list[RLock] = []

    def entered(self) -> RLock:
        """This thread's lock, for a `with` statement."""
        try:
            return self._thread.lock
        except AttributeError:
            with self._joining:
                self._thread.lock = RLock()
                self._locks.add(self._thread.lock)
            return self._thread.lock

    def shut(self) -> None:
        """Wait for the other threads to leave, but not for ever: a kernel may never end."""
        deadline = time.monotonic() + self._timeout
        self._joining.acquire()
        self._taken.append(self._joining)
        for lock in list(self._locks):
            if lock.acquire(timeout=max(deadline - time.monotonic(), 0)):
                self._taken.append(lock)

    def reopen(self) -> None:
        taken, self._taken = self._taken, []
        for lock in reversed(taken):
            lock.release()


#: A child forked now would inherit locks that nothing releases, and the compiler's input, which would then never end.
compiling = Section(timeout=60)
#: A daemon thread that comes back from IREE while Python shuts down aborts the process.
running = Section(timeout=2)


class _AfterExitFunctions:
    """`atexit` drops this once every function has run. Until then, one of them may be waiting for a thread's launch."""

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():
            running.shut()


atexit.register(id, _AfterExitFunctions())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=compiling.shut, after_in_parent=compiling.reopen, after_in_child=compiling.reopen)
    os.register_at_fork(after_in_child=running.forget_threads)
