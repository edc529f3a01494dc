"""The functions of CUDA's driver API that rudac calls. Each raises if it fails, and a handle is an integer."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_uint, c_uint8, c_uint64, c_void_p
from enum import IntEnum
from functools import cache

from rudac.errors import DeviceError
from rudac.runtime.process import USE_SPAWN

LIBRARY = {"win32": "nvcuda.dll", "darwin": "libcuda.dylib"}.get(sys.platform, "libcuda.so.1")

_POINTER, _ADDRESS = c_void_p, c_uint64
#: The parameters of each function. A name without _v2, where there is one with it, is an older function of 32 bits.
_PARAMETERS: dict[str, tuple[type, ...]] = {
    "cuDriverGetVersion": (_POINTER,),
    "cuDeviceGet": (_POINTER, c_int),
    "cuDeviceGetAttribute": (_POINTER, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_POINTER, c_int),
    "cuCtxGetCurrent": (_POINTER,),
    "cuCtxSetCurrent": (_POINTER,),
    "cuCtxSynchronize": (),
    "cuThreadExchangeStreamCaptureMode": (_POINTER,),
    "cuStreamCreate": (_POINTER, c_uint),
    "cuStreamIsCapturing": (_POINTER, _POINTER),
    "cuStreamSynchronize": (_POINTER,),
    "cuStreamWaitEvent": (_POINTER, _POINTER, c_uint),
    "cuEventCreate": (_POINTER, c_uint),
    "cuEventDestroy_v2": (_POINTER,),
    "cuEventElapsedTime": (_POINTER, _POINTER, _POINTER),
    "cuEventRecord": (_POINTER, _POINTER),
    "cuEventSynchronize": (_POINTER,),
    "cuMemAlloc_v2": (_POINTER, c_size_t),
    "cuMemFree_v2": (_ADDRESS,),
    "cuMemHostAlloc": (_POINTER, c_size_t, c_uint),
    "cuMemHostGetDevicePointer_v2": (_POINTER, _POINTER, c_uint),
    "cuMemPoolCreate": (_POINTER, _POINTER),
    "cuMemPoolSetAttribute": (_POINTER, c_int, _POINTER),
    "cuMemAllocFromPoolAsync": (_POINTER, c_size_t, _POINTER, _POINTER),
    "cuMemFreeAsync": (_ADDRESS, _POINTER),
    "cuMemcpyHtoDAsync_v2": (_ADDRESS, _POINTER, c_size_t, _POINTER),
    "cuMemcpyDtoHAsync_v2": (_POINTER, _ADDRESS, c_size_t, _POINTER),
    "cuMemsetD8Async": (_ADDRESS, c_uint8, c_size_t, _POINTER),
    "cuModuleLoadDataEx": (_POINTER, _POINTER, c_uint, _POINTER, _POINTER),
    "cuModuleGetFunction": (_POINTER, _POINTER, _POINTER),
    "cuFuncSetAttribute": (_POINTER, c_int, c_int),
    "cuLaunchKernel": (_POINTER, *[c_uint] * 7, _POINTER, _POINTER, _POINTER),
}

_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3


class Attribute(IntEnum):
    """From CUdevice_attribute."""

    MAX_THREADS_PER_BLOCK = 1
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76
    MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    MEMORY_POOLS_SUPPORTED = 115


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(LIBRARY)


@cache
def _function(name: str) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(c_int, *_PARAMETERS[name])((name, library()))


def call(name: str, *arguments: object) -> None:
    if status := _function(name)(*arguments):
        text = ctypes.c_char_p()
        library().cuGetErrorName(status, ctypes.byref(text))
        problem = "ran out of memory" if status == _OUT_OF_MEMORY else "failed"
        raise DeviceError(
            f"CUDA {problem}: {name} gave {text.value.decode() if text.value else status}",
            USE_SPAWN if status == _NOT_INITIALIZED else None,
        )


def create(name: str, *arguments: object) -> int:
    """Call a function whose first parameter points to its result, a handle or an address."""
    result = c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def device(ordinal: int) -> int:
    handle = c_int()
    call("cuDeviceGet", ctypes.byref(handle), ordinal)
    return handle.value


def attribute(ordinal: int, which: Attribute) -> int:
    value = c_int()
    call("cuDeviceGetAttribute", ctypes.byref(value), which, device(ordinal))
    return value.value
