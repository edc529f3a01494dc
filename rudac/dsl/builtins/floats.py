"""The builtins that take a float apart, scale it, or step to its neighbour. Each takes scalars, tiles or tensors."""

import math
from collections.abc import Callable
from functools import partial

from rudac.dsl.declare.annotations import Dynamic
from rudac.dsl.tracer.tensor_dispatch import map_elements
from rudac.dsl.values.conversion import cast
from rudac.dsl.values.kinds import describe, is_literal, unwrap_constant
from rudac.dsl.values.operators import apply, select
from rudac.dsl.values.promotion import dtype_of, float_dtype
from rudac.dsl.values.shapes import elementwise
from rudac.errors import CompileError
from rudac.ir.arithmetic import EXPONENT_LIMIT
from rudac.ir.core import Value
from rudac.ir.dtypes import F64, I32, accumulator


def _map(rule: Callable[..., Value], *operands: object) -> object:
    """As with the other maths, literals give a literal."""
    if all(map(is_literal, operands)):
        return unwrap_constant(rule(*operands))
    return map_elements(rule, *operands)


def _on_bits(op: str, *operands: object) -> Value:
    """An op whose result depends on the width of its type. A weak float counts as an f64, as Python's is."""
    dtype = float_dtype(*operands)
    return elementwise(op, *[cast(operand, F64 if dtype.is_weak else dtype) for operand in operands])


def _keeping_type(op: str, *operands: object) -> Value:
    return cast(_on_bits(op, *operands), float_dtype(*operands))


def frexp(x: object) -> Dynamic:
    """The mantissa m and the i32 exponent e in x = m * 2**e, with 0.5 <= abs(m) < 1. 0, inf and NaN give (x, 0)."""
    return _map(partial(_keeping_type, "mantissa"), x), _map(lambda x: cast(_on_bits("exponent", x), I32), x)


def nextafter(x: object, target: object) -> Dynamic:
    """The float of their type that is next to x in the direction of the target. If they are equal, the target."""
    return _map(partial(_keeping_type, "nextafter"), x, target)


def _ldexp(x: object, exponent: object) -> Value:
    if dtype_of(exponent).is_float:
        problem = f"the exponent of ldexp must be an integer, not {describe(exponent)}"
        raise CompileError(problem, "convert it with rd.cast, or multiply by rd.exp2 of it")
    if isinstance(exponent, int):
        exponent = min(max(exponent, -EXPONENT_LIMIT), EXPONENT_LIMIT)
    dtype = float_dtype(x)
    if dtype.is_weak:
        dtype = float_dtype(cast(x, dtype), exponent)
    # An f32 holds every exponent that matters, and a 16-bit float does not.
    wide = accumulator(dtype)
    return cast(elementwise("ldexp", cast(x, wide), cast(exponent, wide)), dtype)


def ldexp(x: object, exponent: object) -> Dynamic:
    """x * 2**exponent, for an integer exponent, with one rounding at most."""
    return _map(_ldexp, x, exponent)


def _sign_and_magnitude(x: object) -> tuple[Value, Value]:
    """Unlike that of `abs`, the slope of this magnitude is not 0 at 0."""
    number = cast(x, float_dtype(x))
    sign = apply("copysign", 1, number)
    return sign, apply("mul", number, sign)


def _fraction(x: object) -> Value:
    sign, magnitude = _sign_and_magnitude(x)
    rest = apply("sub", magnitude, apply("floor", magnitude))
    return apply("mul", select(apply("eq", magnitude, math.inf), 0, rest), sign)


def _whole(x: object) -> Value:
    sign, magnitude = _sign_and_magnitude(x)
    return apply("mul", apply("floor", magnitude), sign)


def modf(x: object) -> Dynamic:
    """The fractional part and the whole part. Both are floats with the sign of x."""
    return _map(_fraction, x), _map(_whole, x)
