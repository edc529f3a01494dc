"""Memory on a card, and copies to and from it. The thread's current context has to be the card's."""

import ctypes
import struct

import numpy as np

from rudac.ir.signature import MAX_KEPT_BYTES
from rudac.runtime.drivers.cuda import api, streams
from rudac.runtime.operands import data_address

#: A kernel reads a buffer's first element in place of one that is out of range, so no buffer is empty.
_LEAST_BYTES = 16
#: From CUmemAllocationType, CUmemLocationType and CUmemPool_attribute.
_PINNED, _ON_DEVICE, _RELEASE_THRESHOLD = 1, 1, 4


class Pool:
    """Memory that is taken and given back in the order of a stream, with no wait on the host."""

    def __init__(self, ordinal: int) -> None:
        properties = struct.pack("4i72x", _PINNED, 0, _ON_DEVICE, ordinal)
        self._handle = api.create("cuMemPoolCreate", properties)
        api.call("cuMemPoolSetAttribute", self._handle, _RELEASE_THRESHOLD, struct.pack("Q", MAX_KEPT_BYTES))

    def allocate(self, stream: int, size: int) -> int:
        return api.create("cuMemAllocFromPoolAsync", max(size, _LEAST_BYTES), self._handle, stream)

    def free(self, stream: int, address: int) -> None:
        api.call("cuMemFreeAsync", address, stream)


class Unpooled:
    """The same, with waits, for a card that has no pools, as under some hypervisors."""

    def allocate(self, stream: int, size: int) -> int:
        return allocate_directly(size)

    def free(self, stream: int, address: int) -> None:
        streams.wait_for(stream)
        api.call("cuMemFree_v2", address)


def allocate_directly(size: int) -> int:
    return api.create("cuMemAlloc_v2", max(size, _LEAST_BYTES))


def clear(stream: int, address: int, size: int) -> None:
    api.call("cuMemsetD8Async", address, 0, size, stream)


def upload(stream: int, address: int, data: np.ndarray | memoryview | bytes) -> None:
    """This waits, since CUDA does not say when it has read the host's memory."""
    if len(data):
        source = np.frombuffer(data, np.uint8)
        api.call("cuMemcpyHtoDAsync_v2", address, data_address(source), len(source), stream)
    streams.wait_for(stream)


def download(stream: int, address: int, size: int) -> np.ndarray:
    data = np.empty(size, np.uint8)
    try:
        if size:
            api.call("cuMemcpyDtoHAsync_v2", data_address(data), address, size, stream)
    finally:
        streams.wait_for(stream)
    return data


def mapped(size: int) -> tuple[ctypes.Array[ctypes.c_char], int]:
    """Zeros on the host that kernels can read and write, and their address for those. They are never freed."""
    portable_and_mapped = 3
    address = api.create("cuMemHostAlloc", size, portable_and_mapped)
    ctypes.memset(address, 0, size)
    return (ctypes.c_char * size).from_address(address), api.create("cuMemHostGetDevicePointer_v2", address, 0)
