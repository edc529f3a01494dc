"""Changing a number's type: explicitly (`cast`), by promotion (`convert`), or to store it (`coerce`)."""

from functools import partial

from rudac.dsl.state.trace import builder
from rudac.dsl.values.kinds import Literal, as_number, describe, is_number, is_tile
from rudac.dsl.values.promotion import dtype_of, possible_literals
from rudac.dsl.values.shapes import broadcast
from rudac.errors import CompileError
from rudac.ir.core import Value, buffer_type, constant
from rudac.ir.dtypes import BOOL, F64, I64, DType
from rudac.ir.transforms.constants import by_cases, overflows, possible_constants


def _require_fit(number: Literal, dtype: DType) -> None:
    remedy = "convert the other operand to a wider type first"
    if dtype.is_float and overflows(number, dtype):
        raise CompileError(f"{describe(number)} does not fit {dtype}", f"{remedy}, or write math.inf if that is meant")
    if dtype.is_integer and isinstance(number, int) and not dtype.min <= number <= dtype.max:
        raise CompileError(f"{describe(number)} does not fit {dtype}", remedy)


def _cast_literal(number: Literal, dtype: DType) -> Value:
    if dtype.is_float:
        _require_fit(number, F64)
    if not dtype.is_integer:
        return constant(number, dtype)
    if isinstance(number, float):
        return cast(constant(number, F64), dtype)
    wrapped = (number - dtype.min) % (1 << dtype.bits) + dtype.min
    return constant(wrapped, dtype)


def cast(value: object, dtype: DType) -> Value:
    """An explicit conversion. Integers wrap, and floats overflow to infinity."""
    number = as_number(value)
    if not isinstance(number, Value):
        return _cast_literal(number, dtype)
    source = number.dtype
    if source is dtype:
        return number
    if source is BOOL and dtype.is_weak:
        return builder().apply("select", number, constant(1, dtype), constant(0, dtype))
    emit_cast = partial(builder().apply, "cast", dtype=dtype)
    if (source.is_weak and not dtype.is_float) or (dtype.is_weak and source.is_integer):
        return broadcast(by_cases(builder(), emit_cast, [number]), number.shape)
    return emit_cast(number)


def convert(value: object, dtype: DType) -> Value:
    """A promotion. A literal has to fit."""
    if isinstance(value, Value) and value.dtype is dtype:
        return value
    number = as_number(value)
    for literal in possible_literals(number):
        _require_fit(literal, dtype)
    return cast(number, dtype) if isinstance(number, Value) else constant(number, dtype)


def as_value(value: object) -> Value:
    """A number as an IR value of the type that it has on its own."""
    return convert(value, dtype_of(value))


def coerce(value: object, dtype: DType, what: str) -> Value:
    """The conversion that a store or a typed parameter makes unasked: never float to integer, or number to bool."""
    source = dtype_of(value)
    if dtype is BOOL:
        is_allowed = source is BOOL or (isinstance(value, int) and value in (0, 1))
    else:
        is_allowed = dtype.is_float or not source.is_float
    if not is_allowed:
        raise CompileError(f"{what} holds {dtype}, and cannot take {describe(value)}", f"write rd.cast(x, rd.{dtype})")
    if source is I64 and dtype is not I64 and isinstance(value, Value) and value.const is None:
        # A choice between integer literals is an i64, which would wrap.
        for case in possible_constants(value):
            _require_fit(case.const, dtype)
    return convert(value, dtype)


def as_index(value: object, what: str, tile_remedy: str | None = None) -> Value:
    """A scalar of any integer type, as the index type. `tile_remedy` is the hint for a tile in its place."""
    if is_tile(value):
        raise CompileError(f"{what} must be an integer, not {describe(value)}", tile_remedy)
    if not is_number(value) or not dtype_of(value).is_integer:
        raise CompileError(f"{what} must be an integer, not {describe(value)}")
    return convert(value, I64)


def retype(buffer: Value, dtype: DType) -> Value:
    """A weak buffer, which from now on has to have this type wherever it is used."""
    return buffer if buffer.dtype is dtype else builder().shared("retype", [buffer], buffer_type(dtype))
