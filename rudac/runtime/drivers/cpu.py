"""The CPU as a device: which targets it runs."""

import os
import platform
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from rudac.errors import DeviceError
from rudac.runtime.drivers.interface import DeviceInfo, Driver, Executor, Module
from rudac.runtime.drivers.native.calls import CpuExecutor
from rudac.targets.cpus import CPUS
from rudac.targets.named import NAMED


@cache
def runnable_targets() -> tuple[str, ...]:
    """The CPU targets whose code this machine can run, with the fastest first."""
    return tuple(name for name, cpu in CPUS.items() if all(map(__cpu_features__.get, cpu.required_features)))


def host_target() -> str:
    """The target that "cpu" compiles for: the best that this machine runs, unless `RUDAC_CPU` names another."""
    targets = runnable_targets()
    if not targets:
        raise DeviceError(
            f"this {platform.machine()} CPU has neither AVX2 with FMA nor 64-bit NEON",
            'device="interpret" runs anywhere, slowly',
        )
    chosen = os.environ.get("RUDAC_CPU")
    if chosen and chosen not in targets:
        raise DeviceError(f"RUDAC_CPU is {chosen!r}, but this machine runs only {', '.join(targets)}")
    return chosen or next(name for name in targets if not any(map(__cpu_features__.get, CPUS[name].slow_with_features)))


class CpuDriver(Driver):
    name = "cpu"
    is_gpu = False

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, NAMED[f"cpu:{host_target()}"])]

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        return CpuExecutor(module)
