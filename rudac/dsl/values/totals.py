"""Running totals. A variable that starts as a literal, and is updated from itself, gets at least 32 bits.

So in `total = 0` and then `total += x[i]`, a sum of 8-bit or 16-bit elements does not overflow. While the update is
traced, the literal is *marked*, and arithmetic on a marked literal widens its other operands.
"""

from typing import overload

from rudac.dsl.values.conversion import convert
from rudac.dsl.values.kinds import Number, rebuild_if_changed
from rudac.ir.core import Value
from rudac.ir.dtypes import WEAK, WEAK32

#: The operations that add to a total. Bitwise ones, minima and maxima cannot outgrow their operands.
OPERATIONS = ("add", "sub", "mul", "div", "fma")


class _MarkedInt(int):
    pass


class _MarkedFloat(float):
    pass


def is_marked(value: object) -> bool:
    return type(value) in (_MarkedInt, _MarkedFloat)


def can_mark(value: object) -> bool:
    """Whether marking could change the value. Most cannot, which saves looking at the code around them."""
    if isinstance(value, Value):
        return value.dtype is WEAK
    return type(value) in (int, float) or isinstance(value, tuple)


@overload
def mark(value: Number) -> Number: ...
@overload
def mark(value: object) -> object: ...
def mark(value: object) -> object:
    if isinstance(value, tuple):
        return rebuild_if_changed(value, [mark(item) for item in value])
    if isinstance(value, Value) and value.dtype is WEAK:
        return convert(value, WEAK32)
    if type(value) is int:
        return _MarkedInt(value)
    return _MarkedFloat(value) if type(value) is float else value


def unmark(value: object) -> object:
    if isinstance(value, tuple):
        return rebuild_if_changed(value, [unmark(item) for item in value])
    if isinstance(value, _MarkedInt):
        return int(value)
    return float(value) if isinstance(value, _MarkedFloat) else value
