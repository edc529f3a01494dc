"""A check of `ops.linear` against GGUF's Q8_0 and Q4_0 in NumPy."""

import numpy as np

from rudac import ops
from rudac.check.references import quantized as rounded

FORMATS = ["q8_0", "q4_0"]


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_is_product(out, x, weights, bias=None):
    """The bound is that of sums in f32, or in f64 for f64, and of one rounding to the type of `x`."""
    wide, weights = x.astype(np.float64), weights.astype(np.float64)
    expected = wide @ weights.T + (0 if bias is None else bias.astype(np.float64))
    assert out.shape == expected.shape and out.dtype == x.dtype
    rounding = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-24, "float64": 2.0**-53}[x.dtype.name]
    bound = 16 * min(rounding, 2.0**-24) * (abs(wide) @ abs(weights).T) + rounding * abs(expected)
    assert (abs(out.astype(np.float64) - expected) <= bound).all()


def check_linear(x, features, format, device, has_bias=True):
    w, bias = normal(features, x.shape[-1]), normal(features) if has_bias else None
    out = ops.linear(x, ops.quantize(w, format, device="interpret"), bias, device=device)
    assert_is_product(out, x, rounded(w, format), bias)
