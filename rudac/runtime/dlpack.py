"""DLPack's C structures, and the capsules in which Python passes them."""

import ctypes
from enum import IntEnum
from typing import NamedTuple

from rudac.ir import dtypes
from rudac.ir.dtypes import BF16, BOOL, DType


class DeviceType(IntEnum):
    CPU = 1
    CUDA = 2
    CUDA_HOST = 3
    ROCM_HOST = 11
    CUDA_MANAGED = 13


class TypeCode(IntEnum):
    INT = 0
    UINT = 1
    FLOAT = 2
    BFLOAT = 4
    BOOL = 6


class Tensor(ctypes.Structure):
    """DLTensor. Its strides are in elements, and with none it is dense."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("manager_context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


VERSION = 1, 0
#: The flags that say that the memory is read-only, and that it is a copy.
_NOT_FOR_WRITING = 0b11
#: A capsule does not copy its name.
_NAME, _VERSIONED_NAME = b"dltensor", b"dltensor_versioned"

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_has_name = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(dtype: DType) -> TypeCode:
    if dtype.is_float:
        return TypeCode.BFLOAT if dtype is BF16 else TypeCode.FLOAT
    return TypeCode.BOOL if dtype is BOOL else TypeCode.INT if dtype.kind == "i" else TypeCode.UINT


_DTYPES = {(_type_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in dtypes.ALL.values()}


def dtype_of(tensor: Tensor) -> DType | None:
    return _DTYPES.get((tensor.type_code, tensor.bits, tensor.lanes))


class Contents(NamedTuple):
    tensor: Tensor
    #: A capsule from before version 1 does not say.
    is_writable: bool | None


def contents(capsule: object) -> Contents:
    """This leaves the capsule unused, so the memory lasts as long as the capsule does."""
    if not _has_name(capsule, _VERSIONED_NAME):
        return Contents(Tensor.from_address(_pointer_in(capsule, _NAME)), None)
    versioned = _VersionedTensor.from_address(_pointer_in(capsule, _VERSIONED_NAME))
    if versioned.major != VERSION[0]:
        raise BufferError(f"it is of version {versioned.major}")
    return Contents(versioned.tensor, not versioned.flags & _NOT_FOR_WRITING)


def capsule_of(managed: ManagedTensor) -> object:
    """The caller keeps the structure alive."""
    return _new_capsule(ctypes.addressof(managed), _NAME, None)
