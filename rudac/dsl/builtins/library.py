"""The builtins of the `rd` namespace that are written in the language."""

import math
from typing import Any

from rudac.dsl.builtins.intrinsics import (
    cast,
    ceil,
    comptime,
    concatenate,
    empty,
    exp,
    floor,
    maximum,
    minimum,
    mul_hi,
    sqrt,
    static_assert,
    unroll,
    where,
    zeros,
)
from rudac.dsl.declare.definitions import func
from rudac.ir.dtypes import BF16, F16, F32, U32, U64


@func
def rsqrt(x: Any) -> Any:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


@func
def sigmoid(x: Any) -> Any:
    """1 / (1 + exp(-x)), without overflow."""
    typed = where(True, x * 1.0, 0.0)
    wide = cast(typed, F32) if typed.dtype in (F16, BF16) else typed
    # Either formula is right close to zero, so the sign of an f32 will do, and a weak float needs no f64 for it.
    is_positive = cast(wide, F32) >= 0
    # With `abs`, the derivative at zero would come out as zero.
    small = exp(where(is_positive, -wide, wide))
    return cast(where(is_positive, 1.0, small) / (1 + small), typed.dtype)


@func
def isnan(x: Any) -> Any:
    """Whether x is NaN."""
    return x != x


@func
def isfinite(x: Any) -> Any:
    """Whether x is neither NaN nor infinite."""
    return abs(x) < math.inf


@func
def clip(x: Any, low: Any, high: Any) -> Any:
    """x, but at least `low` and at most `high`."""
    return minimum(maximum(x, low), high)


@func
def rint(x: Any) -> Any:
    """Round to the nearest whole number, and a half to the even one, keeping the type."""
    below = floor(x)
    half, rest = below * 0.5, x - below
    is_odd = floor(half) != half
    return where((rest > 0.5) | ((rest == 0.5) & is_odd), ceil(x), below)


@func
def stack(parts: Any, axis: Any = 0) -> Any:
    """Join tiles or tensors of one shape along a new axis."""
    rank = len(parts[0].shape) + 1
    static_assert(-rank <= comptime(axis) < rank, f"axis {axis} is out of range for {rank} axes")
    return concatenate([part[(*[slice(None)] * (axis % rank), None)] for part in parts], axis)


@func
def zeros_like(x: Any, dtype: Any = None) -> Any:
    """Zeros in the shape of a tile, or in a program of a tensor."""
    return zeros(x.shape, x.dtype if dtype is None else dtype)


@func
def empty_like(x: Any, dtype: Any = None, *, clear: Any = True) -> Any:
    """In a program: `empty`, in the shape of a tensor."""
    return empty(x.shape, x.dtype if dtype is None else dtype, clear=clear)


@func
def philox(seed: Any, counter: Any) -> tuple[Any, Any, Any, Any]:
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
