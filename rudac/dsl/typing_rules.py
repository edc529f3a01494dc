"""Promotion, conversion and broadcasting.

While tracing, a number is a Python literal, which has no type yet, or an IR value: a scalar or a tile.
"""

import math
import reprlib
from collections.abc import Iterable
from itertools import zip_longest
from types import MethodType
from typing import Any

from rudac.dsl.context import builder, kernel_builder
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import BOOL, F32, F64, I64, U64, DType

MAX_TILE_ELEMENTS = 1 << 22
#: NumPy's own limit, and so that of the interpreter and of results.
MAX_AXES = 64


class List(tuple[Any, ...]):
    """A list while tracing. It acts as a tuple, and is refused where Python or NumPy would tell the two apart."""

    @classmethod
    def _make(cls, items: Iterable[Any]) -> "List":
        """Named as on a named tuple, so that whatever rebuilds one of those keeps a list a list."""
        return cls(items)


def is_literal(value: Any) -> bool:
    return isinstance(value, int | float)


def is_number(value: Any) -> bool:
    return isinstance(value, Value | int | float)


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
    return BOOL if isinstance(value, bool) else I64 if isinstance(value, int) else F32


def _wider(left: DType, right: DType) -> DType:
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if left is right or left.bits != right.bits:
        return left if left.bits > right.bits else right
    if left.is_float:
        return F32
    raise CompileError(f"cannot mix {left} with {right}", f"convert one of them, as in rd.{left}(x)")


def common_dtype(*values: Any) -> DType:
    """The type that operands are promoted to. A literal follows the typed operands unless it is of a higher kind."""
    result = BOOL
    for value in sorted(values, key=is_literal):
        dtype = dtype_of(value)
        if not is_literal(value) or result is BOOL or (dtype.is_float and not result.is_float):
            result = _wider(result, dtype)
    return result


def summed_as(dtype: DType) -> DType:
    """As in NumPy, sums of integers and booleans are 64 bits wide."""
    return dtype if dtype.is_float else U64 if dtype.kind == "u" else I64


def cast(value: Any, dtype: DType) -> Value:
    """An explicit conversion. Integers wrap."""
    if isinstance(value, int) and dtype.is_integer:
        return constant((value - dtype.min) % (1 << dtype.bits) + dtype.min, dtype)
    if isinstance(value, float) and dtype.is_integer:
        value = constant(value, F64)
    return convert(value, dtype)


def convert(value: Any, dtype: DType) -> Value:
    """A promotion. A literal has to fit."""
    dtype_of(value)
    if isinstance(value, Value):
        return value if value.dtype is dtype else builder().apply("cast", value, dtype=dtype)
    if isinstance(value, int) and dtype is not BOOL and not max(dtype.min, -1e308) <= value <= min(dtype.max, 1e308):
        raise CompileError(f"{describe(value)} does not fit {dtype}", "convert the other operand to a wider type first")
    return constant(value, dtype)


def assign(value: Any, dtype: DType, what: str) -> Value:
    """The conversion that a store or a typed parameter makes unasked: never float to integer, or number to bool."""
    source = dtype_of(value)
    narrows = (source.is_float and not dtype.is_float) or (dtype is BOOL and source is not BOOL)
    if narrows and not (dtype is BOOL and isinstance(value, int) and value in (0, 1)):
        raise CompileError(f"{what} holds {dtype}, and cannot take {describe(value)}", f"write rd.cast(x, rd.{dtype})")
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
    if common_shape(value.shape, shape) != shape:
        raise CompileError(f"shape {value.shape} does not broadcast to {shape}")
    if value.shape:
        value = reshape(value, (1,) * (len(shape) - len(value.shape)) + value.shape)
    if value.shape == shape:
        return value
    return kernel_builder("a tile").value("broadcast", [value], tile_type(value.dtype, shape))


def elementwise(name: str, *operands: Value) -> Value:
    """Apply an op to operands that are already of the right types."""
    shape = common_shape(*(operand.shape for operand in operands))
    return builder().apply(name, *(broadcast(operand, shape) if operand.shape else operand for operand in operands))
