"""What the GPUs that IREE opens have in common: finding them, their buffers, and calls that copy arrays to them."""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import RLock
from typing import NamedTuple, TypedDict

import numpy as np

from rudac.errors import DeviceError, KernelFault
from rudac.ir.dtypes import DType
from rudac.runtime import arenas, process, sections
from rudac.runtime.drivers import vm
from rudac.runtime.drivers.interface import Argument, DeviceInfo, Driver, Executor, Module
from rudac.runtime.operands import ArrayLibrary, GpuArray, Operand
from rudac.runtime.process import USE_SPAWN, IreeObject
from rudac.targets.machine import Machine

#: A kernel reads a buffer's first element in place of one that is out of range, so no buffer is empty.
_LEAST_BYTES = 8


class Listing(TypedDict):
    """IREE's description of a device, by which it opens that."""

    device_id: int
    name: str
    path: str


class Unusable(NamedTuple):
    """Stands for the machine of a device that is left out. The devices after it keep their numbers."""

    reason: str


class Borrowed(NamedTuple):
    """A buffer over memory that another library owns. The address that was asked for is `offset` bytes into it."""

    buffer: IreeObject
    offset: int


class GpuDriver(Driver):
    """A subclass reads its devices' properties from the maker's library, since IREE reports few."""

    #: What to do if there is no device.
    remedy: str
    #: Whether downloads have to ask for cached memory on the host.
    needs_cached_staging = False

    def __init__(self) -> None:
        self._listings: list[Listing] = []
        self._devices: list[DeviceInfo] = []
        self._unusable: dict[str, str] = {}

    @abstractmethod
    def read_machines(self, listings: list[Listing]) -> Sequence[Machine | Unusable]: ...

    def is_usable(self, listing: Listing) -> bool:
        return True

    def borrow(self, device: DeviceInfo, address: int, size: int) -> Borrowed:
        """Only a driver on whose devices another library keeps arrays needs this."""
        raise NotImplementedError

    @contextmanager
    def entered(self, device: DeviceInfo) -> Iterator[None]:
        """Every use of a device goes inside this, one thread at a time.

        IREE records a Vulkan copy in the queue's command pool without holding the queue's mutex.
        """
        with sections.running.entered(), process.current.open_once((RLock, device.name), RLock):
            yield

    @property
    def hal_driver(self) -> IreeObject:
        return process.current.hal_driver(self.name)

    def devices(self) -> list[DeviceInfo]:
        if not self._devices:
            self._find_devices()
        return self._devices

    def _find_devices(self) -> None:
        try:
            listings = [listing for listing in self.hal_driver.query_available_devices() if self.is_usable(listing)]
            machines = self.read_machines(listings)
        except (OSError, RuntimeError, ValueError, KeyError) as error:
            # IREE's message opens with a place in its own source.
            reason = str(error).split("; ", 1)[-1]
            raise DeviceError(f"{self.name} is not available: {reason}", self.remedy) from None
        self._listings = listings
        self._unusable = {str(at): found.reason for at, found in enumerate(machines) if isinstance(found, Unusable)}
        self._devices = [
            DeviceInfo(number, machine, listing["name"], listing["path"])
            for number, (machine, listing) in enumerate(zip(machines, listings, strict=True))
            if not isinstance(machine, Unusable)
        ]
        if not self._devices:
            raise DeviceError(f"there is no {self.name} device", "; ".join(self._unusable.values()) or self.remedy)

    def why_unusable(self, path: str) -> str | None:
        return self._unusable.get(path)

    def hal_device(self, device: DeviceInfo) -> IreeObject:
        return process.current.open_once(device.name, lambda: self.create_device(device))

    def create_device(self, device: DeviceInfo) -> IreeObject:
        is_forked = process.current.is_forked
        try:
            created = self.hal_driver.create_device(self._listings[device.number])
        except (RuntimeError, ValueError) as error:
            remedy = USE_SPAWN if is_forked else None
            raise DeviceError(f"cannot open {device.name}: {vm.first_line(error)}", remedy) from None
        if is_forked and hasattr(libc := ctypes.CDLL(None), "on_exit"):
            # Mesa's exit handler would wait for the parent's threads. This ends the child just before it.
            libc.on_exit(libc._exit, None)
        return created

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        return _GpuExecutor(self, module, device)

    @contextmanager
    def _moving(self, device: DeviceInfo, size: int) -> Iterator[IreeObject]:
        """IREE's device, for a transfer or an allocation of so many bytes."""
        if size > device.machine.buffer_bytes:
            raise DeviceError(
                f"an array spans {size} bytes, and {device.name} can address {device.machine.buffer_bytes} in one",
                "split it, or pass a dense copy of a strided view",
            )
        try:
            with self.entered(device):
                yield self.hal_device(device)
        except (RuntimeError, ValueError, MemoryError) as error:
            raise DeviceError(f"{device.name} cannot move or hold {size} bytes: {vm.first_line(error)}") from None

    def allocate(self, device: DeviceInfo, size: int) -> IreeObject:
        with self._moving(device, size) as hal_device:
            return hal_device.allocator.allocate_buffer(*_device_memory(), max(size, _LEAST_BYTES))

    def upload(self, device: DeviceInfo, data: np.ndarray | memoryview) -> IreeObject:
        if len(data) == 0:
            return self.allocate(device, 0)
        with self._moving(device, len(data)) as hal_device:
            return hal_device.allocator.allocate_buffer_copy(*_device_memory(), hal_device, data)

    def download(self, device: DeviceInfo, buffer: IreeObject) -> np.ndarray:
        size = buffer.byte_length()
        with self._moving(device, size) as hal_device:
            staging = hal_device.allocator.allocate_buffer(*_staging_memory(self.needs_cached_staging), size)
            done = hal_device.create_semaphore(0)
            hal_device.queue_copy(buffer, staging, [(done, 0)], [(done, 1)])
            process.iree().HalFence.create_at(done, 1).wait()
            return staging.map().asarray([size], np.dtype(np.uint8))


def _device_memory() -> tuple[int, int]:
    """IREE's memory type and usage for a kernel's buffers."""
    iree = process.iree()
    return int(iree.MemoryType.DEVICE_LOCAL), int(iree.BufferUsage.DEFAULT)


def _staging_memory(is_cached: bool) -> tuple[int, int]:
    """The same for memory on the host that the device can write."""
    iree = process.iree()
    memory_type = int(iree.MemoryType.HOST_LOCAL) | int(iree.MemoryType.DEVICE_VISIBLE)
    if is_cached:
        memory_type |= int(iree.MemoryType.HOST_CACHED)
    return memory_type, int(iree.BufferUsage.TRANSFER) | int(iree.BufferUsage.MAPPING_SCOPED)


def copy_back(span: np.ndarray, operand: Operand) -> None:
    """Update a `Mut` array on the host from a copy of its span."""
    downloaded = replace(operand, address=span.ctypes.data - operand.layout.low, owner=span)
    # Only the array's own elements are written: what lies between them may be another argument's.
    operand.as_numpy()[...] = downloaded.as_numpy()


def lender(operand: Operand) -> ArrayLibrary | None:
    """The library in whose memory on the GPU an operand lies."""
    return operand.layout.library if operand.layout.device else None


def marshal(arguments: list[Argument], push_buffer: Callable[[IreeObject, int, Operand], int]) -> IreeObject:
    """IREE's list of arguments.

    `push_buffer` adds the buffer of the tensor at a position, and returns how many bytes into that its span starts.
    """
    marshalled = process.iree().VmVariantList(32)
    for at, argument in enumerate(arguments):
        if not isinstance(argument, Operand):
            push = marshalled.push_float if type(argument) is float else marshalled.push_int
            push(argument)
            continue
        layout = argument.layout
        offset, *sizes_and_strides = layout.numbers
        skipped = push_buffer(marshalled, at, argument)
        for number in offset + skipped // layout.dtype.itemsize, *sizes_and_strides:
            marshalled.push_int(number)
    return marshalled


class _GpuExecutor:
    """An array on the host is copied to the device for the call, and back if it is `Mut`."""

    def __init__(self, driver: GpuDriver, module: Module, device: DeviceInfo) -> None:
        self._driver = driver
        self._module = module
        self._device = device
        self._context: vm.Context | None = None

    def __call__(self, arguments: list[Argument], size: int) -> list[object]:
        with self._driver.entered(self._device):
            if self._context is None or self._context.process is not process.current:
                self._context = vm.Context(self._module, self._driver.hal_device(self._device))
            return self._run(self._context, arguments)

    def _run(self, context: vm.Context, arguments: list[Argument]) -> list[object]:
        marshalled, to_download = self._marshal(arguments)
        lenders = [lender(argument) for argument in arguments if isinstance(argument, Operand)]
        results = []
        with context.lock:
            try:
                for dtype, shape, size in context.result_types(marshalled):
                    result, buffer = self._allocate(dtype, shape, size, lenders[0] if lenders else None)
                    marshalled.push_ref(buffer)
                    results.append(result)
                # IREE has a stream of its own, and the call returns once that is idle.
                for library in set(filter(None, lenders)):
                    library.synchronize(self._device.number)
                context.run(marshalled)
            except vm.FAILURES as error:
                explained = context.explain(error)
                if isinstance(explained, KernelFault):
                    self._download(to_download)
                raise explained from None
            finally:
                arenas.note_use(context, self._device.name)
        self._download(to_download)
        return results

    def _marshal(self, arguments: list[Argument]) -> tuple[IreeObject, list[tuple[Operand, IreeObject]]]:
        """IREE's list of arguments, and the `Mut` arrays on the host with the buffers that they were copied to."""
        to_download = []

        def push_buffer(marshalled: IreeObject, at: int, tensor: Operand) -> int:
            layout, skipped = tensor.layout, 0
            if tensor.gpu_array:
                buffer = tensor.gpu_array.buffer
            elif lender(tensor):
                buffer, skipped = self._borrow(tensor.address + layout.low, layout.span)
            else:
                buffer = self._driver.upload(self._device, tensor.span())
                if self._module.signature.parameters[at].mutable and layout.count:
                    to_download.append((tensor, buffer))
            marshalled.push_ref(buffer)
            return skipped

        return marshal(arguments, push_buffer), to_download

    def _borrow(self, address: int, size: int) -> Borrowed:
        if size == 0:
            return Borrowed(self._driver.allocate(self._device, 0), 0)
        return self._driver.borrow(self._device, address, size)

    def _allocate(
        self, dtype: DType, shape: tuple[int, ...], size: int, library: ArrayLibrary | None
    ) -> tuple[object, IreeObject]:
        """A result, and its buffer."""
        if library:
            array, address = library.allocate_on_gpu(dtype, shape, self._device.number)
            return array, self._borrow(address, size).buffer
        buffer = self._driver.allocate(self._device, size)
        return GpuArray(dtype, shape, buffer), buffer

    def _download(self, copied: list[tuple[Operand, IreeObject]]) -> None:
        for operand, buffer in copied:
            copy_back(self._driver.download(self._device, buffer), operand)
