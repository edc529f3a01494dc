"""What this machine's cores and memory can do at best, measured once with all the threads."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numba
import numpy as np

import rudac as rd
from benchmarks.timing import Row
from rudac import Mut, Tensor, f32

#: Enough independent sums to hide the latency of a multiply-add, and few enough for AVX2's registers.
_CHAINS = 12


@rd.launch
def _multiply_add(out: Mut[Tensor[f32]], factor: f32, trips: int) -> None:
    sums = rd.local(_CHAINS, f32)
    for chain in rd.unroll(_CHAINS):
        sums[chain] = f32(rd.UNIT_POS + chain)
    for _ in range(trips):
        for chain in rd.unroll(_CHAINS):
            sums[chain] = rd.fma(sums[chain], factor, factor)
    out[rd.CUBE_POS, rd.UNIT_POS] = sum([sums[chain] for chain in rd.unroll(_CHAINS)])


@numba.njit(parallel=True)
def _read(blocks: np.ndarray) -> int:
    """A thread reads four streams at once, which keeps more requests in flight than one."""
    total = 0
    for number in numba.prange(len(blocks)):
        block, part = blocks[number], 0
        for at in range(block.shape[1]):
            part += block[0, at] + block[1, at] + block[2, at] + block[3, at]
        total += part
    return total


def _least_seconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(10):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


@cache
def fma_limit() -> float:
    """FLOP/s in f32."""
    lanes, trips = rd.device("cpu").machine.plane_dim, 100_000
    out = np.empty((256, lanes), np.float32)
    seconds = _least_seconds(lambda: _multiply_add(out, 0.5, trips, cubes=len(out), units=lanes))
    return 2 * _CHAINS * trips * out.size / seconds


@cache
def memory_limit() -> float:
    """Bytes read a second, from an array far larger than any cache."""
    blocks = np.ones((128, 4, 1 << 18), np.int64)
    return blocks.nbytes / _least_seconds(lambda: _read(blocks))


def with_fma_share(row: Row, flops_per_second: float) -> Row:
    return replace(row, share=flops_per_second / fma_limit(), limit="FMA")


def with_memory_share(row: Row, bytes_per_second: float) -> Row:
    """The share may exceed 1 if the bytes fit a cache."""
    return replace(row, share=bytes_per_second / memory_limit(), limit="memory")
