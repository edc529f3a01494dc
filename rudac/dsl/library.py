"""The builtins of the `rd` namespace that are written in the language."""

import math
from typing import Any

from rudac.dsl.definitions import func
from rudac.dsl.intrinsics import cast, exp, mul_hi, sqrt, unroll, where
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
    # With `abs`, the derivative at zero would come out as zero.
    small = exp(where(wide >= 0, -wide, wide))
    return cast(where(wide >= 0, 1.0, small) / (1 + small), typed.dtype)


@func
def isnan(x: Any) -> Any:
    """Whether x is NaN."""
    return x != x


@func
def isfinite(x: Any) -> Any:
    """Whether x is neither NaN nor infinite."""
    return abs(x) < math.inf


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
