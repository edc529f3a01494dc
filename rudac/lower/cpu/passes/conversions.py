"""Operands of products that are converted or dequantised as they are read, so that they are never stored wide."""

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import I8, I16, I32, U8
from rudac.ir.ops import REINDEXING
from rudac.lower.cpu.passes.nests import is_fused

#: The ops of a conversion take an instruction or two each, and there are at most so many.
_CHEAP = frozenset({"cast", "bitcast", "add", "sub", "mul", "fma", "neg", "and", "or", "xor", "shl", "shr", "select"})
_MAX_OPS = 10
#: Inner products read an operand again for every two rows of the other, or more.
_MAX_INNER_ROWS = 4


def is_conversion(tile: Value) -> bool:
    """Whether a few cheap ops make the tile from a load of a narrower type, and from what is broadcast or stored."""
    is_narrow, count = False, 0
    pending = [tile]
    while pending and count <= _MAX_OPS:
        value = pending.pop()
        op = value.op
        if op is None or op.name == "broadcast" or not is_fused(op):
            is_narrow |= value.defined_by("load", "gather") is not None and value.dtype.bits < tile.dtype.bits
        elif op.name in _CHEAP or op.name in REINDEXING:
            count += op.name in _CHEAP
            pending += op.args
        else:
            return False
    return is_narrow and count <= _MAX_OPS


def _is_short_integer(operand: Value) -> bool:
    """Whether the operand is an integer that is only widened from 8 or 16 bits, which takes one instruction."""
    while transpose := operand.defined_by("transpose"):
        (operand,) = transpose.args
    cast = operand.defined_by("cast")
    return cast is not None and operand.dtype in (I16, I32) and cast.args[0].dtype in (I8, U8, I16)


def converts_as_it_reads(op: Op, position: int) -> bool:
    """Whether an op should compute an operand in its own nest, because that is a conversion that it reads about once.

    A product reads the operand that gives vectors once if it has few rows, and otherwise packs it into a panel.
    """
    if op.name == "relayout":
        return is_conversion(op.args[0])
    if op.name != "dot":
        return False
    lanes = op.result.type.lanes or 0
    if op.attrs.get("inner_product"):
        if _is_short_integer(op.args[position]):
            return True
        if op.result.shape[1 - lanes] > _MAX_INNER_ROWS:
            return False
    return position == lanes and is_conversion(op.args[position])
