"""What a call costs besides its arithmetic: compiling, reading the cache, memory, and launching."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import torch

import rudac as rd
from benchmarks.timing import Row
from rudac import Array, Mut, f32

_SCRIPT = """
import time, numpy as np, rudac as rd
def peak():
    return int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) / 1024
def attend(length):
    q = np.ones((1, length, 1, 128), np.float32)
    rd.ops.attention(q, q, q, causal=True)
start = time.perf_counter()
attend(100)
"""


def _fresh_process(cache: str, ending: str) -> float:
    command = [sys.executable, "-c", _SCRIPT + ending]
    environment = {**os.environ, "RUDAC_CACHE_DIR": cache}
    return float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


@rd.launch
def axpy(a: f32, x: Array[f32], y: Mut[Array[f32]]) -> None:
    start = rd.CUBE_POS * 256
    y.store(start, a * x.load(start, 256) + y.load(start, 256))


def overheads(seconds: float) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as root:
        caches = [os.path.join(root, str(number)) for number in range(5)]
        for case, ceiling in (("first call of attention", 3), ("first call, from the disk cache", 0.3)):
            times = [_fresh_process(cache, "print(time.perf_counter() - start)") for cache in caches]
            yield Row(case, statistics.median(times), "s", ceiling=ceiling, note="median of 5 new processes")
        _fresh_process(caches[0], "for length in range(1, 1000, 10): attend(length)\nprint(0)")
        modules = [name for name in os.listdir(caches[0]) if name.endswith(".vmfb")]
        yield Row("compilations for 100 lengths", len(modules), "", ceiling=2, note="modules in the cache")
        growth = _fresh_process(caches[0], "before = peak()\nattend(16384)\nprint(peak() - before)")
        yield Row("peak memory of 16,384 tokens", growth, "MiB", ceiling=24, note="q and out are 16 MiB; scores, 1024")
    for kind, (x, y) in (("NumPy", np.zeros((2, 1000), np.float32)), ("torch", torch.zeros(2, 1000))):
        times = []
        end = time.perf_counter() + seconds
        axpy(2.0, x, y, cubes=4)
        while time.perf_counter() < end or not times:
            start = time.perf_counter()
            axpy(2.0, x, y, cubes=4)
            times.append((time.perf_counter() - start) * 1e6)
        case = f"launch of axpy on 1,000 elements, {kind}"
        yield Row(case, statistics.median(times), "µs", ceiling=30, note="median")
