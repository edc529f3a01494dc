"""Passes that decide when and how a loaded tile leaves its tensor."""

from collections.abc import Iterator

from rudac.ir.core import INDEX, Block, Op, Program, Value
from rudac.ir.ops import ELEMENTWISE, view_of, written_buffers
from rudac.lower.cpu.passes.nests import expression, is_inline, product_in, stored_reads
from rudac.lower.passes.scalars import derivation
from rudac.targets.cpus import Target

#: A panel pays for itself if more blocks of a product than this read it.
_PANEL_BLOCKS = 3


def _is_steady_load(op: Op, written: set[Value]) -> bool:
    """Whether the op loads from memory that the kernel does not change."""
    return op.name == "load" and view_of(op.args[0]).buffer not in written


def delay_loads(program: Program) -> None:
    """Load each tile just before its first use, so that it takes up the cache for as short a time as it can."""
    for launch in program.launches():
        written = written_buffers(launch)
        for block in list(launch.regions[0].blocks()):
            ops, block.ops, waiting = block.ops, [], dict[Value, Op]()
            for op in ops:
                if _is_steady_load(op, written):
                    waiting[op.result] = op
                    continue
                used = [*op.args, *(value for region in op.regions for value in region.captures())]
                block.ops += [*(waiting.pop(value) for value in used if value in waiting), op]


def _leaves(tile: Value) -> list[Value]:
    return list(stored_reads(Op("keep", [tile], [])))


def is_borrowed(tile: Value) -> bool:
    return any(leaf.op and leaf.op.attrs.get("borrow") for leaf in _leaves(tile))


def _place(access: Op, count: int) -> list[object]:
    assert access.args[0].op
    return [value.key for value in (*access.args[0].op.args, *access.args[1 : 1 + count])]


def _overwrites_in_step(store: Op, load: Op) -> bool:
    """Whether the store reads each element of the load's tile only to write that same element."""
    tile, rank = load.result, len(load.result.shape)
    if store.name != "store" or store.args[-2].shape != tile.shape or _place(store, rank) != _place(load, rank):
        return False
    moved = (
        value for value in expression(store) if value.op and is_inline(value.op) and value.op.name not in ELEMENTWISE
    )
    return not any(tile in _leaves(value) for value in moved)


def _is_used_before_it_changes(load: Op, block: Block) -> bool:
    """Whether a load from memory that the kernel writes has served by the next write, as in an update in place."""
    buffer, changed = view_of(load.args[0]).buffer, False
    for op in block.ops[block.ops.index(load) + 1 :]:
        nested = [op, *(inner for region in op.regions for inner in region.walk())]
        reads = any(load.result in stored_reads(inner) for inner in nested if not is_inline(inner))
        writes = any(inner.name in ("store", "write") and view_of(inner.args[0]).buffer is buffer for inner in nested)
        if reads and (changed or (writes and not _overwrites_in_step(op, load))):
            return False
        changed |= writes
    return True


def borrow_loads(program: Program, target: Target) -> None:
    """Mark the loads whose tile is read where it lies, without a copy, when it is clear of the tensor's edges.

    A product reads its operands many times, and a tensor's rows often fall in one set of the cache. So the operand that
    gives vectors goes through a `panel`, and the one that gives scalars is copied unless it is read along its rows.
    """
    for launch in program.launches():
        (body,), written, copied = launch.regions, written_buffers(launch), set[Value]()
        products = [(op, op.result.type.lanes or 0) for op in body.walk() if op.name == "dot"]
        products = [(dot, lanes) for dot, lanes in products if not dot.attrs.get("thin")]
        for dot, lanes in products:
            copied.update(_leaves(dot.args[1 - lanes]) if dot.args[1 - lanes].type.lanes != lanes else ())
        copied.update(arg for op in body.walk() if op.name in ("for", "yield", "insert") for arg in op.args)
        for block, op in [(home, op) for home in body.blocks() for op in home.ops if op.name == "load"]:
            if op.result not in copied and (_is_steady_load(op, written) or _is_used_before_it_changes(op, block)):
                if view_of(op.args[0]).unit_axis == op.result.type.lanes:
                    op.attrs["borrow"] = True
        for dot, lanes in products:
            if is_borrowed(dot.args[lanes]) and dot.result.shape[1 - lanes] > _PANEL_BLOCKS * target.rows:
                dot.attrs["panel"] = True


def _prefetch(load: Op, loop: Op, trips_ahead: int) -> list[Op]:
    """Nothing, unless the load's place follows from the loop's index and from what is known outside the loop."""
    (body,), operands = loop.regions, load.args[:-1]
    (ops, sources), index = derivation(operands), body.params[0]
    inner = {*body.params, *(result for op in body.walk() for result in op.results)}
    inner.update(param for block in body.blocks() for param in block.params)
    if sources & inner != {index} or view_of(operands[0]).unit_axis is None:
        return []
    step = [Op("add", [index, loop.args[2]], [INDEX])] * trips_ahead
    copies = {index: step[0].result} if step else {}
    ahead = [*step, *(op.clone(copies) for op in ops if op.result in inner)]
    return [*ahead, Op("prefetch", [copies.get(value, value) for value in operands], [], {"shape": load.result.shape})]


def _once_a_trip(block: Block) -> Iterator[tuple[Block, Op]]:
    """The ops of a loop's body and of the branches in it, each with its block."""
    for op in block.ops:
        yield block, op
        for region in op.regions if op.name == "if" else ():
            yield from _once_a_trip(region)


def _prefetch_in(loop: Op, body: Block) -> None:
    ops = list(_once_a_trip(body))
    products = [at for at, (_, op) in enumerate(ops) if op.name == "keep" and product_in(op)]
    for at, (_, op) in enumerate(ops):
        if op.name == "load" and products:
            earlier = [position for position in products if position < at]
            block, product = ops[max(earlier or products)]
            place = block.ops.index(product)
            block.ops[place:place] = _prefetch(op, loop, 0 if earlier else 1)


def prefetch_loads(program: Program) -> None:
    """In a loop, have the product that runs before each load bring that tile into the cache while it multiplies."""
    for loop in [op for op in program.body.walk() if op.name == "for"]:
        _prefetch_in(loop, loop.regions[0])
