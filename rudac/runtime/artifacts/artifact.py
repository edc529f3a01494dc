"""The saved form of compiled code: a plain `.vmfb` that carries its own description and checksum."""

import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from rudac.errors import ArtifactError, DeviceError
from rudac.runtime.artifacts import files
from rudac.runtime.artifacts.archive import Weights, archive_of
from rudac.runtime.artifacts.loaded import Loaded
from rudac.runtime.artifacts.loading import open_module
from rudac.runtime.devices import Device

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
    """What `rd.compile` returns. It can be saved, or called as a loaded one is.

    `ir`, `mlir` and `assembly` show the stages of the compilation as text. `linalg` is the same function as an input
    for stock `iree-compile`.
    """

    def __init__(
        self,
        data: bytes,
        ir: str,
        mlir: str,
        disassemble: Callable[[], str],
        export: Callable[[], str],
        weights: Weights,
    ) -> None:
        self._data = data
        self._weights = weights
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

    @cached_property
    def _loaded(self) -> Loaded:
        return Loaded(open_module(self._data, "the artifact", None))

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._loaded(*args, **kwargs)

    def bind(self, /, *args: object, **kwargs: object) -> Loaded:
        """A function that takes the other arguments. These are checked and imported once, and kept alive."""
        return self._loaded.bind(*args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.vmfb`, atomically. A link is followed, and a pipe or a device is written into."""
        check_destination(path)
        files.write_files({os.fspath(path): self._data})

    def save_parameters(self, path: str | os.PathLike[str]) -> None:
        """Write the arrays that were given as `rd.Parameters` to an `.irpa` file, as `save` writes the code."""
        if not self._weights:
            raise ArtifactError("the artifact has no parameters", "give rd.compile its weights as rd.Parameters(...)")
        check_destination(path)
        files.write_files({os.fspath(path): archive_of(self._weights)})


def load(path: str | os.PathLike[str], device: str | Device | None = None) -> Loaded:
    """Load a saved artifact as a function. This needs IREE's runtime, but not its compiler."""
    if getattr(device, "name", device) == "interpret":
        raise DeviceError("an artifact holds machine code, which the interpreter cannot run", 'use device="cpu"')
    return Loaded(open_module(files.read_file(path), str(path), device))
