"""Python's operators and the maths functions on scalars and tiles, under the IR's names for them."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import overload

import numpy as np

from rudac.dsl.state.trace import builder
from rudac.dsl.values import totals
from rudac.dsl.values.conversion import cast, convert
from rudac.dsl.values.kinds import (
    Condition,
    Literal,
    Number,
    as_condition,
    as_number,
    describe,
    is_literal,
    is_tile,
    unwrap_constant,
)
from rudac.dsl.values.promotion import (
    common_dtype,
    comparison_dtype,
    dtype_of,
    float_dtype,
    total_dtype,
    working_dtype,
)
from rudac.dsl.values.shapes import broadcast, elementwise
from rudac.errors import CompileError
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import BOOL, I64, U64, WEAK, DType
from rudac.ir.ops import COMPARISONS, ELEMENTWISE, FLOATS
from rudac.ir.transforms.broadcasting import power_by_squaring

#: What each operator is in Python.
PYTHON_OPERATORS: dict[str, Callable[..., object]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "pow", "matmul", "xor")},
    **{name: getattr(operator, name) for name in ("pos", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
}

#: Python refuses to print an integer much longer than this.
MAX_LITERAL_BITS = 14_000


def _least_bits(name: str, left: int, right: int) -> int:
    """How long the result of an operator on integers is sure to be, found without computing it."""
    bits = left.bit_length()
    if bits and name == "mul":
        return bits + right.bit_length() - 1
    if bits and name == "pow":
        return (bits - 1) * right
    if bits and name == "shl":
        return bits + right
    return 0


def _fold(name: str, operands: Sequence[Literal]) -> Number:
    """An operator on literals. Integers are exact. Floats follow IEEE 754 in double precision, and never raise."""
    left, right = operands[0], operands[-1]
    if isinstance(left, int) and isinstance(right, int):
        can_divide_by_zero = name == "div"
        if _least_bits(name, left, right) > MAX_LITERAL_BITS:
            raise CompileError(
                f"this integer has more than {MAX_LITERAL_BITS} bits, and is too large for any type",
                "comptime integers do not wrap: start from a type that does, as in rd.u64(x)",
            )
    else:
        can_divide_by_zero = name in ("div", "floordiv", "mod", "pow")
    if name == "not" and isinstance(left, bool):
        return not left
    try:
        if can_divide_by_zero:
            with np.errstate(all="ignore"):
                result = PYTHON_OPERATORS[name](np.float64(left), np.float64(right))
        else:
            result = PYTHON_OPERATORS[name](*operands)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise CompileError(str(error)) from None
    return float(result) if isinstance(result, np.float64) and can_divide_by_zero else as_number(result)


def _is_weak_scalar(value: Number) -> bool:
    return dtype_of(value) is WEAK and not is_tile(value)


def _fits_i64(value: Value) -> bool:
    return value.dtype.is_integer and value.dtype is not U64


def _compare_as_integers(name: str, left: Number, right: Number) -> Value | None:
    """`<` or `<=` between an integer and a weak scalar, or None for other operands.

    The float is rounded to an integer, which is exact and needs no f64. That cast saturates, and takes a NaN to 0,
    so the float's range is tested as well.
    """
    limit = 2.0**63
    if isinstance(left, Value) and _fits_i64(left) and _is_weak_scalar(right):
        integer, bound = left, convert(right, WEAK)
        rounded = cast(apply("ceil" if name == "lt" else "floor", bound), I64)
        holds = apply(name, integer, unwrap_constant(rounded))
        always = apply("le", limit, bound)
        is_possible = apply("le", -limit, bound)
    elif isinstance(right, Value) and _fits_i64(right) and _is_weak_scalar(left):
        integer, bound = right, convert(left, WEAK)
        rounded = cast(apply("floor" if name == "lt" else "ceil", bound), I64)
        holds = apply(name, unwrap_constant(rounded), integer)
        always = apply("lt", bound, -limit)
        is_possible = apply("lt", bound, limit)
    else:
        return None
    return broadcast(apply("or", apply("and", holds, is_possible), always), integer.shape)


def _on_floats(name: str, operands: Sequence[Number], dtype: DType) -> Value:
    working = working_dtype(name, operands, dtype)
    result = elementwise(name, *[cast(operand, working) for operand in operands])
    return result if name in COMPARISONS else cast(result, dtype)


def _power(base: Number, exponent: Number) -> Value:
    dtype = common_dtype(base, exponent)
    times = unwrap_constant(exponent)
    if dtype.is_float and not (is_literal(times) and times in (1, 2, 3, 4)):
        return _on_floats("pow", (base, exponent), dtype)
    if not is_literal(times) or times < 0:
        raise CompileError(
            "the exponent of an integer power must be a comptime integer, and not negative",
            "convert the base to a float, or write 1 << n for a power of two",
        )
    factor = convert(base, I64 if dtype is BOOL else dtype)
    if times == 0:
        # Ones, in the base's shape.
        return apply("or", apply("and", factor, 0), 1)
    return power_by_squaring(builder(), factor, int(times))


def _operand_dtype(name: str, operands: Sequence[Number]) -> DType:
    """The type that an element-wise op's operands are promoted to."""
    kinds = ELEMENTWISE[name].kinds
    if name in COMPARISONS or name in ("min", "max"):
        dtype = comparison_dtype(*operands)
    elif kinds == FLOATS:
        dtype = float_dtype(*operands)
    else:
        dtype = common_dtype(*operands)
    if dtype.kind not in kinds:
        if dtype.is_float:
            raise CompileError(f"this operation needs integers, not {dtype}", "rd.bitcast gives the bits of a float")
        dtype = I64  # Booleans count as integers.
    if name in totals.OPERATIONS and any(map(totals.is_marked, operands)):
        return total_dtype(dtype)
    return dtype


@overload
def apply(name: str, first: Value, /, *others: object) -> Value: ...
@overload
def apply(name: str, first: object, second: Value, /) -> Value: ...
@overload
def apply(name: str, /, *operands: object) -> Number: ...
def apply(name: str, /, *operands: object) -> Number:
    """An operator or a maths function on numbers, with promotion. An operator on literals gives a literal."""
    literals = [operand for operand in operands if is_literal(operand)]
    if len(literals) == len(operands) and name in PYTHON_OPERATORS:
        folded = _fold(name, literals)
        return totals.mark(folded) if any(map(totals.is_marked, literals)) else folded
    numbers = [as_number(operand) for operand in operands]
    if name in ("gt", "ge"):
        name = "lt" if name == "gt" else "le"
        numbers.reverse()
    if name == "pos":
        return numbers[0]
    if name == "pow":
        return _power(*numbers)
    if name in ("shl", "shr") and is_literal(count := unwrap_constant(numbers[1])) and count < 0:
        raise CompileError("negative shift count")
    if name in ("lt", "le") and (result := _compare_as_integers(name, *numbers)):
        return result
    dtype = _operand_dtype(name, numbers)
    if dtype.is_float:
        return _on_floats(name, numbers, dtype)
    return elementwise(name, *[convert(number, dtype) for number in numbers])


def select(condition: object, yes: object, no: object) -> Value:
    dtype = common_dtype(yes, no)
    return elementwise("select", convert(condition, BOOL), convert(yes, dtype), convert(no, dtype))


def truth(value: Value) -> Condition:
    """A scalar as a condition."""
    if is_tile(value):
        raise CompileError(
            f"{describe(value)} has no single truth value",
            "use .any() or .all(), or choose by element with rd.where and the operators & | ~",
        )
    return as_condition(convert(value, BOOL))


def between(low: Number, value: Value, high: Number) -> Value:
    """Whether `low <= value <= high`."""
    return apply("and", apply("le", low, value), apply("le", value, high))


@overload
def ceil_div(dividend: Value, divisor: object) -> Value: ...
@overload
def ceil_div(dividend: object, divisor: object) -> Number: ...
def ceil_div(dividend: object, divisor: object) -> Number:
    if dtype_of(dividend).is_float or dtype_of(divisor).is_float:
        raise CompileError("rd.cdiv needs integers")
    quotient = apply("floordiv", dividend, divisor)
    is_inexact = apply("ne", apply("mod", dividend, divisor), 0)
    return apply("add", quotient, is_inexact)


def product(sizes: Iterable[Value]) -> Value:
    result = constant(1)
    for size in sizes:
        result = builder().apply("mul", result, size)
    return result
