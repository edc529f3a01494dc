"""Ops that work across units along an axis: reductions, running sums, sorts, and taking one line of a tile."""

from functools import partial, reduce

from rudac.ir.arithmetic import neutral
from rudac.ir.core import Op, Type, Value, constant
from rudac.lower.gpu.distribute.builder import GuardedAction
from rudac.lower.gpu.distribute.indices import Index, Indices, insert_axis, replace_axis
from rudac.lower.gpu.distribute.layouts import REPLICATED, Axis, Layout
from rudac.lower.gpu.distribute.shared import SharedTile, to_words
from rudac.lower.gpu.distribute.tiles import Tiles


def _split_layout(tiles: Tiles, op: Op) -> tuple[Axis, Layout]:
    """How the op's operand is held along the op's axis, and along the others."""
    layout, number = tiles.layouts.in_registers(op.args[0]), op.attrs["axis"]
    return layout[number] or REPLICATED, layout[:number] + layout[number + 1 :]


def lower_reduce(tiles: Tiles, op: Op) -> None:
    """Within a unit, then across a plane by shuffles, then across planes through shared memory."""
    builder, result = tiles.builder, op.result
    combine = partial(builder.apply, op.attrs["kind"])
    axis, result_layout = _split_layout(tiles, op)
    lane_bits = [bit for bit in axis.bits if 1 << bit < tiles.machine.plane_dim]
    plane_bits = tuple(bit for bit in axis.bits if bit not in lane_bits)

    def shuffle(value: Value, lane: int, xor: bool) -> Value:
        return builder.ir.value("shuffle", [value, constant(lane)], value.type, xor=xor)

    lines = builder.held_elements(result_layout, result.shape)
    totals = _reduce_in_unit(tiles, op, axis, lines)
    for bit in lane_bits:
        totals = [combine(total, shuffle(total, 1 << bit, xor=True)) for total in totals]
    if result.dtype.is_float and not result.shape:
        # Lanes may differ in the sign of a zero, and a scalar can decide a branch that has a barrier in it.
        totals = [shuffle(totals[0], 0, xor=False)]
    if plane_bits:
        # The planes' totals make a tile with one more axis. Reading it all sends it through shared memory.
        planes = [builder.constant_index(plane) for plane in range(1 << len(plane_bits))]
        partials = Value(Type(result.dtype, (*result.shape, len(planes))))
        tiles.define_in_registers(partials, (*result_layout, Axis(1, plane_bits)), totals)
        totals = [reduce(combine, [tiles.element(partials, (*line, plane)) for plane in planes]) for line in lines]
    if result.shape:
        tiles.define_in_registers(result, result_layout, totals)
    else:
        tiles.scalars[result] = totals[0]


def _reduce_in_unit(tiles: Tiles, op: Op, axis: Axis, lines: list[Indices]) -> list[Value]:
    """For each line, the total of the elements that the unit holds."""
    builder = tiles.builder
    (tile,) = op.args
    kind, number = op.attrs["kind"], op.attrs["axis"]
    size = tile.shape[number]
    identity = constant(neutral(kind, tile.dtype), tile.dtype)

    def term(line: Indices, index: Index) -> Value:
        element = tiles.element(tile, insert_axis(line, number, index))
        return builder.apply("select", index.below(size), element, identity)

    # The lines go along together: neighbouring rows share a group of registers, which is free once all are done with.
    first, *others = builder.held_indices(axis, size)
    totals = [term(line, first) for line in lines]
    for index in others:
        totals = [builder.apply(kind, total, term(line, index)) for total, line in zip(totals, lines, strict=True)]
    return totals


def lower_cumsum(tiles: Tiles, op: Op) -> None:
    """In place in shared memory, a line to a unit."""
    builder = tiles.builder
    (tile,) = op.args
    axis = op.attrs["axis"]
    size = tile.shape[axis]
    shared = tiles.allocate(tile, packed=False)
    tiles.fill(shared, tile)
    group = tiles.new_write_group()

    def scan(line: Indices) -> None:
        total = [shared.read(replace_axis(line, axis, builder.constant_index()))]
        with builder.loop(constant(1), size, 1, total) as position:
            indices = replace_axis(line, axis, Index.of(builder, position, high=size - 1))
            total[0] = builder.apply("add", total[0], shared.read(indices))
            shared.write(indices, to_words(builder, total[0]), group)

    lines = (*tile.shape[:axis], 1, *tile.shape[axis + 1 :])
    with builder.cooperative_loop(lines, shared.inner_axis, unroll=1) as (item,):
        builder.branch(item.guard, lambda: scan(item.indices))
    tiles.define_in_shared(op.result, shared)


def lower_sort(tiles: Tiles, op: Op) -> None:
    """Batcher's bitonic sort, in place in shared memory. In each stage, a unit puts pairs of elements in order."""
    builder = tiles.builder
    (tile,) = op.args
    axis = op.attrs["axis"]
    shared = tiles.allocate(tile, packed=False)
    tiles.fill(shared, tile)

    def exchange(pair: Indices, size: int, distance: int) -> None:
        """Of the blocks of `size` elements, the odd ones fall."""
        block, place = divmod(pair[axis], distance)
        low = block * (2 * distance) + place
        ends = [replace_axis(pair, axis, index) for index in (low, low + distance)]
        first, second = map(shared.read, ends)
        falls = builder.apply("ne", builder.apply("and", low.value, size), 0)
        swaps = builder.apply("ne", builder.apply("lt", second, first), falls)
        group = tiles.new_write_group()
        for end, own, other in zip(ends, (first, second), (second, first), strict=True):
            shared.write(end, to_words(builder, builder.apply("select", swaps, other, own)), group)

    pairs = (*tile.shape[:axis], tile.shape[axis] // 2, *tile.shape[axis + 1 :])
    for level in range(1, tile.shape[axis].bit_length()):
        for step in reversed(range(level)):
            with builder.cooperative_loop(pairs, shared.inner_axis, unroll=1) as (item,):
                builder.branch(item.guard, partial(exchange, item.indices, 1 << level, 1 << step))
    tiles.define_in_shared(op.result, shared)


def lower_distributed_extract(tiles: Tiles, op: Op) -> None:
    """An `extract` along an axis that is spread over units. Those that hold the part put it in shared memory."""
    builder = tiles.builder
    tile, wanted = op.args
    number = op.attrs["axis"]
    size = tile.shape[number]
    axis, result_layout = _split_layout(tiles, op)

    period, in_period = divmod(Index.nearest(builder, tiles.scalar(wanted), size), axis.period)
    holder, in_run = divmod(in_period, axis.run)
    wanted_slot = (period * axis.period + in_run).value
    is_holder = builder.apply("eq", builder.bit_field(axis.bits).value, holder.value)

    def select_slot(indices: Indices) -> Value:
        """Registers cannot be indexed, so this goes through them all."""
        found = constant(0, tile.dtype)
        for slot in axis.slots(size):
            is_wanted = builder.apply("eq", wanted_slot, slot)
            if is_wanted.const is not False:
                element = tiles.element(tile, insert_axis(indices, number, builder.first_index(axis) + slot))
                found = builder.apply("select", is_wanted, element, found)
        return tiles.zero_if_out_of_range(op, found)

    # A scalar is stored as a tile of one element.
    shape, only_element = op.result.shape or (1,), (builder.constant_index(),)
    shared = SharedTile.allocate(builder, tiles.machine, Type(tile.dtype, shape), inner_axis=len(shape) - 1)
    group = tiles.new_write_group()
    writes = []
    for indices, guard in builder.owned_elements(result_layout, op.result.shape, ignored_bits=axis.bits):
        write = partial(shared.write, indices or only_element, to_words(builder, select_slot(indices)), group)
        writes.append(GuardedAction(builder.all(guard, is_holder), write))
    builder.guarded(writes)
    if op.result.shape:
        tiles.define_in_shared(op.result, shared)
    else:
        tiles.scalars[op.result] = shared.read(only_element)
