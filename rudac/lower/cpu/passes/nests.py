"""Loop nests. A tile is materialised in memory, or fused: computed a vector at a time in each nest that reads it.

A nest is named by its root, the op whose result it stores.
"""

from rudac.ir.accessors import Dot
from rudac.ir.core import Op, Value
from rudac.ir.ops import ELEMENTWISE, REINDEXING
from rudac.ir.rewriter import Rewriter

_FUSIBLE = frozenset({*ELEMENTWISE, *REINDEXING, "iota", "dot"})
#: A product of at most this depth is *shallow*: moving its operands and its result costs about as much as multiplying.
_SHALLOW_DEPTH = 8


def is_fused(op: Op | None) -> bool:
    """Whether the op has no nest of its own. Only a `materialise` of its result puts that in memory."""
    return op is not None and op.name in _FUSIBLE and op.result.type.is_tile


def needs_operands_in_memory(op: Op) -> bool:
    return op.name in ("for", "yield", "insert", "prefetch_rows")


def _trace(tiles: list[Value], is_pointwise: bool) -> dict[Value, bool]:
    found: dict[Value, bool] = {}
    pending = [(tile, is_pointwise) for tile in tiles]
    while pending:
        value, is_pointwise = pending.pop()
        is_news = value not in found or (found[value] and not is_pointwise)
        if value.type.is_tile and is_news:
            found[value] = is_pointwise
            if value.op and is_fused(value.op):
                pending += [(arg, is_pointwise and value.op.name in ELEMENTWISE) for arg in value.op.args]
    return found


def tiles_in(nest: Op) -> dict[Value, bool]:
    """Every tile that a nest computes or reads, and whether it does so pointwise: only where it is writing."""
    return _trace(nest.args, is_pointwise=nest.name == "materialise")


def inputs_of(nest: Op) -> dict[Value, bool]:
    """Like `tiles_in`, for only those that the nest reads from memory."""
    return {tile: is_pointwise for tile, is_pointwise in tiles_in(nest).items() if not is_fused(tile.op)}


def sources_of(tile: Value) -> list[Value]:
    """The materialised tiles that a tile is computed from, or the tile itself if it is one."""
    return [value for value in _trace([tile], is_pointwise=True) if not is_fused(value.op)]


def count_elementwise(nest: Op) -> int:
    return sum(1 for tile in tiles_in(nest) if tile.op and tile.op.name in ELEMENTWISE)


def product_in(nest: Op) -> Op | None:
    """The `dot` that a nest computes, if there is one."""
    return next((tile.op for tile in tiles_in(nest) if tile.defined_by("dot")), None)


def materialised_product(op: Op | None) -> Op | None:
    """Like `product_in`, for any op. Only a `materialise` multiplies."""
    return product_in(op) if op and op.name == "materialise" else None


def is_shallow(dot: Op) -> bool:
    return Dot(dot).left.shape[1] <= _SHALLOW_DEPTH


def is_shallow_product(op: Op | None) -> bool:
    dot = materialised_product(op)
    return dot is not None and is_shallow(dot)


def interpose(rewriter: Rewriter, name: str) -> Op:
    """Put a new op between the rewriter's op and all the users of its result.

    The new op takes over the result, so no user has to change.
    """
    op = rewriter.op
    old_result, new_result = op.result, Value(op.result.type, op)
    follower = Op(name, [new_result], [], location=op.location)
    op.results = [new_result]
    follower.results = [old_result]
    old_result.op = follower
    return rewriter.insert_after(follower)
