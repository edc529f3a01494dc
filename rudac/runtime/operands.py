"""A tensor argument as a launch sees it, whichever library it came from: a layout and an address."""

import ctypes
import math
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from rudac.errors import ArgumentError, DeviceError
from rudac.ir import dtypes
from rudac.ir.dtypes import DType
from rudac.runtime import process
from rudac.runtime.process import USE_SPAWN, IreeObject

#: Every byte from address 1 on. Slicing this is several times as fast as making a ctypes array for each call.
ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 62)).from_address(1))
#: Every aligned pointer from address 8 on, and where an array's `data` is among them: just after its Python header.
_WORDS = ADDRESS_SPACE.cast("B")[7:-1].cast("Q")
_DATA_OFFSET = object.__basicsize__ - 8


def memory(address: int, size: int) -> memoryview:
    """Raw bytes. IREE imports only what is writable and dense, and a strided array's whole span is both."""
    return ADDRESS_SPACE[address - 1 : address - 1 + size]


class Home(Protocol):
    """The device on which an array lives."""

    @property
    def name(self) -> str: ...

    @property
    def is_gpu(self) -> bool: ...


class ArrayLibrary(Protocol):
    """What a launch needs from a library other than NumPy, to take its arrays and to return them. See `interop`."""

    #: Whether its allocator for GPUs is the best source of temporaries too: a pool that knows of streams and graphs.
    pools_temporaries: bool = False

    def can_allocate(self) -> bool:
        """Whether a new array on the host would have real memory just now."""

    def allocate_on_host(self, dtype: DType, shape: tuple[int, ...], size: int) -> tuple[object, int]:
        """A new array of `size` bytes that starts on a cache line, and its address."""

    def allocate_on_gpu(self, dtype: DType, shape: tuple[int, ...], gpu: int) -> tuple[object, int]:
        """A new array, and its address."""

    def from_numpy(self, array: np.ndarray) -> object: ...

    def clone(self, original: "Operand") -> "Operand":
        """A copy on the same GPU, with the same strides."""

    def dense_copy(self, original: "Operand", unit_axis: int | None) -> "Operand":
        """A dense copy on the same GPU, in which `unit_axis`, or else the last axis, is contiguous."""

    def copy_back(self, copy: "Operand", original: "Operand") -> None: ...

    def note_writes(self, written: Sequence["Operand"]) -> None:
        """Called once a launch has written to the arrays."""

    def synchronize(self, gpu: int) -> None:
        """Wait for the work that the library has queued."""

    def stream(self, gpu: int) -> int | None:
        """The handle of the stream on which this thread's work with the library goes, if the library tells."""

    def order_before(self, array: object, stream: int) -> None:
        """Make a stream wait until a result, or an operand's owner, is ready.

        Only a library that does not tell its stream is asked.
        """


class _Axis(NamedTuple):
    size: int
    step: int


def _may_repeat(axes: list[_Axis], itemsize: int) -> bool:
    covered = itemsize
    for step, size in sorted((abs(axis.step), axis.size) for axis in axes):
        if step < covered:
            return True
        covered += (size - 1) * step
    return False


def _unit_axis(shape: tuple[int, ...], strides: list[int], is_native: bool) -> int | None:
    """The last axis along which elements are neighbours. An array that is not native is copied in C order."""
    if shape and (strides[-1] == 1 or not is_native):
        return len(shape) - 1
    return max((axis for axis, stride in enumerate(strides) if stride == 1 and shape[axis] > 1), default=None)


def dense_steps(dtype: DType, shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Layout:
    """All that follows from an array's dtype, shape and steps. Launches look it up, and compute nothing.

    A step is a stride in bytes. `stored` is the dtype with its byte order. `device` is where an array from
    `rd.to_device`, or a library's array on a GPU, lives. `library` is None for NumPy's arrays and our own.
    """

    def __init__(
        self,
        dtype: DType,
        stored: np.dtype,
        shape: tuple[int, ...],
        steps: tuple[int, ...],
        device: Home | None = None,
        library: ArrayLibrary | None = None,
    ) -> None:
        self.dtype = dtype
        self.stored = stored
        self.shape = shape
        self.device = device
        self.library = library
        self.count = math.prod(shape)
        itemsize = dtype.itemsize
        # A step that is never taken may be anything, so it is set to what makes the fewest variants.
        self.steps = tuple(
            step if size > 1 and self.count else itemsize for size, step in zip(shape, steps, strict=True)
        )
        strides = [step // itemsize for step in self.steps]
        axes = [_Axis(size, step) for size, step in zip(shape, self.steps, strict=True) if size > 1 and self.count]
        distances = [(axis.size - 1) * axis.step for axis in axes]

        #: The elements lie in `span` bytes. These start `low` bytes from the first element, which is 0 or negative.
        self.low = sum(distance for distance in distances if distance < 0)
        self.span = sum(map(abs, distances)) + itemsize if self.count else 0
        #: Whether code can read it in place: in the machine's byte order, and with steps of whole elements.
        self.is_native = stored.isnative and all(step % itemsize == 0 for step in self.steps)
        #: The bits that are clear in the address of an aligned element.
        self.alignment_mask = itemsize - 1
        #: What the compiled code takes: offset, sizes and strides, in elements.
        self.numbers = (-self.low // itemsize, *shape, *strides)
        self.unit_axis = _unit_axis(shape, strides, self.is_native)
        #: All that decides which variant of a kernel it needs.
        self.key = (dtype, len(shape), self.unit_axis, device)
        #: The key, if the code can take it with neither a copy nor a stand-in for its empty memory.
        self.direct_key = self.key if self.is_native and self.count else None
        #: What the CPU's list of arguments is set from, after the address. IREE takes no empty buffer.
        self.packed = struct.pack(f"{2 + len(self.numbers)}q", self.low, self.span or itemsize, *self.numbers)
        #: Whether two indices might reach one element, as in a broadcast array.
        self.may_repeat = _may_repeat(axes, itemsize)
        #: The same elements in C order as one axis, if one stride reaches them all.
        self.flat = self._flattened(axes)

    def _flattened(self, axes: list[_Axis]) -> "Layout | None":
        if len(self.shape) == 1:
            return self
        if any(outer.step != inner.size * inner.step for outer, inner in pairwise(axes)):
            return None
        step = axes[-1].step if axes else 0
        return Layout(self.dtype, self.stored, (self.count,), (step,), self.device, self.library)

    @classmethod
    def dense(cls, dtype: DType, shape: tuple[int, ...], device: Home | None) -> "Layout":
        return cls(dtype, dtype.numpy, shape, dense_steps(dtype, shape), device)


class GpuArray:
    """A dense array in a buffer that one of our drivers has allocated on a GPU."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], buffer: IreeObject) -> None:
        self.dtype = dtype
        self.shape = shape
        self._buffer = buffer
        self._pid = os.getpid()
        process.current.holders.add(self)

    @property
    def buffer(self) -> IreeObject:
        if self._pid != os.getpid():
            raise DeviceError("this array is on a GPU, and belongs to the process that this was forked from", USE_SPAWN)
        return self._buffer


@dataclass(slots=True, eq=False)
class Operand:
    layout: Layout
    #: The address of the first element. A `GpuArray` has none that the host could use, and gets 0.
    address: int
    is_writable: bool
    #: The array itself, which keeps the memory alive.
    owner: object
    gpu_array: GpuArray | None = None
    #: Whether `owner` is a copy of the caller's array, and so does not follow it.
    is_copy: bool = False

    def with_layout(self, layout: Layout) -> "Operand":
        return Operand(layout, self.address, self.is_writable, self.owner, self.gpu_array)

    def span(self) -> memoryview:
        """The bytes on the host from its lowest element to its highest."""
        return memory(self.address + self.layout.low, self.layout.span)

    def as_numpy(self) -> np.ndarray:
        """A view of its memory on the host, which does not keep that alive."""
        layout = self.layout
        if not layout.count:
            return np.empty(layout.shape, layout.stored)
        return np.ndarray(layout.shape, layout.stored, self.span(), -layout.low, layout.steps)


def unsupported_dtype(name: str, dtype: object) -> ArgumentError:
    return ArgumentError(f"'{name}' holds {dtype}, which is not supported", f"use one of {', '.join(dtypes.ALL)}")


@lru_cache(maxsize=4096)
def _numpy_layout(stored: np.dtype, shape: tuple[int, ...], steps: tuple[int, ...]) -> Layout | None:
    dtype = dtypes.from_numpy(stored)
    return Layout(dtype, stored, shape, steps) if dtype else None


def data_address(array: np.ndarray) -> int:
    """This reads the array's pointer as NumPy's C macro does, which is twenty times as fast as `.ctypes.data`."""
    return _WORDS[(id(array) + _DATA_OFFSET) >> 3]


def numpy_operand(array: np.ndarray, name: str) -> Operand:
    layout = _numpy_layout(array.dtype, array.shape, array.strides)
    if layout is None:
        raise unsupported_dtype(name, array.dtype)
    return Operand(layout, _WORDS[(id(array) + _DATA_OFFSET) >> 3], array.flags.writeable, array)
