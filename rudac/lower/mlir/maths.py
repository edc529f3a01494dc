"""The transcendental functions, for f32 and f64 registers, built from arithmetic.

IREE's own are missing for f64 (so is its remainder), and wrong for large angles and for the special cases of a power.
"""

import math
import operator
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from rudac.ir.dtypes import F64, I32, I64
from rudac.lower.mlir import fitting
from rudac.lower.mlir.code import Register, fma, select

#: Above this, three f64 pieces of pi are too few to reduce an angle.
_LARGE_ANGLE = 2.0**30


def _format(x: Register) -> Any:
    return np.finfo(x.dtype.numpy)


def _bits(x: Register) -> Register:
    return x.bitcast(I64 if x.dtype is F64 else I32)


def floor(x: Register) -> Register:
    return x.apply("math.floor")


def with_sign(magnitude: Register, signed: Register) -> Register:
    """`magnitude`, negated where `signed` has its sign bit set."""
    bits = _bits(signed)
    return (_bits(magnitude) ^ (bits & bits.dtype.min)).bitcast(magnitude.dtype)


def _polynomial(x: Register, function: fitting.Function, low: float, high: float, ulps: float = 0.25) -> Register:
    first, *rest = fitting.fit(function, low, high, ulps * float(_format(x).eps))
    total = x.code.constant(first, x.dtype, x.lanes)
    for coefficient in rest:
        total = fma(total, x, coefficient)
    return total


def _clamp(x: Register, low: float, high: float) -> Register:
    """A NaN stays a NaN."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def _headroom(x: Register) -> int:
    """The power of two that makes every denormal number normal, or 0 where they count as zero."""
    return 0 if x.code.flush_denormals else _format(x).nmant + 1


def remainder(a: Register, b: Register) -> Register:
    """C's fmod, which is exact."""
    tiny, scale = float(_format(a).tiny), 2.0 ** _headroom(a)
    is_denormal = abs(b) < tiny
    divisor = select(is_denormal, abs(b) * scale, abs(b))
    defined = (abs(a) < math.inf) & (divisor >= tiny)
    rest = _normal_remainder(select(defined, abs(a), math.nan), divisor)
    if not a.code.flush_denormals:
        # What the larger divisor leaves is small enough to be scaled as well.
        rest = select(is_denormal, _normal_remainder(select(is_denormal, rest * scale, 0), divisor) / scale, rest)
    return with_sign(rest, a)


def _normal_remainder(a: Register, divisor: Register) -> Register:
    """Each trip takes off as many bits as one quotient can hold."""
    format = _format(a)
    state = [(a >= divisor).reduce(operator.or_), a]
    with a.code.while_loop(state):
        excess = (_bits(rest := state[1]) - _bits(divisor) >> format.nmant) - (format.nmant - 2)
        scaled = (_bits(divisor) + (select(excess > 0, excess, 0) << format.nmant)).bitcast(a.dtype)
        less = fma(-floor(rest / scaled), scaled, rest)
        rest = select(rest >= divisor, select(less < 0, less + scaled, less), rest)
        state[:] = (rest >= divisor).reduce(operator.or_), rest
    return state[1]


# Exponentials


def _scaled(x: Register, whole: Register, headroom: int) -> Register:
    """x * 2**whole. The lowest exponent, less the headroom, gives 0, and the highest infinity."""
    format = _format(whole)
    # Adding 2**nmant moves the integer into the low bits.
    bias = x.code.constant(float(2**format.nmant + format.maxexp - 1), x.dtype)
    if not headroom:
        return x * (_bits(whole + bias) << format.nmant).bitcast(x.dtype)
    is_small = _bits(whole) < 0
    power = (_bits(whole + select(is_small, bias + headroom, bias)) << format.nmant).bitcast(x.dtype)
    return x * power * select(is_small, 2.0**-headroom, x.code.constant(1, x.dtype))


def _exponential(
    x: Register, unit: float, low: float, high: float, core: Callable[[Register, int], Register]
) -> Register:
    """`core` takes an argument from `low` to `high` powers of two, each of which is `unit`, and its headroom."""
    headroom = _headroom(x)

    def general() -> Register:
        return core(_clamp(x, (low - headroom) * unit, high * unit), headroom)

    def normal() -> Register:
        return core(select(x > high * unit, high * unit, x), 0)

    return x.code.fast_path(x < (low + 2) * unit, normal, general) if headroom else general()


def exp2(x: Register) -> Register:
    def core(x: Register, headroom: int) -> Register:
        rest = x - (whole := floor(x))
        return _scaled(fma(_polynomial(rest, _exp2_slope, 0, 1), rest, 1), whole, headroom)

    return _exponential(x, 1, 1 - _format(x).maxexp, _format(x).maxexp, core)


def _exp2_slope(x: Decimal) -> Decimal:
    return (2**x - 1) / x


def exp(x: Register, correction: Register | None = None, may_underflow: bool = True) -> Register:
    """e to the power x, or to the power x + correction for a far smaller correction."""
    (high, low), limit = fitting.pieces(fitting.ln2(), x.dtype, 2), _format(x).maxexp

    def core(x: Register, headroom: int) -> Register:
        whole = floor(x * (1 / math.log(2)))
        # The correction may bring a result back below the largest float.
        whole = whole if correction is None else select(whole >= limit, limit - 1, whole)
        rest = fma(whole, -low, fma(whole, -high, x))
        rest = rest if correction is None else rest + correction
        return _scaled(fma(_polynomial(rest, _exp_slope, -0.001, 0.7), rest, 1), whole, headroom)

    if not may_underflow:
        return core(_clamp(x, (1.5 - limit) * high, (limit + 0.5) * high), 0)
    return _exponential(x, high, 1.5 - limit, limit + 0.5, core)


def _exp_slope(x: Decimal) -> Decimal:
    return (x.exp() - 1) / x


def tanh(x: Register) -> Register:
    size, square = abs(x), x * x
    near = fma(size * square, _polynomial(square, _tanh_tail, 0, 0.4), size)
    return with_sign(select(size < 0.625, near, 1 - 2 / (exp(size + size, may_underflow=False) + 1)), x)


def _tanh_tail(square: Decimal) -> Decimal:
    x = square.sqrt()
    return ((1 - 2 / ((2 * x).exp() + 1)) / x - 1) / square


def erf(x: Register) -> Register:
    limit = 6 if x.dtype is F64 else 4
    size = _clamp(abs(x), 0, limit)
    square = size * size
    near = fma(size, _polynomial(square, _erf_tail, 0, 1), size)
    scaled = _polynomial(4 / (size + 2) - 1, _scaled_erfc, 4 / (limit + 2) - 1, 1 / 3)
    return with_sign(select(size < 1, near, fma(-exp(-square, may_underflow=False), scaled, 1)), x)


def _erf_growth(square: Decimal) -> Decimal:
    """erf(x) * exp(x * x) / x."""
    pi = fitting.pi()
    return 2 * fitting.series(2 * square, lambda k: 2 * k + 1) / (Decimal(pi.numerator) / pi.denominator).sqrt()


def _erf_tail(square: Decimal) -> Decimal:
    return _erf_growth(square) / square.exp() - 1


def _scaled_erfc(inverse: Decimal) -> Decimal:
    x = 4 / (inverse + 1) - 2
    return (x * x).exp() - x * _erf_growth(x * x)


# Logarithms


def _split(x: Register) -> tuple[Register, Register]:
    """x as 2**exponent * (1 + rest), with 1 + rest within a factor sqrt(2) of 1."""
    shift, headroom = _format(x).nmant, _headroom(x)
    is_denormal = x < float(_format(x).tiny)
    bits = _bits(select(is_denormal, x * 2.0**headroom, x) if headroom else x)
    exponent = (bits - int(x.dtype(math.sqrt(0.5)).view(bits.dtype.numpy))) >> shift
    rest = (bits - (exponent << shift)).bitcast(x.dtype) - 1
    exponent = select(is_denormal, exponent - headroom, exponent) if headroom else exponent
    return exponent.resize(I32).convert("arith.sitofp", x.dtype), rest


def _log_tail(ratio: Register) -> Register:
    """2 atanh(ratio) / ratio - 2."""
    square = ratio * ratio
    return square * _polynomial(square, _atanh_tail, 0, 0.0295)


def _atanh_tail(square: Decimal) -> Decimal:
    x = square.sqrt()
    return (((1 + x) / (1 - x)).ln() / x - 2) / square


def _log_parts(x: Register) -> tuple[Register, Register]:
    exponent, rest = _split(x)
    ratio = rest / (rest + 2)
    return exponent, fma(ratio, _log_tail(ratio) - rest, rest)


def _log_limits(x: Register, ordinary: Register) -> Register:
    is_zero = abs(x) < float(_format(x).tiny) if x.code.flush_denormals else x.equals(0)
    return select(is_zero, -math.inf, select(x < 0, math.nan, select(x < math.inf, ordinary, x)))


def log(x: Register, correction: Register | None = None) -> Register:
    (exponent, small), (high, low) = _log_parts(x), fitting.pieces(fitting.ln2(), x.dtype, 2)
    small = small if correction is None else small + correction
    return _log_limits(x, fma(exponent, high, fma(exponent, low, small)))


def log2(x: Register) -> Register:
    exponent, small = _log_parts(x)
    return _log_limits(x, fma(small, 1 / math.log(2), exponent))


def log1p(x: Register) -> Register:
    rounded = x + 1
    return select(rounded.equals(1), x, log(rounded, (x - (rounded - 1)) / rounded))


def _two_sum(a: Register, b: Register) -> tuple[Register, Register]:
    """a + b, and what rounding took from it."""
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)


def _double_log(x: Register) -> tuple[Register, Register]:
    """log(x) as the sum of two floats. A power multiplies the logarithm's error by up to 700."""
    exponent, rest = _split(x)
    divisor = rest + 2
    ratio = rest / divisor
    missed = fma(-ratio, rest - (divisor - 2), fma(-ratio, divisor, rest)) / divisor
    # So few bits that the product with any exponent is exact.
    coarse = Fraction(round(fitting.ln2() * 2**12), 2**12)
    fine, finer = fitting.pieces(fitting.ln2() - coarse, x.dtype, 2)
    high, low = _two_sum(exponent * float(coarse), ratio + ratio)
    small = fma(ratio, _log_tail(ratio), fma(missed + missed, fma(ratio, ratio, 1), fma(exponent, finer, low)))
    return _two_sum(high, fma(exponent, fine, small))


def power(x: Register, y: Register) -> Register:
    size = abs(x)
    high, low = _double_log(size)
    high = _log_limits(size, high)
    product = y * high
    result = exp(product, select(abs(product) < 1000, fma(y, low, fma(y, high, -product)), 0))
    result = select(y.equals(0) | (size.equals(1) & abs(y).equals(math.inf)), 1, result)
    whole, half = floor(y).equals(y), y * 0.5
    result = select(whole & floor(half).differs(half), with_sign(result, x), result)
    return select(x.equals(1), 1, select((x < 0) & (x > -math.inf) & ~whole, math.nan, result))


# Angles


def _reduce_large(x: Register) -> list[Register]:
    """Multiply by 2 / pi, a piece at a time, and drop the whole turns from each exact partial product."""
    code, scale = x.code, 2**200  # Scaled, so that the last pieces are not too small for an f64.
    table = fitting.pieces(2 * scale / fitting.pi(), F64, 22)
    x, state = x * (1 / scale), [code.constant(0, F64, x.lanes)] * 2
    with code.for_loop(0, len(table), 1, state) as at:
        piece = code.constant(0, F64)
        for position, number in enumerate(table):
            piece = select(at.equals(position), number, piece)
        product = x * piece
        for part in (product, fma(x, piece, -product)):
            total, error = _two_sum(state[0], fma((part * 0.25).apply("math.roundeven"), -4, part))
            state[:] = total, state[1] + error
    quarters = floor(state[0] + 0.5)
    return [quarters, (state[0] - quarters + state[1]) * (math.pi / 2)]


def _wave(x: Register, lead: int) -> Register:
    """sin(x + lead * pi / 2)."""
    wide = x.resize(F64)
    quarters, rest = floor(fma(wide, 2 / math.pi, 0.5)), wide
    for piece in fitting.pieces(fitting.pi() / 2, F64, 3 if x.dtype is F64 else 2):
        rest = fma(quarters, -piece, rest)
    large, usual = abs(wide) > _LARGE_ANGLE, [quarters, rest]
    quarters, rest = x.code.if_else(
        large.reduce(operator.or_),
        lambda: [select(large, *pair) for pair in zip(_reduce_large(wide), usual, strict=True)],
        lambda: usual,
    )
    quadrant, rest = _bits(quarters + 1.5 * 2**52).resize(I32) + lead, rest.resize(x.dtype)
    square = rest * rest
    sine = fma(rest * square, _polynomial(square, _sine_tail, 0, 0.62), rest)
    cosine = fma(square, _polynomial(square, _cosine_tail, 0, 0.62), 1)
    result = select((quadrant & 1).equals(0), sine, cosine)
    return select((quadrant & 2).equals(0), result, -result)


def _sine_tail(square: Decimal) -> Decimal:
    return -fitting.series(-square, lambda k: (2 * k + 2) * (2 * k + 3)) / 6


def _cosine_tail(square: Decimal) -> Decimal:
    return -fitting.series(-square, lambda k: (2 * k + 1) * (2 * k + 2)) / 2


def sin(x: Register) -> Register:
    return select(x.equals(0), x, _wave(x, 0))


def cos(x: Register) -> Register:
    return _wave(x, 1)
