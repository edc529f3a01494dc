"""What no other thread may be in the middle of, when a process forks or ends."""

import atexit
import os
import threading
import time
from typing import Any
from weakref import WeakSet


class Section:
    """Any number of threads can be inside, each holding a lock of its own. Taking all the locks shuts them out."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self.forget_threads()

    def forget_threads(self) -> None:
        self._own, self._joining = threading.local(), threading.RLock()
        self._locks: WeakSet[Any] = WeakSet()
        self._taken: list[Any] = []

    def entered(self) -> Any:
        try:
            return self._own.lock
        except AttributeError:
            with self._joining:
                self._own.lock = threading.RLock()
                self._locks.add(self._own.lock)
            return self._own.lock

    def shut(self) -> None:
        """Wait for the other threads to leave, but not for ever: a kernel may never end."""
        end = time.monotonic() + self._patience
        self._joining.acquire()
        self._taken.append(self._joining)
        self._taken += (lock for lock in [*self._locks] if lock.acquire(timeout=max(end - time.monotonic(), 0)))

    def reopen(self) -> None:
        taken, self._taken = self._taken, []
        for lock in reversed(taken):
            lock.release()


#: A child forked now would inherit locks that nothing releases, and the compiler's input, which would then never end.
compiling = Section(patience=60)
#: A daemon thread that comes back from IREE while Python shuts down aborts the process.
running = Section(patience=2)


class _AfterExitFunctions:
    """`atexit` drops this once every function has run. Until then, one of them may be waiting for a thread's launch."""

    def __del__(self) -> None:
        if not threading.main_thread().is_alive():
            running.shut()


atexit.register(id, _AfterExitFunctions())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=compiling.shut, after_in_parent=compiling.reopen, after_in_child=compiling.reopen)
    os.register_at_fork(after_in_child=running.forget_threads)
