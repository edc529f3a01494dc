"""Atomic updates of any type, from a device's atomics on integers."""

from collections.abc import Callable

from rudac.ir.dtypes import BOOL, UNSIGNED
from rudac.lower.mlir.arithmetic import RULES
from rudac.lower.mlir.code import Register, types_of

#: A device's atomic on one integer element. It takes the kind of update and the operands, and returns the old value.
Primitive = Callable[..., Register]


def atomic(primitive: Primitive, kind: str, *operands: Register) -> Register:
    """Update an element, and return its old value."""
    dtype = operands[0].dtype
    if dtype.is_float and kind not in ("exchange", "cas"):
        return _compare_and_swap_loop(primitive, kind, operands[0])
    integer = UNSIGNED[dtype.bits] if dtype.is_float else dtype
    return primitive(kind, *(operand.bitcast(integer) for operand in operands)).bitcast(dtype)


def _compare_and_swap_loop(primitive: Primitive, kind: str, operand: Register) -> Register:
    code, dtype = operand.code, operand.dtype
    integer = UNSIGNED[dtype.bits]
    # The first guess is 0, since a plain read would race with the other units.
    state = [code.constant(True, BOOL), code.constant(0, integer)]
    with code.while_loop(state):
        _, guess = state
        updated = RULES[kind](guess.bitcast(dtype), operand)
        found = primitive("cas", guess, updated.bitcast(integer))
        state[:] = found.differs(guess), found
    _, old = state
    return old.bitcast(dtype)


def through_pointer(pointer: Register, kind: str, *operands: Register) -> Register:
    """The `Primitive` of any target that LLVM compiles, for the element at a pointer."""
    code = pointer.code
    if kind == "cas":
        expected, value = operands
        types = types_of([pointer, value])
        pair = code.handle(f"llvm.cmpxchg {pointer}, {expected}, {value} monotonic monotonic : {types}")
        return code.value(f"llvm.extractvalue {pair}[0] : !llvm.struct<({value.type}, i1)>", value.dtype)
    (value,) = operands
    if kind in ("min", "max"):
        name = kind if value.dtype.kind == "i" else f"u{kind}"
    else:
        name = "xchg" if kind == "exchange" else kind
    types = types_of([pointer, value])
    return code.value(f"llvm.atomicrmw {name} {pointer}, {value} monotonic : {types}", value.dtype)
