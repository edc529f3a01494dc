"""Buffers on a GPU, and copies to and from them."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from rudac.errors import DeviceError
from rudac.runtime import cuda, process, sections
from rudac.runtime.devices import Device
from rudac.runtime.process import rt

_ON_DEVICE, _USAGE = int(rt.MemoryType.DEVICE_LOCAL), int(rt.BufferUsage.DEFAULT)
_ON_HOST = int(rt.MemoryType.HOST_LOCAL) | int(rt.MemoryType.DEVICE_VISIBLE)
_STAGING = int(rt.BufferUsage.TRANSFER) | int(rt.BufferUsage.MAPPING_SCOPED)


@contextmanager
def entered(device: Device) -> Iterator[None]:
    """What every use of a GPU goes inside."""
    with sections.running.entered(), cuda.entered(device) if device.driver == "cuda" else nullcontext():
        yield


@contextmanager
def _opened(device: Device, size: int) -> Iterator[Any]:
    if size > device.machine.buffer_bytes:
        raise DeviceError(
            f"an array spans {size} bytes, and {device.name} can address {device.machine.buffer_bytes} in one",
            "split it, or pass a dense copy of a strided view",
        )
    try:
        with entered(device):
            yield process.current.device(device)
    except (RuntimeError, ValueError, MemoryError) as error:
        raise DeviceError(f"{device.name} cannot move or hold {size} bytes: {str(error).splitlines()[0]}") from None


def allocate(device: Device, size: int) -> Any:
    """A kernel reads a buffer's first element in place of one that is out of range, so no buffer is empty."""
    with _opened(device, size) as opened:
        return opened.allocator.allocate_buffer(_ON_DEVICE, _USAGE, max(size, 8))


def upload(device: Device, data: Any) -> Any:
    if not len(data):
        return allocate(device, 0)
    with _opened(device, len(data)) as opened:
        return opened.allocator.allocate_buffer_copy(_ON_DEVICE, _USAGE, opened, data)


def download(device: Device, buffer: Any) -> Any:
    """The buffer's bytes, through host memory that the device can write."""
    with _opened(device, size := buffer.byte_length()) as opened:
        # Otherwise CUDA gives write-combined memory, which is very slow to read.
        kind = _ON_HOST | int(rt.MemoryType.HOST_CACHED) * (device.driver == "cuda")
        staging, done = opened.allocator.allocate_buffer(kind, _STAGING, size), opened.create_semaphore(0)
        opened.queue_copy(buffer, staging, [(done, 0)], [(done, 1)])
        rt.HalFence.create_at(done, 1).wait()
        return staging.map().asarray([size], np.dtype(np.uint8))
