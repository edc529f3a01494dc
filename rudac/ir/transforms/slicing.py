"""Backward slices: the ops that it takes to compute scalars and views again in another place."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rudac.ir.core import Op, Value
from rudac.ir.ops import ELEMENTWISE

#: These give the same result wherever in a kernel they stand.
_MOVABLE = frozenset({*ELEMENTWISE, "view", "cube_pos"})


class Slice(NamedTuple):
    """`ops` are in an order that they can run in. `inputs` are the values, other than constants, that they need."""

    ops: list[Op]
    inputs: set[Value]


def backward_slice(values: Sequence[Value], stop_at: Callable[[Op], bool] = lambda op: False) -> Slice:
    """The arithmetic and views that lead to the values. The result of any other op, or of a `stop_at`, is an input."""
    ops: dict[Op, None] = {}
    inputs: set[Value] = set()
    # A depth-first search with its own stack, since a chain of ops may be longer than Python's recursion allows.
    pending = [(value, False) for value in reversed(values)]
    while pending:
        value, has_operands = pending.pop()
        op = value.op
        if op is None or op.name not in _MOVABLE or stop_at(op):
            if value.const is None:
                inputs.add(value)
        elif has_operands:
            ops[op] = None
        elif op not in ops:
            pending.append((value, True))
            pending += [(arg, False) for arg in reversed(op.args)]
    return Slice(list(ops), inputs)
