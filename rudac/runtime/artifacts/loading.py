"""Choosing which of an artifact's targets can run here, and loading it."""

from dataclasses import replace

from rudac.errors import ArtifactError, DeviceError
from rudac.ir.faults import Site
from rudac.runtime import devices
from rudac.runtime.artifacts import description, probe
from rudac.runtime.artifacts.description import Description, Target
from rudac.runtime.devices import Device
from rudac.runtime.drivers import registry
from rudac.runtime.drivers.cpu import runnable_targets
from rudac.runtime.drivers.interface import Module
from rudac.runtime.launcher import Launcher
from rudac.targets.machine import Machine


class _AbsentDevice(ArtifactError, DeviceError):
    """The fault may be the file's, or the machine's."""


def _find_device(name: str | Device, origin: str) -> Device:
    try:
        return devices.device(name)
    except DeviceError as error:
        remedy = f"{error.remedy}; or compile it for a device that is here"
        raise _AbsentDevice(f"{origin} cannot run here: {error.message}", remedy) from None


def _check_cpu(target: Target, origin: str) -> None:
    architecture = target.machine.architecture
    if architecture not in runnable_targets():
        runnable = " or ".join(f'"cpu:{name}"' for name in runnable_targets())
        raise ArtifactError(
            f"{origin} is for {architecture} CPUs, with {', '.join(target.cpu_features)}, and this is not one",
            f"compile it with target={runnable}" if runnable else None,
        )


def _check_gpu(target: Target, origin: str, gpu: Machine) -> None:
    if not gpu.runs_code_for(target.machine.architecture):
        raise ArtifactError(
            f"{origin} is for {target.machine}, and this device is {gpu}", f'compile it with target="{gpu}"'
        )
    if shortfall := gpu.shortfall(target.demands):
        raise ArtifactError(f"{origin} needs {shortfall.missing}", shortfall.remedy)


def _device_for(target: Target, origin: str, device: Device | None) -> Device:
    """The given device, or else the first of the target's driver, once it is known to run the target."""
    device = device or _find_device(target.machine.driver, origin)
    if device.is_gpu:
        _check_gpu(target, origin, device.machine.at(target.machine.plane_dim))
    else:
        _check_cpu(target, origin)
    return device


def choose(described: Description, origin: str, device: str | Device | None) -> tuple[Target, Device]:
    """The first target that can run on the device, or with no device, on any. `origin` names the file in errors."""
    if described.iree_version != description.iree_version():
        raise ArtifactError(
            f"{origin} needs IREE {described.iree_version}, but the runtime is {description.iree_version()}",
            f"install iree-base-runtime~={described.iree_version}.0, or compile it again",
        )
    wanted = None if device is None else _find_device(device, origin)
    candidates = described.targets
    if wanted:
        candidates = [target for target in candidates if target.machine.driver == wanted.driver]
        if not candidates:
            held = " and ".join(str(target.machine) for target in described.targets)
            raise ArtifactError(
                f"{origin} is for {held}, and cannot run on {wanted.driver}",
                f'compile it with target="{wanted.driver}"',
            )
    failures = []
    for target in candidates:
        try:
            return target, _device_for(target, origin, wanted)
        except ArtifactError as error:
            failures.append(error)
    raise failures[0]


def open_module(data: bytes, origin: str, device: str | Device | None, sites: list[Site] | None = None) -> Launcher:
    """`sites` is for a module from the disk cache, which does not carry its own."""
    described = description.read(data, origin)
    target, chosen = choose(described, origin, device)
    if chosen.is_gpu:
        probe.require_pass(chosen, chosen.machine.at(target.machine.plane_dim))
    signature = replace(described.signature, units=target.units)
    module = Module(data, signature, described.refusals, sites or target.sites, target.kernels)
    return Launcher(signature, registry.get(chosen.driver).load(module, chosen.info), chosen)
