"""What IREE leaves to the caller on CUDA: the thread's context, and memory that another library owns."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

from rudac.errors import DeviceError
from rudac.runtime import gpus, process
from rudac.runtime.devices import SPAWN, Device

#: Kernels take every buffer to start on a multiple of this, the size of their widest load.
ALIGNMENT = 16

_NOT_INITIALIZED = 3
_DL_CUDA, _DL_UINT8 = 2, 0x00010801
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_CAPSULE_NAME = b"dltensor"
#: IREE reads a tensor's description again when it frees the buffer, only to find that there is no deleter.
_description = (ctypes.c_uint64 * 9)()


def _check(status: int, device: Device) -> None:
    if status:
        raise DeviceError(
            f"cannot use {device.name}: CUDA's error is {status}", SPAWN if status == _NOT_INITIALIZED else None
        )


@cache
def _primary_context(device: Device) -> ctypes.c_void_p:
    library, handle, context = gpus.library("cuda"), ctypes.c_int(), ctypes.c_void_p()
    _check(library.cuDeviceGet(ctypes.byref(handle), device.number), device)
    _check(library.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle), device)
    return context


@contextmanager
def entered(device: Device) -> Iterator[None]:
    """IREE makes a device current only in the thread that opens it, and torch's own choice has to survive.

    A thread that had no context keeps this one, so that it can free buffers later.
    """
    library, before = gpus.library("cuda"), ctypes.c_void_p()
    _check(library.cuCtxGetCurrent(ctypes.byref(before)), device)
    _check(library.cuCtxSetCurrent(_primary_context(device)), device)
    try:
        yield
    finally:
        if before:
            library.cuCtxSetCurrent(before)


@lru_cache(maxsize=1024)
def borrow(device: Device, address: int, size: int) -> Any:
    """A buffer that stands for memory on the device, and does not own it. It is a DLPack tensor of bytes."""
    with process.current.lock:
        # DLManagedTensor's eight words, and then its shape.
        shape = ctypes.addressof(_description) + 64
        _description[:] = [address, _DL_CUDA, _DL_UINT8 << 32 | 1, shape, 0, 0, 0, 0, size]
        capsule = _new_capsule(_description, _CAPSULE_NAME, None)
        return process.current.device(device).from_dlpack_capsule(capsule).get_buffer()
