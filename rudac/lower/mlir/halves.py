"""Conversions between f16 and f32 for a machine that has none, or whose own may round otherwise or lose denormals."""

from rudac.ir.dtypes import F16, F32, U16, U32
from rudac.lower.mlir.code import Register, select

#: The bits that f32's mantissa has beyond f16's, and the difference of their biases, in place in an f32.
_EXTRA_BITS = 13
_REBIAS = (127 - 15) << 23
_F32_INFINITY, _F16_INFINITY, _F16_NAN = 0x7F800000, 0x7C00, 0x7E00
#: The bits of f16's least normal number, as an f16 and as an f32, and those of 65,536 as an f32.
_F16_NORMAL, _F16_NORMAL_AS_F32, _TOO_LARGE = 0x400, (127 - 14) << 23, (127 + 16) << 23
_HALF_AS_F32 = 126 << 23


def widen(half: Register) -> Register:
    bits = half.bitcast(U16).resize(U32)
    magnitude = bits & 0x7FFF
    shifted = magnitude << _EXTRA_BITS
    normal = select(magnitude >= _F16_INFINITY, shifted | _F32_INFINITY, shifted + _REBIAS)
    denormal = (magnitude.convert("arith.uitofp", F32) * 2.0**-24).bitcast(U32)
    return (select(magnitude < _F16_NORMAL, denormal, normal) | (bits & 0x8000) << 16).bitcast(F32)


def narrow(x: Register) -> Register:
    """To the nearest f16, with ties to even."""
    bits = x.bitcast(U32)
    magnitude = bits & 0x7FFFFFFF
    is_odd = (magnitude >> _EXTRA_BITS) & 1
    normal = (magnitude - _REBIAS + 0xFFF + is_odd) >> _EXTRA_BITS
    # The floats just above 0.5 are as far apart as f16's denormals, so the addition does the rounding.
    denormal = (magnitude.bitcast(F32) + 0.5).bitcast(U32) - _HALF_AS_F32
    finite = select(magnitude < _F16_NORMAL_AS_F32, denormal, normal)
    nan = (magnitude >> _EXTRA_BITS) & 0x3FF | _F16_NAN
    result = select(magnitude > _F32_INFINITY, nan, select(magnitude >= _TOO_LARGE, _F16_INFINITY, finite))
    return (result | (bits >> 16) & 0x8000).resize(U16).bitcast(F16)
