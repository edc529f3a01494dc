"""NumPy arrays that a program uses as tensors. Their elements become part of the module.

Whatever gave the trace an array is guarded, so a change to its elements compiles the program again.
"""

from dataclasses import replace
from typing import TypeGuard

import numpy as np

from rudac.dsl.state.trace import builder, current, in_program
from rudac.dsl.values.tensors import dense
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.arithmetic import Array
from rudac.ir.core import Op, buffer_type, constant
from rudac.ir.dtypes import BOOL

#: Nothing writes a constant, so they need not be told from each other. Other buffers are numbered from 1.
_ORIGIN = constant(0)


def is_constant_array(value: object) -> TypeGuard[Array]:
    """Other subclasses, such as masked arrays, mean more than their elements."""
    return type(value) in (np.ndarray, np.memmap) and in_program()


def lift_array(value: object) -> object:
    """In a program, a NumPy array as a read-only tensor. Anything else is returned as it is."""
    if not is_constant_array(value):
        return value
    dtype = dtypes.from_numpy(value.dtype)
    if dtype is None:
        raise CompileError(f"a tensor cannot hold {value.dtype}", "convert the array with .astype")
    elements = value != 0 if dtype is BOOL else value.astype(dtype.numpy, copy=False)
    # A device has no buffers of no bytes.
    data = (elements.tobytes() or bytes(dtype.itemsize)).hex()
    constants = current().constants
    if (dtype, data) not in constants:
        constants[dtype, data] = Op("constant", [], [buffer_type(dtype)], {"data": data}, location=builder().location)
    name = f"the NumPy array of shape {value.shape}"
    tensor = dense(name, constants[dtype, data].result, tuple(map(constant, value.shape)))
    return replace(tensor, mutable=False, is_input=True, origin=_ORIGIN)
