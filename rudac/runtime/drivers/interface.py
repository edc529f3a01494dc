"""What the rest of the runtime asks of a driver."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from rudac.ir.faults import Site
from rudac.ir.signature import Signature
from rudac.runtime.operands import Operand
from rudac.runtime.process import IreeObject
from rudac.targets.machine import Machine

#: A checked argument: a tensor that the code can address as it lies, or a scalar as an i64 or an f64.
Argument: TypeAlias = Operand | int | float

#: Runs a call. It takes an argument for each parameter, with a kernel's cube counts at the end, and a measure of the
#: call's size. Each result is a NumPy array, a `GpuArray`, or an array of the first tensor's library.
Executor: TypeAlias = Callable[[list[Argument], int], list[object]]


@dataclass(frozen=True)
class DeviceInfo:
    """A device that a driver has found."""

    #: Its position among the driver's devices.
    number: int
    machine: Machine
    #: The maker's name for it, and the path in IREE's URI.
    model: str = ""
    path: str = ""

    @property
    def name(self) -> str:
        return f"{self.machine.driver}:{self.number}" if self.number else self.machine.driver


class Module(NamedTuple):
    """Compiled code, and what is needed to explain its failures."""

    #: The contents of a `.vmfb` file.
    data: bytes
    signature: Signature
    #: The messages of its checks.
    refusals: list[str]
    #: The places at which it can fault, by number.
    sites: list[Site]
    #: The names of its kernels, by number.
    kernels: Sequence[str] = ()


class Driver(ABC):
    #: The first part of the names of its targets and devices, such as "cuda".
    name: str
    #: Whether its memory is out of the host's reach, so that arrays go through `upload` and `download`.
    is_gpu = True

    @abstractmethod
    def devices(self) -> list[DeviceInfo]:
        """If there is none, this raises a `DeviceError` that says why."""

    @abstractmethod
    def load(self, module: Module, device: DeviceInfo) -> Executor: ...

    def release(self) -> str:
        """The version of the maker's driver, unless that is in each device's `model` or comes with the system."""
        return ""

    def why_unusable(self, path: str) -> str | None:
        """The reason, if this is the number of a device that `devices` has left out."""
        return None

    def synchronize(self) -> None:  # noqa: B027 - most drivers' launches return when they are done
        """Wait for the launches that have returned early, and raise a fault that one of them has had."""

    def upload(self, device: DeviceInfo, data: np.ndarray | memoryview) -> IreeObject:
        """A new buffer on a GPU, with a copy of the bytes."""
        raise NotImplementedError

    def download(self, device: DeviceInfo, buffer: IreeObject) -> np.ndarray:
        """The bytes of a buffer on a GPU."""
        raise NotImplementedError
