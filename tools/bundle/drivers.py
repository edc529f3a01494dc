"""The drivers that take the place of rudac's own in a bundle, whose code is for one machine of each kind."""

from dataclasses import replace

import numpy as np

from rudac.errors import DeviceError
from rudac.ir.text.parser import parse
from rudac.runtime.artifacts import description
from rudac.runtime.drivers.interface import Argument, DeviceInfo, Driver, Executor, Module
from rudac.runtime.drivers.interpreter import interpreting
from rudac.runtime.operands import GpuArray, Operand
from rudac.runtime.process import IreeObject
from rudac.targets.machine import Machine


def _on_host(argument: Argument) -> Argument:
    if isinstance(argument, Operand) and argument.gpu_array:
        return replace(argument, address=argument.gpu_array.buffer.ctypes.data)
    return argument


class Interpreted(Driver):
    """While a bundle is built, the interpreter plays the GPU, so that each test goes on to compile all its kernels.

    Its buffers are NumPy arrays of bytes.
    """

    def __init__(self, machine: Machine) -> None:
        self.name = machine.driver
        self._machine = machine

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, self._machine, model="the interpreter")]

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        targets = description.read(module.data, module.signature.name).targets
        ir = next(target.ir for target in targets if target.machine.driver == self.name)
        interpret = interpreting(parse(ir), strict=False)

        def execute(arguments: list[Argument], size: int) -> list[object]:
            results = map(np.asarray, interpret([_on_host(argument) for argument in arguments], size))
            return [
                GpuArray(dtype, result.shape, result.flatten().view(np.uint8))
                for (dtype, _), result in zip(module.signature.results, results, strict=True)
            ]

        return execute

    def upload(self, device: DeviceInfo, data: np.ndarray | memoryview) -> np.ndarray:
        return np.array(data, np.uint8)

    def download(self, device: DeviceInfo, buffer: np.ndarray) -> np.ndarray:
        return buffer.copy()


class Retargeted(Driver):
    """The first device of a real driver, which passes for the given machine."""

    def __init__(self, real: Driver, machine: Machine) -> None:
        self.name = real.name
        self._real = real
        self._machine = machine

    def devices(self) -> list[DeviceInfo]:
        return [replace(self._real.devices()[0], machine=self._machine)]

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        return self._real.load(module, device)

    def synchronize(self) -> None:
        self._real.synchronize()

    def upload(self, device: DeviceInfo, data: np.ndarray | memoryview) -> IreeObject:
        return self._real.upload(device, data)

    def download(self, device: DeviceInfo, buffer: IreeObject) -> np.ndarray:
        return self._real.download(device, buffer)


class Absent(Driver):
    """A driver for which the bundle has no code."""

    def __init__(self, name: str) -> None:
        self.name = name

    def devices(self) -> list[DeviceInfo]:
        raise DeviceError(f"the bundle has no target for {self.name}")

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        raise NotImplementedError
