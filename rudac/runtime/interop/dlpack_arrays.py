"""Arrays that come through DLPack, on the host or on CUDA: CuPy's, JAX's, and any others.

A library makes results through its array API namespace. Arrays on the host that have none get NumPy's results.
"""

import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rudac.errors import ArgumentError, DeviceError
from rudac.ir.dtypes import DType
from rudac.runtime import devices, dlpack
from rudac.runtime.dlpack import DeviceType
from rudac.runtime.operands import ArrayLibrary, Layout, Operand, dense_steps, numpy_operand, unsupported_dtype

#: An array, a device or the namespace of a library that the type checker does not see.
Foreign: TypeAlias = Any

_ON_HOST = DeviceType.CPU, DeviceType.CUDA_HOST, DeviceType.ROCM_HOST
_ON_CUDA = DeviceType.CUDA, DeviceType.CUDA_MANAGED
#: As the stream of `__dlpack__`, this asks for no ordering.
_UNORDERED = -1
#: What libraries raise from `__dlpack__`.
_REFUSALS = BufferError, RuntimeError, TypeError, ValueError


class _Lent(NamedTuple):
    """An operand's owner. The capsule keeps the memory in place."""

    array: Foreign
    capsule: object


def _array_of(given: Operand) -> Foreign:
    assert isinstance(given.owner, _Lent)
    return given.owner.array


class _Library(ArrayLibrary):
    """The arrays of one namespace on one device. Its stream is unknown, so a launch on them waits until it is done."""

    def __init__(self, namespace: Foreign, device: Foreign) -> None:
        self._namespace = namespace
        self._device = device

    def _checked(self, result: Foreign, dtype: DType) -> Operand:
        made = operand(result, "a result")
        if made.layout.dtype is not dtype:
            raise DeviceError(
                f"a result holds {dtype}, which {self._namespace.__name__} turns into {made.layout.dtype}",
                "return a narrower type, or in JAX, turn on jax_enable_x64",
            )
        return made

    def _empty(self, dtype: DType, shape: tuple[int, ...]) -> Foreign:
        if self._namespace is None:
            raise ArgumentError("the first array has no __array_namespace__, so no result can be made like it")
        return self._namespace.empty(shape, dtype=getattr(self._namespace, dtype.numpy_name), device=self._device)

    def can_allocate(self) -> bool:
        return False

    def allocate_on_host(self, dtype: DType, shape: tuple[int, ...], size: int) -> tuple[object, int]:
        raise NotImplementedError

    def allocate_on_gpu(self, dtype: DType, shape: tuple[int, ...], gpu: int) -> tuple[object, int]:
        result = self._empty(dtype, shape)
        made = self._checked(result, dtype)
        if made.layout.steps != Layout.dense(dtype, shape, None).steps:
            raise DeviceError(f"{self._namespace.__name__} has made an array for a result that is not in C order")
        return result, made.address

    def from_numpy(self, array: np.ndarray) -> object:
        result = self._namespace.asarray(array, device=self._device)
        self._checked(result, numpy_operand(array, "a result").layout.dtype)
        return result

    def clone(self, original: Operand) -> Operand:
        if self._namespace is None:
            raise ArgumentError("a Mut array has no __array_namespace__, so it cannot be copied")
        return operand(self._namespace.asarray(_array_of(original), copy=True), "a copy")

    def dense_copy(self, original: Operand, unit_axis: int | None) -> Operand:
        raise ArgumentError("the code cannot address an array on the GPU with its strides", "pass a dense copy")

    def copy_back(self, copy: Operand, original: Operand) -> None:
        _array_of(original)[...] = _array_of(copy)

    def note_writes(self, written: Sequence[Operand]) -> None:
        return

    def synchronize(self, gpu: int) -> None:
        raise NotImplementedError

    def stream(self, gpu: int) -> int | None:
        return None

    def order_before(self, array: object, stream: int) -> None:
        lent: Foreign = array.array if isinstance(array, _Lent) else array
        try:
            lent.__dlpack__(stream=stream)
        except _REFUSALS as error:
            raise ArgumentError(f"an array cannot be read through DLPack any more: {error}") from None


class _CuPy(_Library):
    """It has a current stream, as torch does."""

    def _empty(self, dtype: DType, shape: tuple[int, ...]) -> Foreign:
        with self._device:
            return self._namespace.empty(shape, dtype.numpy)

    def clone(self, original: Operand) -> Operand:
        with self._device:
            return operand(_array_of(original).copy(order="K"), "a copy")

    def dense_copy(self, original: Operand, unit_axis: int | None) -> Operand:
        array = _array_of(original)
        with self._device:
            if unit_axis is None:
                return operand(array.copy(order="C"), "a copy")
            return operand(array.swapaxes(unit_axis, -1).copy(order="C").swapaxes(unit_axis, -1), "a copy")

    def copy_back(self, copy: Operand, original: Operand) -> None:
        with self._device:
            super().copy_back(copy, original)

    def stream(self, gpu: int) -> int:
        return self._namespace.cuda.get_current_stream(gpu).ptr


#: By the type of their arrays, and the device as text, since a library's own devices may have no hash.
_libraries: dict[tuple[type, str], _Library] = {}


def _is_cupy(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def _library(array: Foreign, is_on_gpu: bool) -> _Library | None:
    has_namespace = hasattr(array, "__array_namespace__")
    if not has_namespace and not is_on_gpu:
        return None
    device = getattr(array, "device", None)
    key = type(array), str(device)
    if key not in _libraries and _is_cupy(array):
        _libraries[key] = _CuPy(sys.modules["cupy"], device)
    elif key not in _libraries:
        _libraries[key] = _Library(array.__array_namespace__() if has_namespace else None, device)
    return _libraries[key]


@lru_cache(maxsize=4096)
def _layout(
    dtype: DType, shape: tuple[int, ...], steps: tuple[int, ...], gpu: int | None, library: _Library | None
) -> Layout:
    device = None if gpu is None else devices.device(f"cuda:{gpu}")
    return Layout(dtype, dtype.numpy, shape, steps, device, library)


def _capsule(array: Foreign) -> object:
    # A launch on CuPy's arrays follows CuPy's stream anyway.
    options = {"stream": _UNORDERED} if _is_cupy(array) else {}
    try:
        return array.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:
        # The protocol has the consumer try again, for a library from before version 1.
        return array.__dlpack__(**options)


def operand(array: Foreign, name: str) -> Operand:
    try:
        capsule = _capsule(array)
        tensor, is_writable = dlpack.contents(capsule)
    except _REFUSALS as error:
        raise ArgumentError(f"'{name}' cannot be read through DLPack: {error}") from None
    if tensor.device_type not in _ON_HOST + _ON_CUDA:
        raise ArgumentError(
            f"'{name}' is on a device of DLPack's type {tensor.device_type}, and only the host and CUDA can be read",
            "copy it to the host",
        )
    dtype = dlpack.dtype_of(tensor)
    if dtype is None:
        raise unsupported_dtype(name, getattr(array, "dtype", f"DLPack's type {tensor.type_code}"))
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        steps = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    else:
        steps = dense_steps(dtype, shape)
    gpu = tensor.device_id if tensor.device_type in _ON_CUDA else None
    layout = _layout(dtype, shape, steps, gpu, _library(array, gpu is not None))
    if is_writable is None:
        is_writable = _is_cupy(array)
    if layout.count and not tensor.data:
        raise ArgumentError(f"'{name}' has no memory behind it")
    return Operand(layout, tensor.data + tensor.byte_offset, is_writable, _Lent(array, capsule))
