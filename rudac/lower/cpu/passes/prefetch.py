"""In a loop, has the product that runs before each load bring that tile into the cache while it multiplies.

The hardware cannot guess where a gather goes next, so its rows are found and prefetched a whole trip ahead.
A loop with `rd.prefetch` in it gets only what it asks for.
"""

from collections.abc import Iterator

from rudac.ir.accessors import Access, Loop, launches
from rudac.ir.core import INDEX, Block, Op, Program, Value
from rudac.ir.effects import written_buffers
from rudac.ir.ops import ELEMENTWISE, REINDEXING
from rudac.ir.rewriter import Rewriter
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.cpu.passes.borrow import gathers_rows
from rudac.lower.cpu.passes.nests import is_fused, materialised_product, product_in
from rudac.lower.passes.dead_code import remove_dead_code

#: The ops that may find a gather's rows ahead of time, as long as they read no tensor that the kernel writes.
_INDEXING = frozenset({*ELEMENTWISE, *REINDEXING, "view", "cube_pos", "iota", "materialise", "load", "gather"})


def prefetch_loads(program: Program) -> None:
    has_dead_code = False
    for launch in launches(program):
        blocks = list(launch.body.blocks())
        loops = [(Loop(op), block) for block in blocks for op in block.ops if op.name == "for" and not _has_request(op)]
        for block in blocks:
            _place_requests(block)
        for loop, _ in loops:
            _prefetch_in(loop)
        written = written_buffers(launch)
        for loop, parent in loops:
            has_dead_code |= _prefetch_gathers(loop, parent, written)
    if has_dead_code:
        remove_dead_code(program)


def _has_request(loop: Op) -> bool:
    return any(op.name == "prefetch_rows" for op in loop.walk())


def _place_requests(block: Block) -> None:
    """Each `rd.prefetch` moves to its block's next product, if there is one. Rows that have gaps are not fetched."""
    waiting: list[Op] = []
    last_product = next(filter(materialised_product, reversed(block.ops)), None)
    rewriter = Rewriter(block)
    for op in rewriter:
        if op.name == "prefetch_rows":
            if Access(op).view.unit_axis != 1:
                rewriter.erase()
            elif last_product is None:
                op.attrs["at_once"] = True
            else:
                waiting.append(op)
                rewriter.erase()
        elif waiting and materialised_product(op):
            for request in waiting:
                rewriter.insert(request)
            waiting.clear()
        if op is last_product:
            last_product = None


def _once_a_trip(block: Block) -> Iterator[tuple[Op, Block]]:
    """The ops of a loop's body and of the branches in it, each with its block."""
    for op in block.ops:
        yield op, block
        if op.name == "if":
            for arm in op.regions:
                yield from _once_a_trip(arm)


def _prefetch_in(loop: Loop) -> None:
    blocks = dict(_once_a_trip(loop.body))
    products = list(filter(materialised_product, blocks))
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


def _indexing_of(gather: Access, loop: Loop, written: set[Value]) -> set[Op]:
    """The loop's ops that find a gather's view and rows. There are none unless the rows follow from its index."""
    (rows,) = gather.indices
    needed = {gather.view_value, rows}
    ops = set()
    for op in reversed(list(loop.body.walk())):
        if not needed.isdisjoint(op.results):
            if op.name not in _INDEXING or (op.name in ("load", "gather") and Access(op).buffer in written):
                return set()
            ops.add(op)
            needed.update(op.args)
    # A fused tile has no memory for the loop to carry.
    is_known = needed.intersection(loop.body.params) == {loop.index} and rows.op in ops and not is_fused(rows.op)
    return ops if is_known else set()


def _prefetch_gathers(loop: Loop, parent: Block, written: set[Value]) -> bool:
    """Each trip finds the next one's rows, and the loop carries them there. Returns whether any gather was changed."""
    blocks = dict(_once_a_trip(loop.body))
    products = list(filter(materialised_product, blocks))
    indexing = {op: _indexing_of(Access(op), loop, written) for op in blocks if products and gathers_rows(op)}
    gathers = [op for op in indexing if indexing[op]]
    if not gathers:
        return False
    ops = [op for op in blocks if any(op in own for own in indexing.values())]
    before_loop, trip_start = Rewriter(parent, before=loop.op), Rewriter(loop.body)
    first = {loop.index: loop.start}
    following = {loop.index: trip_start.value("add", [loop.index, loop.step], INDEX)}
    for op in ops:
        before_loop.clone(op, first)
        trip_start.clone(op, following)

    upcoming = {gather: [following.get(value, value) for value in gather.args[:2]] for gather in gathers}
    for gather, operands in upcoming.items():
        trip_start.emit("prefetch_rows", operands, shape=gather.result.shape, translate=True)
    order = list(blocks)
    for gather, operands in upcoming.items():
        product = next((op for op in order[order.index(gather) :] if op in products), products[-1])
        Rewriter(blocks[product], before=product).emit("prefetch_rows", operands, shape=gather.result.shape)
        rows = gather.args[1]
        gather.args[1] = _carry(loop, first[rows], following[rows])
    return True


def _carry(loop: Loop, initial: Value, update: Value) -> Value:
    """Make the loop carry one more value, and return its parameter."""
    param = Value(initial.type)
    loop.op.args.append(initial)
    loop.body.params.append(param)
    loop.body.yields.append(update)
    loop.op.results.append(Value(initial.type, loop.op))
    return param
