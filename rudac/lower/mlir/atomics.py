"""Atomic updates of any type, from a device's atomics on integers."""

from collections.abc import Callable

from rudac.ir.dtypes import BOOL, UNSIGNED
from rudac.lower.mlir.arithmetic import RULES
from rudac.lower.mlir.code import Register, types_of

#: A device's atomic on one integer element. It takes the kind of update and the operands, and returns the old value.
Primitive = Callable[..., Register]


def atomic(
    primitive: Primitive, kind: str, *operands: Register, peek: Callable[[], Register] | None = None
) -> Register:
    """Update an element, and return its old value. `peek` reads its bits, if the device can do so without a race."""
    dtype = operands[0].dtype
    if dtype.is_float and kind not in ("exchange", "cas"):
        guess = peek() if peek else operands[0].code.constant(0, UNSIGNED[dtype.bits])
        return _compare_and_swap_loop(primitive, kind, operands[0], guess)
    integer = UNSIGNED[dtype.bits] if dtype.is_float else dtype
    return primitive(kind, *(operand.bitcast(integer) for operand in operands)).bitcast(dtype)


def _compare_and_swap_loop(primitive: Primitive, kind: str, operand: Register, first_guess: Register) -> Register:
    code, dtype = operand.code, operand.dtype
    integer = UNSIGNED[dtype.bits]
    state = [code.constant(True, BOOL), first_guess]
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
        name = {"exchange": "xchg", "and": "_and", "or": "_or", "xor": "_xor"}.get(kind, kind)
    types = types_of([pointer, value])
    return code.value(f"llvm.atomicrmw {name} {pointer}, {value} monotonic : {types}", value.dtype)
