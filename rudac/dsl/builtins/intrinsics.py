"""The builtins of the `rd` namespace that are not written in the language itself."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rudac.dsl.state.context import active, builder, current, in_program, kernel_builder, program_builder
from rudac.dsl.tracer import objects
from rudac.dsl.tracer.calls import builtin
from rudac.dsl.values import operators, specialise, tensors, tiles
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.comptime import Position, run, to_python
from rudac.dsl.values.operators import apply
from rudac.dsl.values.tensors import Tensor
from rudac.errors import CompileError
from rudac.ir.core import INDEX, Value
from rudac.ir.dtypes import BOOL, F32, F64, I64

T = TypeVar("T")

# Positions


def cube_axis(op: str, axis: int | None) -> Value:
    return kernel_builder("a cube's position").shared(op, [], INDEX, **({} if axis is None else {"axis": axis}))


def position(name: str, read: Callable[[], Any]) -> int:
    made: Any = Position(name, read)
    return made


CUBE_POS = position("CUBE_POS", lambda: cube_axis("cube_pos", None))
CUBE_POS_X = position("CUBE_POS_X", lambda: cube_axis("cube_pos", 0))
CUBE_POS_Y = position("CUBE_POS_Y", lambda: cube_axis("cube_pos", 1))
CUBE_POS_Z = position("CUBE_POS_Z", lambda: cube_axis("cube_pos", 2))
CUBE_COUNT = position("CUBE_COUNT", lambda: operators.product(cube_axis("cube_count", axis) for axis in range(3)))
CUBE_COUNT_X = position("CUBE_COUNT_X", lambda: cube_axis("cube_count", 0))
CUBE_COUNT_Y = position("CUBE_COUNT_Y", lambda: cube_axis("cube_count", 1))
CUBE_COUNT_Z = position("CUBE_COUNT_Z", lambda: cube_axis("cube_count", 2))

# Compile time

ON_GPU = position("ON_GPU", lambda: current().machine.is_gpu)
MATRIX_UNITS = position("MATRIX_UNITS", lambda: current().machine.has_matrix_units)
SHARED_BYTES = position("SHARED_BYTES", lambda: current().machine.shared_bytes)


@builtin
def comptime(value: T) -> T:
    """The value, which must be known at compile time."""
    return to_python(value, "the argument of rd.comptime")


@builtin
def static(value: T) -> T:
    """A size or scalar argument as a comptime value. Each new value compiles again."""
    return specialise.static(value)


@builtin
def static_assert(condition: Any, message: str = "rd.static_assert failed") -> None:
    """Raise `CompileError` unless the comptime condition holds."""
    if not to_python(objects.truth(condition), "the condition of rd.static_assert"):
        raise CompileError(str(message))


@builtin
def unroll(*bounds: int) -> tuple[int, ...]:
    """Like `range`, but the loop is unrolled and its variable is comptime."""
    return objects.items(run(lambda: range(*to_python(bounds, "a bound of rd.unroll"))))


# Programs


@builtin
def require(condition: Any, message: str) -> None:
    """In a program: raise `ArgumentError`, before any kernel runs, unless the condition holds."""
    program_builder("rd.require")
    tensors.require(objects.truth(condition), str(to_python(message, "the message")))


@builtin
def empty(shape: Any, dtype: Any, *, clear: bool = True) -> Tensor[Any]:
    """In a program: a new dense tensor for kernels to write. An element that none writes never shows old memory.

    `clear=False` saves a pass over the memory, and is a promise that every element is written before it is used.
    """
    program_builder("rd.empty")
    memory: Any = tensors.empty("rd.empty", shape, rules.as_dtype(dtype), bool(to_python(clear, "'clear'")))
    return memory


# Tiles, and in a program whole tensors


@builtin
def full(shape: Any, value: Any, dtype: Any = None) -> Any:
    """A tile or tensor of one value."""
    if in_program():
        return objects.whole_methods().full(shape, value, dtype)
    type = rules.tile_type(rules.own_dtype(value) if dtype is None else rules.as_dtype(dtype), shape)
    tile: Any = rules.broadcast(rules.assign(value, type.dtype, "this tile"), type.shape)
    return tile


@builtin
def zeros(shape: Any, dtype: Any = F32) -> Any:
    """A tile or tensor of zeros."""
    return full(shape, 0, dtype)


@builtin
def arange(start: int, stop: int | None = None, step: int = 1, dtype: Any = I64) -> Any:
    """The tile of `range(start, stop, step)`, whose bounds are comptime. In a program they need not be."""
    if in_program():
        first, last = (0, start) if stop is None else (start, stop)
        return objects.whole_methods().arange(first, last, step, rules.as_dtype(dtype))
    bounds = to_python((0, start, step) if stop is None else (start, stop, step), "a bound of rd.arange")
    span = run(lambda: range(*bounds))
    # `len` refuses a range that is longer than an index.
    count = max(0, operators.ceil_div(span.stop - span.start, span.step))
    counting = kernel_builder("a tile").value("iota", [], rules.tile_type(I64, count))
    return cast(apply("add", apply("mul", counting, span.step), span.start), dtype)


@builtin
def dot(a: Any, b: Any, precision: str | None = None) -> Any:
    """`a @ b`. With `precision="tf32"`, a device may round f32 operands to 10 bits; a CPU does not."""
    if precision is not None and not (isinstance(precision, str) and precision == "tf32"):
        raise CompileError(f"precision is None or 'tf32', not {rules.describe(precision)}")
    return objects.operate("matmul", a, b)


@builtin
def cumsum(tile: Any, axis: int | None = None) -> Any:
    """Running sums along an axis, or over the flattened tile."""
    if objects.has_tensors(tile):
        return objects.whole_methods().cumsum(tile, axis)
    sums: Any = tiles.cumsum(tiles.as_tile(tile, "rd.cumsum"), axis)
    return sums


@builtin
def concatenate(parts: Any, axis: int = 0) -> Any:
    """Join tiles along an axis."""
    if not isinstance(parts, tuple) or not parts:
        raise CompileError("rd.concatenate needs a tuple of tiles")
    if objects.has_tensors(*parts):
        return objects.whole_methods().concatenate(parts, axis)
    joined: Any = tiles.concatenate([tiles.as_tile(part, "rd.concatenate") for part in parts], axis)
    return joined


# Numbers


@builtin
def cast(value: Any, dtype: Any) -> Any:
    """Convert. Integers wrap; a float goes to an integer by truncation and saturates, with NaN giving 0."""
    return objects.cast(value, rules.as_dtype(dtype))


@builtin
def bitcast(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width."""
    if objects.has_tensors(value):
        return objects.each(lambda element: bitcast(element, dtype), value)
    source, target = rules.dtype_of(value), rules.as_dtype(dtype).alone
    if source.is_weak:
        source = F64 if target.bits == 64 else F32
    if source.bits != target.bits or BOOL in (source, target):
        raise CompileError(f"cannot bitcast {source} to {target}: they must be numbers of one width")
    return builder().apply("bitcast", rules.convert(value, source), dtype=target)


@builtin
def where(condition: Any, yes: Any, no: Any) -> Any:
    """`yes` where the condition holds, and `no` elsewhere."""
    chosen = objects.each(operators.select, condition, yes, no)
    # Unlike NumPy's arithmetic, its `where` never gives a scalar.
    return replace(chosen, is_scalar=tensors.FALSE) if objects.has_tensors(chosen) else chosen


@builtin
def cdiv(dividend: Any, divisor: Any) -> Any:
    """Integer division that rounds up. It works in plain Python too, for sizing a grid."""
    if active.get(None):
        return operators.ceil_div(dividend, divisor)
    return dividend // divisor + (dividend % divisor != 0)


def _maths(op: str, operands: tuple[Any, ...]) -> Any:
    """A function of literals is a literal, so it too takes the type of what it meets."""
    if all(map(rules.is_literal, operands)):
        exact = op in ("min", "max") and not any(isinstance(operand, float) for operand in operands)
        return apply(op, *(operands if exact else [rules.convert(operand, F64) for operand in operands])).const
    return objects.each(partial(apply, op), *operands)


def _unary(op: str, doc: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return _maths(op, (x,))

    function.__name__, function.__qualname__, function.__doc__ = op, op, doc
    return builtin(function)


exp = _unary("exp", "e to the power x.")
exp2 = _unary("exp2", "2 to the power x.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log1p = _unary("log1p", "log(1 + x), accurate for small x.")
sqrt = _unary("sqrt", "The square root.")
tanh = _unary("tanh", "The hyperbolic tangent.")
erf = _unary("erf", "The error function.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")


def _rounded(op: str, x: Any) -> Any:
    return _maths(op, (x,)) if rules.dtype_of(x).is_float else x


@builtin
def floor(x: Any) -> Any:
    """Round down, keeping the type."""
    return objects.each(partial(_rounded, "floor"), x)


@builtin
def ceil(x: Any) -> Any:
    """Round up, keeping the type."""
    return objects.each(partial(_rounded, "ceil"), x)


@builtin
def minimum(a: Any, b: Any) -> Any:
    """The smaller of each pair; NaN if either is NaN."""
    return _maths("min", (a, b))


@builtin
def maximum(a: Any, b: Any) -> Any:
    """The larger of each pair; NaN if either is NaN."""
    return _maths("max", (a, b))


@builtin
def fma(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` with one rounding."""
    return _maths("fma", (a, b, c))


@builtin
def mul_hi(a: Any, b: Any) -> Any:
    """The high half of the double-width product of two integers."""
    return objects.each(partial(apply, "mul_hi"), a, b)
