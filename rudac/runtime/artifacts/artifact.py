"""The saved form of compiled code: a plain `.vmfb` that carries its own description and checksum."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from rudac.errors import ArgumentError, ArtifactError, DeviceError
from rudac.runtime.artifacts import files, structure
from rudac.runtime.artifacts.loading import open_module
from rudac.runtime.devices import Device
from rudac.runtime.interop.arrays import operand
from rudac.runtime.launcher import Launcher

_INPUT_SUFFIXES = {".py", ".npy", ".npz", ".safetensors"}


def check_destination(path: files.StrPath) -> None:
    """Refuse a place that cannot be written, and a file of the kinds that an artifact is compiled from."""
    place = files.destination(path)
    if isinstance(place, Path) and place.exists():
        # A link and the file that it leads to may end differently.
        if Path(path).suffix.lower() in _INPUT_SUFFIXES or place.suffix.lower() in _INPUT_SUFFIXES:
            raise ArtifactError(
                f"cannot write {path}: it holds source or arrays, which would be lost", "name a .vmfb file"
            )


class Artifact:
    """What `rd.compile` returns. `ir`, `mlir` and `assembly` show the stages of the compilation as text.

    `linalg` is the same function as an input for stock `iree-compile`.
    """

    def __init__(
        self, data: bytes, ir: str, mlir: str, disassemble: Callable[[], str], export: Callable[[], str]
    ) -> None:
        self._data = data
        self._disassemble = disassemble
        self._export = export
        self.ir = ir
        self.mlir = mlir

    @cached_property
    def assembly(self) -> str:
        return self._disassemble()

    @cached_property
    def linalg(self) -> str:
        return self._export()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.vmfb`, atomically. A link is followed, and a pipe or a device is written into."""
        check_destination(path)
        files.write_files({os.fspath(path): self._data})


class Loaded:
    """A loaded artifact. It takes the run-time arguments of the original, by position or by name.

    Those are tuples and structs where the original had them, or else all that is inside those, one by one.
    """

    def __init__(self, launcher: Launcher) -> None:
        self.signature = launcher.signature
        self._launcher = launcher
        self._names = [parameter.name for parameter in launcher.signature.parameters]

    def __call__(self, *args: object, cubes: object = None, elements: object = None, **kwargs: object) -> Any:
        is_nested = bool(self.signature.structure) and any(map(structure.has_parts, (*args, *kwargs.values())))
        names = [part.name for part in self.signature.structure] if is_nested else self._names
        by_name = names[len(args) :]
        if len(args) > len(names) or kwargs.keys() != set(by_name):
            given = ", ".join([f"{len(args)} by position", *map(repr, kwargs)])
            raise ArgumentError(f"{self!r} needs each of its arguments once, but was given {given}")
        values = [*args, *(kwargs[name] for name in by_name)]
        if is_nested:
            values = structure.leaves(self.signature.structure, values)
        operands = [
            value if parameter.shape is None else operand(value, parameter.name)
            for parameter, value in zip(self.signature.parameters, values, strict=True)
        ]
        return self._launcher(operands, cubes, elements)

    def __repr__(self) -> str:
        names = [part.name for part in self.signature.structure] or self._names
        return f"{self.signature.name}({', '.join(names)})"


def load(path: str | os.PathLike[str], device: str | Device | None = None) -> Loaded:
    """Load a saved artifact as a function. This needs IREE's runtime, but not its compiler."""
    if getattr(device, "name", device) == "interpret":
        raise DeviceError("an artifact holds machine code, which the interpreter cannot run", 'use device="cpu"')
    return Loaded(open_module(files.read_file(path), str(path), device))
