"""The saved form of compiled code: a plain `.vmfb` that carries its own description and checksum."""

import hashlib
import json
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from rudac.errors import ArgumentError, ArtifactError, DeviceError
from rudac.ir.machine import Demands, Machine
from rudac.ir.signature import Signature
from rudac.runtime import devices, operands
from rudac.runtime.launcher import Launcher

FORMAT = 1
_OPENING = b'{"rudac_format": '
_BLANK = "0" * 64


def iree_version() -> str:
    """The minor version, within which IREE's compiler and runtime agree on the bytecode."""
    from iree._runtime.libs import version

    return ".".join(version.VERSION.split(".")[:2])


def describe(signature: Signature, machine: Machine, demands: Demands, refusals: list[str]) -> str:
    """The text that the compiler embeds. `seal` fills in its checksum."""
    features = devices.CPU_FEATURES.get(machine.architecture, ())
    fields = {"target": str(machine), "cpu_features": features, "demands": demands._asdict(), "iree": iree_version()}
    return json.dumps(
        {"rudac_format": FORMAT, "sha256": _BLANK, **fields, "signature": signature.to_json(), "refusals": refusals}
    )


def _with_checksum(data: bytes, old: str, new: str) -> bytes:
    return data.replace(f'"sha256": "{old}"'.encode(), f'"sha256": "{new}"'.encode())


def seal(data: bytes) -> bytes:
    return _with_checksum(data, _BLANK, hashlib.sha256(data).hexdigest())


def _description(data: bytes, origin: str) -> dict[str, Any]:
    """Read and check everything before IREE sees the file: it does not survive damaged or foreign machine code."""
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
    if fields["iree"] != iree_version():
        raise ArtifactError(
            f"{origin} needs IREE {fields['iree']}, but the runtime is {iree_version()}",
            f"install iree-base-runtime~={fields['iree']}.0, or {again}",
        )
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
    is_older = machine.driver == "cuda" and architecture <= machine.architecture
    if not is_older and architecture != machine.architecture:
        raise ArtifactError(
            f"{origin} is for {fields['target']}, and this device is {machine}", f'compile it with target="{machine}"'
        )
    if shortfall := machine.shortfall(Demands(**fields["demands"])):
        raise ArtifactError(f"{origin} needs {shortfall[0]}", shortfall[1])


def open_module(data: bytes, origin: str, device: str | devices.Device | None) -> Launcher:
    """With no device, it opens on the first of the kind that it was compiled for."""
    from rudac.runtime import vm  # IREE's runtime takes a while to import, and the interpreter does not use it.

    fields = _description(data, origin)
    driver, architecture = fields["target"].split(":")
    chosen, signature = devices.device(device or driver), Signature.from_json(fields["signature"])
    if chosen.name.partition(":")[0] != driver:
        raise ArtifactError(
            f"{origin} is for {fields['target']}, and cannot run on {chosen.name}", f'load it with device="{driver}"'
        )
    if driver == "cpu":
        _refuse_other_cpus(architecture, fields, origin)
    else:
        _refuse_other_gpus(architecture, fields, origin, chosen.machine)
    module = (vm.CpuModule if driver == "cpu" else vm.GpuModule)(data, signature, fields["refusals"], chosen)
    return Launcher(signature, module, chosen)


def write_atomically(path: Path, data: bytes) -> None:
    """A reader sees the old file or the new one, never part of one."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class Artifact:
    """What `rd.compile` returns. `ir`, `mlir` and `assembly` show the stages of the compilation as text."""

    def __init__(self, data: bytes, ir: str, mlir: str, disassemble: Callable[[], str]) -> None:
        self._data = data
        self._disassemble = disassemble
        self.ir = ir
        self.mlir = mlir

    @cached_property
    def assembly(self) -> str:
        return self._disassemble()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.vmfb`, atomically."""
        try:
            write_atomically(Path(path), self._data)
        except (OSError, ValueError) as error:
            raise ArtifactError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None


class _Loaded:
    """A loaded artifact. It takes the run-time arguments of the original, by position or by name."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._parameters = launcher.signature.parameters

    def __call__(self, *args: Any, cubes: Any = None, elements: Any = None, **kwargs: Any) -> Any:
        names = [parameter.name for parameter in self._parameters]
        if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
            given = ", ".join([f"{len(args)} by position", *map(repr, kwargs)])
            raise ArgumentError(f"{self!r} needs each of its arguments once, but was given {given}")
        values = zip(self._parameters, (*args, *map(kwargs.get, names[len(args) :])), strict=True)
        return self._launcher(
            [x if p.shape is None else operands.operand(x, p.name) for p, x in values], cubes, elements
        )

    def __repr__(self) -> str:
        return f"{self._launcher.signature.name}({', '.join(parameter.name for parameter in self._parameters)})"


def load(path: str | os.PathLike[str], device: str | devices.Device | None = None) -> Callable[..., Any]:
    """Load a saved artifact as a function. This needs IREE's runtime, but not its compiler."""
    if device is not None and devices.device(device).name == "interpret":
        raise DeviceError("an artifact holds machine code, which the interpreter cannot run", 'use device="cpu"')
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from None
    return _Loaded(open_module(data, str(path), device))
