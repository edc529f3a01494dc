"""NVIDIA's GPUs. IREE finds them, loads modules and runs their host code. rudac launches the kernels itself.

api, alias                  NVIDIA's library, for us and for IREE
streams, memory, kernels    what we ask of it
executables                 the kernels in a module's file
faults, cards               what a process keeps for each card
calls, executor             a call
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from rudac.errors import DeviceError
from rudac.runtime import dlpack, process
from rudac.runtime.drivers.cuda import api, calls, cards, memory
from rudac.runtime.drivers.cuda.alias import load_alias
from rudac.runtime.drivers.cuda.api import Attribute
from rudac.runtime.drivers.cuda.executor import CudaExecutor
from rudac.runtime.drivers.gpu import Borrowed, GpuDriver, Listing, Unusable
from rudac.runtime.drivers.interface import DeviceInfo, Executor, Module
from rudac.runtime.operands import Layout, Operand
from rudac.runtime.process import IreeObject
from rudac.targets import cuda
from rudac.targets.cuda import CudaArchitecture
from rudac.targets.machine import Machine
from rudac.targets.named import cuda_machine


def _machine(ordinal: int) -> Machine | Unusable:
    try:
        major = api.attribute(ordinal, Attribute.COMPUTE_CAPABILITY_MAJOR)
        minor = api.attribute(ordinal, Attribute.COMPUTE_CAPABILITY_MINOR)
        max_units = api.attribute(ordinal, Attribute.MAX_THREADS_PER_BLOCK)
        shared_bytes = api.attribute(ordinal, Attribute.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    except DeviceError as error:
        return Unusable(f"card {ordinal} does not answer: {error.message}")
    card = CudaArchitecture(10 * major + minor)
    architecture = cuda.best_for(card)
    if architecture is None:
        return Unusable(f"card {ordinal} is {card}, and the oldest supported is {cuda.OLDEST}")
    return cuda_machine(architecture, max_units=max_units, shared_bytes=shared_bytes)


#: One serves every import. IREE reads it again when it frees a buffer, but only to find that there is no deleter.
_managed = dlpack.ManagedTensor(
    dlpack.Tensor(
        device_type=dlpack.DeviceType.CUDA,
        ndim=1,
        type_code=dlpack.TypeCode.UINT,
        bits=8,
        lanes=1,
        shape=ctypes.pointer(ctypes.c_int64()),
    )
)


@lru_cache(maxsize=1024)
def import_memory(hal_device: IreeObject, address: int, size: int) -> IreeObject:
    """A buffer that stands for memory on the device, and does not own it. IREE takes it as a DLPack tensor of bytes."""
    with process.current.lock:
        _managed.tensor.data = address
        _managed.tensor.shape[0] = size
        return hal_device.from_dlpack_capsule(dlpack.capsule_of(_managed)).get_buffer()


def borrow_aligned(hal_device: IreeObject, address: int, size: int) -> Borrowed:
    """The same from the aligned address at or before this one."""
    offset = address % calls.ALIGNMENT
    return Borrowed(import_memory(hal_device, address - offset, size + offset), offset)


def copy_to_host(lent: Operand, device: DeviceInfo) -> Operand:
    """A copy of another library's array on a card, with the same strides."""
    layout = lent.layout
    with cards.entered(device.number):
        card = cards.card(device.number)
        call = calls.Call(card, [lent], calls.lent_streams([lent], device.number))
        span = memory.download(call.stream, call.argument(lent, is_mutable=False), layout.span)
        card.faults.raise_any()
    on_host = Layout(layout.dtype, layout.stored, layout.shape, layout.steps)
    return Operand(on_host, span.ctypes.data - layout.low, True, span)


class CudaDriver(GpuDriver):
    """The buffer of one of its arrays is an `Allocation`."""

    name = "cuda"
    remedy = "install NVIDIA's driver, 525 or later, so that libcuda can be loaded"

    @property
    def hal_driver(self) -> IreeObject:
        load_alias()
        return super().hal_driver

    def read_machines(self, listings: list[Listing]) -> list[Machine | Unusable]:
        """IREE has started CUDA, and lists the devices in its order."""
        return [_machine(ordinal) for ordinal in range(len(listings))]

    @contextmanager
    def entered(self, device: DeviceInfo) -> Iterator[None]:
        with cards.entered(device.number):
            yield

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        return CudaExecutor(self, module, device)

    def release(self) -> str:
        version = ctypes.c_int()
        api.call("cuDriverGetVersion", ctypes.byref(version))
        return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"

    def synchronize(self) -> None:
        cards.synchronize()

    def borrow(self, device: DeviceInfo, address: int, size: int) -> Borrowed:
        return borrow_aligned(self.hal_device(device), address, size)

    def allocate(self, device: DeviceInfo, size: int) -> cards.Allocation:
        with self.entered(device):
            return cards.Allocation(cards.card(device.number), size)

    def upload(self, device: DeviceInfo, data: np.ndarray | memoryview) -> cards.Allocation:
        allocation = self.allocate(device, len(data))
        with self.entered(device):
            memory.upload(cards.card(device.number).stream, allocation.address, data)
        return allocation

    def download(self, device: DeviceInfo, buffer: cards.Allocation) -> np.ndarray:
        with self.entered(device):
            card = cards.card(device.number)
            data = memory.download(card.stream, buffer.address, buffer.size)
            card.faults.raise_any()
            return data
