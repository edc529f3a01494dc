"""The devices that code can run on, and the CPU targets that this machine can execute."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from rudac.errors import DeviceError
from rudac.runtime import cgroups
from rudac.runtime.gpus import CUDA_GENERATIONS, REMEDIES, Gpu, cuda_machine, gpus, vulkan_machine
from rudac.targets.machine import Machine

_AVX2 = ("AVX2", "FMA3", "F16C")
#: The features that each CPU target's code uses, under NumPy's names for them. The fastest target comes first.
CPU_FEATURES = {
    "x86-64-v4": (*_AVX2, "AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
    "x86-64-v3": _AVX2,
    "aarch64": ("ASIMD",),
}
_CPU_PLANES = {"x86-64-v4": 16, "x86-64-v3": 8, "aarch64": 4}
#: Targets that code can be made for, but that `rd.load` does not open and that nothing has run on.
COMPILE_ONLY = (
    *(
        Machine("hip", name, width, shared_bytes=65536)
        for name, width in (("gfx90a", 64), ("gfx942", 64), ("gfx1100", 32))
    ),
    Machine("metal", "apple7", 32, shared_bytes=32768, buffer_bytes=1 << 31, lacks=("shaderFloat64",)),
)
SPAWN = "a GPU's state does not survive a fork: start the process with the 'spawn' method"
_PLANES = (1, 2, 4, 8, 16, 32, 64, 128)


@dataclass(frozen=True)
class Device:
    """Where a launch runs. `strict` makes the interpreter raise on what a device would hide."""

    name: str
    strict: bool = True
    _interpreted_plane: int = field(default=32, repr=False)
    #: The GPU whose code the interpreter runs, as the compiler's passes leave it.
    target: str | None = None

    @property
    def driver(self) -> str:
        return self.name.partition(":")[0]

    @property
    def number(self) -> int:
        return int(self.name.partition(":")[2] or 0)

    @property
    def is_gpu(self) -> bool:
        """Whether its arrays are out of the host's reach."""
        return self.driver in REMEDIES

    @property
    def gpu(self) -> Gpu:
        return gpus(self.driver)[self.number]

    @property
    def machine(self) -> Machine:
        if self.name == "interpret":
            return named_machine(self.target) if self.target else Machine("interpret", "numpy", self._interpreted_plane)
        return named_machine(f"cpu:{host_target()}") if self.name == "cpu" else self.gpu.machine

    @property
    def plane_dim(self) -> int:
        """The units in a plane: what `rd.PLANE_DIM` is on this device."""
        return self.machine.plane_dim


def _gpu_device(driver: str, number: int) -> Device:
    return Device(f"{driver}:{number}" if number else driver)


def devices() -> list[Device]:
    """The devices that this machine can launch on."""
    found = [Device("cpu")] if runnable_targets() else []
    for driver in REMEDIES:
        with suppress(DeviceError):
            found += [_gpu_device(driver, number) for number in range(len(gpus(driver)))]
    return [*found, Device("interpret")]


def _find(name: str) -> Device:
    driver, path = re.split(r":(?://)?|$", name, maxsplit=1)
    if not path and driver in ("cpu", "interpret", "local-task", "local-sync"):
        return Device("cpu" if driver.startswith("local") else driver)
    if driver not in REMEDIES:
        raise DeviceError(f"there is no back end for the device {name!r}", 'use "cpu", "vulkan", "cuda" or "interpret"')
    for number, gpu in enumerate(gpus(driver)):
        if path in ("", str(number), gpu.info["path"]):
            return _gpu_device(driver, number)
    raise DeviceError(f"there is no device {name!r}", f"{driver} has {len(gpus(driver))}, numbered from 0")


def device(
    name: str | Device | None = None,
    *,
    plane_dim: int | None = None,
    strict: bool | None = None,
    target: str | None = None,
) -> Device:
    """The device of that name: "cpu", which is the default, "vulkan", "cuda", "cuda:1", an IREE URI, or "interpret".

    With a GPU as its `target`, such as "cuda:sm_80", the interpreter runs what would be compiled for that GPU.
    """
    found = name if isinstance(name, Device) else _find("cpu" if name is None else str(name))
    if strict is None and plane_dim is None and target is None:
        return found
    if found.name != "interpret":
        raise DeviceError('plane_dim=, strict= and target= apply only to the "interpret" device')
    if plane_dim not in (None, *_PLANES):
        raise DeviceError(f"plane_dim must be a power of two up to {_PLANES[-1]}, not {plane_dim!r}")
    if (target := target or found.target) and (plane_dim or not named_machine(target).is_gpu):
        raise DeviceError(f"the interpreter's target is a GPU, which sets plane_dim itself, not {target!r}")
    return Device(found.name, found.strict if strict is None else strict, int(plane_dim or found.plane_dim), target)


def named_machine(target: Any) -> Machine:
    """What `rd.compile` means by a target. A driver's name alone is this machine's device."""
    named = [Machine("cpu", name, width) for name, width in _CPU_PLANES.items()]
    named += [*map(vulkan_machine, _PLANES[2:]), *map(cuda_machine, CUDA_GENERATIONS), *COMPILE_ONLY]
    if found := [machine for machine in named if str(machine) == ("metal:apple7" if target == "metal" else target)]:
        return found[0]
    if isinstance(target, str) and re.fullmatch(r"cpu|(vulkan|cuda)(:\d+)?", target):
        return device(target).machine
    choices = ", ".join(["cpu", *REMEDIES, *map(str, named)])
    raise DeviceError(f"there is no back end for the target {target!r}", f"use one of {choices}")


@cache
def runnable_targets() -> tuple[str, ...]:
    present = import_module("numpy._core._multiarray_umath").__cpu_features__
    return tuple(target for target, needed in CPU_FEATURES.items() if all(map(present.get, needed)))


def host_target() -> str:
    """The target that "cpu" compiles for: the best that this machine runs, unless `RUDAC_CPU` names another."""
    targets, chosen = runnable_targets(), os.environ.get("RUDAC_CPU")
    if not targets:
        raise DeviceError(
            f"this {platform.machine()} CPU has neither AVX2 with FMA nor 64-bit NEON",
            'device="interpret" runs anywhere, slowly',
        )
    if chosen and chosen not in targets:
        raise DeviceError(f"RUDAC_CPU is {chosen!r}, but this machine runs only {', '.join(targets)}")
    return chosen or targets[0]


def usable_cpus() -> int:
    """The CPUs that the process may run on, or as many as its quota of CPU time pays for."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cgroups.cpu_quota() or allowed)


def thread_count() -> int:
    """`RUDAC_THREADS`, or one for each CPU that the process may use. IREE's scheduler takes at most 64."""
    setting = os.environ.get("RUDAC_THREADS")
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise DeviceError(f"RUDAC_THREADS must be a positive integer, not {setting!r}")
    return min(int(setting or usable_cpus()), 64)
