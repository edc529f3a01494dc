"""Atomics that a device lacks, from its compare-and-swap."""

from collections.abc import Callable

from rudac.ir.dtypes import BOOL, UNSIGNED
from rudac.lower.mlir.arithmetic import RULES
from rudac.lower.mlir.code import Register

#: Takes a kind, and integer operands. Changes one element, and returns what it held.
Primitive = Callable[..., Register]


def atomic(primitive: Primitive, kind: str, *operands: Register) -> Register:
    dtype, code = operands[0].dtype, operands[0].code
    bits = UNSIGNED[dtype.bits] if dtype.is_float else dtype
    if not dtype.is_float or kind in ("exchange", "cas"):
        return primitive(kind, *(operand.bitcast(bits) for operand in operands)).bitcast(dtype)
    # The first guess is 0, since a plain read would race with the other units.
    state = [code.constant(True, BOOL), code.constant(0, bits)]
    with code.while_loop(state):
        guess = state[1]
        found = primitive("cas", guess, RULES[kind](guess.bitcast(dtype), operands[0]).bitcast(bits))
        state[:] = found.differs(guess), found
    return state[1].bitcast(dtype)


def through_pointer(pointer: Register, kind: str, *operands: Register) -> Register:
    """The primitive of any target that LLVM compiles."""
    code, value = pointer.code, operands[-1]
    types = f"{pointer.type}, {value.type}"
    if kind == "cas":
        pair = code.handle(f"llvm.cmpxchg {pointer}, {operands[0]}, {value} monotonic monotonic : {types}")
        return code.value(f"llvm.extractvalue {pair}[0] : !llvm.struct<({value.type}, i1)>", value.dtype)
    name = {"exchange": "xchg", "add": "add"}.get(kind, kind if value.dtype.min else f"u{kind}")
    return code.value(f"llvm.atomicrmw {name} {pointer}, {value} monotonic : {types}", value.dtype)
