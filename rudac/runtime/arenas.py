"""Bounds the memory that modules keep between calls. Each holds on to the arena of its temporaries."""

import threading
from typing import Protocol
from weakref import WeakKeyDictionary

from rudac.ir.signature import MAX_KEPT_BYTES
from rudac.runtime import process


class Context(Protocol):
    """A loaded module, as `drivers.vm` has it."""

    lock: threading.Lock
    has_arena: bool

    def trim_arena(self, limit: int) -> int: ...


class _KeptArenas:
    """Those in one device's memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        #: The bytes that each module keeps. The one that ran last comes last.
        self._sizes: WeakKeyDictionary[Context, int] = WeakKeyDictionary()

    def note(self, context: Context) -> None:
        size = context.trim_arena(MAX_KEPT_BYTES)
        with self._lock:
            self._sizes.pop(context, None)
            excess = size + sum(self._sizes.values()) - MAX_KEPT_BYTES
            for other in list(self._sizes) if excess > 0 else ():
                # A module that is running needs its arena, and is counted again when its call ends.
                if excess > 0 and other.lock.acquire(blocking=False):
                    try:
                        other.trim_arena(0)
                    finally:
                        other.lock.release()
                    excess -= self._sizes.pop(other)
            self._sizes[context] = size


def note_use(context: Context, device_name: str) -> None:
    """Count a module's arena after a call, under its lock. Those that were used longest ago are freed to make room."""
    if context.has_arena:
        process.current.open_once((_KeptArenas, device_name), _KeptArenas).note(context)
