"""What a test does with the stand-in: reads its log, and makes streams and graphs as another library would."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

#: The calls that take memory from the driver or from one of its pools, and those that make the host wait.
ALLOCATIONS = ("cuMemAlloc", "cuMemHostAlloc", "cuMemFree")
WAITS = ("cuCtxSynchronize", "cuStreamSynchronize", "cuEventSynchronize", "cuEventQuery", "cuMemcpy")


def is_active() -> bool:
    return "CUDA_STAND_IN_CARDS" in os.environ


class CudaError(RuntimeError):
    """Its message is the status's name."""


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libcuda.so.1")
    library.cuInit(0)
    return library


def call(name: str, *arguments: object) -> None:
    """Every integer goes as 64 bits, of which a narrower parameter takes the low ones."""
    words = [ctypes.c_uint64(argument) if isinstance(argument, int) else argument for argument in arguments]
    if status := getattr(_library(), name)(*words):
        text = ctypes.c_char_p()
        _library().cuGetErrorName(status, ctypes.byref(text))
        raise CudaError((text.value or b"").decode())


def create(name: str, *arguments: object) -> int:
    """Call a function whose first parameter points to its result."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def use_card(ordinal: int = 0) -> None:
    call("cuCtxSetCurrent", create("cuDevicePrimaryCtxRetain", ordinal))


def new_stream() -> int:
    use_card()
    return create("cuStreamCreate", 1)


def order(earlier: int, later: int) -> None:
    event = create("cuEventCreate", 0)
    call("cuEventRecord", event, earlier)
    call("cuStreamWaitEvent", later, event, 0)
    call("cuEventDestroy_v2", event)


def bytes_at(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    """The card's memory as it is now, whatever work is still queued."""
    return (ctypes.c_char * size).from_address(create("standInHostAddress", address))


@contextmanager
def log() -> Iterator[list[str]]:
    """When the block ends, the list has a line for each call of the driver in it."""
    lines: list[str] = []
    with tempfile.NamedTemporaryFile("r") as file:
        call("standInLogTo", file.name.encode())
        try:
            yield lines
        finally:
            call("standInLogTo", None)
            lines += file.read().splitlines()


class Graph:
    """What a stream is given inside `with`, in the strictest mode of capture."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __enter__(self) -> "Graph":
        call("cuStreamBeginCapture_v2", self._stream, 0)
        return self

    def __exit__(self, *_: object) -> None:
        graph = ctypes.c_void_p()
        call("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        self._executable = create("cuGraphInstantiateWithFlags", graph, 0)

    def replay(self) -> None:
        call("cuGraphLaunch", self._executable, self._stream)
