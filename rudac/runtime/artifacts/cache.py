"""The disk cache: one file for each key, shared safely between processes, and bounded in size.

A `.vmfb` file is compiled code, a `.json` file a tuned choice, and a `.record` file JSON that leads a call to its code.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Mapping
from random import SystemRandom
from typing import NamedTuple, Self

from rudac.errors import ArtifactError, DeviceError, Location
from rudac.ir.faults import Site, SiteKind
from rudac.ir.signature import JsonObject
from rudac.runtime.artifacts.files import cache_directory, write_atomically
from rudac.runtime.artifacts.loading import open_module
from rudac.runtime.devices import Device
from rudac.runtime.launcher import Launcher

_KEY_LENGTH = 40
_DEFAULT_MIB = 1024
#: The folder may hold the user's files too, and only these are ever removed.
_ENTRY = re.compile(rf"[0-9a-f]{{{_KEY_LENGTH}}}\.(vmfb|json|record)")
_PARTIAL = re.compile(r"\.[0-9a-f]{16}\.partial")
#: After so many seconds, a file that is still being written belongs to a process that has died.
_ABANDONED = 3600
#: The least that a file takes on a disk.
_BLOCK_BYTES = 4096
#: The cache is trimmed about once for each such share of its bound that is written.
_TRIMMED_SHARE = 0.01


class _Locations:
    """Locations as rows of a table, each of which ends with the row of its caller. Most callers are shared."""

    def __init__(self) -> None:
        self.rows: list[tuple[object, ...]] = []
        self._numbers: dict[Location, int] = {}

    def number(self, location: Location | None) -> int | None:
        if location is None:
            return None
        if location not in self._numbers:
            *fields, _ = location
            self.rows.append((*fields, self.number(location.caller)))
            self._numbers[location] = len(self.rows) - 1
        return self._numbers[location]


class Entry(NamedTuple):
    """The key of some code, and the user's lines. Those are not in the code, which serves equal kernels anywhere."""

    key: str
    sites: list[Site]

    def to_json(self) -> JsonObject:
        locations = _Locations()
        sites = [(site.problem, locations.number(site.location), site.kind, site.value_count) for site in self.sites]
        return {"key": self.key, "sites": sites, "locations": locations.rows}

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        locations: dict[int | None, Location | None] = {None: None}
        for number, (*fields, caller) in enumerate(saved["locations"]):
            locations[number] = Location._make((*fields, locations[caller]))
        sites = [Site(problem, locations[row], SiteKind(kind), count) for problem, row, kind, count in saved["sites"]]
        return cls(saved["key"], sites)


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
    for path in cache_directory().iterdir():
        with contextlib.suppress(OSError):
            if _ENTRY.fullmatch(path.name):
                status = path.stat()
                entries.append((status.st_mtime, max(status.st_size, _BLOCK_BYTES), path))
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
    if not _ENTRY.fullmatch(name):
        raise FileNotFoundError(name)
    path = cache_directory() / name
    data = path.read_bytes()
    # The time of the last change stands for that of the last use.
    with contextlib.suppress(OSError):
        os.utime(path)
    return data


def _write_all(files: Mapping[str, bytes]) -> None:
    """A cache that cannot be written only costs time."""
    max_bytes = _max_bytes()
    with contextlib.suppress(OSError):
        cache_directory().mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            write_atomically(cache_directory() / name, data)
        # Trimming looks at every entry, so it is rare. Leaving that to chance needs no count that processes share.
        written = sum(max(len(data), _BLOCK_BYTES) for data in files.values())
        if SystemRandom().random() * _TRIMMED_SHARE * max_bytes < written:
            _trim(max_bytes)


def write(name: str, data: bytes) -> None:
    _write_all({name: data})


def _sealed(key: str, text: bytes) -> bytes:
    """The checksum covers the key, so that one record cannot pass for another."""
    return hashlib.sha256(key.encode() + text).hexdigest().encode() + b"\n" + text


def read_record(key: str) -> JsonObject:
    """Raises `OSError` if it is missing or damaged."""
    data = read(f"{key}.record")
    _, _, text = data.partition(b"\n")
    if data != _sealed(key, text):
        raise OSError(f"the record {key} is damaged")
    return json.loads(text)


def write_records(records: Mapping[str, JsonObject]) -> None:
    _write_all({f"{key}.record": _sealed(key, json.dumps(record).encode()) for key, record in records.items()})


def load(entry: Entry, device: Device) -> Launcher | None:
    """The code, unless its file is missing or damaged."""
    with contextlib.suppress(OSError, ArtifactError):
        data = read(f"{entry.key}.vmfb")
        # A file ends with its key, since another kernel's would pass the checksum.
        if data.endswith(entry.key.encode()):
            return open_module(data.removesuffix(entry.key.encode()), entry.key, device, entry.sites)
    return None


def fetch(entry: Entry, device: Device, build: Callable[[], bytes]) -> Launcher:
    """The code, which is built if it cannot be loaded."""
    if launcher := load(entry, device):
        return launcher
    data = build()
    write(f"{entry.key}.vmfb", data + entry.key.encode())
    return open_module(data, "the compiled code", device, entry.sites)
