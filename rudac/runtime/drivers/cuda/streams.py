"""Ordering and timing the work on streams. The thread's current context has to be theirs."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rudac.runtime.drivers.cuda import api

_NON_BLOCKING = 1
_TIMED, _UNTIMED = 0, 2


def new_stream() -> int:
    return api.create("cuStreamCreate", _NON_BLOCKING)


def wait_for(stream: int) -> None:
    api.call("cuStreamSynchronize", stream)


def is_capturing(stream: int) -> bool:
    status = ctypes.c_int()
    api.call("cuStreamIsCapturing", stream, ctypes.byref(status))
    return status.value != 0


@contextmanager
def _event(flags: int) -> Iterator[int]:
    """CUDA lets an event be destroyed before it has happened."""
    event = api.create("cuEventCreate", flags)
    try:
        yield event
    finally:
        api.call("cuEventDestroy_v2", event)


def order(earlier: int, later: int) -> None:
    """Make what comes next on one stream wait for what is now on another. The host does not wait."""
    with _event(_UNTIMED) as event:
        api.call("cuEventRecord", event, earlier)
        api.call("cuStreamWaitEvent", later, event, 0)


def nanoseconds_for(stream: int, enqueue: Callable[[], None]) -> int:
    """How long the card takes over some work. This waits for it."""
    milliseconds = ctypes.c_float()
    with _event(_TIMED) as start, _event(_TIMED) as end:
        api.call("cuEventRecord", start, stream)
        enqueue()
        api.call("cuEventRecord", end, stream)
        api.call("cuEventSynchronize", end)
        api.call("cuEventElapsedTime", ctypes.byref(milliseconds), start, end)
    return round(milliseconds.value * 1e6)
