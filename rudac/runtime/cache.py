"""The disk cache: one artifact for each key, shared safely between processes."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from rudac.errors import ArtifactError
from rudac.runtime.artifact import open_module, write_atomically
from rudac.runtime.devices import Device
from rudac.runtime.launcher import Launcher


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "rudac")
    return Path(os.path.expanduser(os.environ.get("RUDAC_CACHE_DIR") or default))


def fetch(key: str, device: Device, build: Callable[[], bytes]) -> Launcher:
    """A damaged entry is rebuilt, and a cache that cannot be written only costs time."""
    path = directory() / f"{key}.vmfb"
    with contextlib.suppress(OSError, ArtifactError):
        return open_module(path.read_bytes(), str(path), device)
    data = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, data)
    return open_module(data, "the compiled code", device)
