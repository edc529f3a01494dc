"""The element-wise builtins. Each takes scalars, tiles or a program's tensors."""

from dataclasses import replace
from functools import partial

from rudac.dsl.declare.annotations import Dynamic
from rudac.dsl.state.trace import builder, is_tracing
from rudac.dsl.tracer import tensor_dispatch
from rudac.dsl.tracer.tensor_dispatch import map_elements
from rudac.dsl.values import operators
from rudac.dsl.values.comptime import as_dtype
from rudac.dsl.values.conversion import convert
from rudac.dsl.values.kinds import FALSE, TensorView, is_literal, unwrap_constant
from rudac.dsl.values.operators import apply
from rudac.dsl.values.promotion import dtype_of
from rudac.errors import CompileError
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL, F32, F64, I64


def cast(value: object, dtype: object) -> Dynamic:
    """Convert. Integers wrap; a float goes to an integer by truncation and saturates, with NaN giving 0."""
    return tensor_dispatch.cast(value, as_dtype(dtype))


def _bitcast(value: object, dtype: object) -> Value:
    source = dtype_of(value)
    target = as_dtype(dtype).alone
    if source.is_weak:
        source = F64 if target.bits == 64 else F32
    if source.bits != target.bits or BOOL in (source, target):
        raise CompileError(f"cannot bitcast {source} to {target}: they must be numbers of one width")
    return builder().apply("bitcast", convert(value, source), dtype=target)


def bitcast(value: object, dtype: object) -> Dynamic:
    """The same bits as another type of the same width."""
    return map_elements(partial(_bitcast, dtype=dtype), value)


def where(condition: object, yes: object, no: object) -> Dynamic:
    """`yes` where the condition holds, and `no` elsewhere."""
    chosen = map_elements(operators.select, condition, yes, no)
    # Unlike NumPy's arithmetic, its `where` never gives a scalar.
    return replace(chosen, is_scalar=FALSE) if isinstance(chosen, TensorView) else chosen


def cdiv(dividend: Dynamic, divisor: Dynamic) -> Dynamic:
    """Integer division that rounds up. It works in plain Python too, for sizing a grid."""
    if is_tracing():
        return operators.ceil_div(dividend, divisor)
    is_inexact = dividend % divisor != 0
    return dividend // divisor + is_inexact


def _function(op: str, *operands: object) -> object:
    """A maths function. That of literals is a literal, so it too takes the type of what it meets."""
    if not all(map(is_literal, operands)):
        return map_elements(partial(apply, op), *operands)
    keeps_integers = op in ("min", "max") and not any(isinstance(operand, float) for operand in operands)
    if not keeps_integers:
        operands = tuple(convert(operand, F64) for operand in operands)
    return unwrap_constant(apply(op, *operands))


def exp(x: object) -> Dynamic:
    """e to the power x."""
    return _function("exp", x)


def exp2(x: object) -> Dynamic:
    """2 to the power x."""
    return _function("exp2", x)


def log(x: object) -> Dynamic:
    """The natural logarithm."""
    return _function("log", x)


def log2(x: object) -> Dynamic:
    """The logarithm to base 2."""
    return _function("log2", x)


def log1p(x: object) -> Dynamic:
    """log(1 + x), accurate for small x."""
    return _function("log1p", x)


def sqrt(x: object) -> Dynamic:
    """The square root."""
    return _function("sqrt", x)


def tanh(x: object) -> Dynamic:
    """The hyperbolic tangent."""
    return _function("tanh", x)


def erf(x: object) -> Dynamic:
    """The error function."""
    return _function("erf", x)


def sin(x: object) -> Dynamic:
    """The sine."""
    return _function("sin", x)


def cos(x: object) -> Dynamic:
    """The cosine."""
    return _function("cos", x)


def expm1(x: object) -> Dynamic:
    """exp(x) - 1, accurate for small x."""
    return _function("expm1", x)


def log10(x: object) -> Dynamic:
    """The logarithm to base 10."""
    return _function("log10", x)


def cbrt(x: object) -> Dynamic:
    """The cube root, of either sign."""
    return _function("cbrt", x)


def erfc(x: object) -> Dynamic:
    """1 - erf(x), accurate for large x."""
    return _function("erfc", x)


def gamma(x: object) -> Dynamic:
    """The gamma function, which is the factorial of x - 1. It is NaN at the negative integers."""
    return _function("gamma", x)


def lgamma(x: object) -> Dynamic:
    """log(abs(gamma(x))), without overflow on the way."""
    return _function("lgamma", x)


def tan(x: object) -> Dynamic:
    """The tangent."""
    return _function("tan", x)


def asin(x: object) -> Dynamic:
    """The inverse sine."""
    return _function("asin", x)


def acos(x: object) -> Dynamic:
    """The inverse cosine."""
    return _function("acos", x)


def atan(x: object) -> Dynamic:
    """The inverse tangent."""
    return _function("atan", x)


def sinh(x: object) -> Dynamic:
    """The hyperbolic sine."""
    return _function("sinh", x)


def cosh(x: object) -> Dynamic:
    """The hyperbolic cosine."""
    return _function("cosh", x)


def asinh(x: object) -> Dynamic:
    """The inverse hyperbolic sine."""
    return _function("asinh", x)


def acosh(x: object) -> Dynamic:
    """The inverse hyperbolic cosine."""
    return _function("acosh", x)


def atanh(x: object) -> Dynamic:
    """The inverse hyperbolic tangent."""
    return _function("atanh", x)


def atan2(y: object, x: object) -> Dynamic:
    """The angle of the point (x, y), from -pi to pi."""
    return _function("atan2", y, x)


def hypot(x: object, y: object) -> Dynamic:
    """sqrt(x * x + y * y), without overflow on the way."""
    return _function("hypot", x, y)


def copysign(magnitude: object, signed: object) -> Dynamic:
    """The magnitude of the first, with the sign of the second."""
    return _function("copysign", magnitude, signed)


def _round(op: str, x: object) -> object:
    return _function(op, x) if dtype_of(x).is_float else x


def floor(x: object) -> Dynamic:
    """Round down, keeping the type."""
    return map_elements(partial(_round, "floor"), x)


def ceil(x: object) -> Dynamic:
    """Round up, keeping the type."""
    return map_elements(partial(_round, "ceil"), x)


def minimum(a: object, b: object) -> Dynamic:
    """The smaller of each pair; NaN if either is NaN."""
    return _function("min", a, b)


def maximum(a: object, b: object) -> Dynamic:
    """The larger of each pair; NaN if either is NaN."""
    return _function("max", a, b)


def fma(a: object, b: object, c: object) -> Dynamic:
    """`a * b + c` with one rounding."""
    return _function("fma", a, b, c)


def mul_hi(a: object, b: object) -> Dynamic:
    """The high half of the double-width product of two integers."""
    return map_elements(partial(apply, "mul_hi"), a, b)


def count_ones(x: object) -> Dynamic:
    """How many bits of an integer are set, in its own type."""
    return map_elements(partial(apply, "count_ones"), x)


def leading_zeros(x: object) -> Dynamic:
    """How many bits of an integer lie above the highest that is set. For 0 it is the type's width."""
    return map_elements(partial(apply, "leading_zeros"), x)


def _trailing_zeros(x: object) -> object:
    bits = convert(x, I64 if dtype_of(x) is BOOL else dtype_of(x))
    return apply("count_ones", apply("and", apply("not", bits), apply("sub", bits, 1)))


def trailing_zeros(x: object) -> Dynamic:
    """How many bits of an integer lie below the lowest that is set. For 0 it is the type's width."""
    return map_elements(_trailing_zeros, x)
