"""The circular and hyperbolic functions, `erfc`, `cbrt` and `hypot`."""

import math
from collections.abc import Callable

from rudac.ir.dtypes import F32, F64
from rudac.lower.derived_maths.terms import Term, apply, polynomial, select
from rudac.lower.mlir import coefficients

#: Beyond this, exp(x) is close to overflowing, and exp(-x) is lost beside it.
_LARGE_EXPONENT = 40.0
#: Beyond this, 1 is lost beside x, and the square of x still fits.
_HUGE = 2.0**54
#: The least side that `hypot` scales down, and the factor. Below the reciprocal of the first, it scales up.
_HYPOT_SCALES = {F32: (2.0**50, 2.0**90), F64: (2.0**500, 2.0**600)}


def _other_side(x: Term) -> Term:
    """sqrt(1 - x * x), which keeps its digits near 1."""
    return apply("sqrt", (1 - x) * (1 + x))


def _sinh(x: Term) -> Term:
    is_large = abs(x) > _LARGE_EXPONENT
    growth = apply("expm1", select(is_large, abs(x) * 0.5, abs(x)))
    power = growth + 1
    return apply("copysign", select(is_large, power * 0.5 * power, (growth + growth / power) * 0.5), x)


def _cosh(x: Term) -> Term:
    is_large = abs(x) > _LARGE_EXPONENT
    power = apply("exp", select(is_large, abs(x) * 0.5, abs(x)))
    return select(is_large, power * 0.5 * power, (power + 1 / power) * 0.5)


def _log_of_sum(x: Term, excess: Term) -> Term:
    """log(1 + excess), for an excess that comes to 2 x where x is huge, and may have overflowed there."""
    logarithm = apply("log1p", select(x > _HUGE, x, excess))
    return select(x > _HUGE, logarithm + math.log(2), logarithm)


def _asinh(x: Term) -> Term:
    square = x * x
    return apply("copysign", _log_of_sum(abs(x), abs(x) + square / (1 + apply("sqrt", 1 + square))), x)


def _acosh(x: Term) -> Term:
    excess = x - 1
    return select(x < 1, math.nan, _log_of_sum(x, excess + apply("sqrt", excess * excess + excess * 2)))


def _atanh(x: Term) -> Term:
    return apply("copysign", apply("log1p", 2 * abs(x) / (1 - abs(x))) * 0.5, x)


def _erfc(x: Term) -> Term:
    far = apply("min", x, coefficients.TAIL_LIMIT[x.dtype])
    ratio = (far - 2) / (far + 2)
    tail = polynomial(ratio, coefficients.TAIL) / (4 * far)
    # The exponential would magnify the rounding of x * x. The square of so few bits is exact.
    coarse = apply("floor", far * 256) * (1 / 256)
    tail = tail + tail * apply("expm1", (coarse - far) * (coarse + far))
    return select(x < 0.5, 1 - apply("erf", x), tail * apply("exp", -(coarse * coarse)))


def _cbrt(x: Term) -> Term:
    """A step of Newton's method makes up for the logarithm's rounding."""
    guess = apply("exp2", apply("log2", abs(x)) * (1 / 3))
    root = guess - (guess - abs(x) / (guess * guess)) * (1 / 3)
    return select((guess > 0) & (guess < math.inf), apply("copysign", root, x), x)


def _hypot(a: Term, b: Term) -> Term:
    large, factor = _HYPOT_SCALES[a.dtype]
    longer = apply("max", abs(a), abs(b))

    def scaled(x: Term, if_large: float) -> Term:
        return select(longer > large, x * if_large, select(longer < 1 / large, x * (1 / if_large), x))

    first, second = scaled(a, 1 / factor), scaled(b, 1 / factor)
    length = scaled(apply("sqrt", first * first + second * second), factor)
    # As in C, an infinite side wins over a NaN.
    return select(apply("eq", abs(a), math.inf) | apply("eq", abs(b), math.inf), math.inf, length)


FORMULAS: dict[str, Callable[..., Term]] = {
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "asin": lambda x: apply("atan2", x, _other_side(x)),
    "acos": lambda x: apply("atan2", _other_side(x), x),
    "atan": lambda x: apply("atan2", x, 1),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erfc": _erfc,
    "cbrt": _cbrt,
    "hypot": _hypot,
}
