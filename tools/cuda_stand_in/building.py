"""Builds the library with the C++ compiler, once for each version of its source."""

import fcntl
import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

_HERE = Path(__file__).parent
_BUILDS = _HERE.parents[1] / "build" / "cuda_stand_in"
_FLAGS = ("-std=c++20", "-O2", "-Wall", "-frounding-math", "-ffp-contract=off", "-fno-strict-aliasing")
_LINK_FLAGS = (
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wl,-soname,libcuda.so.1",
    "-Wl,-Bsymbolic",
    "-Wl,-z,nodelete",
)


def library_folder() -> Path:
    """A folder with `libcuda.so.1`, and the link `libcuda.so` by which IREE's own tools open it."""
    sources = sorted(_HERE.rglob("*.cpp"))
    text = b"".join(path.read_bytes() for path in [*sources, *sorted(_HERE.rglob("*.h")), Path(__file__)])
    folder = _BUILDS / hashlib.sha256(text).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so").exists():
            # As one unit, the standard headers are read only once.
            unit = "".join(f'#include "{source}"\n' for source in sources)
            command = ["c++", *_FLAGS, *_LINK_FLAGS, "-x", "c++", "-", "-o", str(folder / "libcuda.so.1"), "-ldl"]
            subprocess.run(command, input=unit, text=True, check=True)
            (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def environment(cards: Sequence[str]) -> dict[str, str]:
    """That of a process that finds these cards, such as "sm_89"."""
    paths = [str(library_folder()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(paths), "CUDA_STAND_IN_CARDS": ",".join(cards)}
