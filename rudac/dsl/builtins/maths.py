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
from rudac.ir.dtypes import BOOL, F32, F64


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
