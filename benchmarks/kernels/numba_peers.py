"""The recipes as a user of Numba would write them, on all threads."""

import numba
import numpy as np
from numpy.typing import NDArray

jit = numba.njit(parallel=True, fastmath=True)


@jit
def cross_entropy(logits: NDArray, labels: NDArray, grads: NDArray) -> NDArray:
    losses = np.empty(len(logits), np.float32)
    for number in numba.prange(len(logits)):
        row, out = logits[number], grads[number]
        peak, total = row[0], np.float32(0)
        for i in range(len(row)):
            peak = max(peak, row[i])
        for i in range(len(row)):
            out[i] = power = np.exp(row[i] - peak)
            total += power
        out *= np.float32(1) / total
        out[labels[number]] -= 1
        losses[number] = np.log(total) + peak - row[labels[number]]
    return losses


@jit
def selective_scan(x: NDArray, dt: NDArray, a: NDArray, b: NDArray, c: NDArray) -> NDArray:
    batches, times, channels = x.shape
    y = np.empty_like(x)
    for line in numba.prange(batches * channels):
        batch, channel = line // channels, line % channels
        state = np.zeros(a.shape[1], np.float32)
        for time in range(times):
            step, total = dt[batch, time, channel], np.float32(0)
            push = step * x[batch, time, channel]
            for i in range(len(state)):
                state[i] = np.exp(step * a[channel, i]) * state[i] + push * b[batch, time, i]
                total += state[i] * c[batch, time, i]
            y[batch, time, channel] = total
    return y


@numba.njit(fastmath=True)
def _add_product(out: NDArray, row: NDArray, matrix: NDArray, scale: np.float32) -> None:
    for step in range(len(row)):
        factor = scale * row[step]
        for column in range(len(out)):
            out[column] += factor * matrix[step, column]


@jit
def mixture_of_experts(x: NDArray, router: NDArray, weights: NDArray, k: int) -> NDArray:
    out = np.zeros((len(x), weights.shape[2]), np.float32)
    for token in numba.prange(len(x)):
        scores = np.zeros(len(weights), np.float32)
        _add_product(scores, x[token], router, np.float32(1))
        chosen = np.argsort(-scores)[:k]
        powers = np.exp(scores[chosen] - scores[chosen[0]])
        for rank in range(k):
            _add_product(out[token], x[token], weights[chosen[rank]], powers[rank] / powers.sum())
    return out


@jit
def split_k_matmul(a: NDArray, b: NDArray, splits: int) -> NDArray:
    parts, share = np.zeros((splits, len(a), b.shape[1]), np.float32), -(-len(b) // splits)
    for split in numba.prange(splits):
        part = slice(split * share, (split + 1) * share)
        for row in range(len(a)):
            _add_product(parts[split, row], a[row, part], b[part], np.float32(1))
    return parts.sum(0)


@jit
def histogram(x: NDArray, bins: int, low: np.float32, high: np.float32, threads: int) -> NDArray:
    """Each thread counts in a row of its own, with room between the rows."""
    counts, share = np.zeros((threads, bins + 16), np.int32), -(-len(x) // threads)
    scale = np.float32(bins) / (high - low)
    for thread in numba.prange(threads):
        own = counts[thread]
        for sample in x[thread * share : (thread + 1) * share]:
            if low <= sample <= high:
                own[np.uint32(min(np.int32((sample - low) * scale), bins - 1))] += 1
    return counts.sum(0)[:bins]


@jit
def count_values(x: NDArray, bins: int, threads: int) -> NDArray:
    counts, share = np.zeros((threads, bins + 16), np.int32), -(-len(x) // threads)
    for thread in numba.prange(threads):
        own = counts[thread]
        for value in x[thread * share : (thread + 1) * share]:
            own[value] += 1
    return counts.sum(0)[:bins]
