"""A line on the terminal that says what is being compiled, once that has taken a few seconds."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from time import monotonic

#: Work that takes less than so many seconds shows nothing.
DELAY = 2.0
#: The seconds between two updates of the line.
INTERVAL = 0.25
_ERASE = "\r\x1b[K"
#: For a terminal that does not tell its width.
_COLUMNS = 80


@dataclass
class _Task:
    """One thread's work."""

    #: The descriptor of the terminal.
    terminal: int
    #: From the outermost to the innermost.
    stages: list[str]
    start: float = field(default_factory=monotonic)
    ended: threading.Event = field(default_factory=threading.Event)


class _Line:
    """Threads share the line. It shows the task that began first."""

    def __init__(self) -> None:
        self.forget_threads()

    def forget_threads(self) -> None:
        self._lock = threading.RLock()
        #: By thread, in the order in which they began.
        self.tasks: dict[int, _Task] = {}
        self._is_drawn = False

    def begin(self, thread: int, task: _Task) -> None:
        with self._lock:
            self.tasks[thread] = task
        # No thread can start while Python exits, and the work matters more than the line.
        with suppress(RuntimeError):
            threading.Thread(target=self._keep_drawing, args=[task], name="rudac progress", daemon=True).start()

    def end(self, thread: int) -> None:
        with self._lock:
            if task := self.tasks.pop(thread, None):
                task.ended.set()
                if self._is_drawn:
                    self._write(task.terminal, "")

    def end_all(self) -> None:
        for thread in list(self.tasks):
            self.end(thread)

    def _keep_drawing(self, task: _Task) -> None:
        wait = DELAY
        while not task.ended.wait(wait):
            wait = INTERVAL
            with self._lock:
                if task is next(iter(self.tasks.values()), None):
                    others = f" (and {len(self.tasks) - 1} more)" if len(self.tasks) > 1 else ""
                    seconds = int(monotonic() - task.start)
                    self._write(task.terminal, f"rudac: {seconds} s, {', '.join(task.stages)}{others}")

    def _write(self, terminal: int, text: str) -> None:
        """It goes past `sys.stderr`, whose lock a fork or the end of the process could find held."""
        self._is_drawn = bool(text)
        # The terminal may have gone.
        with suppress(OSError):
            # A line that wraps cannot be erased. Escapes make each character one column wide.
            columns = os.get_terminal_size(terminal).columns or _COLUMNS
            os.write(terminal, _ERASE.encode() + text.encode("unicode_escape")[: columns - 1])


def _terminal() -> int | None:
    """`sys.stderr` may be None, closed, or an object with no descriptor."""
    try:
        return sys.stderr.fileno() if sys.stderr.isatty() else None
    except (AttributeError, OSError, ValueError):
        return None


@contextmanager
def showing(stage: str) -> Iterator[None]:
    """Name what this thread is doing. Stages nest, and the time counts from the start of the outermost."""
    thread = threading.get_ident()
    if task := _line.tasks.get(thread):
        task.stages.append(stage)
        try:
            yield
        finally:
            task.stages.pop()
    elif (terminal := _terminal()) is not None:
        try:
            _line.begin(thread, _Task(terminal, [stage]))
            yield
        finally:
            _line.end(thread)
    else:
        yield


_line = _Line()
# A daemon thread may still be compiling then.
atexit.register(_line.end_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_line.forget_threads)
