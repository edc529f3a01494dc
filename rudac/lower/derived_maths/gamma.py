"""The gamma function, its logarithm, and the slope of that. None needs f64 to compute an f32.

Small arguments are shifted to a polynomial by gamma(x + 1) = x gamma(x), and large ones take Stirling's formula.
Negative ones are reflected: gamma(-z) = -pi / (z sin(pi z) gamma(z)).
"""

import math
from collections.abc import Callable

from rudac.ir.dtypes import F32, F64
from rudac.ir.transforms.broadcasting import power_by_squaring
from rudac.lower.derived_maths.terms import Term, apply, polynomial, select
from rudac.lower.mlir import coefficients

#: Beyond this, gamma(x) overflows and gamma(-x) rounds to 0.
_GAMMA_LIMIT = 200
#: The last integer whose gamma the type holds exactly.
_LAST_EXACT = {F32: 14, F64: 23}
#: Where 1 / gamma(z) is about to be denormal, and how many factors are then kept out of its power. Beside a pole,
#: gamma(-z) is far larger, and needs the digits that would be lost.
_NEAR_UNDERFLOW = {F32: (32, 4), F64: (168, 8)}
#: e, as a piece whose product with a short number is exact, and the rest.
_E_COARSE, _E_FINE = 87 / 32, -0.0004681715409547646
#: sqrt(2 pi / e), and its logarithm.
_STIRLING_FACTOR, _LOG_STIRLING_FACTOR = 1.520346901066281, 0.4189385332046727
#: From here on, `lgamma` and `digamma` take their asymptotic series.
_ASYMPTOTIC = 8


def _nearest(z: Term) -> tuple[Term, Term]:
    """The integer nearest to z, which is not negative, and the exact offset of z from it."""
    below = apply("floor", z)
    whole = select(z - below > 0.5, below + 1, below)
    return whole, z - whole


def _sine(offset: Term) -> Term:
    """sin(pi offset) / pi, for an offset of at most a half."""
    square = offset * offset
    return offset + offset * (square * polynomial(square, coefficients.SINC))


def _stirling_tail(z: Term) -> Term:
    """log(gamma(z)) - log(sqrt(2 pi / e) (z / e)**(z - 0.5))."""
    inverse = 1 / z
    return inverse * polynomial(inverse * inverse, coefficients.STIRLING)


def _small_gamma(x: Term, whole: Term, offset: Term) -> Term:
    """For x = whole + offset, between -2.5 and 2.5."""
    divisor = select(whole < 2, x, 1)
    for step in (1, 2, 3):
        divisor = select(whole < 2 - step, divisor * (x + step), divisor)
    return (1 + offset * polynomial(offset, coefficients.GAMMA)) / divisor


def _large_gamma(z: Term, is_negative: Term, sine: Term) -> Term:
    """gamma(z), or where it `is_negative` 1 / (sine z gamma(z))."""
    # The power would magnify the rounding of z / e. So its base is a short number nearby, and the factor makes up.
    base = apply("floor", z * (64 / math.e) + 0.5) * (1 / 64)
    excess = (z - base * _E_COARSE - base * _E_FINE) / (base * math.e)
    exponent = z - 0.5
    growth = apply("expm1", exponent * apply("log1p", excess) + _stirling_tail(z))
    factor = _STIRLING_FACTOR + _STIRLING_FACTOR * growth
    far, count = _NEAR_UNDERFLOW[z.dtype]
    kept_out = select(z > far, Term(z.emit, power_by_squaring(z.emit.builder, base.value, count)), 1)
    power = apply("pow", base, select(is_negative, select(z > far, count - exponent, -exponent), exponent))
    return select(is_negative, power / (sine * z * factor * kept_out), power * factor)


def _gamma(x: Term) -> Term:
    z, is_negative = abs(x), x < 0
    whole, offset = _nearest(z)
    is_even = apply("floor", whole * 0.5).equals(whole * 0.5)
    small = _small_gamma(x, select(is_negative, -whole, whole), select(is_negative, -offset, offset))
    large = _large_gamma(apply("min", z, _GAMMA_LIMIT), is_negative, _sine(select(is_even, -offset, offset)))
    result = select(z < 2.5, small, large)
    for number in range(3, _LAST_EXACT[x.dtype] + 1):
        result = select(x.equals(number), float(math.factorial(number - 1)), result)
    return select(is_negative & offset.equals(0), math.nan, result)


def _lgamma_of_magnitude(z: Term, whole: Term, offset: Term) -> Term:
    """The zeros at 1 and 2 are factors, so that the result keeps its digits beside them."""
    near_one = (offset * offset - offset) * polynomial(offset, coefficients.LGAMMA_NEAR_ONE)
    near_two = (offset * offset + offset) * polynomial(offset, coefficients.LGAMMA_NEAR_TWO)
    product = select(whole < 1, z, 1)
    for step in range(2, _ASYMPTOTIC):
        product = select(whole > step, product * (offset + step), product)
    is_large = z > _ASYMPTOTIC
    logarithm = apply("log", select(is_large, z, product))
    small = select(whole < 2, near_one, near_two) * 0.25 + select(whole < 1, -logarithm, logarithm)
    return select(is_large, (z - 0.5) * (logarithm - 1) + (_LOG_STIRLING_FACTOR + _stirling_tail(z)), small)


def _lgamma(x: Term) -> Term:
    z = abs(x)
    whole, offset = _nearest(z)
    positive = _lgamma_of_magnitude(z, whole, offset)
    # Here z * sine might underflow, and the sign of x makes no difference.
    is_tiny = z < 2.0**-60
    reflected = select(is_tiny, positive, -apply("log", z * abs(_sine(offset))) - positive)
    is_infinite = z.equals(math.inf) | (x < 0) & offset.equals(0)
    return select(is_infinite, math.inf, select(x < 0, reflected, positive))


def _digamma(x: Term) -> Term:
    """digamma(x) = digamma(1 - x) - pi / tan(pi x). Its error is absolute beside its zeros."""
    z = select(x < 0, 1 - x, x)
    far = z + _ASYMPTOTIC
    inverse = 1 / far
    total = inverse * (0.5 + inverse * polynomial(inverse * inverse, coefficients.DIGAMMA))
    for step in range(_ASYMPTOTIC - 1, 0, -1):
        total = total + 1 / (z + step)
    positive = apply("log", far) - total - 1 / z
    _, offset = _nearest(abs(x))
    cotangent = math.pi * _sine(0.5 - abs(offset)) / _sine(offset)
    return select(x < 0, select(offset.equals(0), math.nan, positive + cotangent), positive)


FORMULAS: dict[str, Callable[..., Term]] = {"gamma": _gamma, "lgamma": _lgamma, "digamma": _digamma}
