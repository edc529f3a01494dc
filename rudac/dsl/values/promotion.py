"""Type promotion: the element type of a result, from those of its operands.

A literal has no type yet, and follows the typed operands. A float that no typed float has gone into is *weak*:
`rudac.ir.transforms.widths` makes it an f32 or an f64 when the trace is done.
"""

from collections.abc import Sequence
from functools import reduce

from rudac.dsl.values.kinds import Literal, Number, as_number, describe, is_literal, is_tile
from rudac.errors import CompileError
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import BOOL, F32, F64, I64, U64, WEAK, WEAK32, WEAK64, WEAK_TYPES, DType, accumulator
from rudac.ir.transforms.constants import is_out_of_range, overflows, possible_constants


def dtype_of(value: object) -> DType:
    """A number's type; for a literal, the type that it has on its own."""
    if isinstance(value, Value):
        return value.dtype
    literal = as_number(value)
    if isinstance(literal, bool):
        return BOOL
    return I64 if isinstance(literal, int) else WEAK


def possible_literals(value: Number) -> list[Literal]:
    """What a literal is, or each thing that a weak choice between literals can be."""
    if not isinstance(value, Value):
        return [value]
    return [case.const for case in possible_constants(value)] if value.dtype.is_weak else []


def _wider(left: DType, right: DType) -> DType:
    if left.is_float != right.is_float:
        return left if left.is_float else right
    if left is right or left.bits != right.bits:
        return left if left.bits > right.bits else right
    if left.is_float:
        return F32
    raise CompileError(f"cannot mix {left} with {right}", f"convert one of them, as in rd.{left}(x)")


def _weak_dtype(value: object) -> DType:
    """The weak float that a number gives. Only what Python would hold as its own int or float gives the weakest."""
    dtype = dtype_of(value)
    if dtype in (WEAK, I64, BOOL) and not is_tile(value):
        return WEAK
    return WEAK64 if dtype is WEAK64 or (dtype.is_integer and dtype.bits >= 32) else WEAK32


def float_dtype(*values: object) -> DType:
    """The type of a float that is computed from these operands."""
    dtypes = [dtype_of(value) for value in values if not is_literal(value)]
    if typed_floats := [dtype for dtype in dtypes if dtype.is_float and not dtype.is_weak]:
        result = reduce(_wider, typed_floats)
        needs_32_bits = any(dtype_of(value).is_weak and _weak_dtype(value) is not WEAK for value in values)
        return accumulator(result) if needs_32_bits else result
    widest = max((dtype.bits for dtype in dtypes), default=0)
    if widest in (8, 16):
        return F32
    return max(map(_weak_dtype, values), key=WEAK_TYPES.index)


def common_dtype(*values: object) -> DType:
    """The type that operands are promoted to. A literal follows the typed operands unless it is of a higher kind."""
    dtypes = set(map(dtype_of, values))
    if len(dtypes) == 1 and dtypes.isdisjoint(WEAK_TYPES):
        return dtypes.pop()
    if any(dtype.is_float for dtype in dtypes):
        return float_dtype(*values)
    result = reduce(_wider, [value.dtype for value in values if isinstance(value, Value)], BOOL)
    # What is left to decide is booleans with an integer literal.
    return I64 if result is BOOL and I64 in dtypes else result


def comparison_dtype(left: Number, right: Number) -> DType:
    """Integers compare by value, so the type must hold both operands."""
    dtype = common_dtype(left, right)
    if not dtype.is_integer:
        return dtype
    for value in (left, right):
        low, high = (value.dtype.min, value.dtype.max) if isinstance(value, Value) else (value, value)
        if low < dtype.min or high > dtype.max:
            if dtype is U64:
                raise CompileError(f"cannot compare u64 with {describe(value)}", "convert one of the operands")
            return I64
    return dtype


def _is_exact_in(value: Number, dtype: DType) -> bool:
    if dtype_of(value) is dtype:
        return True
    return is_literal(value) and not overflows(value, dtype) and constant(value, dtype).const == value


def working_dtype(name: str, operands: Sequence[Number], dtype: DType) -> DType:
    """The type in which an op with a result of this float type is carried out, so that no operand is spoiled first."""
    if dtype.bits == 64 or all(isinstance(operand, Value) and operand.dtype is dtype for operand in operands):
        return dtype
    literals = [literal for operand in operands for literal in possible_literals(operand)]
    # An infinity is as good a bound as a huge number, and a tiny term is rounded away in any case.
    is_spoiled = overflows if name in ("add", "sub") else is_out_of_range
    if name not in ("min", "max") and any(is_spoiled(literal, F32) for literal in literals):
        return F64
    return dtype if all(_is_exact_in(operand, dtype) for operand in operands) else accumulator(dtype)


def array_dtype(value: object) -> DType:
    """The type of an array that is made from a number. For a weak float it is never narrower than f32."""
    dtype = dtype_of(value)
    return WEAK32 if dtype is WEAK else dtype


def total_dtype(dtype: DType) -> DType:
    """The type of a running total of such numbers, which starts as a literal."""
    if dtype.is_integer and dtype.bits < 32:
        return I64
    return WEAK32 if dtype is WEAK else accumulator(dtype)


def sum_dtype(dtype: DType) -> DType:
    """As in NumPy, sums of integers and booleans are 64 bits wide."""
    if dtype.is_float:
        return dtype
    return U64 if dtype.kind == "u" else I64


def mean_dtypes(dtype: DType) -> tuple[DType, DType]:
    """The type in which a mean is summed, and its own. Long integers are summed as floats, so they never wrap."""
    if dtype.is_float:
        return accumulator(dtype), dtype
    return (WEAK64, WEAK64) if dtype.bits >= 32 else (sum_dtype(dtype), F32)
