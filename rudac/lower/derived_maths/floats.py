"""The functions that take a float apart, scale it, or step to its neighbour. They work on its bits, and are exact."""

import math
from collections.abc import Callable

import numpy as np

from rudac.ir.dtypes import I16, I32, I64
from rudac.lower.derived_maths.terms import Term, apply, select

_SIGNED = {16: I16, 32: I32, 64: I64}


def _bits(x: Term) -> Term:
    return x.bitcast(_SIGNED[x.dtype.bits])


def _frexp(x: Term) -> tuple[Term, Term]:
    """The mantissa and the exponent, both as floats."""
    info = np.finfo(x.dtype.numpy)
    magnitude = _bits(x) & _bits(x).dtype.max
    is_denormal = magnitude < 2**info.nmant
    # A denormal number's bits count its units. Unlike a product, this works on a device that flushes such numbers.
    normal = select(is_denormal, magnitude.cast(x.dtype), abs(x))
    exponent = (_bits(normal) >> info.nmant).cast(I32).cast(x.dtype) + info.minexp
    exponent = select(is_denormal, exponent + (info.minexp - info.nmant), exponent)
    mantissa = (_bits(normal) & (2**info.nmant - 1) | _bits(x.constant(0.5))).bitcast(x.dtype)
    is_ordinary = (normal > 0) & (normal < math.inf)
    return select(is_ordinary, apply("copysign", mantissa, x), x), select(is_ordinary, exponent, 0)


def _power_of_two(exponent: Term) -> Term:
    """For an integer whose power is a normal number."""
    info = np.finfo(exponent.dtype.numpy)
    field = (exponent + (info.maxexp - 1)).cast(I32).cast(_SIGNED[exponent.dtype.bits])
    return (field << info.nmant).bitcast(exponent.dtype)


def _ldexp(x: Term, shift: Term) -> Term:
    """Half of the power leaves the mantissa normal, so only the last product rounds."""
    mantissa, exponent = _frexp(x)
    limit = 1.5 * np.finfo(x.dtype.numpy).maxexp
    exponent = apply("max", apply("min", exponent + shift, limit), -limit)
    half = apply("floor", exponent * 0.5)
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def _rank(x: Term) -> Term:
    """How many floats x is above zero. Unlike a comparison of floats, this never takes a denormal number for zero."""
    bits = _bits(x)
    magnitude = bits & bits.dtype.max
    return select(bits < 0, -magnitude, magnitude)


def _nextafter(x: Term, target: Term) -> Term:
    here, there = _rank(x), _rank(target)
    sign = _bits(select(here.equals(0), target, x)) & here.dtype.min
    neighbour = (abs(select(here < there, here + 1, here - 1)) | sign).bitcast(x.dtype)
    has_nan = apply("max", abs(here), abs(there)) > _bits(x.constant(math.inf))
    return select(has_nan, math.nan, select(here.equals(there), target, neighbour))


FORMULAS: dict[str, Callable[..., Term]] = {
    "mantissa": lambda x: _frexp(x)[0],
    "exponent": lambda x: _frexp(x)[1],
    "ldexp": _ldexp,
    "nextafter": _nextafter,
}
