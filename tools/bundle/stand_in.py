"""While a bundle is built, the interpreter plays the GPU, so that each test goes on to compile all its kernels."""

from typing import Any

import numpy as np

from rudac.ir.faults import Site
from rudac.ir.signature import Signature
from rudac.ir.text.parser import parse
from rudac.jit.building import interpreter
from rudac.runtime import description, transfers, vm
from rudac.runtime.device_arrays import DeviceArray, Resident
from rudac.runtime.devices import Device


class _Module:
    def __init__(
        self, data: bytes, signature: Signature, refusals: list[str], sites: list[Site], device: Device
    ) -> None:
        target, _ = description.choose(description.read(data, signature.name), signature.name, device)
        self._execute, self._signature, self._device = interpreter(parse(target["ir"]), False), signature, device

    def __call__(self, values: list[Any], size: int) -> list[Any]:
        def on_host(value: Any) -> Any:
            is_resident = type(value) is tuple and isinstance(value[1], Resident)
            return (value[0], value[1].buffer.ctypes.data) if is_resident else value

        results = zip(self._signature.results, self._execute([*map(on_host, values)], size), strict=True)
        return [DeviceArray(self._device, dtype, x.shape, x.flatten().view(np.uint8)) for (dtype, _), x in results]


def install() -> None:
    vm.GpuModule = _Module
    transfers.upload = transfers.download = lambda device, data: np.array(data, np.uint8)
