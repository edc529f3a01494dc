"""The devices that code can run on, and the CPU targets that this machine can execute."""

import os
import platform
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from rudac.errors import DeviceError

_AVX2 = ("AVX2", "FMA3", "F16C")
#: The features that each CPU target's code uses, under NumPy's names for them. The fastest target comes first.
CPU_FEATURES = {
    "x86-64-v4": (*_AVX2, "AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
    "x86-64-v3": _AVX2,
    "aarch64": ("ASIMD",),
}


@dataclass(frozen=True)
class Device:
    """Where a launch runs. `strict` makes the interpreter raise on what a device would hide."""

    name: str
    strict: bool = True


def devices() -> list[Device]:
    """The devices that this machine can launch on."""
    return [Device("cpu"), Device("interpret")] if runnable_targets() else [Device("interpret")]


def device(name: str | Device | None = None, *, strict: bool | None = None) -> Device:
    """The device of that name: "cpu", which is the default, or "interpret"."""
    found = name if isinstance(name, Device) else Device("cpu" if name is None else str(name))
    if found.name not in ("cpu", "interpret"):
        raise DeviceError(f"there is no back end for the device {found.name!r}", 'use "cpu" or "interpret"')
    if strict is not None and found.name != "interpret":
        raise DeviceError('strict= applies only to the "interpret" device')
    return found if strict is None else Device(found.name, strict)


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


def thread_count() -> int:
    """`RUDAC_THREADS`, or one for each CPU that the process may use. IREE's scheduler takes at most 64."""
    setting = os.environ.get("RUDAC_THREADS")
    if setting and not (setting.isdecimal() and int(setting) > 0):
        raise DeviceError(f"RUDAC_THREADS must be a positive integer, not {setting!r}")
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(int(setting or usable), 64)
