"""Python's operators and truth, for every kind of traced value. Operators are named as in `values.operators`."""

import math
import operator
from functools import partial

from rudac.dsl.state.fingerprints import fingerprint, is_frozen_dataclass
from rudac.dsl.state.trace import current
from rudac.dsl.tracer.calls import call, find_method
from rudac.dsl.tracer.containers import items
from rudac.dsl.tracer.language import language
from rudac.dsl.tracer.tensor_dispatch import is_program_tensor, is_tensor_op, map_elements
from rudac.dsl.values import operators, tiles, totals
from rudac.dsl.values.comptime import (
    all_to_python,
    comptime_int,
    evaluate_operator,
    is_run_time,
    limit_items,
    to_python,
)
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.kinds import Condition, List, Number, StructValue, TensorView, is_number, unwrap_constant
from rudac.dsl.values.operators import PYTHON_OPERATORS, apply
from rudac.dsl.values.promotion import common_dtype
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.core import Value
from rudac.ir.dtypes import DType

#: The names of special methods, where they are not those of the operators.
_SPECIAL_METHODS = {"div": "truediv", "shl": "lshift", "shr": "rshift", "not": "invert"}
#: Each comparison with its operands swapped.
_REFLECTED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


# Conditions


def truth(value: object) -> Condition:
    if isinstance(value, Value):
        return operators.truth(value)
    if isinstance(value, TensorView | StructValue):
        remedy = "test an optional argument with 'is None'"
        if is_program_tensor(value):
            remedy = f"a program cannot branch on elements, so choose with rd.where; {remedy}"
        raise CompileError(f"{value} has no truth value", remedy)
    if isinstance(value, tuple):
        return bool(value)
    return bool(evaluate_operator(bool, to_python(value, "this condition")))


def negate(flag: Number) -> Condition:
    return apply("not", flag) if isinstance(flag, Value) else not flag


def _equal(left: object, right: object) -> Number:
    if not (isinstance(left, tuple) and isinstance(right, tuple)):
        return truth(operate("eq", left, right))
    if len(left) != len(right):
        return False
    result: Number = True
    for a, b in zip(left, right, strict=True):
        result = apply("and", result, _equal(a, b))
    return result


def contains(container: object, item: object) -> Number:
    """`item in container`."""
    # `==` knows that `float` and `f32` name one type, and Python's `in` does not.
    if not is_run_time((container, item)) and not isinstance(item, DType):
        operands = to_python(container, "the container"), to_python(item, "the item")
        return bool(evaluate_operator(operator.contains, *operands))
    result: Number = False
    for other in items(container):
        result = apply("or", result, _equal(item, other))
    return result


def identical(left: object, right: object) -> bool:
    """`left is right`."""
    if isinstance(left, DType) or isinstance(right, DType):
        first, second = dtypes.lookup(left), dtypes.lookup(right)
        return first is not None and second is not None and first.alone is second.alone
    if left is not None and right is not None and is_run_time((left, right)):
        raise CompileError("'is' compares a run-time value only with None", "use == for values")
    if is_frozen_dataclass(left) and type(left) is type(right) and fingerprint(left) == fingerprint(right):
        # Equal ones share a variant, so nothing would notice if the next call passed a copy.
        current().guards.expire()
    return unwrap_constant(left) is unwrap_constant(right)


# Operators


def _on_struct(name: str, *operands: object) -> object:
    """The left operand's special method, or else the right one's reflected method."""
    left, right = operands[0], operands[-1]
    stem = _SPECIAL_METHODS.get(name, name)
    direct = f"__{stem}__"
    reflected = f"__{_REFLECTED[name]}__" if name in _REFLECTED else f"__r{stem}__"
    if method := find_method(left, direct):
        return call(method, operands[1:])
    if len(operands) == 2 and (method := find_method(right, reflected)):
        return call(method, [left])
    if name == "ne":
        return negate(truth(_on_struct("eq", left, right)))
    if isinstance(left, StructValue):
        raise CompileError(f"{left} has no method {direct}")
    raise CompileError(f"{right} has no method {reflected}")


def _limit_length(name: str, left: object, right: object) -> None:
    """Refuse a `+` or a `*` that would make too long a sequence, before it is made."""
    operands = unwrap_constant(left), unwrap_constant(right)
    length = sum(len(operand) for operand in operands if isinstance(operand, tuple | str | bytes))
    if name == "mul":
        length *= math.prod(operand for operand in operands if isinstance(operand, int))
    limit_items(length)


def _on_tuples(name: str, left: object, right: object) -> tuple[object, ...] | None:
    """Concatenation or repetition, whose items may be run-time values. None if this is neither."""
    kind = List if isinstance(left, List) or isinstance(right, List) else tuple
    if name == "add" and isinstance(left, tuple) and isinstance(right, tuple):
        return kind(left + right)
    for sequence, count in ((left, right), (right, left)):
        if name == "mul" and isinstance(sequence, tuple):
            repeats = items(range(comptime_int(count, "a repeat count")))
            return kind(item for _ in repeats for item in sequence)
    return None


def _equal_in_language(left: object, right: object) -> Number | None:
    """`==` for None, tuples and element types. None if Python is to decide."""
    if left is None or right is None:
        return left is right
    if isinstance(left, tuple) and isinstance(right, tuple):
        return _equal(left, right)
    if (isinstance(left, DType) or isinstance(right, DType)) and not is_run_time((left, right)):
        return identical(left, right)
    return None


def operate(name: str, *operands: object) -> object:
    """Apply a unary or a binary operator."""
    left, right = operands[0], operands[-1]
    if isinstance(left, StructValue) or isinstance(right, StructValue):
        return _on_struct(name, *operands)
    if name == "matmul":
        return language().tensor_ops.matmul(left, right) if is_tensor_op(left, right) else tiles.matmul(left, right)
    if all(map(is_number, operands)):
        return apply(name, *operands)
    # Between arrays and other comptime values, NumPy itself computes.
    if is_tensor_op(*operands) and is_run_time(operands) and left is not None and right is not None:
        return map_elements(partial(apply, name), *operands)
    if name in ("eq", "ne") and (equal := _equal_in_language(left, right)) is not None:
        return equal if name == "eq" else negate(equal)
    if name in ("add", "mul"):
        _limit_length(name, left, right)
        if (sequence := _on_tuples(name, left, right)) is not None:
            return sequence
    if is_run_time(operands):
        common_dtype(*operands)  # This refuses the operand that is not a number.
    values = all_to_python(operands, "an operand")
    return evaluate_operator(PYTHON_OPERATORS[name], *map(totals.unmark, values))


def operate_in_place(name: str, left: object, right: object) -> object:
    """The value that an augmented assignment stores."""
    if isinstance(left, List):
        raise CompileError("a list cannot be changed in place", "make a new one, as in items = items + [item]")
    if method := find_method(left, f"__i{_SPECIAL_METHODS.get(name, name)}__"):
        return call(method, [right])
    if is_run_time(right):
        left = lift_array(left)
    if not (is_program_tensor(left) and (left.sizes or left.mutable)):
        return operate(name, left, right)
    if name == "matmul":
        language().tensor_ops.map_into(left, lambda element: element, [operate(name, left, right)])
    else:
        language().tensor_ops.map_into(left, partial(apply, name), [left, right])
    return left
