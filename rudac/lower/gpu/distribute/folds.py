"""Ops that work across units along an axis: reductions, running sums, and taking one line of a tile."""

from functools import partial, reduce

from rudac.ir.core import Op, Type, Value, constant
from rudac.lower.gpu.distribute.layouts import Axis
from rudac.lower.gpu.distribute.shared import Shared, to_words
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.gpu.distribute.writer import Index, Indices


def fold(tiles: Tiles, op: Op) -> None:
    """Within a unit, then across a plane by shuffles, then across planes through shared memory."""
    writer, (tile,), at, kind, dtype = tiles.writer, op.args, op.attrs["axis"], op.attrs["kind"], op.result.dtype
    layout, size, combine = tiles.layouts.held(tile), tile.shape[at], partial(writer.apply, kind)
    axis, rest = layout[at] or Axis(1, ()), layout[:at] + layout[at + 1 :]
    neutral = constant({"add": -0.0, "min": dtype.max, "max": dtype.min}[kind], dtype)
    planes = tuple(bit for bit in axis.bits if 1 << bit >= tiles.machine.plane_dim)

    def shuffled(value: Value, lane: int, xor: bool) -> Value:
        return writer.builder.value("shuffle", [value, constant(lane)], value.type, xor=xor)

    def term(indices: Indices, index: Index) -> Value:
        element = tiles.element(tile, (*indices[:at], index, *indices[at:]))
        return writer.apply("select", index.below(size), element, neutral)

    # The lines go along together: neighbouring rows share a group of registers, which is free once all are done with.
    slots, (first, *others) = writer.slots(rest, op.result.shape), (writer.first(axis) + x for x in axis.slots(size))
    totals = [term(indices, first) for indices in slots]
    for index in others:
        totals = [combine(total, term(indices, index)) for total, indices in zip(totals, slots, strict=True)]
    for bit in axis.bits[: len(axis.bits) - len(planes)]:
        totals = [combine(total, shuffled(total, 1 << bit, xor=True)) for total in totals]
    if dtype.is_float and not op.result.shape:
        # Lanes may differ in the sign of a zero, and a scalar can decide a branch that has a barrier in it.
        totals = [shuffled(totals[0], 0, xor=False)]
    if planes:
        parts = Value(Type(dtype, (*op.result.shape, count := 1 << len(planes))))
        tiles.keep(parts, (*rest, Axis(1, planes)), totals)
        lines = ([tiles.element(parts, (*indices, writer.index(at))) for at in range(count)] for indices in slots)
        totals = [reduce(combine, line) for line in lines]
    if op.result.shape:
        tiles.keep(op.result, rest, totals)
    else:
        tiles.scalars[op.result] = totals[0]


def scan(tiles: Tiles, op: Op) -> None:
    """In place in shared memory, a line to a unit."""
    writer, (tile,), at = tiles.writer, op.args, op.attrs["axis"]
    tiles.fill(shared := tiles.allocate(tile, packed=False), tile)
    size, lines, phase = tile.shape[at], (*tile.shape[:at], 1, *tile.shape[at + 1 :]), next(tiles.phases)

    def line(start: Indices) -> None:
        def along(index: Index) -> Indices:
            return *start[:at], index, *start[at + 1 :]

        total = [shared.read(along(writer.index(0)))]
        with writer.loop(constant(1), size, 1, total) as step:
            indices = along(writer.index(step, size - 1))
            total[0] = writer.apply("add", total[0], shared.read(indices))
            shared.write(indices, to_words(writer, tiles.machine, total[0]), phase=phase)

    with writer.sweep(lines, shared.inner, batch=1) as ((start, guard),):
        writer.branch(guard, partial(line, start))
    writer.known[op.result, False] = shared


def pick(tiles: Tiles, op: Op) -> None:
    """An `extract` from registers. The units that hold the line put it in shared memory, and the rest stays."""
    writer, tile, at, wanted = tiles.writer, op.args[0], op.attrs["axis"], tiles.scalar(op.args[1])
    layout, size, shape = tiles.layouts.held(tile), tile.shape[at], op.result.shape or (1,)
    axis, rest = layout[at] or Axis(1, ()), layout[:at] + layout[at + 1 :]
    position = writer.clamp(wanted, size)
    rounds, within = divmod(position, axis.period)
    holder, neighbour = divmod(within, axis.run)
    slot = (rounds * axis.period + neighbour).value
    is_holder = writer.apply("eq", writer.field(axis.bits).value, holder.value)
    shared = Shared.allocate(writer, tiles.machine, Type(tile.dtype, shape), len(shape) - 1)
    steps, phase = [], next(tiles.phases)
    for indices, guard in writer.owned(rest, op.result.shape, ignored=axis.bits):
        found = constant(0, tile.dtype)
        for offset in axis.slots(size):
            if (is_slot := writer.apply("eq", slot, offset)).const is not False:
                element = tiles.element(tile, (*indices[:at], writer.first(axis) + offset, *indices[at:]))
                found = writer.apply("select", is_slot, element, found)
        words = to_words(writer, tiles.machine, tiles.or_zero(op, found))
        write = partial(shared.write, indices or (Index(writer),), words, phase=phase)
        steps.append((writer.all(guard, is_holder), write))
    writer.guarded(steps)
    if op.result.shape:
        writer.known[op.result, False] = shared
    else:
        tiles.scalars[op.result] = shared.read((Index(writer),))
