"""The saved form of compiled code: a plain `.vmfb` that carries its own description and checksum."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rudac.errors import ArgumentError, ArtifactError, DeviceError
from rudac.ir.faults import Site
from rudac.ir.signature import Signature
from rudac.runtime import description, devices, files, operands
from rudac.runtime.launcher import Launcher

_INPUTS = {".py", ".npy", ".npz", ".safetensors"}


def open_module(
    data: bytes, origin: str, device: str | devices.Device | None, sites: list[Site] | None = None
) -> Launcher:
    """`sites` is for a module from the disk cache, which does not carry its own."""
    from rudac.runtime import vm  # IREE's runtime takes a while to import, and the interpreter does not use it.

    fields = description.read(data, origin)
    target, chosen = description.choose(fields, origin, device)
    signature = replace(Signature.from_json(fields["signature"]), units=target["units"])
    sites = sites or [Site.from_json(site) for site in target.get("faults", ())]
    kind = vm.CpuModule if chosen.name == "cpu" else vm.GpuModule
    return Launcher(signature, kind(data, signature, fields["refusals"], sites, chosen), chosen)


def check_destination(path: files.StrPath) -> None:
    """Refuse a place that cannot be written, and a file of the kinds that an artifact is compiled from."""
    place = files.destination(path)
    if isinstance(place, Path) and place.exists() and _INPUTS & {Path(path).suffix.lower(), place.suffix.lower()}:
        raise ArtifactError(f"cannot write {path}: it holds source or arrays, which would be lost", "name a .vmfb file")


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
        """Write the `.vmfb`, atomically. A link is followed, and a pipe or a device is written into."""
        check_destination(path)
        files.write_files({os.fspath(path): self._data})


class Loaded:
    """A loaded artifact. It takes the run-time arguments of the original, by position or by name."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self.signature = launcher, launcher.signature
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
        return f"{self.signature.name}({', '.join(parameter.name for parameter in self._parameters)})"


def load(path: str | os.PathLike[str], device: str | devices.Device | None = None) -> Loaded:
    """Load a saved artifact as a function. This needs IREE's runtime, but not its compiler."""
    if getattr(device, "name", device) == "interpret":
        raise DeviceError("an artifact holds machine code, which the interpreter cannot run", 'use device="cpu"')
    return Loaded(open_module(files.read_file(path), str(path), device))
