"""The first call of a large program in a new process: with nothing in the disk cache, and then from there."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from benchmarks.timing import Row

#: What each row is called, and the arguments of `benchmarks.large_programs`.
_CASES = {
    "300 operations that fuse": ("fusable", "300"),
    "300 operations that do not fuse": ("unfusable", "300"),
    "300 operations in no pattern": ("mixed", "300"),
    "a Llama step of 30 layers": ("llama", "30"),
}


def _first_call(arguments: tuple[str, str], cache: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.large_programs", *arguments]
    environment = {**os.environ, "RUDAC_CACHE_DIR": cache}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def compile_time(seconds: float) -> Iterator[Row]:
    for case, arguments in _CASES.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = _first_call(arguments, cache), _first_call(arguments, cache)
        yield Row(f"compiling {case}", cold["seconds"], "s", ceiling=20, note="first call, in a new process")
        yield Row(f"memory to compile {case}", cold["mib"], "MiB", ceiling=953, note="the peaks of Python and IREE")
        yield Row(f"{case}, from the disk cache", cached["seconds"], "s", ceiling=1, note="first call, in a new process")
