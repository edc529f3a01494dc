"""Promotion, conversion and broadcasting.

While tracing, a number is a Python literal, which has no type yet, or an IR value: a scalar or a tile.
A float that no typed float has gone into is weak, and `rudac.dsl.widths` gives it its width when the trace is done.
"""

import math
import reprlib
from collections.abc import Iterable
from functools import partial, reduce
from itertools import zip_longest
from types import MethodType
from typing import Any

from rudac.dsl.state.context import builder, kernel_builder
from rudac.dsl.values.choices import by_cases, choices
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.core import Type, Value, buffer_type, constant
from rudac.ir.dtypes import BOOL, F32, F64, I64, U64, WEAK, WEAK32, WEAK64, WEAK_TYPES, DType, accumulator

MAX_TILE_ELEMENTS = 1 << 22
#: NumPy's own limit, and so that of the interpreter and of results.
MAX_AXES = 64
_LITERALS, _NUMBERS = (int, float), (Value, int, float)


class List(tuple[Any, ...]):
    """A list while tracing. It acts as a tuple, and is refused where Python or NumPy would tell the two apart."""

    @classmethod
    def _make(cls, items: Iterable[Any]) -> "List":
        """Named as on a named tuple, so that whatever rebuilds one of those keeps a list a list."""
        return cls(items)


def is_literal(value: Any) -> bool:
    return isinstance(value, _LITERALS)


def is_number(value: Any) -> bool:
    return isinstance(value, _NUMBERS)


def is_tile(value: Any) -> bool:
    return isinstance(value, Value) and value.type.is_tile


class _Brief(reprlib.Repr):
    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, Value):
            return f"a {x.dtype} tile of shape {x.shape}" if x.shape else f"a value of type {x.dtype}"
        if isinstance(x, int) and x.bit_length() > 128:
            return f"an integer of {x.bit_length()} bits"
        if isinstance(x, MethodType):
            return f"the method '{x.__name__}'"
        if isinstance(x, slice):
            return f"slice{self.repr1((x.start, x.stop, x.step), level)}"
        if isinstance(x, tuple):
            return super().repr1(list(x) if isinstance(x, List) else tuple(x), level)
        return super().repr1(x, level) if isinstance(x, str) else repr(x)[:80]


def describe(value: Any) -> str:
    """A value, for an error message."""
    return _Brief().repr(value)


def known(value: Any) -> Any:
    """The Python number behind a typed constant. Anything else is returned as it is."""
    return value.const if isinstance(value, Value) and value.const is not None else value


def not_comptime(value: Any, what: str, remedy: str | None = None) -> CompileError:
    remedy = remedy or "make it a Comptime parameter, or specialise on a size with rd.static(...)"
    return CompileError(f"{what} must be known at compile time, but it is {describe(value)}", remedy)


def comptime_int(value: Any, what: str) -> int:
    number = known(value)
    if isinstance(number, Value):
        raise not_comptime(value, what)
    if not isinstance(number, int):
        raise CompileError(f"{what} must be an integer, not {describe(value)}")
    return int(number)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def limit_axes(count: int) -> None:
    if count > MAX_AXES:
        raise CompileError(f"a tile or a tensor cannot have more than {MAX_AXES} axes", "merge some of the axes")


def tile_type(dtype: DType, shape: Any) -> Type:
    sizes = tuple(comptime_int(size, "a tile's shape") for size in as_tuple(shape))
    limit_axes(len(sizes))
    if any(size < 1 for size in sizes):
        raise CompileError(f"a tile cannot have shape {describe(sizes)}: every size must be at least 1")
    if math.prod(sizes) > MAX_TILE_ELEMENTS:
        raise CompileError(
            f"a tile of shape {describe(sizes)} has more than {MAX_TILE_ELEMENTS} elements", "loop over smaller tiles"
        )
    return Type(dtype, sizes)


def as_dtype(value: Any) -> DType:
    dtype = dtypes.lookup(value)
    if dtype is None:
        raise CompileError(f"expected an element type such as rd.f32, not {describe(value)}")
    return dtype


def dtype_of(value: Any) -> DType:
    """A number's type; for a literal, the type that it has on its own."""
    if isinstance(value, Value):
        return value.dtype
    if not is_literal(value):
        if hasattr(value, "not_a_number"):
            raise value.not_a_number()
        remedy = "pass the array as a Tensor argument, and load it" if getattr(value, "ndim", 0) else None
        raise CompileError(f"expected a number or a tile, not {describe(value)}", remedy)
    return BOOL if isinstance(value, bool) else I64 if isinstance(value, int) else WEAK


def _wider(left: DType, right: DType) -> DType:
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if left is right or left.bits != right.bits:
        return left if left.bits > right.bits else right
    if left.is_float:
        return F32
    raise CompileError(f"cannot mix {left} with {right}", f"convert one of them, as in rd.{left}(x)")


def _weak_dtype(value: Any) -> DType:
    """The weak float that a number gives. Only what Python would hold as its own int or float gives the weakest."""
    dtype = dtype_of(value)
    if dtype in (WEAK, I64, BOOL) and not is_tile(value):
        return WEAK
    return WEAK64 if dtype is WEAK64 or (dtype.is_integer and dtype.bits >= 32) else WEAK32


def float_dtype(*values: Any) -> DType:
    """The type of a float that is computed from these operands."""
    dtypes = [dtype_of(value) for value in values if not is_literal(value)]
    if typed := [dtype for dtype in dtypes if dtype.is_float and not dtype.is_weak]:
        result = reduce(_wider, typed)
        holds_more = any(dtype_of(value).is_weak and _weak_dtype(value) is not WEAK for value in values)
        return accumulator(result) if holds_more else result
    if 1 < max((dtype.bits for dtype in dtypes), default=0) < 32:
        return F32
    return max(map(_weak_dtype, values), key=WEAK_TYPES.index)


def common_dtype(*values: Any) -> DType:
    """The type that operands are promoted to. A literal follows the typed operands unless it is of a higher kind."""
    dtypes = {*map(dtype_of, values)}
    if len(dtypes) == 1 and not (only := next(iter(dtypes))).is_weak:
        return only
    if any(dtype.is_float for dtype in dtypes):
        return float_dtype(*values)
    result = BOOL
    for value in sorted(values, key=is_literal):
        if not is_literal(value) or result is BOOL:
            result = _wider(result, dtype_of(value))
    return result


def own_dtype(value: Any) -> DType:
    """The type of an array or a type variable that is made from a number. It is never narrower than f32 for a float."""
    return WEAK32 if dtype_of(value) is WEAK else dtype_of(value)


def total_dtype(dtype: DType) -> DType:
    """The type of a running total of such numbers, which starts as a literal."""
    return I64 if dtype.is_integer and dtype.bits < 32 else WEAK32 if dtype is WEAK else accumulator(dtype)


def literals_in(value: Any) -> list[Any]:
    """What a literal is, or each thing that a weak choice between literals can be."""
    if is_literal(value):
        return [value]
    return [case.const for case in choices(value)] if value.dtype.is_weak else []


def overflows(number: float, dtype: DType) -> bool:
    """Whether a finite number is beyond the range of a float type."""
    if isinstance(number, int) and abs(number) > 1e308:
        return True
    return math.isfinite(number) and math.isinf(constant(number, dtype).const)


def is_lost_in(number: float, dtype: DType) -> bool:
    """Whether a float type turns the number into an infinity or a zero."""
    return overflows(number, dtype) or (number != 0 and constant(number, dtype).const == 0)


def summed_as(dtype: DType) -> DType:
    """As in NumPy, sums of integers and booleans are 64 bits wide."""
    return dtype if dtype.is_float else U64 if dtype.kind == "u" else I64


def mean_dtypes(dtype: DType) -> tuple[DType, DType]:
    """The type in which a mean is summed, and its own. Long integers are summed as floats, so they never wrap."""
    if dtype.is_float:
        return accumulator(dtype), dtype
    return (WEAK64, WEAK64) if dtype.bits >= 32 else (summed_as(dtype), F32)


def cast(value: Any, dtype: DType) -> Value:
    """An explicit conversion. Integers wrap, and floats overflow to infinity."""
    source = dtype_of(value)
    if isinstance(value, int) and dtype.is_integer:
        return constant((value - dtype.min) % (1 << dtype.bits) + dtype.min, dtype)
    if isinstance(value, float) and dtype.is_integer:
        value = constant(value, F64)
    if not isinstance(value, Value):
        return constant(convert(value, F64).const if dtype.is_float else value, dtype)
    if source is dtype:
        return value
    if source is BOOL and dtype.is_weak:
        return builder().apply("select", value, constant(1, dtype), constant(0, dtype))
    if (source.is_weak and not dtype.is_float) or (dtype.is_weak and source.is_integer):
        return broadcast(by_cases(partial(builder().apply, "cast", dtype=dtype), [value]), value.shape)
    return builder().apply("cast", value, dtype=dtype)


def _require_fit(number: Any, dtype: DType) -> None:
    if dtype.is_float and overflows(number, dtype):
        remedy = "convert the other operand to a wider type first, or write math.inf if that is meant"
        raise CompileError(f"{describe(number)} does not fit {dtype}", remedy)
    if dtype.is_integer and isinstance(number, int) and not dtype.min <= number <= dtype.max:
        raise CompileError(
            f"{describe(number)} does not fit {dtype}", "convert the other operand to a wider type first"
        )


def convert(value: Any, dtype: DType) -> Value:
    """A promotion. A literal has to fit."""
    if isinstance(value, Value) and value.dtype is dtype:
        return value
    dtype_of(value)
    for number in literals_in(value):
        _require_fit(number, dtype)
    return cast(value, dtype) if isinstance(value, Value) else constant(value, dtype)


def retyped(buffer: Value, dtype: DType) -> Value:
    """A weak buffer, which from now on has to have this type wherever it is used."""
    return buffer if buffer.dtype is dtype else builder().shared("retype", [buffer], buffer_type(dtype))


def assign(value: Any, dtype: DType, what: str) -> Value:
    """The conversion that a store or a typed parameter makes unasked: never float to integer, or number to bool."""
    source = dtype_of(value)
    narrows = (source.is_float and not dtype.is_float) or (dtype is BOOL and source is not BOOL)
    if narrows and not (dtype is BOOL and isinstance(value, int) and value in (0, 1)):
        raise CompileError(f"{what} holds {dtype}, and cannot take {describe(value)}", f"write rd.cast(x, rd.{dtype})")
    if source is I64 and dtype is not I64 and isinstance(value, Value) and value.const is None:
        # A choice between integer literals is an i64, which would wrap.
        for case in choices(value):
            _require_fit(case.const, dtype)
    return convert(value, dtype)


def index(value: Any, what: str, if_tile: str | None = None) -> Value:
    """A scalar of any integer type, as the index type. `if_tile` is the remedy for a tile in its place."""
    if not is_number(value) or is_tile(value) or not dtype_of(value).is_integer:
        raise CompileError(f"{what} must be an integer, not {describe(value)}", if_tile if is_tile(value) else None)
    return convert(value, I64)


def reshape(tile: Value, shape: tuple[int, ...]) -> Value:
    """The same elements in another shape. A scalar counts as one element."""
    if tile.shape == shape:
        return tile
    if not shape:
        return builder().value("extract", [reshape(tile, (1,)), constant(0)], Type(tile.dtype), axis=0)
    return kernel_builder("a tile").value("reshape" if tile.shape else "broadcast", [tile], Type(tile.dtype, shape))


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    if not any(shapes):
        return ()
    axes = [{*sizes} - {1} for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)]
    if any(len(sizes) > 1 for sizes in axes):
        raise CompileError(f"shapes {' and '.join(str(shape) for shape in shapes if shape)} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in reversed(axes))


def broadcast(value: Value, shape: tuple[int, ...]) -> Value:
    if value.shape == shape:
        return value
    if common_shape(value.shape, shape) != shape:
        raise CompileError(f"shape {value.shape} does not broadcast to {shape}")
    if value.shape:
        value = reshape(value, (1,) * (len(shape) - len(value.shape)) + value.shape)
    if value.shape == shape:
        return value
    return kernel_builder("a tile").value("broadcast", [value], tile_type(value.dtype, shape))


def elementwise(name: str, *operands: Value) -> Value:
    """Apply an op to operands that are already of the right types."""
    shape = common_shape(*[operand.type.shape for operand in operands])
    stretched = [broadcast(operand, shape) if operand.shape else operand for operand in operands] if shape else operands
    if name != "select" and operands[0].dtype.is_weak:
        return broadcast(by_cases(partial(builder().apply, name), stretched), shape)
    return builder().apply(name, *stretched)
