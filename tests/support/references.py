"""The plain algorithms and comparisons of `rudac check`. `test_references.py` checks their gradients."""

import numpy as np

from rudac.check.comparison import assert_as_exact, epsilon, evaluate, expectations
from rudac.check.references import (
    causal_attention,
    convolution,
    delta_rule,
    gated_rms_norm,
    sigmoid,
    sigmoid_gate,
    silu,
    softplus_gate,
)

__all__ = [
    "assert_as_exact",
    "causal_attention",
    "convolution",
    "delta_rule",
    "epsilon",
    "evaluate",
    "expectations",
    "gated_rms_norm",
    "scattered",
    "sigmoid",
    "sigmoid_gate",
    "silu",
    "softplus_gate",
]


def scattered(x):
    """The same values in a view that has gaps and runs backwards."""
    view = np.full([2 * size + 1 for size in x.shape], np.nan).astype(x.dtype)[(slice(-2, None, -2),) * x.ndim + (...,)]
    view[...] = x
    return view
