"""The layers' plain algorithms in torch, and the comparison of an op's error with theirs."""

from itertools import pairwise

import numpy as np
import pytest

import rudac as rd

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def spans(x, cu_seqlens):
    """Each sequence's row of the batch, and its tokens there."""
    if cu_seqlens is None:
        return [(row, slice(None)) for row in range(len(x))]
    return [(0, slice(*ends)) for ends in pairwise(cu_seqlens.tolist())]


def delta_rule(q, k, v, g, beta, initial_state, scale=None, normalize_qk=False, cu_seqlens=None):
    if normalize_qk:
        q, k = (x / torch.sqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    q = q * (q.shape[3] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    outs, states = [], []
    for state, span in zip(initial_state, spans(v, cu_seqlens), strict=True):
        for query, key, value, log_decay, rate in zip(*(x[span] for x in (q, k, v, g, beta)), strict=True):
            state = log_decay.exp()[:, None, None] * state
            correction = rate[:, None] * (value - (key[..., None] * state).sum(1))
            state = state + key[..., None] * correction[:, None]
            outs.append((query[..., None] * state).sum(1))
        states.append(state)
    return torch.stack(outs).reshape(v.shape) if outs else 0 * v, torch.stack(states)


def convolution(x, weight, bias, initial_state, activation=None, cu_seqlens=None):
    outs, states = [], []
    for state, span in zip(initial_state, spans(x, cu_seqlens), strict=True):
        whole = torch.cat([state, x[span]])
        if len(x[span]):
            outs.append(functional.conv1d(whole.T[None], weight[:, None], bias, groups=len(weight))[0].T)
        states.append(whole[len(whole) - len(state) :])
    out = torch.cat(outs).reshape(x.shape) if outs else 0 * x
    return functional.silu(out) if activation else out, torch.stack(states)


def evaluate(function, arrays, grads, dtype, **options):
    """The results in this type of arithmetic, and then the gradient of each array."""
    leaves = [torch.tensor(np.array(x, np.float64), dtype=dtype, requires_grad=True) for x in arrays]
    results = function(*leaves, **options)
    results = results if isinstance(results, tuple) else (results,)
    weighted = (
        result * torch.tensor(np.array(grad, np.float64), dtype=dtype)
        for result, grad in zip(results, grads, strict=True)
    )
    gradients = torch.autograd.grad(sum(x.sum() for x in weighted), leaves, materialize_grads=True)
    return [x.detach().double().numpy() for x in (*results, *gradients)]


def expectations(function, arrays, grads, **options):
    """Pairs of the exact value and the plain algorithm's in f32."""
    return list(
        zip(
            *(evaluate(function, arrays, grads, dtype, **options) for dtype in (torch.float64, torch.float32)),
            strict=True,
        )
    )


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
