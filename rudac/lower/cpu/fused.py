"""A multiply-add that rounds once, for a CPU with no such instruction. IREE's own for f64 rounds twice."""

import math

from rudac.ir.dtypes import F32, F64, I64
from rudac.lower.mlir.code import Register, select
from rudac.lower.mlir.maths import two_sum


def _sum_to_odd(a: Register, b: Register) -> Register:
    """a + b in f64, with the last bit set if anything was lost, so that a second rounding is still the nearest."""
    total, error = two_sum(a, b)
    bits = total.bitcast(I64)
    truncated = select((bits ^ error.bitcast(I64)) < 0, bits - 1, bits)
    return select(abs(error) > 0, truncated | 1, bits).bitcast(F64)


def _split(x: Register) -> tuple[Register, Register]:
    """Two parts of 26 bits each, so that their products are exact."""
    high = ((x.bitcast(I64) + (1 << 26)) & -(1 << 27)).bitcast(F64)
    return high, x - high


def fused_multiply_add(a: Register, b: Register, c: Register) -> Register:
    """In f64 it is Boldo and Melquiond's, and may round twice where a * b overflows or is below 2**-969."""
    if a.dtype is F32:
        return _sum_to_odd(a.resize(F64) * b.resize(F64), c.resize(F64)).resize(F32)
    product = a * b
    (a_high, a_low), (b_high, b_low) = _split(a), _split(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, total_error = two_sum(c, product)
    rest = _sum_to_odd(total_error, product_error)
    return select((abs(rest) > 0) & (abs(rest) < math.inf), total + rest, total)
