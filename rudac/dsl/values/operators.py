"""Python's operators on scalars and tiles, under the IR's names for them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rudac.dsl.values import totals
from rudac.dsl.values.typing_rules import (
    broadcast,
    cast,
    common_dtype,
    convert,
    describe,
    dtype_of,
    elementwise,
    float_dtype,
    is_literal,
    is_lost_in,
    is_tile,
    known,
    literals_in,
    overflows,
    total_dtype,
)
from rudac.errors import CompileError
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import BOOL, F32, F64, I64, U64, WEAK, DType, accumulator
from rudac.ir.ops import ELEMENTWISE, FLOATS

PYTHON: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul floordiv mod pow xor neg abs eq ne lt le gt ge".split()},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "not": operator.invert,
    "pos": operator.pos,
    "matmul": operator.matmul,
}

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
#: Python refuses to print an integer much longer than this.
MAX_LITERAL_BITS = 14_000


def _least_bits(name: str, left: int, right: int) -> int:
    """How long the result of an operator on integers is sure to be, found without computing it."""
    if not (bits := left.bit_length()):
        return 0
    return (bits - 1) * right if name == "pow" else bits + (right if name == "shl" else right.bit_length() - 1)


def _fold(name: str, operands: tuple[Any, ...]) -> Any:
    """Literals: integers are exact, and floats follow IEEE 754 in double precision instead of raising."""
    left, right = operands[0], operands[-1]
    exact = isinstance(left, int) and isinstance(right, int)
    if exact and name in ("mul", "pow", "shl") and _least_bits(name, left, right) > MAX_LITERAL_BITS:
        raise CompileError(
            f"this integer has more than {MAX_LITERAL_BITS} bits, and is too large for any type",
            "comptime integers do not wrap: start from a type that does, as in rd.u64(x)",
        )
    if name == "not" and isinstance(left, bool):
        return not left
    try:
        if name == "div" or (name in ("floordiv", "mod", "pow") and not exact):
            with np.errstate(all="ignore"):
                return float(PYTHON[name](np.float64(left), np.float64(right)))
        return PYTHON[name](*operands)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CompileError(str(error)) from None


def _comparison_dtype(left: Any, right: Any) -> DType:
    """Integers compare by value, so the type must hold both operands."""
    dtype = common_dtype(left, right)
    if dtype.is_integer:
        for value in (left, right):
            low, high = (value, value) if is_literal(value) else (value.dtype.min, value.dtype.max)
            if low < dtype.min or high > dtype.max:
                if dtype is U64:
                    raise CompileError(f"cannot compare u64 with {describe(value)}", "convert one of the operands")
                return I64
    return dtype


def _integer_comparison(name: str, left: Any, right: Any) -> Any:
    """`<` or `<=` between an integer and a weak scalar, made on integers: that is exact, and needs no f64. Or None."""
    is_first = dtype_of(right) is WEAK
    integer, bound = (left, right) if is_first else (right, left)
    if dtype_of(bound) is not WEAK or is_tile(bound) or is_literal(integer):
        return None
    if not integer.dtype.is_integer or integer.dtype is U64:
        return None
    bound = convert(bound, WEAK)
    whole = known(cast(apply("ceil" if is_first == (name == "lt") else "floor", bound), I64))
    result = apply(name, integer, whole) if is_first else apply(name, whole, integer)
    # The cast saturates, and takes a NaN to 0.
    beyond = apply("le", 2.0**63, bound) if is_first else apply("lt", bound, -(2.0**63))
    within = apply("le", -(2.0**63), bound) if is_first else apply("lt", bound, 2.0**63)
    return broadcast(apply("or", apply("and", result, within), beyond), integer.shape)


def working_dtype(name: str, operands: Sequence[Any], dtype: DType) -> DType:
    """The type in which an op on floats is carried out, so that no operand is spoiled before it."""
    if dtype.bits == 64 or all(isinstance(operand, Value) and operand.dtype is dtype for operand in operands):
        return dtype
    literals = [number for operand in operands for number in literals_in(operand)]
    # An infinity is as good a bound as a huge number, and a tiny term is rounded away in any case.
    is_spoiled = overflows if name in ("add", "sub") else is_lost_in
    if name not in ("min", "max") and any(is_spoiled(number, F32) for number in literals):
        return F64
    others = [operand for operand in operands if dtype_of(operand) is not dtype]
    if all(
        is_literal(other) and not overflows(other, dtype) and constant(other, dtype).const == other for other in others
    ):
        return dtype
    return accumulator(dtype)


def _on_floats(name: str, operands: Sequence[Any], dtype: DType) -> Value:
    working = working_dtype(name, operands, dtype)
    result = elementwise(name, *(cast(operand, working) for operand in operands))
    return result if name in COMPARISONS else cast(result, dtype)


def _power(base: Any, exponent: Any) -> Value:
    dtype, times = common_dtype(base, exponent), known(exponent)
    if dtype.is_float and not (is_literal(times) and times in (1, 2, 3, 4)):
        return _on_floats("pow", (base, exponent), dtype)
    if not is_literal(times) or times < 0:
        raise CompileError(
            "the exponent of an integer power must be a comptime integer, and not negative",
            "convert the base to a float, or write 1 << n for a power of two",
        )
    factor = convert(base, I64 if dtype is BOOL else dtype)
    result = factor if times else apply("or", apply("and", factor, 0), 1)
    for bit in f"{int(times):b}"[1:]:
        result = elementwise("mul", result, result)
        result = elementwise("mul", result, factor) if bit == "1" else result
    return result


def apply(name: str, *operands: Any) -> Any:
    """An operator or a maths function on numbers, with promotion."""
    if name in PYTHON and all(map(is_literal, operands)):
        result = _fold(name, operands)
        return totals.marked(result) if any(map(totals.is_marked, operands)) else result
    if name in ("gt", "ge"):
        return apply("lt" if name == "gt" else "le", *operands[::-1])
    if name == "pow":
        return _power(*operands)
    if name in ("shl", "shr") and is_literal(count := known(operands[1])) and count < 0:
        raise CompileError("negative shift count")
    if name in ("lt", "le") and (result := _integer_comparison(name, *operands)) is not None:
        return result
    if name == "pos":
        dtype_of(operands[0])
        return operands[0]
    kinds = ELEMENTWISE[name].kinds
    if name in COMPARISONS or name in ("min", "max"):
        dtype = _comparison_dtype(*operands)
    else:
        dtype = float_dtype(*operands) if kinds == FLOATS else common_dtype(*operands)
    if dtype.kind not in kinds:
        if dtype.is_float:
            raise CompileError(f"this operation needs integers, not {dtype}", "rd.bitcast gives the bits of a float")
        dtype = I64
    if name in totals.OPERATIONS and any(map(totals.is_marked, operands)):
        dtype = total_dtype(dtype)
    if dtype.is_float:
        return _on_floats(name, operands, dtype)
    return elementwise(name, *[convert(operand, dtype) for operand in operands])


def select(condition: Any, yes: Any, no: Any) -> Value:
    dtype = common_dtype(yes, no)
    return elementwise("select", convert(condition, BOOL), convert(yes, dtype), convert(no, dtype))


def truth(value: Value) -> bool | Value:
    """A scalar as a condition: a Python bool if it is known now."""
    if is_tile(value):
        raise CompileError(
            f"{describe(value)} has no single truth value",
            "use .any() or .all(), or choose by element with rd.where and the operators & | ~",
        )
    return known(convert(value, BOOL))


def ceil_div(dividend: Any, divisor: Any) -> Any:
    if dtype_of(dividend).is_float or dtype_of(divisor).is_float:
        raise CompileError("rd.cdiv needs integers")
    quotient, inexact = apply("floordiv", dividend, divisor), apply("ne", apply("mod", dividend, divisor), 0)
    return apply("add", quotient, inexact)


def product(sizes: Any) -> Value:
    result = constant(1)
    for size in sizes:
        result = apply("mul", result, size)
    return result
