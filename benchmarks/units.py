"""Unit kernels on the CPU, with bounds checks on, beside the same algorithms in Numba."""

import math
from collections.abc import Iterator
from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

import rudac as rd
from benchmarks.timing import Row, case_name, race
from examples.ring_attention import Block, Config, forward
from rudac import Array, Mut, Tensor, f32

jit = numba.njit(parallel=True, fastmath=True)


@rd.launch
def axpy(a: f32, x: Array[f32], y: Mut[Array[f32]]) -> None:
    if rd.ABSOLUTE_POS < len(y):
        y[rd.ABSOLUTE_POS] += a * x[rd.ABSOLUTE_POS]


@jit
def numba_axpy(a: np.float32, x: NDArray, y: NDArray) -> None:
    for i in numba.prange(len(y)):
        y[i] += a * x[i]


@rd.launch
def softmax(x: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    row, width = rd.CUBE_POS, x.shape[1]
    peak, total = -math.inf, 0.0
    for i in range(rd.UNIT_POS, width, rd.PLANE_DIM):
        peak = max(peak, x[row, i])
    peak = rd.plane_max(peak)
    for i in range(rd.UNIT_POS, width, rd.PLANE_DIM):
        out[row, i] = weight = rd.exp(x[row, i] - peak)
        total += weight
    scale = 1 / rd.plane_sum(total)
    for i in range(rd.UNIT_POS, width, rd.PLANE_DIM):
        out[row, i] *= scale


@jit
def numba_softmax(x: NDArray, out: NDArray) -> None:
    for row in numba.prange(len(x)):
        peak, total = x[row, 0], np.float32(0)
        for i in range(x.shape[1]):
            peak = max(peak, x[row, i])
        for i in range(x.shape[1]):
            out[row, i] = weight = np.exp(x[row, i] - peak)
            total += weight
        scale = np.float32(1) / total
        for i in range(x.shape[1]):
            out[row, i] *= scale


@jit
def numba_forward(
    q: NDArray, k: NDArray, v: NDArray, table: NDArray, sums: NDArray, stats: NDArray, scale: np.float32, causal: bool
) -> None:
    heads, size = q.shape[1:]
    for row in numba.prange(len(q) * heads):
        query, head = row // heads, row % heads
        mine, total, peak, weights = q[query, head], sums[query, head], stats[row, 0], stats[row, 1]
        for key in range(len(k)):
            document, distance = table[query, 0], table[key, 1] - table[query, 1]
            if document >= 0 and document == table[key, 0] and (not causal or distance <= 0):
                theirs, value, score = k[key, head], v[key, head], np.float32(0)
                for i in range(size):
                    score += mine[i] * theirs[i]
                score *= scale
                old_peak, peak = peak, max(peak, score) if weights != 0 else score
                decay, weight = np.exp(old_peak - peak) if weights != 0 else np.float32(0), np.exp(score - peak)
                weights = weights * decay + weight
                for i in range(size):
                    total[i] = total[i] * decay + weight * value[i]
        stats[row, 0], stats[row, 1] = peak, weights


def units(seconds: float) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for count in (1_000_003, 30_000_001):
        x = random.standard_normal(count, np.float32)
        ours, theirs = np.zeros((2, count), np.float32)
        calls = partial(axpy, 2.0, x, ours, elements=count), partial(numba_axpy, np.float32(2), x, theirs)
        yield race(f"units: axpy, {count:,} elements", *calls, seconds, 0.9)
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    for shape in ((4096, 1003), (32768, 77)):
        x = random.standard_normal(shape, np.float32)
        ours, theirs = np.zeros((2, *shape), np.float32)
        calls = partial(softmax, x, ours, cubes=len(x), units=rd.PLANE_DIM), partial(numba_softmax, x, theirs)
        yield race(f"units: softmax, {shape[0]:,} rows of {shape[1]:,}", *calls, seconds, 2)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    tokens, heads = 509, 8
    table = np.stack([np.zeros(tokens, int), np.arange(tokens), np.arange(tokens)], axis=1)
    for size, causal in ((64, False), (128, True)):
        q, k, v = random.standard_normal((3, tokens, heads, size), np.float32)
        sums, stats = np.zeros((2, *q.shape), np.float32), np.zeros((2, tokens * heads, 2), np.float32)
        options = Block(table, table, heads, heads, tokens, tokens, tokens, size**-0.5), Config(size, size, causal)
        launch = partial(forward, q, k, v, sums[0], stats[0], *options, cubes=tokens * heads, units=rd.PLANE_DIM)
        peer = partial(numba_forward, q, k, v, table, sums[1], stats[1], np.float32(size**-0.5), causal)
        yield race(case_name(f"units: ring attention step, size {size}", causal=causal), launch, peer, seconds, 1)
        ours, theirs = sums.reshape(2, -1, size) / stats[..., 1:]
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
