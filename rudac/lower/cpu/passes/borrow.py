"""Marks as `zero_copy` the loads that borrow their tile: it is read in place, if clear of the tensor's edges.

A product reads its operands many times, and a tensor's rows often fall in one set of the cache. So the operand that
gives vectors is packed into a panel, and the one that gives scalars is copied unless it is read along its rows.

A gather borrows its rows in the same way, unless a product would walk far down their columns. The hardware would follow
that stride, and fetch what lies beyond each run of neighbouring rows.

A store is `zero_copy` if it follows a shallow product, which then writes straight to the tensor.
"""

from collections import Counter
from collections.abc import Hashable
from itertools import pairwise

from rudac.ir.accessors import Access, Launch, launches
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.effects import written_buffers
from rudac.ir.ops import ELEMENTWISE, WRITES
from rudac.lower.cpu.passes.conversions import is_conversion
from rudac.lower.cpu.passes.nests import (
    inputs_of,
    is_fused,
    is_shallow,
    is_shallow_product,
    needs_operands_in_memory,
    sources_of,
    tiles_in,
)
from rudac.lower.cpu.passes.widen import steps_per_word
from rudac.targets.cpus import Cpu

#: A panel pays for itself if more blocks of a product than this read it.
_MAX_BLOCKS_WITHOUT_PANEL = 3
#: A gather of fewer or shorter rows has no room in its scratch memory for their addresses, and is cheap to copy.
_MIN_ROWS, _MIN_ROW_BYTES = 4, 32


def borrow_loads(program: Program, cpu: Cpu) -> None:
    for launch in launches(program):
        products = [op for op in launch.body.walk() if op.name == "dot" and not op.attrs.get("inner_product")]
        _mark_loads(launch, must_copy=_tiles_to_copy(launch.body, products))
        for dot in products:
            lane_axis = dot.result.type.lanes or 0
            vector_operand, rows = dot.args[lane_axis], dot.result.shape[1 - lane_axis]
            is_scattered = is_borrowed(vector_operand) and rows > _MAX_BLOCKS_WITHOUT_PANEL * cpu.rows
            takes_work = is_conversion(vector_operand) or steps_per_word(dot) > 1
            if is_scattered or (takes_work and rows > cpu.rows):
                dot.attrs["pack_panel"] = True
        _mark_stores(launch.body)


def is_borrowed(tile: Value) -> bool:
    """Whether computing the tile may read a tensor in place."""
    return any(source.op and source.op.attrs.get("zero_copy") for source in sources_of(tile))


def gathers_rows(op: Op) -> bool:
    """Whether the op gathers rows of a matrix, each of which is a run of memory that is worth reading in place."""
    if op.name != "gather" or len(op.result.shape) != 2 or len(Access(op).view.sizes) != 2:
        return False
    count, length = op.result.shape
    is_large = count >= _MIN_ROWS and length * op.result.dtype.itemsize >= _MIN_ROW_BYTES
    return is_large and Access(op).view.unit_axis == op.result.type.lanes == 1


def _tiles_to_copy(body: Block, products: list[Op]) -> set[Value]:
    tiles = {arg for op in body.walk() if needs_operands_in_memory(op) for arg in op.args}
    for dot in products:
        lane_axis = dot.result.type.lanes or 0
        scalar_operand = dot.args[1 - lane_axis]
        # A shallow product's few scalars cost less to copy than to address in place.
        if is_shallow(dot) or scalar_operand.type.lanes != lane_axis:
            tiles.update(sources_of(scalar_operand))
        if not is_shallow(dot):
            tiles.update(source for source in sources_of(dot.args[lane_axis]) if source.defined_by("gather"))
    return tiles


def _mark_loads(launch: Launch, must_copy: set[Value]) -> None:
    written = written_buffers(launch)
    for block in launch.body.blocks():
        for op in block.ops:
            if gathers_rows(op) and op.result not in must_copy and Access(op).buffer not in written:
                op.attrs["zero_copy"] = True
            if op.name != "load" or op.result in must_copy:
                continue
            view = Access(op).view
            is_stable = view.buffer not in written or _is_used_before_it_changes(op, block)
            if is_stable and view.unit_axis == op.result.type.lanes:
                op.attrs["zero_copy"] = True


def _mark_stores(body: Block) -> None:
    uses = Counter(arg for op in body.walk() for arg in op.args)
    for block in body.blocks():
        for nest, op in pairwise(block.ops):
            if op.name == "store" and is_shallow_product(nest) and uses[nest.result] == 1:
                if _can_write_in_place(nest, Access(op)):
                    op.attrs["zero_copy"] = True


def _can_write_in_place(nest: Op, store: Access) -> bool:
    """Whether the nest could put its result where the store does, without changing what it has yet to read."""
    _, mask = store.operands
    if store.tile is not nest.result or mask.type.is_tile or store.view.unit_axis != store.tile.type.lanes:
        return False
    for tile, is_pointwise in inputs_of(nest).items():
        if tile.op and tile.op.attrs.get("zero_copy") and Access(tile.op).buffer is store.buffer:
            if not is_pointwise or _location(Access(tile.op)) != _location(store):
                return False
    return True


def _is_used_before_it_changes(load: Op, block: Block) -> bool:
    """Whether a load from memory that the kernel writes has served by the next write, as in an update in place."""
    buffer = Access(load).buffer
    has_changed = False
    for op in block.ops[block.ops.index(load) + 1 :]:
        reads = any(load.result in inputs_of(inner) for inner in op.walk() if not is_fused(inner))
        writes = any(inner.name in WRITES and Access(inner).buffer is buffer for inner in op.walk())
        if reads and (has_changed or (writes and not _updates_in_place(op, load))):
            return False
        has_changed = has_changed or writes
    return True


def _location(access: Access) -> list[Hashable]:
    """Equal for two accesses only if their tiles start at the same element of equal views."""
    return [value.key for value in (*access.view.operands, *access.indices)]


def _updates_in_place(op: Op, load: Op) -> bool:
    """Whether the op is a store that reads each element of the load's tile only to write that same element."""
    if op.name != "store":
        return False
    store = Access(op)
    if store.tile.shape != load.result.shape or _location(store) != _location(Access(load)):
        return False
    rearranged = (tile for tile in tiles_in(op) if tile.op and is_fused(tile.op) and tile.op.name not in ELEMENTWISE)
    return not any(load.result in sources_of(tile) for tile in rearranged)
