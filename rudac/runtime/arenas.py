"""Bounds the memory that modules keep between calls. Each holds on to the arena of its temporaries."""

import threading
from itertools import count
from operator import attrgetter
from typing import Protocol
from weakref import WeakSet

from rudac.ir.signature import MAX_KEPT_BYTES
from rudac.runtime import process

#: Orders the uses of all modules.
clock = count()


class Context(Protocol):
    """A loaded module."""

    lock: threading.Lock
    has_arena: bool
    #: The bytes of its arena as they were last counted, and when that was.
    kept_bytes: int
    last_used: int

    def trim_arena(self, limit: int) -> int: ...


class _KeptArenas:
    """Those in one device's memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._contexts: WeakSet[Context] = WeakSet()
        #: Whether they do not fit, because some were in use when room was needed.
        self._is_over_limit = False

    def note(self, context: Context) -> None:
        before, context.kept_bytes = context.kept_bytes, context.trim_arena(MAX_KEPT_BYTES)
        context.last_used = next(clock)
        if context.kept_bytes > before or self._is_over_limit:
            self._make_room(context)

    def _make_room(self, context: Context) -> None:
        """Free the arenas of others, as far as this one needs."""
        with self._lock:
            self._contexts.add(context)
            excess = sum(other.kept_bytes for other in self._contexts) - MAX_KEPT_BYTES
            for other in sorted(self._contexts, key=attrgetter("last_used")) if excess > 0 else ():
                # A module that is running needs its arena, and is counted again when its call ends.
                if excess > 0 and other.lock.acquire(blocking=False):
                    try:
                        other.trim_arena(0)
                        excess -= other.kept_bytes
                        other.kept_bytes = 0
                    finally:
                        other.lock.release()
            self._is_over_limit = excess > 0


def note_use(context: Context, device_name: str) -> None:
    """Count a module's arena after a call, under its lock. Those that were used longest ago are freed to make room."""
    if context.has_arena:
        process.current.open_once((_KeptArenas, device_name), _KeptArenas).note(context)
