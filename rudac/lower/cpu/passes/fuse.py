"""Decides which tiles are materialised, by inserting `materialise`. The rest fuse into the nest that reads them."""

from collections import defaultdict
from typing import NamedTuple

from rudac.ir.accessors import Access, launches
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.ops import ELEMENTWISE
from rudac.ir.rewriter import Rewriter, rewrite
from rudac.lower.cpu.passes.conversions import converts_as_it_reads
from rudac.lower.cpu.passes.nests import (
    count_elementwise,
    inputs_of,
    interpose,
    is_fused,
    is_shallow_product,
    needs_operands_in_memory,
    product_in,
    sources_of,
    tiles_in,
)

#: The longest chain of ops in one nest.
_MAX_CHAIN = 48
#: The most ops that follow a product in its nest, which repeats them for each register of a block.
_MAX_EPILOGUE = 8
#: These read an element of an operand more than once, or out of order.
_REREADING = frozenset({"dot", "broadcast", "relayout", "gather", "take"})


def fuse(program: Program) -> None:
    for launch in launches(program):
        _materialise_carried(launch.body)
        _SharedTiles().materialise(launch.body, loop=None)
        _split_shallow_stores(launch.body)
        _fuse_epilogues(launch.body)


def _materialise_carried(body: Block) -> None:
    """Tiles cross a region's edge in memory. `_SharedTiles` sees to those that are computed, and this to the rest."""
    for op, rewriter in rewrite(body):
        if not needs_operands_in_memory(op):
            continue
        for position, arg in enumerate(op.args):
            is_index_map = arg.op is not None and is_fused(arg.op) and arg.op.name not in (*ELEMENTWISE, "dot")
            # A loop's parameter that moves to another's place could be overwritten before it has been read.
            params = rewriter.block.params
            changes_place = op.name == "yield" and arg in params and arg is not params[position]
            if arg.type.is_tile and (is_index_map or changes_place):
                op.args[position] = rewriter.value("materialise", [arg], arg.type)


class _Consumer(NamedTuple):
    """Where a tile would be computed if it were fused."""

    #: None if it would be computed more than once.
    nest: Op | None
    #: The nearest op between the tile and the nest's root that is not element-wise.
    through: Op | None = None
    #: The length of the longest chain of ops from the tile to the root.
    depth: int = 0


class _SharedTiles:
    """Materialises each tile whose work would be repeated: by two nests, by a loop, or by a broadcast."""

    def __init__(self) -> None:
        self._consumers: dict[Value, _Consumer] = {}
        self._innermost_loop: dict[Op, Op | None] = {}

    def materialise(self, block: Block, loop: Op | None) -> None:
        """Walks backwards, so that every use of a tile is known at its definition."""
        rewriter = Rewriter(block)
        for op in reversed(rewriter):
            for region in op.regions:
                self.materialise(region, op if op.name == "for" else loop)
            self._innermost_loop[op] = loop
            consumer = _Consumer(op)
            if is_fused(op):
                consumer = self._consumers.get(op.result, consumer)
                if self._needs_own_nest(op, consumer):
                    root = interpose(rewriter, "materialise")
                    self._innermost_loop[root] = loop
                    consumer = _Consumer(root)
                if op.name not in ELEMENTWISE:
                    consumer = consumer._replace(through=op)
            self._record_uses(op, consumer)

    def _needs_own_nest(self, op: Op, consumer: _Consumer) -> bool:
        nest = consumer.nest
        if nest is None or self._innermost_loop[nest] is not self._innermost_loop[op]:
            # It would be repeated. That costs nothing for an op that only renumbers elements.
            if op.name in ELEMENTWISE:
                return True
        elif nest.name == "materialise" and consumer.depth == 1:
            return False  # It has one already.
        return op.name == "dot" or consumer.depth >= _MAX_CHAIN

    def _record_uses(self, op: Op, consumer: _Consumer) -> None:
        """`consumer` is where the op itself is computed."""
        for position, arg in enumerate(op.args):
            rereads = op.name in _REREADING and not converts_as_it_reads(op, position)
            rereads |= op.name == "scatter" and arg.shape != Access(op).tile.shape
            cannot_fuse = rereads or needs_operands_in_memory(op)
            earlier = self._consumers.get(arg, consumer)
            is_shared = earlier.nest is not consumer.nest or earlier.through is not consumer.through
            nest = None if cannot_fuse or is_shared else consumer.nest
            self._consumers[arg] = _Consumer(nest, consumer.through, max(earlier.depth, consumer.depth + 1))


def _split_shallow_stores(body: Block) -> None:
    """What is stored from a shallow product gets a nest of its own, which the product joins and `borrow` redirects."""
    for op, rewriter in rewrite(body):
        if op.name == "store" and is_fused((tile := Access(op).tile).op):
            if any(is_shallow_product(source.op) for source in sources_of(tile)):
                op.args[op.args.index(tile)] = rewriter.value("materialise", [tile], tile.type)


def _fuse_epilogues(body: Block) -> None:
    """Finish a short chain on a product's result while that is still in registers."""
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in body.walk():
        if not is_fused(op):
            for tile in inputs_of(op):
                readers[tile].append(op)
    for op, rewriter in rewrite(body):
        if op.name != "materialise" or not op.args[0].defined_by("dot"):
            continue
        reader, *other_readers = readers[op.result]
        is_pointwise = tiles_in(reader)[op.result]
        is_short = count_elementwise(reader) <= _MAX_EPILOGUE and product_in(reader) is None
        if is_pointwise and is_short and not other_readers and reader in rewriter.block.ops:
            rewriter.erase()
            body.replace({op.result: op.args[0]})
