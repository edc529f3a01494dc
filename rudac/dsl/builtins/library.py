"""The builtins of the `rd` namespace that are written in the language."""

import math

from rudac.dsl.builtins.arrays import concatenate, empty, ones, zeros
from rudac.dsl.builtins.maths import cast, ceil, exp, floor, maximum, minimum, mul_hi, sqrt, where
from rudac.dsl.builtins.staging import comptime, static_assert, unroll
from rudac.dsl.declare.annotations import Dynamic
from rudac.dsl.declare.definitions import as_func, func
from rudac.ir.dtypes import BF16, F16, F32, F64, U32, U64


@func
def rsqrt(x: Dynamic) -> Dynamic:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


@func
def sigmoid(x: Dynamic) -> Dynamic:
    """1 / (1 + exp(-x)), without overflow."""
    # This makes a typed float of any number, so that it has a `dtype`.
    typed = where(True, x * 1.0, 0.0)
    wide = cast(typed, F32) if typed.dtype in (F16, BF16) else typed
    # Either formula is right close to zero, so the sign of an f32 will do, and a weak float needs no f64 for it.
    is_positive = cast(wide, F32) >= 0
    # With `abs`, the derivative at zero would come out as zero.
    small = exp(where(is_positive, -wide, wide))
    return cast(where(is_positive, 1.0, small) / (1 + small), typed.dtype)


@func
def softmax(x: Dynamic, axis: Dynamic = -1) -> Dynamic:
    """exp(x) over its sum along an axis or several, without overflow. 16-bit floats are rounded only at the end."""
    # `==` knows NumPy's dtypes too, and `in` does not.
    is_half = any(x.dtype == dtype for dtype in (F16, BF16))
    if is_half:
        wide = cast(x, F32)
    else:
        wide = x if any(x.dtype == dtype for dtype in (F32, F64)) else x * 1.0
    powers = exp(wide - wide.max(axis, keepdims=True))
    shares = powers / powers.sum(axis, keepdims=True)
    return cast(shares, x.dtype) if is_half else shares


def _sigmoid_backward(grad: Dynamic, x: Dynamic, *, saved: Dynamic) -> Dynamic:
    return grad * saved * (1 - saved)


def _softmax_backward(grad: Dynamic, x: Dynamic, axis: Dynamic, *, saved: Dynamic) -> Dynamic:
    """The maximum cancels out, so no gradient has to go through it."""
    wide = F32 if x.dtype in (F16, BF16) else x.dtype
    shares, weights = cast(saved, wide), cast(grad, wide)
    return shares * (weights - (shares * weights).sum(axis, keepdims=True))


as_func(sigmoid).defvjp(_sigmoid_backward)
as_func(softmax).defvjp(_softmax_backward)


@func
def isnan(x: Dynamic) -> Dynamic:
    """Whether x is NaN."""
    return x != x


@func
def isfinite(x: Dynamic) -> Dynamic:
    """Whether x is neither NaN nor infinite."""
    return abs(x) < math.inf


@func
def clip(x: Dynamic, low: Dynamic, high: Dynamic) -> Dynamic:
    """x, but at least `low` and at most `high`."""
    return minimum(maximum(x, low), high)


@func
def rint(x: Dynamic) -> Dynamic:
    """Round to the nearest whole number, and a half to the even one, keeping the type."""
    below = floor(x)
    half = below * 0.5
    rest = x - below
    is_odd = floor(half) != half
    return where((rest > 0.5) | ((rest == 0.5) & is_odd), ceil(x), below)


@func
def stack(parts: Dynamic, axis: Dynamic = 0) -> Dynamic:
    """Join tiles or tensors of one shape along a new axis."""
    rank = len(parts[0].shape) + 1
    static_assert(-rank <= comptime(axis) < rank, f"axis {axis} is out of range for {rank} axes")
    leading = [slice(None)] * (axis % rank)
    return concatenate([part[*leading, None] for part in parts], axis)


@func
def zeros_like(x: Dynamic, dtype: Dynamic = None) -> Dynamic:
    """Zeros in the shape of a tile, or in a program of a tensor."""
    return zeros(x.shape, x.dtype if dtype is None else dtype)


@func
def ones_like(x: Dynamic, dtype: Dynamic = None) -> Dynamic:
    """Ones in the shape of a tile, or in a program of a tensor."""
    return ones(x.shape, x.dtype if dtype is None else dtype)


@func
def empty_like(x: Dynamic, dtype: Dynamic = None, *, clear: Dynamic = True) -> Dynamic:
    """In a program: `empty`, in the shape of a tensor."""
    return empty(x.shape, x.dtype if dtype is None else dtype, clear=clear)


@func
def philox(seed: Dynamic, counter: Dynamic) -> tuple[Dynamic, Dynamic, Dynamic, Dynamic]:
    """Four random `u32` from Philox 4x32-10. The 64-bit seed is the key, and the counter fills the low two words."""
    key, count = cast(seed, U64), cast(counter, U64)
    key_low, key_high = cast(key, U32), cast(key >> 32, U32)
    a, b, c, d = cast(count, U32), cast(count >> 32, U32), cast(0, U32), cast(0, U32)
    for _ in unroll(10):
        a, b, c, d = (
            mul_hi(c, 0xCD9E8D57) ^ b ^ key_low,
            c * 0xCD9E8D57,
            mul_hi(a, 0xD2511F53) ^ d ^ key_high,
            a * 0xD2511F53,
        )
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return a, b, c, d
