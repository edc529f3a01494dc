"""Finds the products that can stop short of their depth, because both operands hold only zeros from there on.

That is so in the last trip of a loop along the depth, where both are loaded past the ends of their tensors.
"""

from collections import Counter
from typing import NamedTuple

from rudac.ir.accessors import Access, Dot
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Value, constant
from rudac.ir.rewriter import Rewriter

#: These give 0 wherever their operand has 0.
_KEEPING_ZEROS = ("cast", "materialise", "relayout", "transpose")
#: A product takes at most so many steps at a time, so it reads no further than the next multiple.
_STEP = 32
#: The same for a dot instruction on bytes, which has four in each of up to 16 lanes.
_BYTE_STEP = 64
#: Nothing is gained by cutting a depth of at most this.
_MIN_DEPTH = 16


class Axis(NamedTuple):
    tile: Value
    number: int


def _back_to_load(axis: Axis) -> list[Axis]:
    """An operand's axis, and the same in each tile back to a load that fills with 0. Empty if there is none."""
    chain = [axis]
    while op := axis.tile.defined_by(*_KEEPING_ZEROS):
        axis = Axis(op.args[0], op.attrs["order"][axis.number] if op.name == "transpose" else axis.number)
        chain.append(axis)
    load = axis.tile.defined_by("load")
    return chain if load and Access(load).fill.const == 0 else []


def _bounds(axis: Axis) -> tuple[Value, Value]:
    """Where a loaded tile starts along an axis, and where its tensor ends."""
    assert axis.tile.op
    load = Access(axis.tile.op)
    return load.indices[axis.number], load.view.sizes[axis.number]


def _depth_limit(builder: Builder, loaded: list[Axis], depth: int) -> Value:
    limit = constant(0)
    for start, end in map(_bounds, loaded):
        limit = builder.apply("max", limit, builder.apply("sub", end, start))
    return builder.apply("min", limit, constant(depth))


class DepthLimits:
    """Computes each limit in the kernel, in front of the first op that can use it."""

    def __init__(self, body: Block) -> None:
        #: How far each `dot` has to go.
        self.of_products: dict[Op, Value] = {}
        #: How far the tiles that lead to nothing but such a product are read. It may be past their ends.
        self.of_axes: dict[Axis, Value] = {}
        self._uses = Counter(arg for op in body.walk() for arg in op.args)
        for block in list(body.blocks()):
            for op in [op for op in block.ops if op.name == "dot"]:
                self._limit(Dot(op), block)

    def _limit(self, dot: Dot, block: Block) -> None:
        chains = [_back_to_load(Axis(dot.left, 1)), _back_to_load(Axis(dot.right, 0))]
        if not all(chains):
            return
        loaded, depth = [chain[-1] for chain in chains], dot.left.shape[1]
        bounds = [value for axis in loaded for value in _bounds(axis)]
        if depth <= _MIN_DEPTH or all(value.const is not None for value in bounds):
            return
        places = {op: place for place, op in enumerate(block.ops)}
        ready = max(places[value.op] + 1 if value.op in places else 0 for value in bounds)
        builder = Rewriter(block, before=block.ops[ready])
        limit = self.of_products[dot.op] = _depth_limit(builder, loaded, depth)
        step = _BYTE_STEP if dot.left.dtype.bits == 8 else _STEP
        rounded = builder.apply("and", builder.apply("add", limit, constant(step - 1)), constant(-step))
        for chain in chains:
            for axis in chain:
                if self._uses[axis.tile] > 1 or axis.tile.op not in places or places[axis.tile.op] < ready:
                    break
                self.of_axes[axis] = rounded
