"""Devices by name: where a launch runs, and what `rd.compile` means by a target."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from rudac.errors import DeviceError
from rudac.runtime.drivers import registry
from rudac.runtime.drivers.interface import DeviceInfo
from rudac.targets.machine import Machine
from rudac.targets.named import ALIASES, NAMED, PLANE_DIMS, interpreter_machine

#: The names of the CPU, with those of IREE's drivers for it.
_CPU_NAMES = ("cpu", "local-task", "local-sync")


@dataclass(frozen=True)
class Device:
    """Where a launch runs: one of a driver's devices, or the interpreter. All but `name` is for the interpreter."""

    name: str
    #: Whether the interpreter raises on what a device would hide.
    strict: bool = True
    _interpreted_plane: int = field(default=32, repr=False)
    #: The GPU whose code the interpreter runs, as the compiler's passes leave it.
    target: str | None = None

    @property
    def driver(self) -> str:
        return self.name.partition(":")[0]

    @property
    def is_interpreter(self) -> bool:
        return self.name == "interpret"

    @property
    def is_gpu(self) -> bool:
        """Whether its arrays are out of the host's reach."""
        return not self.is_interpreter and registry.get(self.driver).is_gpu

    @property
    def info(self) -> DeviceInfo:
        """What its driver knows of it."""
        driver, _, number = self.name.partition(":")
        return next(info for info in registry.get(driver).devices() if info.number == int(number or 0))

    @property
    def machine(self) -> Machine:
        if not self.is_interpreter:
            return self.info.machine
        return named_machine(self.target) if self.target else interpreter_machine(self._interpreted_plane)

    @property
    def plane_dim(self) -> int:
        """The units in a plane: what `rd.PLANE_DIM` is on this device."""
        return self.machine.plane_dim


def devices() -> list[Device]:
    """The devices that this machine can launch on."""
    found = []
    for driver in registry.runnable().values():
        with suppress(DeviceError):
            found += [Device(info.name) for info in driver.devices()]
    return [*found, Device("interpret")]


def _find(name: str) -> Device:
    """The name is a driver's, which may be followed by ":" or "://" and then a number or IREE's path."""
    driver_name, _, path = name.partition(":")
    path = path.removeprefix("//")
    if not path and driver_name in _CPU_NAMES:
        return Device("cpu")
    if not path and driver_name == "interpret":
        return Device("interpret")
    driver = registry.runnable().get(driver_name)
    if driver is None or not driver.is_gpu:
        raise DeviceError(
            f"there is no back end for the device {name!r}",
            'use "cpu", "vulkan", "cuda", "hip", "metal" or "interpret"',
        )
    for info in driver.devices():
        if path in ("", str(info.number), info.path):
            return Device(info.name)
    numbers = ", ".join(str(info.number) for info in driver.devices())
    raise DeviceError(f"there is no device {name!r}", driver.why_unusable(path) or f"{driver.name} has {numbers}")


def synchronize() -> None:
    """Wait until every launch has run. This raises the `KernelFault` of any that had returned before it faulted."""
    for driver in registry.runnable().values():
        driver.synchronize()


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
    if not found.is_interpreter:
        raise DeviceError('plane_dim=, strict= and target= apply only to the "interpret" device')
    if plane_dim is not None and plane_dim not in PLANE_DIMS:
        raise DeviceError(f"plane_dim must be a power of two up to {max(PLANE_DIMS)}, not {plane_dim!r}")
    target = target or found.target
    if target and (plane_dim or not named_machine(target).is_gpu):
        raise DeviceError(f"the interpreter's target is a GPU, which sets plane_dim itself, not {target!r}")
    return Device(found.name, found.strict if strict is None else strict, int(plane_dim or found.plane_dim), target)


def named_machine(target: object) -> Machine:
    """What `rd.compile` means by a target: a named one, or one of this machine's devices, such as "cpu" or "cuda:1"."""
    drivers = registry.runnable()
    if isinstance(target, str):
        if machine := NAMED.get(ALIASES.get(target, target)):
            return machine
        driver = drivers.get(re.sub(r":\d+\Z", "", target))
        if driver and (driver.is_gpu or target == driver.name):
            return device(target).machine
    raise DeviceError(f"there is no back end for the target {target!r}", f"use one of {', '.join([*drivers, *NAMED])}")
