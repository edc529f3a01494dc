"""The limit that Linux's control groups put on this process's CPU time, as a container's runtime sets it.

The libraries that read it are no part of an install that only runs artifacts.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_PROCESS = Path("/proc/self")
#: For each version's file system: what names its hierarchy of CPU limits, and the files of a quota and its period.
_VERSIONS = {"cgroup": ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]), "cgroup2": ("", ["cpu.max"])}


def _unescaped(field: str) -> Path:
    return Path(field.replace(r"\040", " ").replace(r"\134", "\\"))


def _groups() -> Iterator[tuple[Path, list[str]]]:
    """The folder of the process's group and of each one above it that is mounted, with the names of its files."""
    memberships = [line.split(":", 2) for line in (_PROCESS / "cgroup").read_text().splitlines()]
    paths = {name: Path(path) for _, controllers, path in memberships for name in controllers.split(",")}
    for line in (_PROCESS / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, source = line.partition(" - ")
        file_system = source.split()[0]
        if file_system not in _VERSIONS:
            continue
        hierarchy, files = _VERSIONS[file_system]
        # A container may be given only its own branch of the hierarchy, which starts at `root`.
        _, _, _, root_field, folder_field, *_ = mount.split()
        root, folder = _unescaped(root_field), _unescaped(folder_field)
        if hierarchy in paths and paths[hierarchy].is_relative_to(root):
            own = paths[hierarchy].relative_to(root)
            yield from ((folder / group, files) for group in (own, *own.parents))


@cache
def cpu_quota() -> int | None:
    """The tightest quota, rounded up to whole CPUs. None if there is none, or no way to tell."""
    quotas = []
    with suppress(OSError, ValueError):
        for folder, files in _groups():
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)
