"""Loop nests. A tile is either stored, or computed a vector at a time inside each nest that reads it."""

from rudac.ir.core import Op, Value
from rudac.ir.ops import ELEMENTWISE, REINDEXING

_INLINE = frozenset({*ELEMENTWISE, *REINDEXING, "iota", "dot"})


def is_inline(op: Op | None) -> bool:
    """Whether the op has no nest of its own."""
    return op is not None and op.name in _INLINE and op.result.type.is_tile


def expression(op: Op) -> dict[Value, bool]:
    """Every tile that an op's nest computes or reads, and whether it does so only at the position being written."""
    found: dict[Value, bool] = {}
    pending = [(arg, op.name == "keep") for arg in op.args]
    while pending:
        value, aligned = pending.pop()
        if value.type.is_tile and (value not in found or found[value] > aligned):
            found[value] = aligned
            if value.op and is_inline(value.op):
                pending += [(arg, aligned and value.op.name in ELEMENTWISE) for arg in value.op.args]
    return found


def stored_reads(op: Op) -> dict[Value, bool]:
    return {value: aligned for value, aligned in expression(op).items() if not is_inline(value.op)}


def product_in(op: Op) -> Op | None:
    """The `dot` that an op's nest computes, if there is one."""
    return next((value.op for value in expression(op) if value.op and value.op.name == "dot"), None)


def follow_with(op: Op, name: str) -> Op:
    """A new op that takes `op`'s result, and takes over all of its users."""
    follower = Op(name, [Value(op.result.type, op)], [], location=op.location)
    follower.results, op.results = op.results, list(follower.args)
    follower.result.op = follower
    return follower
