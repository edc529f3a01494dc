"""In a loop, has the product that runs before each load bring that tile into the cache while it multiplies."""

from collections.abc import Iterator

from rudac.ir.accessors import Access, Loop
from rudac.ir.core import INDEX, Block, Op, Program, Value
from rudac.ir.rewriter import Rewriter
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.cpu.passes.nests import product_in


def prefetch_loads(program: Program) -> None:
    for loop in [Loop(op) for op in program.body.walk() if op.name == "for"]:
        _prefetch_in(loop)


def _once_a_trip(block: Block) -> Iterator[tuple[Op, Block]]:
    """The ops of a loop's body and of the branches in it, each with its block."""
    for op in block.ops:
        yield op, block
        if op.name == "if":
            for arm in op.regions:
                yield from _once_a_trip(arm)


def _prefetch_in(loop: Loop) -> None:
    blocks = dict(_once_a_trip(loop.body))
    products = [op for op in blocks if op.name == "materialise" and product_in(op)]
    if not products:
        return
    # Before a trip's first product comes the last product of the trip before.
    product, is_in_previous_trip = products[-1], True
    for op in blocks:
        if op in products:
            product, is_in_previous_trip = op, False
        elif op.name == "load" and not _is_streamed(Access(op), loop, product):
            _insert_prefetch(Rewriter(blocks[product], before=product), Access(op), loop, is_in_previous_trip)


def _is_streamed(load: Access, loop: Loop, product: Op) -> bool:
    """Whether inner products read the tile, and each trip goes on along its rows. Hardware prefetches that better."""
    dot = product_in(product)
    moving = [axis for axis, index in enumerate(load.indices) if loop.index in backward_slice([index]).inputs]
    return dot is not None and bool(dot.attrs.get("inner_product")) and moving == [load.view.unit_axis]


def _insert_prefetch(rewriter: Rewriter, load: Access, loop: Loop, for_next_trip: bool) -> None:
    """Does nothing, unless the load's place follows from the loop's index and from what is known outside the loop."""
    operands = [load.view_value, *load.indices]
    address = backward_slice(operands)
    loop_values = loop.body.definitions()
    if address.inputs & loop_values != {loop.index} or load.view.unit_axis is None:
        return
    copies: dict[Value, Value] = {}
    if for_next_trip:
        copies[loop.index] = rewriter.value("add", [loop.index, loop.step], INDEX)
    for op in address.ops:
        if op.result in loop_values:
            rewriter.clone(op, copies)
    rewriter.emit("prefetch", [copies.get(value, value) for value in operands], shape=load.tile.shape)
