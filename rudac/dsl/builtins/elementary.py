"""The maths builtins that are a few lines in the language."""

import math

from rudac.dsl.builtins.arrays import concatenate
from rudac.dsl.builtins.maths import cast, ceil, copysign, exp, floor, log1p, maximum, where
from rudac.dsl.builtins.staging import static, static_assert
from rudac.dsl.declare.annotations import Dynamic
from rudac.dsl.declare.definitions import func
from rudac.ir.dtypes import BF16, F16, F32


@func
def _typed(x: Dynamic) -> Dynamic:
    """The same number, with a `dtype` even if it was a literal."""
    return where(True, x, x)


@func
def trunc(x: Dynamic) -> Dynamic:
    """Round towards zero, keeping the type."""
    return where(x < 0, ceil(x), floor(x))


@func
def sign(x: Dynamic) -> Dynamic:
    """-1, 0 or 1 in the type of x, and NaN for a NaN."""
    dtype = _typed(x).dtype
    return where(x != x, x, cast(x > 0, dtype) - cast(x < 0, dtype))


@func
def signbit(x: Dynamic) -> Dynamic:
    """Whether x is negative, as -0.0 is."""
    return copysign(1.0, x) < 0


@func
def isinf(x: Dynamic) -> Dynamic:
    """Whether x is an infinity."""
    return abs(x) == math.inf


@func
def square(x: Dynamic) -> Dynamic:
    """x * x."""
    return x * x


@func
def degrees(x: Dynamic) -> Dynamic:
    """An angle in radians, as degrees."""
    return x * (180 / math.pi)


@func
def radians(x: Dynamic) -> Dynamic:
    """An angle in degrees, as radians."""
    return x * (math.pi / 180)


@func
def fmod(a: Dynamic, b: Dynamic) -> Dynamic:
    """The remainder that has the sign of `a`, as C's has."""
    if _typed(a + b).dtype.is_float:
        return copysign(abs(a * 1.0) % abs(b * 1.0), a)
    rest = a % b
    return where((rest != 0) & ((rest < 0) != (a < 0)), rest - b, rest)


@func
def logaddexp(a: Dynamic, b: Dynamic) -> Dynamic:
    """log(exp(a) + exp(b)), without overflow. 16-bit floats are rounded only at the end."""
    dtype = _typed(a * 1.0 + b).dtype
    is_half = dtype in (F16, BF16)
    first, second = (cast(a, F32), cast(b, F32)) if is_half else (a * 1.0, b * 1.0)
    # Equal infinities have no difference.
    distance = abs(where(first == second, 0.0, first - second))
    total = maximum(first, second) + log1p(exp(-distance))
    return cast(total, dtype) if is_half else total


@func
def cross(a: Dynamic, b: Dynamic) -> Dynamic:
    """The cross product of vectors that lie along the last axis."""
    static_assert(static(a.shape[-1]) == static(b.shape[-1]) == 3, "rd.cross needs a last axis of 3")
    turns = (1, 2), (2, 0), (0, 1)
    return concatenate([a[..., i, None] * b[..., j, None] - a[..., j, None] * b[..., i, None] for i, j in turns], -1)
