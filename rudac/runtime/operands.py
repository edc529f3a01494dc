"""Arrays from NumPy, torch and DLPack, as an address and a layout."""

import ctypes
import math
import sys
from functools import lru_cache
from itertools import pairwise
from types import ModuleType
from typing import Any

import numpy as np

from rudac.errors import ArgumentError, DeviceError
from rudac.ir import dtypes
from rudac.ir.dtypes import BF16, DType
from rudac.runtime import devices

#: Every byte from address 1 on. Slicing this is several times as fast as making a ctypes array for each call.
_ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 62)).from_address(1))


def memory(address: int, size: int) -> memoryview:
    """Raw bytes. IREE imports only what is writable and dense, and a strided array's whole span is both."""
    return _ADDRESS_SPACE[address - 1 : address - 1 + size]


def _may_repeat(axes: list[tuple[int, int]], covered: int) -> bool:
    for step, size in sorted((abs(step), size) for size, step in axes):
        if step < covered:
            return True
        covered += (size - 1) * step
    return False


class Layout:
    """All that follows from an array's dtype, shape and strides in bytes. Launches look it up and compute nothing.

    `device` is where an array from `rd.to_device`, or a torch tensor on CUDA, lives. `in_torch` marks a torch tensor's.
    """

    def __init__(
        self,
        dtype: DType,
        stored: np.dtype[Any],
        shape: tuple[int, ...],
        steps: tuple[int, ...],
        device: Any = None,
        in_torch: bool = False,
    ) -> None:
        self.dtype, self.stored, self.shape, self.device = dtype, stored, shape, device
        self.in_torch = in_torch
        self.count = math.prod(shape)
        self.itemsize = itemsize = dtype.itemsize
        # A step that is never taken may be anything, so it is set to what makes the fewest variants.
        self.steps = tuple(
            step if size > 1 and self.count else itemsize for size, step in zip(shape, steps, strict=True)
        )
        axes = [axis for axis in zip(shape, self.steps, strict=True) if axis[0] > 1 and self.count]
        reaches = [(size - 1) * step for size, step in axes]
        #: The span of bytes that holds the elements, from the address of the first.
        self.low = sum(reach for reach in reaches if reach < 0)
        self.span = sum(map(abs, reaches)) + itemsize if self.count else 0
        self.is_native = stored.isnative and not any(step % itemsize for step in self.steps)
        self.misalignment = itemsize - 1
        strides = [step // itemsize for step in self.steps]
        #: What the compiled code takes: offset, sizes and strides, in elements.
        self.numbers = (-self.low // itemsize, *shape, *strides)
        long_units = [axis for axis, stride in enumerate(strides) if stride == 1 and shape[axis] > 1]
        is_row_major = bool(shape) and (strides[-1] == 1 or not self.is_native)
        self.unit_axis = len(shape) - 1 if is_row_major else max(long_units, default=None)
        self.key = (dtype, len(shape), self.unit_axis, device)
        #: Whether two indices might reach one element, as in a broadcast array.
        self.may_repeat = _may_repeat(axes, itemsize)
        #: The same elements in C order as one axis, if one stride reaches them all.
        self.flat: Layout | None = self if len(shape) == 1 else None
        if len(shape) != 1 and all(outer == size * step for (_, outer), (size, step) in pairwise(axes)):
            self.flat = Layout(dtype, stored, (self.count,), (axes[-1][1] if axes else 0,), device, in_torch)


#: An array's layout, the address of its first element, whether it can be written, and the object that owns it.
Operand = tuple[Layout, int, bool, Any]


@lru_cache(maxsize=4096)
def _numpy_layout(stored: np.dtype[Any], shape: tuple[int, ...], steps: tuple[int, ...]) -> Layout | None:
    dtype = dtypes.from_numpy(stored)
    return Layout(dtype, stored, shape, steps) if dtype else None


@lru_cache(maxsize=4096)
def _torch_layout(stored: Any, shape: tuple[int, ...], strides: tuple[int, ...], gpu: int) -> Layout | None:
    if not all(isinstance(size, int) for size in shape):
        raise ArgumentError(
            "torch is tracing this call, and cannot record a launch", "launch in a torch.library.custom_op"
        )
    name = str(stored).removeprefix("torch.")
    dtype = next((dtype for dtype in dtypes.ALL.values() if dtype.numpy_name == name), None)
    if dtype is None:
        return None
    home = devices.device(f"cuda:{gpu}") if gpu >= 0 else None
    steps = tuple(stride * dtype.itemsize for stride in strides)
    return Layout(dtype, dtype.numpy, tuple(shape), steps, home, in_torch=True)


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_on_cuda(value: Any) -> bool:
    return is_torch(value) and value.is_cuda


def _unsupported(name: str, dtype: Any) -> ArgumentError:
    return ArgumentError(f"'{name}' holds {dtype}, which is not supported", f"use one of {', '.join(dtypes.ALL)}")


def _without_memory(name: str) -> ArgumentError:
    return ArgumentError(
        f"'{name}' has no memory behind it",
        "a meta or fake tensor, a subclass that wraps others, and one whose storage was freed hold no elements",
    )


def _from_torch(tensor: Any, name: str, torch: ModuleType) -> Operand:
    if tensor.is_cpu:
        gpu = -1
    elif tensor.is_cuda:
        gpu = tensor.get_device()
    elif tensor.is_meta:
        raise _without_memory(name)
    else:
        raise DeviceError(f"'{name}' is on the device '{tensor.device}', which has no back end", "move it with .cpu()")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(
            f"'{name}' requires a gradient, and a launch records none",
            "pass x.detach(), or call under torch.no_grad(); for a gradient, launch in a torch.library.custom_op",
        )
    forward_ad = sys.modules["torch.autograd.forward_ad"]
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise ArgumentError(f"'{name}' has a tangent, and a launch has no forward derivative", "pass x.detach()")
    try:
        shape, strides, address = tensor.shape, tensor.stride(), tensor.data_ptr()
    except (RuntimeError, ValueError):
        raise ArgumentError(
            f"'{name}' must be a dense, strided tensor with memory of its own",
            "a sparse, nested or uninitialised tensor is not, nor is one inside torch.vmap or torch.func",
        ) from None
    if not address and (tensor.is_nested or tensor.numel()):
        raise _without_memory(name)
    layout = _torch_layout(tensor.dtype, shape, strides, gpu)
    if layout is None:
        raise _unsupported(name, tensor.dtype)
    if layout.span:
        # A view keeps its offset when its storage is resized, and torch adds that even to a null pointer.
        start, held = tensor.storage_offset() * layout.itemsize, tensor.untyped_storage().nbytes()
        if address == start:
            raise _without_memory(name)
        if start + layout.span > held:
            raise ArgumentError(
                f"'{name}' needs {start + layout.span} bytes of its storage, which has shrunk to {held}"
            )
    if tensor.is_neg():
        layout, address, _, copy = _from_torch(tensor.resolve_neg(), name, torch)
        return layout, address, False, copy
    return layout, address, True, tensor


def _as_numpy(value: Any, name: str) -> Any:
    """A masked array is refused: its mask would be ignored."""
    if isinstance(value, np.ndarray) and not hasattr(value, "filled"):
        return value
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        raise ArgumentError(
            f"'{name}' must be an array, not {type(value).__name__}", "pass a plain NumPy, torch or DLPack array"
        )
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"'{name}' cannot be read through DLPack: {error}") from None


_address_of, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer


def operand(value: Any, name: str) -> Operand:
    if type(value) is not np.ndarray:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return _from_torch(value, name, torch)
        if resident := getattr(value, "__rudac_operand__", None):
            return resident
        value = _as_numpy(value, name)
    layout = _numpy_layout(value.dtype, value.shape, value.strides)
    if layout is None:
        raise _unsupported(name, value.dtype)
    try:
        # Three times as fast as `.ctypes`, but only for what is dense and writable.
        return layout, _address_of(_first_byte(value)), True, value
    except (TypeError, ValueError):
        return layout, value.ctypes.data, value.flags.writeable, value


def as_array(layout: Layout, address: int) -> Any:
    """A NumPy view of an operand's memory, which it does not keep alive."""
    if not layout.count:
        return np.empty(layout.shape, layout.stored)
    return np.ndarray(layout.shape, layout.stored, memory(address + layout.low, layout.span), -layout.low, layout.steps)


def to_torch(result: Any) -> Any:
    """A result as an ordinary tensor. An array is copied, for torch cannot resize or free memory that NumPy owns."""
    torch = sys.modules["torch"]
    if isinstance(result, torch.Tensor):
        return result
    if result.dtype.type.__name__ == BF16.numpy_name:
        return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(result).clone()
