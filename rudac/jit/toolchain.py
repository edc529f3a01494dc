"""The parts of the disk cache's keys that stand for the machine, and for the software that makes code for it."""

import hashlib
import os
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rudac.runtime.artifacts import cache as disk_cache
from rudac.runtime.artifacts import description
from rudac.runtime.drivers import native
from rudac.targets.machine import Machine

_ROOT = Path(__file__).parents[1]
#: The folders whose source decides what an IR program compiles to.
_BACK_END_FOLDERS = ("targets", "ir", "lower", "runtime")
_IMPORTED_AT = time.time()


class _Sources(NamedTuple):
    #: For each folder at the top of the package, and for the files beside them.
    digests: dict[str, str]
    #: Whether a file has been written since rudac was imported.
    is_edited: bool


@cache
def _sources() -> _Sources:
    parts: dict[str, list[bytes]] = {}
    times = []
    for folder, _, names in sorted(os.walk(_ROOT)):
        top, _, _ = os.path.relpath(folder, _ROOT).partition(os.sep)
        for name in sorted(name for name in names if name.endswith(".py")):
            with open(os.path.join(folder, name), "rb", buffering=0) as file:
                parts.setdefault(top, []).append(file.read())
                times.append(os.fstat(file.fileno()).st_mtime)
    digests = {top: hashlib.sha256(b"".join(texts)).hexdigest() for top, texts in parts.items()}
    now = time.time()
    return _Sources(digests, is_edited=any(_IMPORTED_AT < written <= now for written in times))


def is_edited() -> bool:
    """If so, `whole` stands for newer code than this process runs."""
    return _sources().is_edited


def back_end(machine: Machine) -> str:
    """What decides the code for an IR program."""
    digests = [_sources().digests.get(folder) for folder in _BACK_END_FOLDERS]
    return disk_cache.key_of(machine.to_json(), description.iree_version(), digests, native.runs_host_code())


def whole(machine: Machine) -> str:
    """What decides the code for a call, and the paths in its errors. Settings reach a trace only through `machine`."""
    return disk_cache.key_of(back_end(machine), _sources().digests, str(_ROOT), sys.version, np.__version__)
