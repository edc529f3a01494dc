"""Every kind of array that a launch takes: NumPy's, torch's, our own, and anything with DLPack."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rudac.errors import ArgumentError
from rudac.runtime import devices
from rudac.runtime.device_arrays import DeviceArray, copy_to_device
from rudac.runtime.devices import Device
from rudac.runtime.drivers import cuda
from rudac.runtime.interop import dlpack_arrays, torch_tensors
from rudac.runtime.operands import Operand, numpy_operand

#: What `operand` comes to for the commonest types, so that a call can go straight there. torch's joins when it is met.
readers: dict[type, Callable[[Any, str], Operand]] = {np.ndarray: numpy_operand}


def operand(value: object, name: str) -> Operand:
    """`name` is the parameter's, for errors."""
    if reader := readers.get(type(value)):
        return reader(value, name)
    if torch_tensors.is_tensor(value):
        readers[torch_tensors.tensor_type()] = torch_tensors.operand
        return torch_tensors.operand(value, name)
    if isinstance(value, DeviceArray):
        return value._operand()
    if isinstance(value, np.ndarray):
        # A masked array is refused, because its mask would be ignored.
        if not hasattr(value, "filled"):
            return numpy_operand(value, name)
    elif hasattr(value, "__dlpack__"):
        return dlpack_arrays.operand(value, name)
    raise ArgumentError(
        f"'{name}' must be an array, not {type(value).__name__}", "pass a plain NumPy, torch or DLPack array"
    )


def to_device(array: object, device: str | Device) -> DeviceArray:
    """Copy an array to a device."""
    chosen = devices.device(device)
    if isinstance(array, DeviceArray):
        array = array.numpy()
    elif torch_tensors.is_tensor(array) and array.is_cuda:
        array = array.cpu()
    given = operand(array, "array")
    if isinstance(given.layout.device, Device):
        given = cuda.copy_to_host(given, given.layout.device.info)
    return copy_to_device(given, chosen)


def clone(original: Operand) -> Operand:
    """The same elements in other memory, on the same device and with the same strides."""
    layout = original.layout
    if isinstance(original.owner, DeviceArray):
        return to_device(original.owner, original.owner.device)._operand()
    if layout.library and layout.device:
        return layout.library.clone(original)
    span = np.frombuffer(original.span() if layout.span else b"", np.uint8).copy()
    return Operand(layout, span.ctypes.data - layout.low, original.is_writable, span)
