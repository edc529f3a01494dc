"""What a call costs besides its arithmetic: compiling, reading the cache, memory, and launching."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

import rudac as rd
from benchmarks.calls.bare import bare_call
from benchmarks.timing import Row, race
from rudac import Array, Mut, Tensor, f32
from rudac.torch import scaled_dot_product_attention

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


@rd.program
def doubled(x: Tensor[f32]) -> Tensor[f32]:
    return x + x


@rd.struct
class Layer:
    weights: tuple[Tensor[f32], ...]


@rd.program
def step(layers: list[Layer], y: Mut[Array[f32]], at: int) -> None:
    """It does no more than a small call, so all else is the cost of its arguments."""
    axpy(2.0, layers[-1].weights[-1][at], y, cubes=4)


@rd.program
def chain(rows: Tensor[f32], y: Mut[Array[f32]]) -> None:
    for at in range(len(rows)):
        axpy(2.0, rows[at], y, cubes=(len(y) + 255) // 256)


@rd.launch
def row_sums(x: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    total = rd.zeros((4, 16), f32)
    for start in range(0, x.shape[1], 16):
        total += x.load((rd.CUBE_POS * 4, start), (4, 16))
    out.store(rd.CUBE_POS * 4, total.sum(1))


@rd.program
def sweep(matrices: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    """Like a step of decoding, it reads each of many matrices once, in a launch of its own."""
    for at in range(len(matrices)):
        row_sums(matrices[at], out[at], cubes=(matrices.shape[1] + 3) // 4)


_REPEATS = 100


def _race_briefly(
    case: str, ours: Callable[[], object], peer: Callable[[], object], seconds: float, floor: float | None
) -> Row:
    """Each turn is many calls, since one is too short to time."""
    turns = (partial(timeit.Timer(call).timeit, _REPEATS) for call in (ours, peer))
    row = race(case, next(turns), next(turns), seconds, floor, pause=0)
    assert row.ours and row.peer
    return replace(row, ours=row.ours * 1e3 / _REPEATS, peer=row.peer * 1e3 / _REPEATS, measure="µs")


def _small_calls(seconds: float) -> Iterator[Row]:
    x, y = np.zeros((2, 1000), np.float32)
    torch_x, torch_y = torch.zeros(2, 1000)
    bare = partial(bare_call(), x, y)
    small = partial(axpy, 2.0, x, y, cubes=4)
    yield _race_briefly("launch on 1,000 elements, beside a bare IREE call", small, bare, seconds, 0.5)
    yield _race_briefly("program with a result, beside a bare IREE call", partial(doubled, x), bare, seconds, 0.5)
    on_torch = partial(axpy, 2.0, torch_x, torch_y, cubes=4)
    yield _race_briefly("launch on torch tensors, beside the same on NumPy's", on_torch, small, seconds, None)
    for kind, weights in ("NumPy", np.zeros((30, 10, 4, 1000), np.float32)), ("torch", torch.zeros(30, 10, 4, 1000)):
        layers = [Layer(tuple(layer)) for layer in weights]
        bound, unbound = partial(step.bind(layers), y, 2), partial(step, layers, y, 2)
        yield _race_briefly(f"300 bound weights, {kind}, beside a small launch", bound, small, seconds, None)
        yield _race_briefly(f"300 bound weights, {kind}, beside the same unbound", bound, unbound, seconds, None)
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    ours, theirs = scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    torch.testing.assert_close(ours(q, k, v), theirs(q, k, v))
    yield _race_briefly(
        "SDPA drop-in, 2 heads of 8 tokens", partial(ours, q, k, v), partial(theirs, q, k, v), seconds, 0.4
    )


def _gaps(seconds: float) -> Iterator[Row]:
    rows, y = np.zeros((300, 1000), np.float32), np.zeros(1000, np.float32)
    each = rd.benchmark(partial(chain, rows, y), seconds).median / len(rows)
    yield Row("a launch in a program of 300, on 1,000 elements", each * 1e6, "µs", ceiling=3, note="median")
    for height in 64, 576:
        matrices, out = np.ones((300 * 576 // height, height, 576), np.float32), np.zeros(300 * 576, np.float32)
        many = partial(sweep, matrices, out.reshape(-1, height))
        one = partial(row_sums, matrices.reshape(-1, 576), out, cubes=len(out) // 4)
        yield race(
            f"{len(matrices):,} launches that read {height * 576 * 4 >> 10} KiB, beside one", many, one, seconds, None
        )
        assert (out == 576).all()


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
    yield from _small_calls(seconds)
    yield from _gaps(seconds)
