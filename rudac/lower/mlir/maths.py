"""The transcendental functions and the float remainder, for f32 and f64 registers, built from arithmetic.

IREE's own are missing for f64, and wrong for large angles and for the special cases of a power. Each function here
reduces its argument to a small range, and there evaluates a polynomial from `coefficients`, which has the formulas.
"""

import math
import operator
from collections.abc import Callable

import numpy as np

from rudac.ir.dtypes import F64, I32, I64, DType
from rudac.lower.mlir import coefficients
from rudac.lower.mlir.code import Register, fma, select

#: Above this, three f64 pieces of pi are too few to reduce an angle.
_LARGE_ANGLE = 2.0**30


def _mantissa_bits(x: Register) -> int:
    return np.finfo(x.dtype.numpy).nmant


def _max_exponent(x: Register) -> int:
    """The least power of two that overflows."""
    return np.finfo(x.dtype.numpy).maxexp


def _smallest_normal(x: Register) -> float:
    return float(np.finfo(x.dtype.numpy).smallest_normal)


def _headroom(x: Register) -> int:
    """The power of two that makes every denormal number normal, or 0 where they count as zero."""
    return 0 if x.code.flush_denormals else _mantissa_bits(x) + 1


def _bits(x: Register) -> Register:
    return x.bitcast(I64 if x.dtype is F64 else I32)


def _any_lane(flags: Register) -> Register:
    return flags.reduce(operator.or_)


def floor(x: Register) -> Register:
    return x.apply("math.floor")


def with_sign(magnitude: Register, signed: Register) -> Register:
    """`magnitude`, negated where `signed` has its sign bit set."""
    bits = _bits(signed)
    return (_bits(magnitude) ^ (bits & bits.dtype.min)).bitcast(magnitude.dtype)


def _polynomial(x: Register, table: dict[DType, list[float]]) -> Register:
    """Horner's rule."""
    first, *rest = table[x.dtype]
    total = x.code.constant(first, x.dtype, x.lanes)
    for coefficient in rest:
        total = fma(total, x, coefficient)
    return total


def _long_polynomial(x: Register, table: dict[DType, list[float]]) -> Register:
    """The even and the odd powers are summed apart, so that a core does not wait for one long chain of products."""
    terms, square = table[x.dtype], x * x
    odd_start = len(terms) % 2
    odd = _polynomial(square, {x.dtype: terms[odd_start::2]})
    even = _polynomial(square, {x.dtype: terms[1 - odd_start :: 2]})
    return fma(odd, x, even)


def _clamp(x: Register, low: float, high: float) -> Register:
    """A NaN stays a NaN."""
    x = select(x < low, low, x)
    return select(x > high, high, x)


def two_sum(a: Register, b: Register) -> tuple[Register, Register]:
    """a + b, and its rounding error."""
    total = a + b
    of_b = total - a
    return total, (a - (total - of_b)) + (b - of_b)


# The remainder


def remainder(a: Register, b: Register) -> Register:
    """C's fmod, which is exact."""
    tiny = _smallest_normal(a)
    scale = 2.0 ** _headroom(a)
    is_denormal = abs(b) < tiny
    divisor = select(is_denormal, abs(b) * scale, abs(b))
    is_defined = (abs(a) < math.inf) & (divisor >= tiny)
    rest = _long_division(select(is_defined, abs(a), math.nan), divisor)
    if not a.code.flush_denormals:
        # A denormal divisor has been scaled up. What that leaves is small enough to be scaled as well.
        scaled_rest = _long_division(select(is_denormal, rest * scale, 0), divisor)
        rest = select(is_denormal, scaled_rest / scale, rest)
    return with_sign(rest, a)


def _long_division(a: Register, divisor: Register) -> Register:
    """The remainder by a normal, positive divisor. Each iteration takes off as many bits as one quotient can hold."""
    mantissa = _mantissa_bits(a)
    state = [_any_lane(a >= divisor), a]
    with a.code.while_loop(state):
        _, rest = state
        excess = ((_bits(rest) - _bits(divisor)) >> mantissa) - (mantissa - 2)
        scaled = (_bits(divisor) + (select(excess > 0, excess, 0) << mantissa)).bitcast(a.dtype)
        less = fma(-floor(rest / scaled), scaled, rest)
        rest = select(rest >= divisor, select(less < 0, less + scaled, less), rest)
        state[:] = _any_lane(rest >= divisor), rest
    _, rest = state
    return rest


# Exponentials


def _ldexp(x: Register, exponent: Register, headroom: int) -> Register:
    """x * 2**exponent, for a float that is an integer.

    The highest exponent gives infinity, and the lowest, less the headroom, gives 0.
    """
    mantissa = _mantissa_bits(x)
    # Adding 2**mantissa moves the integer into the low bits, and the shift then makes those the exponent's field.
    bias = x.code.constant(float(2**mantissa + _max_exponent(x) - 1), x.dtype)
    if not headroom:
        return x * (_bits(exponent + bias) << mantissa).bitcast(x.dtype)
    is_small = _bits(exponent) < 0
    power = (_bits(exponent + select(is_small, bias + headroom, bias)) << mantissa).bitcast(x.dtype)
    return x * power * select(is_small, 2.0**-headroom, x.code.constant(1, x.dtype))


def _exponential(
    x: Register, unit: float, low: float, high: float, core: Callable[[Register, int], Register]
) -> Register:
    """Clamp x, and compute `core(x, headroom)`. The headroom is 0 where no result is denormal.

    Adding `unit` to x doubles the result. Normal results come from x between `low` and `high` units.
    """
    headroom = _headroom(x)

    def general() -> Register:
        return core(_clamp(x, (low - headroom) * unit, high * unit), headroom)

    def normal() -> Register:
        return core(select(x > high * unit, high * unit, x), 0)

    if not headroom:
        return general()
    return x.code.fast_path(x < (low + 2) * unit, normal, general)


def exp2(x: Register) -> Register:
    def core(x: Register, headroom: int) -> Register:
        exponent = floor(x)
        rest = x - exponent
        return _ldexp(fma(_polynomial(rest, coefficients.EXP2), rest, 1), exponent, headroom)

    limit = _max_exponent(x)
    return _exponential(x, 1, 1 - limit, limit, core)


def exp(x: Register, correction: Register | None = None, may_underflow: bool = True) -> Register:
    """e to the power x, or to the power x + correction for a far smaller correction."""
    ln2, ln2_low = coefficients.LN2[x.dtype]
    limit = _max_exponent(x)

    def core(x: Register, headroom: int) -> Register:
        exponent = floor(x * (1 / math.log(2)))
        if correction is not None:
            # The correction may bring a result back below the largest float.
            exponent = select(exponent >= limit, limit - 1, exponent)
        rest = fma(exponent, -ln2_low, fma(exponent, -ln2, x))
        if correction is not None:
            rest += correction
        return _ldexp(fma(_polynomial(rest, coefficients.EXP), rest, 1), exponent, headroom)

    low, high = 1.5 - limit, limit + 0.5
    if not may_underflow:
        return core(_clamp(x, low * ln2, high * ln2), 0)
    return _exponential(x, ln2, low, high, core)


def expm1(x: Register) -> Register:
    """With x = exponent * ln(2) + rest, it is 2**exponent * (expm1(rest) + 1) - 1."""
    ln2, ln2_low = coefficients.LN2[x.dtype]
    clamped = _clamp(x, -(_mantissa_bits(x) + 3) * ln2, (_max_exponent(x) + 0.25) * ln2)
    exponent = floor(fma(clamped, 1 / math.log(2), 0.5))
    rest = fma(exponent, -ln2_low, fma(exponent, -ln2, clamped))
    small = fma(rest * rest, _polynomial(rest, coefficients.EXPM1), rest)
    # The power itself may overflow where the result does not.
    half_power = _ldexp(x.code.constant(1, x.dtype), exponent - 1, headroom=0)
    half = fma(half_power, small, half_power - 0.5)
    return select(x.equals(0), x, select(exponent.equals(0), small, half + half))


def tanh(x: Register) -> Register:
    magnitude = abs(x)
    square = x * x
    near_zero = fma(magnitude * square, _polynomial(square, coefficients.TANH), magnitude)
    is_near_zero = magnitude < 0.625
    elsewhere = 1 - 2 / (exp(magnitude + magnitude, may_underflow=False) + 1)
    return with_sign(select(is_near_zero, near_zero, elsewhere), x)


def erf(x: Register) -> Register:
    limit = coefficients.ERF_LIMIT[x.dtype]
    magnitude = select(abs(x) > limit, limit, abs(x))
    square = magnitude * magnitude
    near_zero = fma(magnitude, _polynomial(square, coefficients.ERF), magnitude)
    slope = _long_polynomial(magnitude - (1 + limit) / 2, coefficients.ERFC)
    is_near_zero = magnitude < 1
    elsewhere = fma(magnitude - limit, slope, 1)
    return with_sign(select(is_near_zero, near_zero, elsewhere), x)


# Logarithms. With ratio = rest / (rest + 2), log(1 + rest) is 2 atanh(ratio).


def _split(x: Register) -> tuple[Register, Register]:
    """The exponent and the rest in x = 2**exponent * (1 + rest), with 1 + rest within a factor sqrt(2) of 1."""
    mantissa = _mantissa_bits(x)
    headroom = _headroom(x)
    is_denormal = x < _smallest_normal(x)
    bits = _bits(select(is_denormal, x * 2.0**headroom, x) if headroom else x)
    bits_of_root_half = int(x.dtype(math.sqrt(0.5)).view(bits.dtype.numpy))
    exponent = (bits - bits_of_root_half) >> mantissa
    rest = (bits - (exponent << mantissa)).bitcast(x.dtype) - 1
    if headroom:
        exponent = select(is_denormal, exponent - headroom, exponent)
    return exponent.resize(I32).convert("arith.sitofp", x.dtype), rest


def _atanh_tail(ratio: Register) -> Register:
    """2 atanh(ratio) / ratio - 2."""
    square = ratio * ratio
    return square * _polynomial(square, coefficients.ATANH)


def _log_parts(x: Register) -> tuple[Register, Register]:
    """The exponent and the small term in log(x) = exponent * ln(2) + small."""
    exponent, rest = _split(x)
    ratio = rest / (rest + 2)
    return exponent, fma(ratio, _atanh_tail(ratio) - rest, rest)


def _with_special_cases(x: Register, logarithm: Register) -> Register:
    """The logarithm of x, put right where x is zero, negative, infinite or NaN."""
    is_zero = abs(x) < _smallest_normal(x) if x.code.flush_denormals else x.equals(0)
    return select(is_zero, -math.inf, select(x < 0, math.nan, select(x < math.inf, logarithm, x)))


def log(x: Register, correction: Register | None = None) -> Register:
    """log(x), or log(x) + correction for a far smaller correction."""
    exponent, small = _log_parts(x)
    if correction is not None:
        small += correction
    ln2, ln2_low = coefficients.LN2[x.dtype]
    return _with_special_cases(x, fma(exponent, ln2, fma(exponent, ln2_low, small)))


def log2(x: Register) -> Register:
    exponent, small = _log_parts(x)
    return _with_special_cases(x, fma(small, 1 / math.log(2), exponent))


def log1p(x: Register) -> Register:
    rounded = x + 1
    return select(rounded.equals(1), x, log(rounded, correction=(x - (rounded - 1)) / rounded))


# Powers, and what else needs a longer logarithm


def _extended_log(x: Register) -> tuple[Register, Register]:
    """log(x) as the sum of two floats. A power multiplies the logarithm's error by up to 700."""
    exponent, rest = _split(x)
    divisor = rest + 2
    ratio = rest / divisor
    ratio_error = fma(-ratio, rest - (divisor - 2), fma(-ratio, divisor, rest)) / divisor
    coarse, fine, finer = coefficients.SPLIT_LN2[x.dtype]
    high, low = two_sum(exponent * coarse, ratio + ratio)
    tail = _atanh_tail(ratio)
    small = fma(ratio_error + ratio_error, fma(ratio, ratio, 1), fma(exponent, finer, low))
    return two_sum(high, fma(exponent, fine, fma(ratio, tail, small)))


def log10(x: Register) -> Register:
    """It is rounded only once, so that a power of ten gives an integer."""
    high, low = _extended_log(x)
    factor, factor_low = coefficients.LOG10_E[x.dtype]
    return _with_special_cases(x, fma(high, factor, fma(high, factor_low, low * factor)))


def power(x: Register, y: Register) -> Register:
    """exp(y * log|x|), with C's signs and special cases."""
    magnitude = abs(x)
    high, low = _extended_log(magnitude)
    high = _with_special_cases(magnitude, high)
    product = y * high
    correction = select(abs(product) < 1000, fma(y, low, fma(y, high, -product)), 0)
    result = exp(product, correction)
    result = select(y.equals(0) | (magnitude.equals(1) & abs(y).equals(math.inf)), 1, result)
    is_integer = floor(y).equals(y)
    half = y * 0.5
    is_odd = is_integer & floor(half).differs(half)
    result = select(is_odd, with_sign(result, x), result)
    return select(x.equals(1), 1, select((x < 0) & (x > -math.inf) & ~is_integer, math.nan, result))


# Sine and cosine. An angle is reduced, in f64, to a count of quarter turns and a rest of at most pi / 4.


def _reduce_large_angle(x: Register) -> list[Register]:
    """Multiply by 2 / pi, a piece at a time, and drop the whole turns from each exact partial product."""
    code = x.code
    x = x * (1 / coefficients.TWO_OVER_PI_SCALE)
    zero = code.constant(0, F64, x.lanes)
    state = [zero, zero]
    with code.for_loop(0, len(coefficients.TWO_OVER_PI), 1, state) as index:
        total, low = state
        piece = code.constant(0, F64)
        for position, number in enumerate(coefficients.TWO_OVER_PI):
            piece = select(index.equals(position), number, piece)
        product = x * piece
        for part in (product, fma(x, piece, -product)):
            turns = (part * 0.25).apply("math.roundeven")
            total, error = two_sum(total, fma(turns, -4, part))
            low += error
        state[:] = total, low
    total, low = state
    quarters = floor(total + 0.5)
    return [quarters, (total - quarters + low) * (math.pi / 2)]


def _reduce_angle(x: Register) -> list[Register]:
    """The quarter turns and the rest."""
    wide = x.resize(F64)
    quarters = floor(fma(wide, 2 / math.pi, 0.5))
    rest = wide
    for piece in coefficients.HALF_PI[x.dtype]:
        rest = fma(quarters, -piece, rest)
    is_large = abs(wide) > _LARGE_ANGLE

    def with_large_angles() -> list[Register]:
        large_quarters, large_rest = _reduce_large_angle(wide)
        return [select(is_large, large_quarters, quarters), select(is_large, large_rest, rest)]

    return x.code.if_else(_any_lane(is_large), with_large_angles, lambda: [quarters, rest])


def _shifted_sine(x: Register, quarter_turns: int) -> Register:
    """sin(x + quarter_turns * pi / 2)."""
    quarters, rest = _reduce_angle(x)
    # Adding 1.5 * 2**52 moves an integer of either sign into the low bits.
    quadrant = _bits(quarters + 1.5 * 2**52).resize(I32) + quarter_turns
    rest = rest.resize(x.dtype)
    square = rest * rest
    sine = fma(rest * square, _polynomial(square, coefficients.SIN), rest)
    cosine = fma(square, _polynomial(square, coefficients.COS), 1)
    result = select((quadrant & 1).equals(0), sine, cosine)
    return select((quadrant & 2).equals(0), result, -result)


def sin(x: Register) -> Register:
    # The reduction would lose the sign of -0.
    return select(x.equals(0), x, _shifted_sine(x, 0))


def cos(x: Register) -> Register:
    return _shifted_sine(x, 1)


def atan2(y: Register, x: Register) -> Register:
    """The angle in the first octant, which reflections then take to its own."""
    height, width = abs(y), abs(x)
    is_steep = height > width
    less, more = select(is_steep, width, height), select(is_steep, height, width)
    # Two zeros or two infinities have no quotient.
    ratio = select(less.equals(more), select(more.equals(0), more, 1), less / more)
    square = ratio * ratio
    angle = fma(ratio * square, _long_polynomial(square, coefficients.ATAN), ratio)
    is_left = _bits(x) < 0
    right_angles = select(is_steep, 1, select(is_left, 2, x.code.constant(0, x.dtype)))
    right_angle, right_angle_low = coefficients.RIGHT_ANGLE[x.dtype]
    turned = fma(right_angles, right_angle_low, select(is_steep ^ is_left, -angle, angle))
    return with_sign(fma(right_angles, right_angle, turned), y)
