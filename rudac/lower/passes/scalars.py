"""Computing scalars and views again in another place."""

from collections.abc import Callable

from rudac.ir.core import Op, Value
from rudac.ir.ops import ELEMENTWISE


def derivation(values: list[Value], stays: Callable[[Op], bool] = lambda op: False) -> tuple[list[Op], set[Value]]:
    """The arithmetic and views that lead to the values, in an order that they can run in, and what they start from."""
    ops: dict[Op, None] = {}
    sources: set[Value] = set()
    pending = [(value, False) for value in reversed(values)]
    while pending:
        value, is_ready = pending.pop()
        op = value.op
        if op is None or stays(op) or not (op.name in ELEMENTWISE or op.name in ("view", "cube_pos")):
            sources |= {value} if value.const is None else set()
        elif is_ready:
            ops[op] = None
        elif op not in ops:
            pending += [(value, True), *((arg, False) for arg in reversed(op.args))]
    return list(ops), sources
