"""Write rudac/lower/mlir/coefficients.py: the polynomials and long constants of the maths functions.

    python -m tools.fit_polynomials

Each polynomial interpolates its function at Chebyshev nodes, in 60-digit arithmetic. It has the lowest degree that
keeps its absolute error under a quarter of its type's epsilon.
"""

import itertools
import math
import textwrap
from collections.abc import Callable, Sequence
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rudac.ir.dtypes import F32, F64, DType

OUTPUT = Path(__file__).parents[1] / "rudac" / "lower" / "mlir" / "coefficients.py"

Function = Callable[[Decimal], Decimal]
Interval = tuple[float, float]

_CONTEXT = Context(prec=60)


# Constants


def _compute_pi() -> Fraction:
    """Pi to 1,400 bits, from Machin's formula. That is enough to reduce the largest f64 to a quarter turn."""
    unit = 1 << 1400

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (unit // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(310))

    return Fraction(16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239), unit)


PI = _compute_pi()
LN2 = Fraction(_CONTEXT.ln(2))
LN10 = Fraction(_CONTEXT.ln(10))
LN2_COARSE = Fraction(round(LN2 * 2**12), 2**12)
_LOG_OF_ROOT_OF_TURN = _CONTEXT.ln(_CONTEXT.sqrt(_CONTEXT.divide(2 * PI.numerator, PI.denominator)))
TWO_OVER_PI_SCALE = 200
ERF_LIMITS = {F32: 4, F64: 6}
TAIL_LIMITS = {F32: 11, F64: 28}


def pieces(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats of falling size that add up to `number`."""
    parts = []
    for _ in range(count):
        part = float(dtype(float(number)))
        parts.append(part)
        number -= Fraction(part)
    return parts


# The functions to fit. Those that take `square` are series in x * x.


def _series(x: Decimal, divisor: Callable[[int], int | Decimal]) -> Decimal:
    """The sum of terms that start at 1, where term k is the one before it times x / divisor(k)."""
    total = term = Decimal(1)
    for k in itertools.count(1):
        term *= x / divisor(k)
        if total + term == total:
            break
        total += term
    return total


def _exp2(x: Decimal) -> Decimal:
    return (2**x - 1) / x


def _exp(x: Decimal) -> Decimal:
    return (x.exp() - 1) / x


def _expm1(x: Decimal) -> Decimal:
    return _series(x, lambda k: k + 2) / 2


def _atan(square: Decimal) -> Decimal:
    """By Euler's series, which converges quickly even at 1."""
    ratio = _series(square / (1 + square), lambda k: Decimal(2 * k + 1) / (2 * k)) / (1 + square)
    return (ratio - 1) / square


def _tanh(square: Decimal) -> Decimal:
    x = square.sqrt()
    tanh = 1 - 2 / ((2 * x).exp() + 1)
    return (tanh / x - 1) / square


def _root_of_pi() -> Decimal:
    return (Decimal(PI.numerator) / PI.denominator).sqrt()


def _scaled_erf(square: Decimal) -> Decimal:
    """erf(x) * exp(x * x) / x."""
    return 2 * _series(2 * square, lambda k: 2 * k + 1) / _root_of_pi()


def _tail(t: Decimal) -> Decimal:
    """4 x exp(x * x) erfc(x), where t = (x - 2) / (x + 2). Far out, it comes from Laplace's continued fraction."""
    x = 2 * (1 + t) / (1 - t)
    if x < 6:
        return 4 * x * ((x * x).exp() - x * _scaled_erf(x * x))
    divisor = x
    for k in range(60, 0, -1):
        divisor = x + k / (2 * divisor)
    return 4 * x / (divisor * _root_of_pi())


def _erf(square: Decimal) -> Decimal:
    return _scaled_erf(square) / square.exp() - 1


def _erf_slope(offset: Decimal, limit: int) -> Decimal:
    """The slope of the chord of erf from x to the limit, where x is that far beyond the middle of 1 and the limit."""
    x, end = offset + Decimal(1 + limit) / 2, Decimal(limit)
    return (end * (_erf(end * end) + 1) - x * (_erf(x * x) + 1)) / (end - x)


def _atanh(square: Decimal) -> Decimal:
    x = square.sqrt()
    return (((1 + x) / (1 - x)).ln() / x - 2) / square


def _sin(square: Decimal) -> Decimal:
    return -_series(-square, lambda k: (2 * k + 2) * (2 * k + 3)) / 6


def _cos(square: Decimal) -> Decimal:
    return -_series(-square, lambda k: (2 * k + 1) * (2 * k + 2)) / 2


def _sinc(square: Decimal) -> Decimal:
    pi_squared = _root_of_pi() ** 4
    return pi_squared * _sin(pi_squared * square)


@cache
def _bernoulli(n: int) -> Fraction:
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction(0)) / (n + 1) if n else Fraction(1)


def _asymptotic(square: Decimal, divisor: Callable[[int], int]) -> Decimal:
    """The first terms of a series in the even Bernoulli numbers, each of which is divided by `divisor(n)`."""
    numbers = [(n, _bernoulli(n)) for n in range(30, 0, -2)]
    return _evaluate([Decimal(number.numerator) / (number.denominator * divisor(n)) for n, number in numbers], square)


def _stirling(x: Decimal) -> Decimal:
    return (x - Decimal("0.5")) * x.ln() - x + _LOG_OF_ROOT_OF_TURN


def _lgamma(x: Decimal) -> Decimal:
    """Stirling's series is summed far out, where it is precise."""
    shift = 40
    far = x + shift
    tail = _asymptotic(1 / (far * far), lambda n: n * (n - 1)) / far
    return _stirling(far) + tail - math.prod((x + k for k in range(shift)), start=Decimal(1)).ln()


def _stirling_tail(square: Decimal) -> Decimal:
    x = 1 / square.sqrt()
    return (_lgamma(x) - _stirling(x)) * x


def _lgamma_without_zeros(x: Decimal) -> Decimal:
    return 4 * _lgamma(x) / ((x - 1) * (x - 2))


class Polynomial(NamedTuple):
    #: How the polynomial P is used.
    formula: str
    function: Function | dict[DType, Function]
    #: The arguments that P gets in each type.
    intervals: dict[DType, Interval]


def _in_both_types(low: float, high: float) -> dict[DType, Interval]:
    return {F32: (low, high), F64: (low, high)}


POLYNOMIALS = {
    "EXP2": Polynomial("2**x = 1 + x P(x), for x from 0 to 1", _exp2, _in_both_types(0, 1)),
    "EXP": Polynomial("exp(x) = 1 + x P(x), for x from 0 to ln(2)", _exp, _in_both_types(-0.001, 0.7)),
    "EXPM1": Polynomial("exp(x) - 1 = x + x**2 P(x), for |x| up to ln(2) / 2", _expm1, _in_both_types(-0.35, 0.35)),
    "ATAN": Polynomial("atan(x) = x + x**3 P(x**2), for |x| up to 1", _atan, _in_both_types(0, 1)),
    "TAIL": Polynomial(
        "erfc(x) = exp(-x**2) P((x - 2) / (x + 2)) / (4 x), for x from 0.5 to TAIL_LIMIT",
        _tail,
        {dtype: (-0.6, (limit - 2) / (limit + 2)) for dtype, limit in TAIL_LIMITS.items()},
    ),
    "TANH": Polynomial("tanh(x) = x + x**3 P(x**2), for |x| up to 0.625", _tanh, _in_both_types(0, 0.4)),
    "ERF": Polynomial("erf(x) = x + x P(x**2), for |x| up to 1", _erf, _in_both_types(0, 1)),
    "ERFC": Polynomial(
        "1 - erf(x) = (ERF_LIMIT - x) P(x - (1 + ERF_LIMIT) / 2), for x from 1 to ERF_LIMIT",
        {dtype: partial(_erf_slope, limit=limit) for dtype, limit in ERF_LIMITS.items()},
        {dtype: ((1 - limit) / 2, (limit - 1) / 2) for dtype, limit in ERF_LIMITS.items()},
    ),
    "ATANH": Polynomial(
        "2 atanh(x) = 2 x + x**3 P(x**2), for |x| up to 3 - 2 sqrt(2)", _atanh, _in_both_types(0, 0.0295)
    ),
    "SIN": Polynomial("sin(x) = x + x**3 P(x**2), for |x| up to pi / 4", _sin, _in_both_types(0, 0.62)),
    "COS": Polynomial("cos(x) = 1 + x**2 P(x**2), for |x| up to pi / 4", _cos, _in_both_types(0, 0.62)),
    "SINC": Polynomial("sin(pi x) / pi = x + x**3 P(x**2), for |x| up to 0.5", _sinc, _in_both_types(0, 0.25)),
    "GAMMA": Polynomial(
        "gamma(2 + x) = 1 + x P(x), for |x| up to 0.5",
        lambda x: (_lgamma(2 + x).exp() - 1) / x,
        _in_both_types(-0.5, 0.5),
    ),
    "LGAMMA_NEAR_ONE": Polynomial(
        "lgamma(1 + x) = x (x - 1) P(x) / 4, for |x| up to 0.5",
        lambda x: _lgamma_without_zeros(1 + x),
        _in_both_types(-0.5, 0.5),
    ),
    "LGAMMA_NEAR_TWO": Polynomial(
        "lgamma(2 + x) = x (x + 1) P(x) / 4, for |x| up to 0.5",
        lambda x: _lgamma_without_zeros(2 + x),
        _in_both_types(-0.5, 0.5),
    ),
    "STIRLING": Polynomial(
        "lgamma(x) = (x - 0.5) log(x) - x + log(2 pi) / 2 + P(x**-2) / x, for x from 2.5",
        _stirling_tail,
        _in_both_types(0, 0.16),
    ),
    "DIGAMMA": Polynomial(
        "digamma(x) = log(x) - 0.5 / x - P(x**-2) / x**2, for x from 8",
        partial(_asymptotic, divisor=lambda n: n),
        _in_both_types(0, 1 / 64),
    ),
}


# Fitting


def _interpolate(function: Function, nodes: list[Decimal]) -> list[Decimal]:
    """The polynomial through the function's values at the nodes, from Newton's divided differences."""
    differences = [function(node) for node in nodes]
    for order in range(1, len(nodes)):
        for i in range(len(nodes) - 1, order - 1, -1):
            differences[i] = (differences[i] - differences[i - 1]) / (nodes[i] - nodes[i - order])
    coefficients: list[Decimal] = []
    for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
        # Multiply by (x - node), and add the difference.
        terms = zip([*coefficients, difference], [Decimal(0), *coefficients], strict=True)
        coefficients = [raised - node * kept for raised, kept in terms]
    return coefficients


def _evaluate(coefficients: list[Decimal], x: Decimal) -> Decimal:
    total = Decimal(0)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def fit(function: Function, interval: Interval, dtype: DType) -> list[float]:
    """The coefficients of the shortest polynomial that is precise enough, highest power first."""
    low, high = interval
    tolerance = float(np.finfo(dtype.numpy).eps) / 4

    def point(half_turns: float) -> Decimal:
        # The nudge keeps every point off zero, where several of the functions are 0 / 0.
        return Decimal((low + high) / 2 + (high - low) / 2 * math.cos(math.pi * half_turns) + 1e-12)

    with localcontext(_CONTEXT):
        for count in itertools.count(2):
            coefficients = _interpolate(function, [point((k + 0.5) / count) for k in range(count)])
            # The error peaks between the nodes, at the extremes of the Chebyshev polynomial.
            extremes = [point(k / count) for k in range(count + 1)]
            if all(abs(_evaluate(coefficients, x) - function(x)) < tolerance for x in extremes):
                break
    return [float(coefficient) for coefficient in coefficients]


# Writing the module

_HEADER = '''\
"""The polynomials and long constants of `maths`. Written by `python -m tools.fit_polynomials`: do not edit.

A polynomial lists its coefficients from the highest power down. A constant that needs more bits than one float has is
a list of pieces, which add up to it.
"""

from rudac.ir.dtypes import F32, F64

# fmt: off
'''


def _list(numbers: Sequence[float]) -> str:
    lines = textwrap.wrap(" ".join(f"{number!r}," for number in numbers), width=110, break_on_hyphens=False)
    return "\n".join(["[", *(f"    {line}" for line in lines), "]"])


def _for_each_type(numbers: dict[DType, list[float]]) -> str:
    rows = "".join(f"{dtype.name.upper()}: {_list(row)},\n" for dtype, row in numbers.items())
    return f"{{\n{textwrap.indent(rows, '    ')}}}"


def _definition(name: str, comment: str, value: object) -> str:
    return f"\n#: {comment}.\n{name} = {value}\n"


def source() -> str:
    """The text of the module."""
    parts = [_HEADER]
    for name, (formula, function, intervals) in POLYNOMIALS.items():
        functions = function if isinstance(function, dict) else dict.fromkeys(intervals, function)
        fitted = {dtype: fit(functions[dtype], interval, dtype) for dtype, interval in intervals.items()}
        parts.append(_definition(name, formula, _for_each_type(fitted)))
    erf_limits = f"{{F32: {ERF_LIMITS[F32]}, F64: {ERF_LIMITS[F64]}}}"
    tail_limits = f"{{F32: {TAIL_LIMITS[F32]}, F64: {TAIL_LIMITS[F64]}}}"
    log10_e = {dtype: pieces(1 / LN10, dtype, 2) for dtype in (F32, F64)}
    right_angle = {dtype: pieces(PI / 2, dtype, 2) for dtype in (F32, F64)}
    ln2 = {dtype: pieces(LN2, dtype, 2) for dtype in (F32, F64)}
    split_ln2 = {dtype: [float(LN2_COARSE), *pieces(LN2 - LN2_COARSE, dtype, 2)] for dtype in (F32, F64)}
    half_pi = {F32: pieces(PI / 2, F64, 2), F64: pieces(PI / 2, F64, 3)}
    two_over_pi = pieces(2**TWO_OVER_PI_SCALE * 2 / PI, F64, 22)
    parts += [
        _definition("ERF_LIMIT", "From here on, erf(x) rounds to 1", erf_limits),
        _definition("TAIL_LIMIT", "From here on, erfc(x) rounds to 0", tail_limits),
        _definition("LOG10_E", "1 / ln(10)", _for_each_type(log10_e)),
        _definition("RIGHT_ANGLE", "pi / 2", _for_each_type(right_angle)),
        _definition("LN2", "ln(2)", _for_each_type(ln2)),
        _definition(
            "SPLIT_LN2",
            "ln(2), whose first piece has so few bits that its product with any exponent is exact",
            _for_each_type(split_ln2),
        ),
        _definition("HALF_PI", "pi / 2, in as many f64 as an angle of each type needs", _for_each_type(half_pi)),
        _definition(
            "TWO_OVER_PI_SCALE",
            "Without this factor, the last pieces of 2 / pi would be too small for an f64",
            f"2**{TWO_OVER_PI_SCALE}",
        ),
        _definition("TWO_OVER_PI", "TWO_OVER_PI_SCALE * 2 / pi, in f64", _list(two_over_pi)),
    ]
    return "".join(parts)


if __name__ == "__main__":
    OUTPUT.write_text(source())
