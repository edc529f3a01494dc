"""Sends an operation on numbers to `TensorOps` when a program applies it to whole tensors."""

from functools import partial
from typing import TypeGuard

from rudac.dsl.state.trace import in_program
from rudac.dsl.tracer.language import Rule, language
from rudac.dsl.values import conversion
from rudac.dsl.values.constants import is_constant_array
from rudac.dsl.values.kinds import TensorView
from rudac.ir.dtypes import DType


def is_program_tensor(value: object) -> TypeGuard[TensorView]:
    return isinstance(value, TensorView) and in_program()


def is_tensor_op(*operands: object) -> bool:
    return any(is_program_tensor(operand) or is_constant_array(operand) for operand in operands)


def map_elements(rule: Rule, *operands: object) -> object:
    """Apply a rule for numbers: to each element, if there are whole tensors among the operands."""
    if is_tensor_op(*operands):
        return language().tensor_ops.map_elements(rule, operands)
    return rule(*operands)


def cast(value: object, dtype: DType) -> object:
    return map_elements(partial(conversion.cast, dtype=dtype), value)
