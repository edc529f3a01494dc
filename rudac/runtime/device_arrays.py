"""Arrays that stay on a device between launches."""

import numpy as np

from rudac.ir.dtypes import DType
from rudac.runtime.devices import Device
from rudac.runtime.drivers import registry
from rudac.runtime.operands import GpuArray, Layout, Operand


class DeviceArray:
    """A dense array on a device, from `rd.to_device`. A launch on it runs there, and copies nothing."""

    def __init__(self, device: Device, dtype: DType, storage: GpuArray | np.ndarray) -> None:
        self.device = device
        self.dtype = dtype.numpy
        self.shape: tuple[int, ...] = storage.shape
        self._storage = storage
        self._layout = Layout.dense(dtype, self.shape, device)
        self._address = 0 if isinstance(storage, GpuArray) else storage.ctypes.data

    def _operand(self) -> Operand:
        gpu_array = self._storage if isinstance(self._storage, GpuArray) else None
        return Operand(self._layout, self._address, True, self, gpu_array)

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        if not isinstance(self._storage, GpuArray):
            return self._storage.copy()
        data = registry.get(self.device.driver).download(self.device.info, self._storage.buffer)
        return np.ndarray(self.shape, self.dtype, data).copy()

    def __reduce__(self) -> tuple[object, ...]:
        # A copy has to find the address of its own storage.
        return DeviceArray, (self.device, self._layout.dtype, self._storage)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self._layout.dtype} array of shape {self.shape} on {self.device.name}>"


def copy_to_device(operand: Operand, device: Device) -> DeviceArray:
    """A dense copy of an array on the host."""
    dtype = operand.layout.dtype
    dense = np.array(operand.as_numpy(), dtype.numpy, order="C")
    if not device.is_gpu:
        return DeviceArray(device, dtype, dense)
    buffer = registry.get(device.driver).upload(device.info, dense.reshape(-1).view(np.uint8))
    return DeviceArray(device, dtype, GpuArray(dtype, dense.shape, buffer))
