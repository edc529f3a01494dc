"""Plain attention in NumPy, with the basic options, and inputs for it."""

import numpy as np

LOW = {"causal": True, "align": "bottom_right", "return_lse": True}
#: The number of features in small cases.
SIZE = 16
#: The last position.
FAR = 2**63 - 1
#: Choices for `random_attention.check_seed` that keep the number of variants down.
SMALL = {"dtype": np.float32, "sizes": (SIZE, SIZE), "layout": "bshd", "align": "bottom_right", "sides": (True, True)}


def plain(q, k, v, causal=False, align=None, scale=None, dtype=np.float64, **_):
    """Returns out and lse for the layout "bshd". Each step is rounded to `dtype`."""

    def rounded(x):
        return x.astype(dtype).astype(np.longdouble if dtype is np.longdouble else float)

    q, k, v = (rounded(x).swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = rounded(rounded(q @ k.swapaxes(2, 3)) * (q.shape[3] ** -0.5 if scale is None else scale))
    if causal:
        diagonal = k.shape[2] - q.shape[2] if align == "bottom_right" else 0
        scores = np.where(np.tri(*scores.shape[2:], diagonal, dtype=bool), scores, -np.inf)
    peak = scores.max(axis=3, keepdims=True, initial=-1e30)
    weights = rounded(np.exp(scores - peak))
    total = weights.sum(axis=3, keepdims=True)
    with np.errstate(divide="ignore"):
        return rounded(rounded(weights / np.maximum(total, 1)) @ v).swapaxes(1, 2), (peak + np.log(total))[..., 0]


def inputs(queries, keys, size=16, value_size=None, heads=(4, 2), batch=2, dtype=np.float32):
    shapes = (queries, heads[0], size), (keys, heads[1], size), (keys, heads[1], value_size or size)
    return [np.random.default_rng(at).normal(size=(batch, *shape)).astype(dtype) for at, shape in enumerate(shapes)]


def tokens(*values):
    """One head, whose first feature holds the token's value."""
    return np.pad(np.float32(values).reshape(1, -1, 1, 1), [(0, 0)] * 3 + [(0, SIZE - 1)])


def firsts(x):
    return x[0, :, 0, 0].tolist()


def normal(*shapes, dtype=np.float32):
    return [np.random.default_rng(at).normal(size=shape).astype(dtype) for at, shape in enumerate(shapes)]
