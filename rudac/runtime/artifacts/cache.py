"""The disk cache: one file for each key, shared safely between processes, and bounded in size."""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable
from pathlib import Path

from rudac.errors import ArtifactError, DeviceError
from rudac.ir.faults import Site
from rudac.runtime.artifacts.files import write_atomically
from rudac.runtime.artifacts.loading import open_module
from rudac.runtime.devices import Device
from rudac.runtime.launcher import Launcher

_KEY_LENGTH = 40
_DEFAULT_MIB = 1024
#: The folder may hold the user's files too, and only these are ever removed.
_ENTRY = re.compile(rf"[0-9a-f]{{{_KEY_LENGTH}}}\.(vmfb|json)")
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")
#: After so many seconds, a file that is still being written belongs to a process that has died.
_ABANDONED = 3600


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rudac")
    return Path(os.path.expanduser(os.environ.get("RUDAC_CACHE_DIR") or default))


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_KEY_LENGTH]


def _max_bytes() -> float:
    setting = os.environ.get("RUDAC_CACHE_MIB") or str(_DEFAULT_MIB)
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", setting):
        raise DeviceError(f"RUDAC_CACHE_MIB must be a number that is not negative, not {setting!r}")
    return float(setting) * 2**20


def _trim(max_bytes: float) -> None:
    """Keep the entries that were used last. Another process may be removing the same ones."""
    entries = []
    for path in directory().iterdir():
        with contextlib.suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
            elif _PARTIAL.fullmatch(path.name) and path.stat().st_mtime < time.time() - _ABANDONED:
                path.unlink()
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > max_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


def read(name: str) -> bytes:
    """Raises `OSError` if there is no such entry."""
    path = directory() / name
    data = path.read_bytes()
    # The time of the last change stands for that of the last use.
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def write(name: str, data: bytes) -> None:
    """A cache that cannot be written only costs time."""
    max_bytes = _max_bytes()
    with contextlib.suppress(OSError):
        directory().mkdir(parents=True, exist_ok=True)
        write_atomically(directory() / name, data)
        _trim(max_bytes)


def fetch(key: str, device: Device, build: Callable[[], bytes], sites: list[Site]) -> Launcher:
    """The code with this key, which is built if its entry is missing or damaged."""
    # An entry ends with its key, since another kernel's file would pass the checksum.
    name, ending = f"{key}.vmfb", key.encode()
    with contextlib.suppress(OSError, ArtifactError):
        entry = read(name)
        if entry.endswith(ending):
            return open_module(entry.removesuffix(ending), key, device, sites)
    data = build()
    write(name, data + ending)
    return open_module(data, "the compiled code", device, sites)
