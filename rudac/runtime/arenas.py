"""Bounds the memory that modules keep between calls. Each holds on to the arena of its temporaries."""

import threading
from itertools import count
from operator import attrgetter
from typing import Protocol
from weakref import WeakSet

from rudac.ir.signature import MAX_KEPT_BYTES
from rudac.runtime import process

_clock = count()
#: The devices whose arenas do not fit, because they were in use when room was needed.
_over_limit: set[str] = set()


class Context(Protocol):
    """A loaded module, as `drivers.vm` has it."""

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

    def make_room(self, context: Context, device_name: str) -> None:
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
            if excess > 0:
                _over_limit.add(device_name)
            else:
                _over_limit.discard(device_name)


def note_use(context: Context, device_name: str) -> None:
    """Count a module's arena after a call, under its lock. Those that were used longest ago are freed to make room."""
    if context.has_arena:
        before, context.kept_bytes = context.kept_bytes, context.trim_arena(MAX_KEPT_BYTES)
        context.last_used = next(_clock)
        if context.kept_bytes > before or device_name in _over_limit:
            kept = process.current.open_once((_KeptArenas, device_name), _KeptArenas)
            kept.make_room(context, device_name)
