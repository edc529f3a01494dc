"""Polynomials for the maths functions, fitted in 60-digit arithmetic when they are first needed."""

import itertools
import math
from collections.abc import Callable
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache

from rudac.ir.dtypes import DType

Function = Callable[[Decimal], Decimal]


@cache
def pi() -> Fraction:
    """Pi to 1,400 bits, from Machin's formula: enough to reduce the largest f64 to a quarter turn."""
    unit = 1 << 1400

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (unit // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(310))

    return Fraction(16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239), unit)


def ln2() -> Fraction:
    return Fraction(Context(prec=60).ln(2))


def pieces(number: Fraction, dtype: DType, count: int) -> list[float]:
    """Floats of falling size that add up to `number`."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype(float(number))))
        number -= Fraction(parts[-1])
    return parts


def series(x: Decimal, divisor: Callable[[int], Decimal | int]) -> Decimal:
    """The sum of terms that start at 1, where term k is the one before it times x / divisor(k)."""
    total = term = Decimal(1)
    for k in itertools.count(1):
        term *= x / divisor(k)
        if total + term == total:
            break
        total += term
    return total


def _interpolate(function: Function, nodes: list[Decimal]) -> list[Decimal]:
    differences = [function(node) for node in nodes]
    for order in range(1, len(nodes)):
        for at in range(len(nodes) - 1, order - 1, -1):
            differences[at] = (differences[at] - differences[at - 1]) / (nodes[at] - nodes[at - order])
    coefficients: list[Decimal] = []
    for node, difference in zip(reversed(nodes), reversed(differences), strict=True):
        shifted = zip([*coefficients, difference], [Decimal(0), *coefficients], strict=True)
        coefficients = [a - node * b for a, b in shifted]
    return coefficients


@cache
def fit(function: Function, low: float, high: float, tolerance: float) -> list[float]:
    """The shortest polynomial through Chebyshev nodes that stays within `tolerance`, highest power first."""

    def at_angle(turns: float) -> Decimal:
        # The nudge keeps every point off zero, where several of the functions are 0 / 0.
        return Decimal((low + high) / 2 + (high - low) / 2 * math.cos(math.pi * turns) + 1e-12)

    with localcontext(Context(prec=60)):
        for count in itertools.count(2):
            coefficients = _interpolate(function, [at_angle((k + 0.5) / count) for k in range(count)])
            extremes = (at_angle(k / count) for k in range(count + 1))
            errors = (sum(c * x**k for k, c in enumerate(coefficients[::-1])) - function(x) for x in extremes)
            if all(abs(error) < tolerance for error in errors):
                break
    return [float(coefficient) for coefficient in coefficients]
