"""Moving tiles and elements to and from tensors.

Each tile is tested once for whether it is clear of the tensor's edges. Only those that are not take the masked path.
"""

from functools import partial

from rudac.ir.accessors import Access
from rudac.ir.core import Op
from rudac.ir.dtypes import BOOL, I64, accumulator
from rudac.lower.cpu import loops
from rudac.lower.cpu.atomics import Atomics
from rudac.lower.cpu.code import every_lane
from rudac.lower.cpu.memory import Index, Number, Point, Ramp, RowPointers, StridedPointer, advance, start_of
from rudac.lower.cpu.passes.borrow import gathers_rows
from rudac.lower.cpu.tile.emitter import UNROLL, Memo, TileEmitter, unroll_factor
from rudac.lower.cpu.tile.prefetch import UpcomingTile
from rudac.lower.mlir.code import Register, likely, select


class _TensorAccess:
    """A memory op's view, and the index or offset that the op gives for each axis. Rows are not among them."""

    def __init__(self, emitter: TileEmitter, op: Op) -> None:
        view = Access(op).view
        self._code = emitter.code
        pointer = advance(emitter.scalars[view.buffer], emitter.scalar(view.offset), view.buffer.dtype)
        self.tensor = StridedPointer(pointer, view.buffer.dtype, tuple(map(emitter.number, view.strides)))
        self._start = emitter.scalar(view.offset)
        self.valid = emitter.scalar(view.valid)
        self.sizes = [emitter.scalar(size) for size in view.sizes]
        self.offsets = [emitter.scalar(offset) for offset in Access(op).indices if not offset.shape]
        self.origin = Point.scalar(*self.offsets)

    def tile_in_place(self) -> StridedPointer:
        """The tile where it lies, inside the tensor or not."""
        return self.tensor.starting_at(*self.offsets)

    def room(self) -> list[Register]:
        """Along each axis, the distance from the offset to the tensor's end."""
        return [size - offset for size, offset in zip(self.sizes, self.offsets, strict=True)]

    def in_tensor(self, point: Point) -> Point:
        """Where a point of the tile is in the tensor."""
        return point.with_indices(*(index + offset for index, offset in zip(point.indices, self.offsets, strict=True)))

    def in_buffer(self, point: Point) -> Index:
        """How many elements from the start of the buffer each lane of a point is."""
        is_contiguous, position = self.tensor.is_contiguous(point), self._start
        for index, stride in zip(point.indices, self.tensor.strides, strict=True):
            position += point.register(self._code, start_of(index) if is_contiguous else index) * stride
        return Ramp(position, aligned=False) if is_contiguous else position

    def contains(self, point: Point) -> Register:
        """The lanes of a point that are inside the tensor."""
        inside = self.valid
        for index, size in zip(point.indices, self.sizes, strict=True):
            inside &= point.register(self._code, index).in_range(size)
        return inside

    def contains_tile(self, shape: tuple[int, ...]) -> Register:
        """Whether a tile at the offsets is wholly inside the tensor."""
        inside = self.valid
        for offset, extent, size in zip(self.offsets, shape, self.sizes, strict=True):
            inside &= (offset >= 0) & (offset <= size - extent)
        return inside

    def contains_vector(self, point: Point) -> Register | None:
        """Whether all lanes of a point are inside the tensor. None unless they are neighbours in memory."""
        if not self.tensor.is_contiguous(point):
            return None
        inside = self.valid
        for index, size in zip(point.indices, self.sizes, strict=True):
            start = self._code.integer(start_of(index))
            inside &= start.in_range(size)
            if isinstance(index, Ramp):
                inside &= size - start >= point.count
        return inside

    def pulled_back(self, point: Point) -> Point:
        """The point, with 0 for an index wholly past the end. A masked access to an unmapped page is very slow."""
        starts = [self._code.integer(start_of(index)) for index in point.indices]
        indices: list[Index] = []
        for index, start, size in zip(point.indices, starts, self.sizes, strict=True):
            start = select(start < size, start, 0)
            indices.append(Ramp(start, aligned=False) if isinstance(index, Ramp) else start)
        return point.with_indices(*indices)

    def read_clipped(self, point: Point, fill: Register) -> Register:
        def masked() -> list[Register]:
            return [self.tensor.read(self.pulled_back(point), self.contains(point), fill)]

        is_whole = self.contains_vector(point)
        if is_whole is None:
            return masked()[0]
        return self._code.if_else(likely(is_whole), lambda: [self.tensor.read(point)], masked)[0]

    def write_clipped(self, point: Point, value: Register, mask: Register) -> None:
        """A store with a mask is many times slower than one without, on AMD's processors."""

        def masked() -> None:
            self.tensor.write(point, value, self.contains(point) & mask)

        is_whole = None if mask.lanes else self.contains_vector(point)
        if is_whole is None:
            masked()
        else:
            self._code.if_else(likely(is_whole & mask), lambda: self.tensor.write(point, value), masked)


def upcoming_tile(emitter: TileEmitter, prefetch: Op) -> UpcomingTile:
    access = _TensorAccess(emitter, prefetch)
    return UpcomingTile(access.tile_in_place(), prefetch.attrs["shape"], access.room())


def upcoming_rows(emitter: TileEmitter, prefetch: Op) -> UpcomingTile:
    shape, (rows,) = prefetch.attrs["shape"], Access(prefetch).indices
    room = [emitter.code.integer(size) for size in shape]
    return UpcomingTile(_TensorAccess(emitter, prefetch).tensor, shape, room, emitter.storage[rows])


def read(emitter: TileEmitter, op: Op) -> None:
    access = _TensorAccess(emitter, op)

    def inside() -> list[Register]:
        return [access.tensor.read(access.origin)]

    def outside() -> list[Register]:
        emitter.note_fault(op)
        return [emitter.code.constant(0, accumulator(op.result.dtype))]

    if op.attrs.get("in_bounds"):
        emitter.bind(op.results, inside())
    else:
        emitter.bind(op.results, emitter.code.if_else(likely(access.contains(access.origin)), inside, outside))


def write(emitter: TileEmitter, op: Op) -> None:
    access = _TensorAccess(emitter, op)
    value = emitter.scalar(Access(op).value)

    def inside() -> None:
        access.tensor.write(access.origin, value)

    if op.attrs.get("in_bounds"):
        inside()
    else:
        emitter.code.if_else(likely(access.contains(access.origin)), inside, lambda: emitter.note_fault(op))


def atomic(emitter: TileEmitter, op: Op, atomics: Atomics) -> None:
    access = _TensorAccess(emitter, op)
    is_inside = emitter.code.constant(True, BOOL) if op.attrs.get("in_bounds") else access.contains(access.origin)
    emitter.note_fault(op, ~is_inside)
    pointer, operands = emitter.scalars[Access(op).buffer], [emitter.scalar(value) for value in Access(op).operands]
    found = atomics.update(op, pointer, access.in_buffer(access.origin), operands, is_inside.broadcast(1))
    emitter.scalars[op.result] = found.lane(0)


def load(emitter: TileEmitter, op: Op) -> None:
    """Copy a tile to scratch memory. One that is borrowed is copied only at an edge, and otherwise read in place."""
    access = _TensorAccess(emitter, op)
    tile, fill = op.result, Access(op).fill
    is_inside = access.contains_tile(tile.shape)
    in_place = access.tile_in_place()
    scratch = emitter.storage[tile]

    def interior() -> None:
        if not op.attrs.get("zero_copy"):
            for point in emitter.points(tile, UNROLL):
                scratch.write(point, in_place.read(point))

    def edge() -> None:
        for point in emitter.points(tile):
            scratch.write(point, access.read_clipped(access.in_tensor(point), emitter.scalar(fill)))

    emitter.code.if_else(is_inside, interior, edge)
    if op.attrs.get("zero_copy"):
        emitter.storage[tile] = _select_pointer(is_inside, in_place, scratch)


def _select_pointer(condition: Register, yes: StridedPointer, no: StridedPointer) -> StridedPointer:
    strides = tuple(
        first if first == second else select(condition, condition.code.integer(first), second)
        for first, second in zip(yes.strides, no.strides, strict=True)
    )
    return StridedPointer(select(condition, yes.pointer, no.pointer), yes.dtype, strides)


def _is_whole(emitter: TileEmitter, store: Op) -> Register:
    tile, mask = Access(store).operands
    return _TensorAccess(emitter, store).contains_tile(tile.shape) & emitter.scalar(mask)


def lend_to_nest(emitter: TileEmitter, store: Op) -> None:
    """Make the tile's storage the place that it is stored to, if all of it is."""
    tile, in_place = Access(store).tile, _TensorAccess(emitter, store).tile_in_place()
    emitter.storage[tile] = _select_pointer(_is_whole(emitter, store), in_place, emitter.storage[tile])


def store(emitter: TileEmitter, op: Op) -> None:
    access = _TensorAccess(emitter, op)
    tile, mask = Access(op).operands

    def unmasked() -> None:
        emitter.copy(tile, access.tile_in_place(), unroll_factor(op))

    def masked() -> None:
        for point in emitter.points(tile):
            access.write_clipped(access.in_tensor(point), emitter.value_at(tile, point), emitter.value_at(mask, point))

    # The loops stop at the tensor's end, so only a row that is cut short needs masks.
    emitter.trimmed = [*access.room()]
    if op.attrs.get("zero_copy"):
        with emitter.code.when(~_is_whole(emitter, op)):
            masked()
    elif mask.type.is_tile:
        masked()
    else:
        one_row = tuple(size if axis == tile.type.lanes else 1 for axis, size in enumerate(tile.shape))
        emitter.code.if_else(access.contains_tile(one_row) & emitter.scalar(mask), unmasked, masked)


def _borrow_rows(emitter: TileEmitter, op: Op) -> None:
    """The tile's scratch memory gets the address of each row. Its last row holds the fill, for those out of range."""
    access = _TensorAccess(emitter, op)
    (_, rows, fill), (count, length) = op.args, op.result.shape
    scratch = emitter.storage[op.result]
    filled = scratch.starting_at(count - 1, 0)
    start, outside = (memory.pointer.convert("llvm.ptrtoint", I64) for memory in (access.tensor, filled))
    row_bytes = access.tensor.strides[0] * scratch.dtype.itemsize
    addresses = StridedPointer(scratch.pointer, I64, (1,))
    for point in emitter.points(rows):
        row = emitter.vector_at(rows, point)
        is_inside = access.valid & row.in_range(access.sizes[0])
        addresses.write(point, select(is_inside, start + row * row_bytes, outside))
        with emitter.code.when(~likely(every_lane(is_inside))):
            for part in loops.points(emitter.code, (1, length), (1, length), 1, emitter.width):
                filled.write(part, emitter.scalar(fill))
    emitter.storage[op.result] = RowPointers(scratch.pointer, scratch.dtype, (0, 1))


def _copy_rows(emitter: TileEmitter, op: Op) -> None:
    """Each row is tested once, and not for each vector."""
    access = _TensorAccess(emitter, op)
    (_, rows, fill), (count, length) = op.args, op.result.shape

    def write_row(at: Number, source: StridedPointer | None) -> None:
        destination = emitter.storage[op.result].starting_at(at, 0)
        for point in loops.points(emitter.code, (1, length), (1, length), 1, emitter.width, UNROLL):
            destination.write(point, emitter.scalar(fill) if source is None else source.read(point))

    for at, _ in loops.strip_mine(emitter.code, count, 1):
        row = emitter.value_at(rows, Point.scalar(at))
        is_inside = likely(access.valid & row.in_range(access.sizes[0]))
        source = access.tensor.starting_at(row, 0)
        emitter.code.if_else(is_inside, partial(write_row, at, source), partial(write_row, at, None))


def gather(emitter: TileEmitter, op: Op) -> None:
    if op.attrs.get("zero_copy"):
        _borrow_rows(emitter, op)
        return
    if gathers_rows(op):
        _copy_rows(emitter, op)
        return
    access = _TensorAccess(emitter, op)
    _, rows, fill = op.args
    rank = len(rows.shape)
    for point in emitter.points(op.result):
        row = emitter.value_at(rows, point.with_indices(*point.indices[:rank]))
        within_row = point.indices[rank:]
        if not any(isinstance(index, Ramp) for index in within_row):
            row = row.broadcast(emitter.width)
        source = point.with_indices(row, *within_row)
        elements = access.tensor.read(source, access.contains(source), emitter.scalar(fill))
        emitter.storage[op.result].write(point, elements)


def scatter(emitter: TileEmitter, op: Op, atomics: Atomics) -> None:
    access = _TensorAccess(emitter, op)
    rows, (tile, mask) = Access(op).indices[0], Access(op).operands
    rank = len(rows.shape)
    for point in emitter.points(tile):
        row = emitter.value_at(rows, point.with_indices(*point.indices[:rank]))
        within_row = access.in_tensor(point.with_indices(*point.indices[rank:])).indices
        if not any(isinstance(index, Ramp) for index in within_row):
            row = row.broadcast(point.width)
        target = point.with_indices(row, *within_row)
        memo: Memo = {}
        value, is_wanted = emitter.value_at(tile, point, memo), emitter.value_at(mask, point, memo)
        if "kind" in op.attrs:
            enabled = access.contains(target) & is_wanted & point.mask(emitter.code)
            atomics.update(op, emitter.scalars[Access(op).buffer], access.in_buffer(target), [value], enabled)
        else:
            access.write_clipped(target, value, is_wanted)
