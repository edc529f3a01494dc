"""The CPU as a device: which targets it runs."""

import ctypes
import os
import platform
import sys
from contextlib import suppress
from functools import cache

from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

from rudac.errors import DeviceError
from rudac.runtime.drivers.interface import DeviceInfo, Driver, Executor, Module
from rudac.runtime.drivers.native.calls import CpuExecutor
from rudac.targets.cpus import CPUS
from rudac.targets.named import NAMED

_AT_HWCAP2, _HWCAP2_BF16 = 26, 1 << 14


def _features_from_linux() -> set[str]:
    """Those that NumPy does not report."""
    if platform.machine() == "riscv64":
        return {"RV64GC"}
    if platform.machine() == "aarch64":
        return {"ASIMDBF16"} if ctypes.CDLL(None).getauxval(_AT_HWCAP2) & _HWCAP2_BF16 else set()
    # The first core's flags come early, and reading all of them is slow on a large machine.
    with suppress(OSError), open("/proc/cpuinfo") as cores:
        if "avx_vnni" in next((line for line in cores if line.startswith("flags")), "").split():
            return {"AVXVNNI"}
    return set()


@cache
def features() -> frozenset[str]:
    """What this machine has, by the names in `CPUS`."""
    found = {name for name, is_present in __cpu_features__.items() if is_present}
    return frozenset(found | _features_from_linux() if sys.platform == "linux" else found)


@cache
def runnable_targets() -> tuple[str, ...]:
    """The CPU targets whose code this machine can run, with the fastest first."""
    return tuple(name for name, cpu in CPUS.items() if features().issuperset(cpu.required_features))


def host_target() -> str:
    """The target that "cpu" compiles for: the best that this machine runs, unless `RUDAC_CPU` names another."""
    targets = runnable_targets()
    if not targets:
        raise DeviceError(
            f"this {platform.machine()} CPU is not x86-64 with SSE4.2, 64-bit Arm or 64-bit RISC-V",
            'device="interpret" runs anywhere, slowly',
        )
    chosen = os.environ.get("RUDAC_CPU")
    if chosen and chosen not in targets:
        raise DeviceError(f"RUDAC_CPU is {chosen!r}, but this machine runs only {', '.join(targets)}")
    return chosen or next(name for name in targets if features().isdisjoint(CPUS[name].slow_with_features))


class CpuDriver(Driver):
    name = "cpu"
    is_gpu = False

    def devices(self) -> list[DeviceInfo]:
        return [DeviceInfo(0, NAMED[f"cpu:{host_target()}"])]

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        return CpuExecutor(module)
