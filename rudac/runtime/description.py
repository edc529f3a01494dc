"""The description that an artifact carries, and whether what it describes can run here."""

import hashlib
import json
from typing import Any

from rudac.errors import ArtifactError, DeviceError
from rudac.ir.faults import Site
from rudac.ir.signature import Signature
from rudac.runtime import devices
from rudac.runtime.devices import Device
from rudac.targets.machine import Demands, Machine

FORMAT = 1
_OPENING = b'{"rudac_format": '
_BLANK = "0" * 64


def iree_version() -> str:
    """The minor version, within which IREE's compiler and runtime agree on the bytecode."""
    from iree._runtime.libs import version

    return ".".join(version.VERSION.split(".")[:2])


def describe_target(
    machine: Machine, demands: Demands, units: int | None, ir: str, sites: list[Site]
) -> dict[str, Any]:
    features = devices.CPU_FEATURES.get(machine.architecture, ())
    needs = {"target": str(machine), "cpu_features": features, "demands": demands._asdict(), "units": units}
    return {**needs, "machine": machine.to_json(), "ir": ir, "faults": [site.to_json() for site in sites]}


def describe(signature: Signature, targets: list[dict[str, Any]], refusals: list[str]) -> str:
    """The text that the compiler embeds. `seal` fills in its checksum."""
    fields = {"iree": iree_version(), "targets": targets, "signature": signature.to_json(), "refusals": refusals}
    return json.dumps({"rudac_format": FORMAT, "sha256": _BLANK, **fields})


def _with_checksum(data: bytes, old: str, new: str) -> bytes:
    return data.replace(f'"sha256": "{old}"'.encode(), f'"sha256": "{new}"'.encode())


def seal(data: bytes) -> bytes:
    return _with_checksum(data, _BLANK, hashlib.sha256(data).hexdigest())


def read(data: bytes, origin: str) -> dict[str, Any]:
    """The description of an intact file. IREE does not survive damaged machine code, so it must not see any."""
    again, start = "compile it again with rd.compile(...).save(path)", data.find(_OPENING)
    if start < 0:
        raise ArtifactError(f"{origin} was not made by rudac, or is cut short", again)
    try:
        fields = json.loads(data[start : data.index(b"\0", start)])
        if fields["rudac_format"] > FORMAT:
            raise ArtifactError(f"{origin} has format version {fields['rudac_format']}", "upgrade rudac to load it")
        intact = hashlib.sha256(_with_checksum(data, fields["sha256"], _BLANK)).hexdigest() == fields["sha256"]
    except (ValueError, KeyError, TypeError):
        intact = False
    if not intact:
        raise ArtifactError(f"{origin} is damaged: its checksum does not match", f"copy it again, or {again}")
    return fields


def _refuse_other_cpus(architecture: str, fields: dict[str, Any], origin: str) -> None:
    if architecture not in devices.runnable_targets():
        runnable = " or ".join(f'"cpu:{target}"' for target in devices.runnable_targets())
        raise ArtifactError(
            f"{origin} is for {architecture} CPUs, with {', '.join(fields['cpu_features'])}, and this is not one",
            f"compile it with target={runnable}" if runnable else None,
        )


def _refuse_other_gpus(architecture: str, fields: dict[str, Any], origin: str, machine: Machine) -> None:
    """A newer CUDA card runs an older one's code. On Vulkan, the width of a plane must be the same."""
    if not machine.runs_code_for(architecture):
        raise ArtifactError(
            f"{origin} is for {fields['target']}, and this device is {machine}", f'compile it with target="{machine}"'
        )
    if shortfall := machine.shortfall(Demands(**fields["demands"])):
        raise ArtifactError(f"{origin} needs {shortfall[0]}", shortfall[1])


class _AbsentDevice(ArtifactError, DeviceError):
    """The fault may be the file's, or the machine's."""


def _open(name: str | Device, origin: str) -> Device:
    try:
        return devices.device(name)
    except DeviceError as error:
        remedy = f"{error.remedy}; or compile it for a device that is here"
        raise _AbsentDevice(f"{origin} cannot run here: {error.message}", remedy) from None


def _device_for(target: dict[str, Any], origin: str, device: Device | None) -> Device:
    driver, architecture = target["target"].split(":")
    if driver in (machine.driver for machine in devices.COMPILE_ONLY):
        raise ArtifactError(f"{origin} is for {driver}, which is a compile-only target", "run it with IREE's own tools")
    device = device or _open(driver, origin)
    if driver == "cpu":
        _refuse_other_cpus(architecture, target, origin)
    else:
        _refuse_other_gpus(architecture, target, origin, device.machine)
    return device


def choose(fields: dict[str, Any], origin: str, device: str | Device | None) -> tuple[dict[str, Any], Device]:
    """The first target that can run on the device, or with no device, on any."""
    if fields["iree"] != iree_version():
        raise ArtifactError(
            f"{origin} needs IREE {fields['iree']}, but the runtime is {iree_version()}",
            f"install iree-base-runtime~={fields['iree']}.0, or compile it again",
        )
    given, failures = None if device is None else _open(device, origin), []
    driver = given and given.driver
    for target in fields["targets"]:
        try:
            if driver in (None, target["target"].partition(":")[0]):
                return target, _device_for(target, origin, given)
        except ArtifactError as error:
            failures.append(error)
    held = " and ".join(target["target"] for target in fields["targets"])
    elsewhere = f"{origin} is for {held}, and cannot run on {driver}", f'compile it with target="{driver}"'
    raise failures[0] if failures else ArtifactError(*elsewhere)
