"""Integers that sort as elements do. These functions take scalars or tiles."""

from rudac.dsl.builtins.maths import bitcast, cast, where
from rudac.dsl.declare.annotations import Dynamic
from rudac.dsl.declare.definitions import func
from rudac.ir.dtypes import F32, F64, I32, I64

POSITION_MASK = 2**32 - 1
#: It sorts after every word.
LAST_WORD = I64.max


@func
def key_of(x: Dynamic, descending: Dynamic) -> Dynamic:
    """An i32, or for 64 bits an i64. The two zeros are equal, and so are all NaN, which are the greatest."""
    is_long = x.dtype.bits == 64
    signed = I64 if is_long else I32
    if x.dtype.is_float:
        bits = bitcast(cast(x, F64 if is_long else F32), signed)
        magnitude, infinity = bits & signed.max, 0x7FF << 52 if is_long else 0xFF << 23
        key = where(magnitude > infinity, signed.max, where(bits < 0, -magnitude, magnitude))
    elif x.dtype.kind == "u" and x.dtype.bits >= 32:
        key = bitcast(x, signed) ^ signed.min
    else:
        key = cast(x, signed)
    return ~key if descending else key


@func
def word_of(key: Dynamic, position: Dynamic) -> Dynamic:
    return cast(key, I64) << 32 | position


@func
def low_half(key: Dynamic) -> Dynamic:
    """An i32 that sorts as the low half of an i64 does, among those with one high half."""
    return cast(key, I32) ^ I32.min


@func
def high_half(key: Dynamic) -> Dynamic:
    return cast(key >> 32, I32)
