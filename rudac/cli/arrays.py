"""Arrays in files: one in a `.npy` file, or several under their names in a `.npz` or `.safetensors` archive."""

import io
import os
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping
from tokenize import TokenError
from types import ModuleType
from typing import IO, NamedTuple

import numpy as np

from rudac.errors import ArgumentError
from rudac.ir import dtypes
from rudac.runtime.artifacts import files

_ARCHIVES = (".npz", ".safetensors")
_MOST_LISTED = 20
#: All that NumPy lets through when a file is damaged.
_DAMAGE = ValueError, EOFError, OSError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error


class Source(NamedTuple):
    """A file, and the name of an array in it if one was given."""

    path: str
    member: str | None


def is_archive(path: str) -> bool:
    return path.lower().endswith(_ARCHIVES)


def source(word: str) -> Source:
    """What `x.npy`, `@x.npy` or `weights.npz:name` refers to."""
    path = word.removeprefix("@")
    match = re.fullmatch(r"(.*\.(?:npz|safetensors)):(.*)", path, re.IGNORECASE)
    return Source(match[1], match[2]) if match and not os.path.lexists(path) else Source(path, None)


def looks_like_a_file(word: str) -> bool:
    return word.startswith("@") or source(word).path.lower().endswith((".npy", *_ARCHIVES))


def exists(word: str) -> bool:
    return os.path.lexists(source(word).path)


def _choose(names: Collection[str], source: Source, parameter: str | None) -> str:
    """The array that was asked for, or else the only one, or else the one that has the parameter's name."""
    if source.member is None and len(names) == 1:
        return next(iter(names))
    wanted = parameter if source.member is None else source.member
    if wanted is not None and wanted in names:
        return wanted
    if not names:
        raise ArgumentError(f"{source.path} holds no arrays")
    listed = ", ".join(sorted(names)[:_MOST_LISTED])
    if len(names) > _MOST_LISTED:
        listed += ", ..."
    problem = "holds several arrays" if wanted is None else f"has no array named '{wanted}'"
    raise ArgumentError(f"{source.path} {problem}", f"give {source.path}:NAME, with one of {listed}")


def _safetensors() -> ModuleType:
    try:
        import safetensors.numpy
    except ImportError:
        raise ArgumentError("a .safetensors file needs its library", "pip install safetensors") from None
    return safetensors


def _read_safetensors(source: Source, parameter: str | None) -> np.ndarray:
    library = _safetensors()
    # The library's own message for a folder, or for a file that may not be read, names the wrong cause.
    files.open_to_read(source.path).close()
    if not os.path.isfile(source.path):
        raise ArgumentError(f"cannot read {source.path}: a .safetensors file cannot come through a pipe")
    try:
        with library.safe_open(source.path, framework="numpy") as archive:
            name = _choose(archive.keys(), source, parameter)
            held = archive.get_slice(name).get_dtype()
            dtype = dtypes.ALL.get(held.lower())
            if dtype is None:
                raise ArgumentError(f"'{name}' in {source.path} holds {held}, which is not supported")
            # NumPy knows bfloat16, which the library asks it for by name, only after this lookup.
            stored = dtype.numpy
            return np.require(archive.get_tensor(name), stored, "W")
    except (library.SafetensorError, OSError) as error:
        raise ArgumentError(f"{source.path} is not a .safetensors file, or is damaged: {error}") from None


def _read_npy(file: IO[bytes]) -> np.ndarray:
    array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):
        raise ValueError("more bytes follow its array")
    # The format has no name for bf16, which np.save writes as two raw bytes.
    return array.view(dtypes.BF16.numpy) if array.dtype == np.dtype("V2") else array


def _read_npz(file: IO[bytes], source: Source, parameter: str | None) -> np.ndarray:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        with archive.open(f"{_choose(names, source, parameter)}.npy") as member:
            return _read_npy(member)


def read(source: Source, parameter: str | None = None) -> np.ndarray:
    """The name's ending gives the format, which is `.npy` for any other ending."""
    path = source.path
    if path.lower().endswith(".safetensors"):
        return _read_safetensors(source, parameter)
    with files.open_to_read(path) as file:
        try:
            return _read_npz(file, source, parameter) if is_archive(path) else _read_npy(file)
        except ArgumentError:
            raise
        except MemoryError as error:
            raise ArgumentError(f"cannot read {path}: {error}") from None
        except _DAMAGE as error:
            raise ArgumentError(
                f"{path} is not a {'.npz' if is_archive(path) else '.npy'} file of numbers: {error}",
                "save arrays with np.save, np.savez or safetensors, under a name that ends as their files do",
            ) from None


def encode(path: str, arrays: Mapping[str, np.ndarray]) -> bytes:
    """The contents of a file of that name. Only an archive takes more than one array."""
    if path.lower().endswith(".safetensors"):
        # The library copies an array's memory as it lies, whatever its strides.
        return _safetensors().numpy.save({name: np.asarray(array, order="C") for name, array in arrays.items()})
    file = io.BytesIO()
    if is_archive(path):
        # `np.savez` would take arrays named "file" and "allow_pickle" for its own parameters.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
    else:
        (array,) = arrays.values()
        np.save(file, array, allow_pickle=False)
    return file.getvalue()
