"""A plane's accesses to elements: one scalar if its units agree, a vector if they are contiguous, and else a gather."""

from collections.abc import Callable
from functools import partial, reduce

from rudac.ir.accessors import Access
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import BOOL, I64, accumulator
from rudac.lower.cpu.atomics import Atomics
from rudac.lower.cpu.code import every_lane, first_lane
from rudac.lower.cpu.memory import Index, Point, Ramp, StridedPointer, advance, prefetch, start_of
from rudac.lower.cpu.unit.emitter import PlaneEmitter
from rudac.lower.cpu.unit.tails import has_masked_reads, read_first, write_first
from rudac.lower.mlir.code import Register, likely, select


class PlaneAccess:
    """An access to an element or to a line, as all the lanes of a plane make it.

    A local array is interleaved: the lanes' copies of each element lie side by side.
    """

    def __init__(self, plane: PlaneEmitter, op: Op) -> None:
        self._plane = plane
        self._code = plane.code
        self._op = op
        self._access = Access(op)
        self._view = self._access.view
        self._dtype = self._view.buffer.dtype
        self._memory = StridedPointer(plane.scalars[self._view.buffer], self._dtype, (1,))
        self._is_local = self._view.buffer.defined_by("local") is not None
        offsets = self._lane_offsets()
        #: Whether all lanes name the same element, and agree on whether it exists.
        self._is_uniform = offsets == [0] * plane.width and not self._lanes_in_bounds().lanes
        self._is_contiguous = self._is_uniform if self._is_local else offsets == list(range(plane.width))
        self._position = self._linear_index()
        self._point = Point((self._position,), plane.width, plane.width)

    def _lane_offsets(self) -> list[int] | None:
        """How many elements each lane's is beyond that of lane 0, if that is known."""
        offsets_of = self._plane.uniformity.lane_offsets
        total = offsets_of(self._view.offset)
        for index, stride in zip(self._access.indices, self._view.strides, strict=True):
            index_offsets, stride_offsets = offsets_of(index), offsets_of(stride)
            if total is None or index_offsets is None or stride_offsets is None or any(stride_offsets):
                return None
            if any(index_offsets):
                if stride.const is None:
                    return None
                total = [sum_ + offset * stride.const for sum_, offset in zip(total, index_offsets, strict=True)]
        return total

    def _linear_index(self) -> Index:
        """Where the lanes' elements are in the buffer."""
        plane = self._plane
        follows_lane_0 = self._is_uniform or self._is_contiguous
        register_of = plane.scalar if follows_lane_0 else plane.lanes
        position = register_of(self._view.offset)
        for index, stride in zip(self._access.indices, self._view.strides, strict=True):
            position += register_of(index) * register_of(stride)
        if self._is_local:
            position *= plane.width
        if follows_lane_0:
            return Ramp(position) if self._is_contiguous else position
        own_copies = list(range(plane.width)) if self._is_local else [0] * plane.width
        return position + self._code.constant(own_copies, I64)

    # Bounds

    def _on_every_axis(self, is_in_range: Callable[[Value, Value], Register]) -> Register:
        """Whether the view is valid, and the test of an index and a size holds on each axis."""
        result = self._plane.lanes(self._view.valid)
        if self._op.attrs.get("in_bounds"):
            return self._code.constant(True, BOOL)
        for index, size in zip(self._access.indices, self._view.sizes, strict=True):
            result &= is_in_range(index, size)
        return result

    def _lanes_in_bounds(self) -> Register:
        """Whether each lane's element exists."""
        lanes = self._plane.lanes
        return self._on_every_axis(lambda index, size: lanes(index).in_range(lanes(size)))

    def _all_in_bounds(self) -> Register:
        """For a contiguous access. It takes one comparison for each axis, since lane 0 decides for all."""

        def is_in_range(index: Value, size: Value) -> Register:
            offsets = self._plane.uniformity.lane_offsets(index)
            assert offsets
            room = self._plane.lanes(size) - (max(offsets) - min(offsets))
            return (self._plane.scalar(index) + min(offsets)).in_range(select(room > 0, room, 0))

        return likely(every_lane(self._on_every_axis(is_in_range)))

    def _enabled_lanes(self) -> Register:
        """The lanes that take part. One that is active but out of range is a fault."""
        in_bounds = self._lanes_in_bounds()
        self._plane.check_lanes(self._op, in_bounds)
        return self._plane.active(in_bounds)

    def _needs_no_test(self) -> bool:
        is_plain = self._is_uniform or (self._is_contiguous and self._plane.mask is None)
        return is_plain and self._op.attrs.get("in_bounds", False)

    def _tail(self) -> Register | None:
        """The number of elements, if they are the first few of a run, and are all in range."""
        return self._plane.tail if self._is_contiguous and self._op.attrs.get("in_bounds") else None

    # The ops

    def read(self) -> Register:
        zero = self._code.constant(0, accumulator(self._dtype), self._plane.width if self._is_contiguous else 0)

        def unmasked() -> list[Register]:
            return [self._memory.read(self._point)]

        def masked() -> list[Register]:
            return [self._memory.read(self._point, self._enabled_lanes())]

        def out_of_bounds() -> list[Register]:
            self._plane.note_fault(self._op)
            return [zero]

        if self._needs_no_test():
            (result,) = unmasked()
        elif self._is_uniform:
            (result,) = self._code.if_else(likely(self._lanes_in_bounds()), unmasked, out_of_bounds)
        elif self._is_contiguous and self._plane.mask is None:
            (result,) = self._code.if_else(self._all_in_bounds(), unmasked, masked)
        elif (tail := self._tail()) and not has_masked_reads(self._plane.cpu, self._dtype):
            result = read_first(self._memory, start_of(self._position), tail, self._plane.width)
        else:
            (result,) = masked()
        return result

    def write(self) -> None:
        value = self._plane.lanes(self._access.value)
        mask = self._plane.mask
        store = partial(self._memory.write, self._point)

        def uniform() -> None:
            if not self._is_local:
                store(value.lane(first_lane(mask)) if value.lanes else value)
            elif mask is None:
                store(value)
            else:
                store(select(mask, value, self._memory.read(self._point)))

        def masked() -> None:
            store(value, self._enabled_lanes())

        if self._needs_no_test() and self._is_uniform:
            uniform()
        elif self._needs_no_test():
            store(value)
        elif self._is_uniform:
            self._code.if_else(likely(self._lanes_in_bounds()), uniform, lambda: self._plane.note_fault(self._op))
        elif self._is_contiguous and mask is None:
            self._code.if_else(self._all_in_bounds(), lambda: store(value), masked)
        elif (tail := self._tail()) and not self._plane.cpu.has_masked_writes:
            write_first(self._memory, start_of(self._position), tail, value.broadcast(self._plane.width))
        else:
            masked()

    def prefetch(self) -> None:
        position = self._code.integer(start_of(self._position))
        prefetch(advance(self._memory.pointer, position.lane(0) if position.lanes else position, self._dtype), level=1)

    def atomic(self, atomics: Atomics) -> Register:
        operands = [self._plane.lanes(value) for value in self._access.operands]
        return atomics.update(self._op, self._memory.pointer, self._position, operands, self._enabled_lanes())

    # Lines

    def _positions(self) -> Register:
        return self._point.register(self._code, self._position).broadcast(self._plane.width)

    def _by_lines(
        self, length: int, together: Callable[[Point], list[Register]], apart: Callable[[list[Point]], list[Register]]
    ) -> list[Register]:
        """If the plane's lines lie end to end, they are one long vector. Otherwise each element has its own access."""
        code, width, positions = self._code, self._plane.width, self._positions()
        first, end_to_end = positions.lane(0), list(range(0, length * width, length))

        def as_one() -> list[Register]:
            return together(Point((Ramp(first),), length * width, length * width))

        def as_many() -> list[Register]:
            return apart([self._point.with_indices(positions + step) for step in range(length)])

        offsets = self._lane_offsets()
        if self._plane.mask is not None or offsets not in (None, end_to_end):
            return as_many()
        if offsets is not None:
            return as_one()
        return code.if_else(every_lane(positions.equals(code.constant(end_to_end, I64) + first)), as_one, as_many)

    def read_line(self) -> list[Register]:
        length, read = len(self._op.results), self._memory.read
        if self._is_uniform:
            return [read(self._point.with_indices(self._position + step)) for step in range(length)]

        def together(point: Point) -> list[Register]:
            whole = read(point)
            return [whole.shuffle(range(step, whole.lanes, length)) for step in range(length)]

        return self._by_lines(length, together, lambda points: [read(point, self._plane.mask) for point in points])

    def write_line(self) -> None:
        width = self._plane.width
        values = [self._plane.lanes(value).broadcast(width) for value in self._access.operands]

        def together(point: Point) -> list[Register]:
            joined = reduce(lambda whole, part: whole.shuffle(range(whole.lanes + width), part), values)
            picks = [step * width + lane for lane in range(width) for step in range(len(values))]
            self._memory.write(point, joined.shuffle(picks))
            return []

        def apart(points: list[Point]) -> list[Register]:
            for point, value in zip(points, values, strict=True):
                self._memory.write(point, value, self._plane.mask)
            return []

        self._by_lines(len(values), together, apart)
