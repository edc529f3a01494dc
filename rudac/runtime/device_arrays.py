"""Arrays that stay on a device between launches."""

import itertools
import math
import os
from typing import Any

import numpy as np

from rudac.errors import DeviceError
from rudac.ir.dtypes import DType
from rudac.runtime import devices
from rudac.runtime.devices import SPAWN, Device
from rudac.runtime.operands import Layout, Operand, as_array, is_on_cuda, operand

_serials = itertools.count(1)


class Resident(int):
    """Stands for the address of an array on a GPU, where no other array's is near. `buffer` is the real thing."""

    def __new__(cls, buffer: Any) -> "Resident":
        return super().__new__(cls, next(_serials) << 64)

    def __init__(self, buffer: Any) -> None:
        self._buffer, self._owner = buffer, os.getpid()

    @property
    def buffer(self) -> Any:
        if self._owner != os.getpid():
            raise DeviceError("this array is on a GPU, and belongs to the process that this was forked from", SPAWN)
        return self._buffer


class DeviceArray:
    """A dense array on a device, from `rd.to_device`. A launch on it runs there, and copies nothing."""

    def __init__(self, device: Device, dtype: DType, shape: tuple[int, ...], storage: Any) -> None:
        self.device, self.dtype, self.shape, self._storage = device, dtype.numpy, shape, storage
        steps = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self._layout = Layout(dtype, dtype.numpy, shape, steps, device)
        self._address = Resident(storage) if device.is_gpu else storage.ctypes.data
        if device.is_gpu:
            from rudac.runtime import process

            process.current.holders.add(self)

    @property
    def __rudac_operand__(self) -> Operand:
        return self._layout, self._address, True, self

    def numpy(self) -> Any:
        """A copy on the host."""
        if not self.device.is_gpu:
            return self._storage.copy()
        from rudac.runtime.transfers import download

        return np.ndarray(self.shape, self.dtype, download(self.device, self._address.buffer)).copy()

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __repr__(self) -> str:
        return f"<{self._layout.dtype} array of shape {self.shape} on {self.device.name}>"


def to_device(array: Any, device: str | Device) -> DeviceArray:
    """Copy an array to a device."""
    chosen = devices.device(device)
    on_host = array.numpy() if isinstance(array, DeviceArray) else array.cpu() if is_on_cuda(array) else array
    layout, address, _, owner = operand(on_host, "array")
    dense = np.array(as_array(layout, address), layout.dtype.numpy, order="C")
    del owner
    if not chosen.is_gpu:
        return DeviceArray(chosen, layout.dtype, layout.shape, dense)
    from rudac.runtime.transfers import upload

    return DeviceArray(chosen, layout.dtype, layout.shape, upload(chosen, dense.reshape(-1).view(np.uint8)))
