"""Scalar arguments: which numbers each type takes."""

import math
import numbers
import operator
from typing import Any

from rudac.errors import ArgumentError
from rudac.ir.dtypes import BF16, BOOL, F16, F32, F64, I64, DType

#: The least magnitude that rounds to infinity: half a step past the largest number.
#: A 16-bit float may be rounded by way of f32, which brings its limit half a step of f32 nearer.
OVERFLOW = {
    F16: (2 - 2**-11 - 2**-24) * 2.0**15,
    BF16: (2 - 2**-8 - 2**-24) * 2.0**127,
    F32: (2 - 2**-24) * 2.0**127,
    F64: math.inf,
}


def fits(number: float, dtype: DType) -> bool:
    """Whether a number is in a type's range. The infinities and NaN are in that of every float."""
    if not dtype.is_float:
        return dtype.min <= number <= dtype.max
    try:
        return abs(float(number)) < OVERFLOW[dtype] or abs(number) == math.inf or math.isnan(number)
    except OverflowError:
        return False


def _too_large(number: float, dtype: DType, name: str) -> ArgumentError:
    message = f"'{name}' does not fit {dtype}"
    # Python refuses to print an integer of thousands of digits.
    is_printable = abs(number) < 10**30 or not isinstance(number, numbers.Rational)
    return ArgumentError(f"{message}: it is {number!s}" if is_printable else message)


def _real(value: Any, name: str) -> Any:
    """A real number of any class, from that or from any library's array with no axes. Neither has a static type."""
    if getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False):
        value = float(value) if str(value.dtype) == BF16.numpy_name else value.item()
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"'{name}' must be a number, not {type(value).__name__}")
    return value


def scalar(value: object, dtype: DType, name: str) -> int | float:
    """A scalar argument, as the i64 or f64 that carries it."""
    number = value if type(value) is int or type(value) is float else _real(value, name)
    if dtype.is_float:
        # The first test settles nearly every call, and is several times as fast as the second.
        if (type(number) is float and abs(number) < OVERFLOW[dtype]) or fits(number, dtype):
            return float(number)
        raise _too_large(number, dtype, name)
    try:
        integer = operator.index(number)  # type: ignore[arg-type]  # A float raises the TypeError.
    except TypeError:
        raise ArgumentError(f"'{name}' must be {'a bool' if dtype is BOOL else 'an integer'}, not {number!r}") from None
    if not dtype.min <= integer <= dtype.max:
        raise _too_large(integer, dtype, name)
    return int(integer) if integer <= I64.max else integer - (1 << 64)
