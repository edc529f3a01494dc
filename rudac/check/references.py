"""The ops' plain algorithms in NumPy, for `rudac check` and for rudac's tests. They share no code with the ops.

One that is `Differentiated` computes in the type of its arguments. It returns its results, and a function from their
gradients to those of the arguments.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray
Differentiated: TypeAlias = tuple[list[Array], Callable[..., list[Array]]]


def sigmoid(z: Array) -> Array:
    small = np.exp(-abs(z))
    return np.where(z < 0, small, 1) / (1 + small)


def silu(z: Array) -> Array:
    return z * sigmoid(z)


def silu_slope(z: Array) -> Array:
    return sigmoid(z) * (1 + z * sigmoid(-z))


def sigmoid_gate(x: Array, z: Array) -> Differentiated:
    return [x * sigmoid(z)], lambda grad: [grad * sigmoid(z), grad * x * sigmoid(z) * sigmoid(-z)]


def softplus_gate(x: Array, z: Array) -> Differentiated:
    gate = np.logaddexp(0, z)[..., None]
    return [x * gate], lambda grad: [grad * gate, (grad * x).sum(-1) * sigmoid(z)]


def normalized(x: Array, eps: float, reduce: Callable[..., Array]) -> tuple[Array, Callable[[Array], Array]]:
    """The last axis over the root of its squares' sum or mean, and the function that carries a gradient back."""
    length = np.sqrt(reduce(x * x, axis=-1, keepdims=True) + eps)
    unit = x / length
    return unit, lambda grad: (grad - unit * reduce(grad * unit, axis=-1, keepdims=True)) / length


def gated_rms_norm(x: Array, z: Array, weight: Array, eps: float = 1e-6) -> Differentiated:
    unit, through_norm = normalized(x, eps, np.mean)

    def backward(grad: Array) -> list[Array]:
        dweight = (grad * unit * silu(z)).reshape(-1, len(weight)).sum(0)
        return [through_norm(grad * silu(z) * weight), grad * unit * weight * silu_slope(z), dweight]

    return [unit * weight * silu(z)], backward


def sequences(x: Array, cu_seqlens: Array | None) -> list[list[tuple[int, int]]]:
    """For each sequence, the row of the batch and the position of each of its tokens."""
    if cu_seqlens is None:
        return [[(row, token) for token in range(x.shape[1])] for row in range(len(x))]
    return [[(0, token) for token in range(*ends)] for ends in pairwise(cu_seqlens.tolist())]


def outer(keys: Array, values: Array) -> Array:
    return keys[:, :, None] * values[:, None, :]


def read(state: Array, keys: Array) -> Array:
    """What each head's state holds for its key."""
    return (keys[:, :, None] * state).sum(1)


def read_back(state: Array, values: Array) -> Array:
    """The transpose of `read`."""
    return (state * values[:, None, :]).sum(2)


def delta_rule(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    initial_state: Array,
    scale: float | None = None,
    normalize_qk: bool = False,
    cu_seqlens: Array | None = None,
) -> Differentiated:
    key_shape, group = k.shape, v.shape[2] // k.shape[2]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if normalize_qk:
        (q, through_q_norm), (k, through_k_norm) = (normalized(x, 1e-6, np.sum) for x in (q, k))
    q, k = (x.repeat(group, axis=2) for x in (q * scale, k))
    by_channel = g.ndim == 4
    decay, rate = np.exp(g if by_channel else g[..., None])[..., None], beta[..., None]
    out, final_state, steps = np.zeros_like(v), initial_state.copy(), {}
    for sequence, tokens in enumerate(sequences(v, cu_seqlens)):
        for at in tokens:
            decayed = decay[at] * final_state[sequence]
            error = v[at] - read(decayed, k[at])
            final_state[sequence] = decayed + outer(k[at], rate[at] * error)
            out[at], steps[at] = read(final_state[sequence], q[at]), (decayed, error)

    def backward(grad: Array, grad_state: Array) -> list[Array]:
        (dq, dk, dv, dg, dbeta), dstates = map(np.zeros_like, (q, k, v, g, beta)), grad_state.copy()
        for dstate, tokens in zip(dstates, sequences(v, cu_seqlens), strict=True):
            for at in reversed(tokens):
                decayed, error = steps[at]
                dq[at] = read_back(decayed + outer(k[at], rate[at] * error), grad[at])
                dstate += outer(q[at], grad[at])
                dcorrection = read(dstate, k[at])
                dv[at], dbeta[at] = rate[at] * dcorrection, (dcorrection * error).sum(1)
                dk[at] = read_back(dstate, rate[at] * error) - read_back(decayed, dv[at])
                dstate -= outer(k[at], dv[at])
                dg[at] = (dstate * decayed).sum(2 if by_channel else (1, 2))
                dstate *= decay[at]
        dq, dk = (x.reshape(*key_shape[:3], group, key_shape[3]).sum(3) for x in (dq * scale, dk))
        if normalize_qk:
            dq, dk = through_q_norm(dq), through_k_norm(dk)
        return [dq, dk, dv, dg, dbeta, dstates]

    return [out, final_state], backward


def convolution(
    x: Array,
    weight: Array,
    bias: Array,
    initial_state: Array,
    activation: str | None = None,
    cu_seqlens: Array | None = None,
) -> Differentiated:
    """A state is the last few tokens, which a new one joins to make a window."""
    linear, final_state, windows = np.zeros_like(x), initial_state.copy(), {}
    for state, tokens in zip(final_state, sequences(x, cu_seqlens), strict=True):
        for at in tokens:
            windows[at] = np.vstack([state, x[at]])
            linear[at], state[...] = (windows[at] * weight.T).sum(0) + bias, windows[at][1:]

    def backward(grad: Array, grad_state: Array) -> list[Array]:
        dlinear = grad * silu_slope(linear) if activation else grad
        dx, dweight, dstates = np.zeros_like(x), np.zeros_like(weight), grad_state.copy()
        for dstate, tokens in zip(dstates, sequences(x, cu_seqlens), strict=True):
            for at in reversed(tokens):
                dweight += (dlinear[at] * windows[at]).T
                dwindow = dlinear[at] * weight.T
                dwindow[1:] += dstate
                dstate[...], dx[at] = dwindow[:-1], dwindow[-1]
        return [dx, dweight, dlinear.sum((0, 1)), dstates]

    return [silu(linear) if activation else linear, final_state], backward


def causal_attention(q: Array, k: Array, v: Array) -> Differentiated:
    """For the layout "bshd", with as many keys as queries."""
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    scale = q.shape[3] ** -0.5
    scores = np.where(np.tri(q.shape[2], dtype=bool), q @ k.mT * scale, -np.inf)
    weights = np.exp(scores - scores.max(axis=3, keepdims=True))
    weights /= weights.sum(axis=3, keepdims=True)
    out = weights @ v

    def backward(grad: Array) -> list[Array]:
        grad = grad.swapaxes(1, 2)
        dscores = weights * (grad @ v.mT - (grad * out).sum(axis=3, keepdims=True)) * scale
        return [x.swapaxes(1, 2) for x in (dscores @ k, dscores.mT @ q, weights.mT @ grad)]

    return [out.swapaxes(1, 2)], backward


def rms_norm(x: Array, weight: Array | float, eps: float) -> Array:
    x = x.astype(float)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * np.asarray(weight, float)


def rope(x: Array, positions: Array, frequencies: Array, interleaved: bool = False) -> Array:
    """Each pair is a complex number."""
    out, pairs = x.astype(float), len(frequencies)
    halves = (np.s_[..., :pairs], np.s_[..., pairs : 2 * pairs])
    first, second = (np.s_[..., : 2 * pairs : 2], np.s_[..., 1 : 2 * pairs : 2]) if interleaved else halves
    turned = (out[first] + 1j * out[second]) * np.exp(1j * positions[..., None, None] * np.asarray(frequencies))
    out[first], out[second] = turned.real, turned.imag
    return out


def quantized(w: Array, format: str) -> Array:
    """What weights become in GGUF's Q8_0 or Q4_0."""
    blocks = w.astype(np.float32).reshape(-1, 32)
    largest = np.take_along_axis(blocks, abs(blocks).argmax(1)[:, None], 1)
    d = abs(largest) / np.float32(127) if format == "q8_0" else largest / np.float32(-8)
    scaled = blocks * np.divide(1, d, out=np.zeros_like(d), where=d != 0)
    if format == "q8_0":
        levels = np.sign(scaled) * np.floor(abs(scaled.astype(np.float64)) + 0.5)
    else:
        levels = np.minimum(np.trunc(scaled + np.float32(8.5)), 15) - 8
    return (d.astype(np.float16) * levels.astype(np.float32)).reshape(w.shape)
