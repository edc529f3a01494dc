"""Decides which tiles are stored, by inserting `keep`. The rest fuse into the nest that reads them."""

from collections import defaultdict
from typing import NamedTuple

from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.cpu.passes.nests import expression, follow_with, is_inline, product_in, stored_reads

#: The longest chain of ops in one nest, and the most that follow a product, whose nest repeats them for each register.
_MAX_CHAIN, _MAX_EPILOGUE = 48, 8


class _Demand(NamedTuple):
    """Who computes a tile: a nest (None if that would repeat work), through this last reindexing op, so far down."""

    nest: Op | None
    through: Op | None = None
    depth: int = 0


def _takes_only_stored(op: Op) -> bool:
    return op.name in ("for", "yield", "insert")


def _store_handovers(block: Block, is_loop: bool) -> None:
    """Tiles cross a region's edge in memory. A loop's parameter is copied if it moves to another's place."""
    ops, block.ops = block.ops, []
    for op in ops:
        for region in op.regions:
            _store_handovers(region, op.name == "for")
        for position, arg in enumerate(op.args if _takes_only_stored(op) else ()):
            moves = is_loop and op.name == "yield" and arg in block.params and arg is not block.params[position]
            is_view = arg.op and is_inline(arg.op) and arg.op.name not in (*ELEMENTWISE, "dot")
            if arg.type.is_tile and (moves or is_view):
                block.ops.append(Op("keep", [arg], [arg.type], location=op.location))
                op.args[position] = block.ops[-1].result
        block.ops.append(op)


def _store_shared(block: Block, loop: Op | None, demands: dict[Value, _Demand], loops: dict[Op, Op | None]) -> None:
    """Walks backwards, so that every use of a tile is known at its definition."""
    ops, block.ops = block.ops, []
    for op in reversed(ops):
        for region in op.regions:
            _store_shared(region, op if op.name == "for" else loop, demands, loops)
        demand, loops[op] = _Demand(op), loop
        if is_inline(op):
            demand = demands.get(op.result, demand)
            repeats = demand.nest is None or loops[demand.nest] is not loop
            if op.name == "dot" or (repeats and op.name in ELEMENTWISE) or demand.depth >= _MAX_CHAIN:
                if not (demand.nest and demand.nest.name == "keep" and demand.depth == 1 and not repeats):
                    block.ops.append(keep := follow_with(op, "keep"))
                    demand, loops[keep] = _Demand(keep), loop
            if op.name not in ELEMENTWISE:
                demand = demand._replace(through=op)
        repeating = _takes_only_stored(op) or op.name in ("dot", "broadcast", "relayout", "gather")
        for arg in op.args:
            known = demands.get(arg, demand)
            nest = None if repeating or known[:2] != demand[:2] else demand.nest
            demands[arg] = _Demand(nest, demand.through, max(known.depth, demand.depth + 1))
        block.ops.append(op)
    block.ops.reverse()


def _absorb_products(body: Block) -> None:
    """Finish a short chain on a product's result while that is still in registers."""
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for op in body.walk():
        for value in () if is_inline(op) else stored_reads(op):
            readers[value].append(op)
    for block in list(body.blocks()):
        for keep in [op for op in block.ops if op.name == "keep" and op.args[0].op and op.args[0].op.name == "dot"]:
            reader, *others = readers[keep.result]
            chain = expression(reader)
            computed = [value.op for value in chain if value.op and value.op.name in ELEMENTWISE]
            is_short = len(computed) <= _MAX_EPILOGUE and not product_in(reader)
            if not others and chain[keep.result] and is_short and reader in block.ops:
                block.ops.remove(keep)
                body.replace({keep.result: keep.args[0]})


def fuse(program: Program) -> None:
    for launch in program.launches():
        (body,) = launch.regions
        _store_handovers(body, False)
        _store_shared(body, None, {}, {})
        _absorb_products(body)
