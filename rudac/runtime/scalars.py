"""Scalar arguments: which numbers each type takes."""

import math
import numbers
import operator
from typing import Any

from rudac.errors import ArgumentError
from rudac.ir.dtypes import BF16, BOOL, F16, F32, F64, I64, DType

#: The least magnitude that rounds to infinity: half a step past the largest number.
#: A 16-bit float may be rounded by way of f32, which brings its limit half a step of f32 nearer.
_OVERFLOW = {
    F16: (2 - 2**-11 - 2**-24) * 2.0**15,
    BF16: (2 - 2**-8 - 2**-24) * 2.0**127,
    F32: (2 - 2**-24) * 2.0**127,
    F64: math.inf,
}


def fits(number: Any, dtype: DType) -> bool:
    """Whether a number is in a type's range. The infinities and NaN are in that of every float."""
    if not dtype.is_float:
        return dtype.min <= number <= dtype.max
    try:
        return not abs(float(number)) >= _OVERFLOW[dtype] or abs(number) == math.inf
    except OverflowError:
        return False


def _too_large(number: Any, dtype: DType, name: str) -> ArgumentError:
    # Python refuses to print an integer of thousands of digits.
    is_printable = abs(number) < 10**30 or not isinstance(number, numbers.Rational)
    return ArgumentError(f"'{name}' does not fit {dtype}" + (f": it is {number!s}" if is_printable else ""))


def scalar(value: Any, dtype: DType, name: str) -> int | float:
    """A scalar argument, as the i64 or f64 that carries it."""
    if type(value) is not int and type(value) is not float:
        if getattr(value, "ndim", None) == 0 and not getattr(value, "requires_grad", False):
            value = float(value) if str(value.dtype) == BF16.numpy_name else value.item()
        if not isinstance(value, numbers.Real):
            raise ArgumentError(f"'{name}' must be a number, not {type(value).__name__}")
    if dtype.is_float:
        # The first test settles nearly every call, and is several times as fast as the second.
        if (type(value) is float and abs(value) < _OVERFLOW[dtype]) or fits(value, dtype):
            return float(value)
        raise _too_large(value, dtype, name)
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"'{name}' must be {'a bool' if dtype is BOOL else 'an integer'}, not {value!r}") from None
    if not dtype.min <= number <= dtype.max:
        raise _too_large(number, dtype, name)
    return int(number) if number <= I64.max else number - (1 << 64)
