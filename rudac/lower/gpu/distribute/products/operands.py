"""What stands for a product's operand in shared memory: the operand, or narrower tiles that it is computed from."""

import math
from typing import NamedTuple

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import BOOL
from rudac.ir.ops import DIVISIONS, ELEMENTWISE, TRANSCENDENTALS
from rudac.lower.dispatch import WORD_BYTES

#: Each unit that reads an element repeats the arithmetic on it, so there may be only so much of that.
_MAX_OPS = 10
_CHEAP = ELEMENTWISE.keys() - TRANSCENDENTALS - DIVISIONS - {"div", "sqrt"}
_FREE = {"broadcast", "reshape", "transpose", "slice", "iota"}


class Untransposed(NamedTuple):
    tile: Value
    is_swapped: bool


def untransposed(tile: Value) -> Untransposed:
    """The tile under any transposes, and whether they swap its axes."""
    is_swapped = False
    while (transpose := tile.defined_by("transpose")) and len(tile.shape) == 2:
        tile = transpose.args[0]
        is_swapped = not is_swapped
    return Untransposed(tile, is_swapped)


def _staged_bytes(tile: Value) -> int:
    return math.prod(tile.shape) * (WORD_BYTES if tile.dtype is BOOL else tile.dtype.itemsize)


def narrow_sources(operand: Value) -> list[Value]:
    """The nearest tiles that give the operand in a few cheap ops, and take less room. Or else the operand itself."""
    whole = untransposed(operand).tile
    sources: dict[Value, None] = {}
    computed: set[Op] = set()
    pending = [whole]
    while pending:
        tile = pending.pop()
        op = tile.op
        if op and op.name in _FREE:
            pending += [arg for arg in op.args if arg.type.is_tile]
        elif 2 * _staged_bytes(tile) <= _staged_bytes(whole):
            sources[tile] = None
        elif op is None or op.name not in _CHEAP or len(computed | {op}) > _MAX_OPS:
            return [whole]
        elif op not in computed:
            computed.add(op)
            pending += [arg for arg in op.args if arg.type.is_tile]
    return list(sources) if 0 < sum(map(_staged_bytes, sources)) < _staged_bytes(whole) else [whole]
