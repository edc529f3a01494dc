"""NVIDIA's GPUs. IREE leaves two things to its caller here: the thread's context, and memory that others own."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, lru_cache

from rudac.errors import DeviceError
from rudac.runtime import process
from rudac.runtime.drivers.gpu import Borrowed, GpuDriver, Listing
from rudac.runtime.drivers.interface import DeviceInfo
from rudac.runtime.process import USE_SPAWN, IreeObject
from rudac.targets import cuda
from rudac.targets.cuda import CudaArchitecture
from rudac.targets.machine import Machine
from rudac.targets.named import cuda_machine

_LIBRARY = {"win32": "nvcuda.dll", "darwin": "libcuda.dylib"}.get(sys.platform, "libcuda.so.1")
_ERROR_NOT_INITIALIZED = 3

#: Kernels take every buffer to start on a multiple of this, the size of their widest load.
_ALIGNMENT = 16


class _Attribute(IntEnum):
    """From CUdevice_attribute."""

    MAX_THREADS_PER_BLOCK = 1
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARY)


def _attribute(ordinal: int, attribute: _Attribute) -> int:
    handle, value = ctypes.c_int(), ctypes.c_int()
    status = _library().cuDeviceGet(ctypes.byref(handle), ordinal)
    if status or _library().cuDeviceGetAttribute(ctypes.byref(value), attribute, handle):
        raise OSError(f"cannot read the properties of device {ordinal}")
    return value.value


def _machine(ordinal: int) -> Machine:
    major = _attribute(ordinal, _Attribute.COMPUTE_CAPABILITY_MAJOR)
    minor = _attribute(ordinal, _Attribute.COMPUTE_CAPABILITY_MINOR)
    card = CudaArchitecture(10 * major + minor)
    architecture = cuda.best_for(card)
    if architecture is None:
        raise OSError(f"device {ordinal} is {card}, and the oldest supported is {cuda.OLDEST}")
    return cuda_machine(
        architecture,
        max_units=_attribute(ordinal, _Attribute.MAX_THREADS_PER_BLOCK),
        shared_bytes=_attribute(ordinal, _Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
    )


def _check(status: int, device: DeviceInfo) -> None:
    if status:
        remedy = USE_SPAWN if status == _ERROR_NOT_INITIALIZED else None
        raise DeviceError(f"cannot use {device.name}: CUDA's error is {status}", remedy)


@cache
def _primary_context(device: DeviceInfo) -> ctypes.c_void_p:
    handle, context = ctypes.c_int(), ctypes.c_void_p()
    _check(_library().cuDeviceGet(ctypes.byref(handle), device.number), device)
    _check(_library().cuDevicePrimaryCtxRetain(ctypes.byref(context), handle), device)
    return context


class _ManagedTensor(ctypes.Structure):
    """DLPack's DLManagedTensor, followed by the one size that its `shape` points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("size", ctypes.c_int64),
    )


_DL_CUDA, _DL_UNSIGNED = 2, 1
#: One serves every import. IREE reads it again when it frees a buffer, but only to find that there is no deleter.
_tensor = _ManagedTensor(device_type=_DL_CUDA, ndim=1, type_code=_DL_UNSIGNED, bits=8, lanes=1)
_tensor.shape = ctypes.addressof(_tensor) + _ManagedTensor.size.offset
#: A capsule does not copy its name.
_CAPSULE_NAME = b"dltensor"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


@lru_cache(maxsize=1024)
def import_memory(hal_device: IreeObject, address: int, size: int) -> IreeObject:
    """A buffer that stands for memory on the device, and does not own it. IREE takes it as a DLPack tensor of bytes."""
    with process.current.lock:
        _tensor.data = address
        _tensor.size = size
        capsule = _new_capsule(ctypes.addressof(_tensor), _CAPSULE_NAME, None)
        return hal_device.from_dlpack_capsule(capsule).get_buffer()


class CudaDriver(GpuDriver):
    name = "cuda"
    remedy = "install NVIDIA's driver, 525 or later, so that libcuda can be loaded"
    # Otherwise CUDA gives write-combined memory, which is very slow to read.
    needs_cached_staging = True

    def read_machines(self, listings: list[Listing]) -> list[Machine]:
        """IREE has started CUDA, and lists the devices in its order."""
        return [_machine(ordinal) for ordinal in range(len(listings))]

    @contextmanager
    def entered(self, device: DeviceInfo) -> Iterator[None]:
        """IREE makes a device current only in the thread that opens it, and another library's choice has to survive.

        A thread that had no context keeps this one, so that it can free buffers later.
        """
        with super().entered(device):
            before = ctypes.c_void_p()
            _check(_library().cuCtxGetCurrent(ctypes.byref(before)), device)
            _check(_library().cuCtxSetCurrent(_primary_context(device)), device)
            try:
                yield
            finally:
                if before:
                    _library().cuCtxSetCurrent(before)

    def borrow(self, device: DeviceInfo, address: int, size: int) -> Borrowed:
        offset = address % _ALIGNMENT
        return Borrowed(import_memory(self.hal_device(device), address - offset, size + offset), offset)
