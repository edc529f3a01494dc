"""Two small array libraries on the stand-in's first card, which behave towards DLPack as CuPy and JAX do.

Their arrays are filled by work on the library's stream, so a consumer that ignores the stream reads NaNs.
"""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Self

import ml_dtypes
import numpy as np

from rudac.runtime import dlpack
from tools.cuda_stand_in import control

_DEVICE = nullcontext()


class _Array:
    """`view` is a NumPy array over the card's memory. Nothing is ever freed."""

    device = _DEVICE
    #: The library's current stream.
    stream = 0

    def __init__(self, view: np.ndarray, host_to_card: int) -> None:
        self._view = view
        self._host_to_card = host_to_card
        self.shape, self.dtype = view.shape, view.dtype

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: np.dtype, device: object = None) -> Self:
        return cls.asarray(np.full(shape, 77, dtype))

    @classmethod
    def asarray(cls, values: np.ndarray) -> Self:
        control.use_card()
        size = values.nbytes or 1
        address, staging = (control.create("cuMemAlloc_v2", size) for _ in range(2))
        control.bytes_at(staging, size).raw = values.tobytes()
        control.call("cuMemcpyAsync", address, staging, size, cls.stream)
        memory = control.bytes_at(address, size)
        return cls(np.ndarray(values.shape, values.dtype, memory), address - ctypes.addressof(memory))

    def get(self) -> np.ndarray:
        control.call("cuStreamSynchronize", self.stream)
        return self._view.copy()

    def _capsule(self, stream: int | None) -> object:
        """NumPy's, with the card's address, and with bf16, which NumPy does not export."""
        if stream != -1:
            control.order(self.stream, stream or 0)
        is_bf16 = self.dtype == ml_dtypes.bfloat16
        capsule = (self._view.view(np.uint16) if is_bf16 else self._view).__dlpack__()
        tensor = dlpack.contents(capsule).tensor
        tensor.data += self._host_to_card
        tensor.device_type = dlpack.DeviceType.CUDA
        if is_bf16:
            tensor.type_code = dlpack.TypeCode.BFLOAT
        return capsule


class CuPyArray(_Array):
    """It is mutable, has views, and is from before version 1 of DLPack."""

    def __dlpack__(self, stream: int | None = None) -> object:
        return self._capsule(stream)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "CuPyArray":
        return CuPyArray(self._view[index], self._host_to_card)

    def __setitem__(self, index: slice, other: "CuPyArray") -> None:
        self._view[index] = other.get()

    def swapaxes(self, first: int, second: int) -> "CuPyArray":
        return CuPyArray(self._view.swapaxes(first, second), self._host_to_card)

    def copy(self, order: str) -> "CuPyArray":
        return self.asarray(self.get())


class JaxArray(_Array):
    """Its library does not tell its stream."""

    def __dlpack__(self, *, stream: int | None = None, max_version: tuple[int, int] | None = None) -> object:
        return self._capsule(stream)

    def __array_namespace__(self) -> SimpleNamespace:
        return SimpleNamespace(__name__="jax.numpy", empty=self.empty, float32=np.float32, bfloat16=ml_dtypes.bfloat16)


#: What goes in `sys.modules` as "cupy".
cupy = SimpleNamespace(
    ndarray=CuPyArray,
    empty=CuPyArray.empty,
    cuda=SimpleNamespace(get_current_stream=lambda device_id: SimpleNamespace(ptr=CuPyArray.stream)),
)
