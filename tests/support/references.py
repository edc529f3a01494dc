"""The layers' plain algorithms in NumPy, and the comparison of an op's error with theirs.

Each computes in the type of its arguments. It returns its results, and a function from their gradients to those of
the arguments. `test_references.py` checks those functions.
"""

from itertools import pairwise

import numpy as np

import rudac as rd


def sigmoid(z):
    small = np.exp(-abs(z))
    return np.where(z < 0, small, 1) / (1 + small)


def silu(z):
    return z * sigmoid(z)


def silu_slope(z):
    return sigmoid(z) * (1 + z * sigmoid(-z))


def sigmoid_gate(x, z):
    return [x * sigmoid(z)], lambda grad: [grad * sigmoid(z), grad * x * sigmoid(z) * sigmoid(-z)]


def softplus_gate(x, z):
    gate = np.logaddexp(0, z)[..., None]
    return [x * gate], lambda grad: [grad * gate, (grad * x).sum(-1) * sigmoid(z)]


def normalized(x, eps, reduce):
    """The last axis over the root of its squares' sum or mean, and the function that carries a gradient back."""
    length = np.sqrt(reduce(x * x, axis=-1, keepdims=True) + eps)
    unit = x / length
    return unit, lambda grad: (grad - unit * reduce(grad * unit, axis=-1, keepdims=True)) / length


def gated_rms_norm(x, z, weight, eps=1e-6):
    unit, through_norm = normalized(x, eps, np.mean)

    def backward(grad):
        dweight = (grad * unit * silu(z)).reshape(-1, len(weight)).sum(0)
        return [through_norm(grad * silu(z) * weight), grad * unit * weight * silu_slope(z), dweight]

    return [unit * weight * silu(z)], backward


def sequences(x, cu_seqlens):
    """For each sequence, the row of the batch and the position of each of its tokens."""
    if cu_seqlens is None:
        return [[(row, token) for token in range(x.shape[1])] for row in range(len(x))]
    return [[(0, token) for token in range(*ends)] for ends in pairwise(cu_seqlens.tolist())]


def outer(keys, values):
    return keys[:, :, None] * values[:, None, :]


def read(state, keys):
    """What each head's state holds for its key."""
    return (keys[:, :, None] * state).sum(1)


def read_back(state, values):
    """The transpose of `read`."""
    return (state * values[:, None, :]).sum(2)


def delta_rule(q, k, v, g, beta, initial_state, scale=None, normalize_qk=False, cu_seqlens=None):
    key_shape, group = k.shape, v.shape[2] // k.shape[2]
    scale = q.shape[3] ** -0.5 if scale is None else scale
    if normalize_qk:
        (q, through_q_norm), (k, through_k_norm) = (normalized(x, 1e-6, np.sum) for x in (q, k))
    q, k = (x.repeat(group, axis=2) for x in (q * scale, k))
    decay, rate = np.exp(g)[..., None, None], beta[..., None]
    out, final_state, steps = np.zeros_like(v), initial_state.copy(), {}
    for sequence, tokens in enumerate(sequences(v, cu_seqlens)):
        for at in tokens:
            decayed = decay[at] * final_state[sequence]
            error = v[at] - read(decayed, k[at])
            final_state[sequence] = decayed + outer(k[at], rate[at] * error)
            out[at], steps[at] = read(final_state[sequence], q[at]), (decayed, error)

    def backward(grad, grad_state):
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
                dg[at] = (dstate * decayed).sum((1, 2))
                dstate *= decay[at]
        dq, dk = (x.reshape(*key_shape[:3], group, key_shape[3]).sum(3) for x in (dq * scale, dk))
        if normalize_qk:
            dq, dk = through_q_norm(dq), through_k_norm(dk)
        return [dq, dk, dv, dg, dbeta, dstates]

    return [out, final_state], backward


def convolution(x, weight, bias, initial_state, activation=None, cu_seqlens=None):
    """A state is the last few tokens, which a new one joins to make a window."""
    linear, final_state, windows = np.zeros_like(x), initial_state.copy(), {}
    for state, tokens in zip(final_state, sequences(x, cu_seqlens), strict=True):
        for at in tokens:
            windows[at] = np.vstack([state, x[at]])
            linear[at], state[...] = (windows[at] * weight.T).sum(0) + bias, windows[at][1:]

    def backward(grad, grad_state):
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


def evaluate(function, arrays, grads, dtype, **options):
    """The results in this type of arithmetic, and then the gradient of each array."""
    results, backward = function(*(np.array(x, dtype) for x in arrays), **options)
    found = [*results, *backward(*(np.array(grad, dtype) for grad in grads))]
    assert all(x.dtype == dtype for x in found)
    return [np.array(x, np.float64) for x in found]


def expectations(function, arrays, grads, **options):
    """Pairs of the exact value and the plain algorithm's in f32."""
    exact, plain = (evaluate(function, arrays, grads, dtype, **options) for dtype in (np.float64, np.float32))
    return list(zip(exact, plain, strict=True))


def epsilon(dtype):
    return 2**-7 if dtype == rd.bf16.numpy else float(np.finfo(dtype).eps)


def assert_as_exact(results, expected, operands=np.float64):
    """At most twice the plain algorithm's error, which can be 0 by luck, and a few roundings of the largest value.

    `operands` is the type that the op rounds the sides of its products to.
    """
    for at, (found, (exact, plain)) in enumerate(zip(results, expected, strict=True)):
        assert found.shape == exact.shape, at
        wide = found.dtype == np.float64
        plain_error = abs(plain.astype(found.dtype).astype(np.float64) - exact).max(initial=0) * (2**-29 if wide else 1)
        rounding = max(8 * epsilon(np.float64 if wide else np.float32), 2 * epsilon(operands))
        error = abs(found.astype(np.float64) - exact).max(initial=0)
        assert error <= 2 * plain_error + rounding * abs(exact).max(initial=0), (at, error, plain_error)


def scattered(x):
    """The same values in a view that has gaps and runs backwards."""
    view = np.full([2 * size + 1 for size in x.shape], np.nan).astype(x.dtype)[(slice(-2, None, -2),) * x.ndim + (...,)]
    view[...] = x
    return view
