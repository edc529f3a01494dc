"""The arena, which holds all of a call's temporaries. Sizes are known only at run time, so the module plans it.

A call first plays through its allocations with a best-fit allocator that hands out addresses, and keeps a record of
each. It then allocates as much memory as that reached. Its launches take their temporaries from the records, in order.

Addresses lie in *segments*, each of which becomes one buffer. Only a device with small buffers needs more than one.
The buffers stay with the module for its next call, since new memory costs a page fault for each page.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rudac.ir.dtypes import I64
from rudac.lower.host.functions import Library, name_for_target
from rudac.lower.host.hal import BUFFER, Hal, tensor_memory
from rudac.lower.host.virtual_machine import VmList
from rudac.lower.mlir.code import Code, Register, select
from rudac.targets.machine import Machine

#: Stands for the record of a buffer that is not a temporary.
NO_RECORD = -1

#: No device asks more of a binding's offset.
_ALIGNMENT = 256
#: An address has its segment's number above these bits. No segment is so long that it touches the next.
_OFFSET_BITS = 50
_MAX_SEGMENT_BYTES = 1 << (_OFFSET_BITS - 1)
#: The words of a record.
_ADDRESS, _SIZE, _REFERENCES = _RECORD = range(3)
#: A segment that has to grow gets so large a share on top, since a cache's temporaries grow with each token.
_HEADROOM = 8


def _segment(address: Register) -> Register:
    return address >> _OFFSET_BITS


def _offset(address: Register) -> Register:
    return address & ((1 << _OFFSET_BITS) - 1)


def _larger(first: Register, second: Register | int) -> Register:
    return select(first < second, second, first)


@contextmanager
def _each_position(items: VmList, state: list[Register]) -> Iterator[Register]:
    """A loop from the last position to the first, which carries `state`."""
    last = items.length() - 1
    carried = [last >= 0, last, *state]
    with last.code.while_loop(carried):
        _, position, *state[:] = carried
        yield position
        carried[:] = position > 0, position - 1, *state
    state[:] = carried[2:]


class _Holes(NamedTuple):
    """The free stretches of addresses, in no order. No two are adjacent."""

    starts: VmList
    sizes: VmList

    def add(self, start: Register, size: Register) -> None:
        self.starts.append(start)
        self.sizes.append(size)

    def remove(self, position: Register) -> None:
        """The last hole takes its place."""
        for items in self:
            last = items.length() - 1
            items[position] = items[last]
            items.resize(last)

    def best_fit(self, size: Register) -> Register:
        """The position of the smallest hole that is large enough, or -1."""
        state = [size.code.integer(-1), size.code.integer(I64.max)]
        with _each_position(self.sizes, state) as position:
            best, least = state
            room = self.sizes[position]
            is_better = (room >= size) & (room < least)
            state[:] = select(is_better, position, best), select(is_better, room, least)
        return state[0]

    def take(self, position: Register, size: Register) -> Register:
        """The address of so many bytes, from the start of a hole."""
        start, rest = self.starts[position], self.sizes[position] - size
        self.starts[position] = start + size
        self.sizes[position] = rest
        with size.code.when(rest.equals(0)):
            self.remove(position)
        return start

    def give_back(self, start: Register, size: Register) -> None:
        state = [start, start + size]
        with _each_position(self.starts, state) as position:
            start, end = state
            low = self.starts[position]
            high = low + self.sizes[position]
            is_before, is_after = high.equals(start), low.equals(end)
            with size.code.when(is_before | is_after):
                self.remove(position)
            state[:] = select(is_before, low, start), select(is_after, high, end)
        start, end = state
        self.add(start, end - start)


class Arena:
    """Emits one target's use of the arena. A temporary is known by the position of its record."""

    def __init__(self, library: Library, machine: Machine) -> None:
        self._library = library
        self._machine = machine
        self._segment_bytes = min(machine.buffer_bytes, _MAX_SEGMENT_BYTES)

    # The module's state

    def _holes(self, code: Code) -> _Holes:
        return _Holes(*(self._library.load_list(code, name, I64) for name in ("hole_starts", "hole_sizes")))

    def _peaks(self, code: Code) -> VmList:
        """How many bytes of each segment the plan reaches."""
        return self._library.load_list(code, "peaks", I64)

    def _records_holder(self, code: Code) -> VmList:
        """A list never gives back its memory, and a long loop makes many records. So each call has a new one."""
        return self._library.load_list(code, "records", VmList.type_of(I64), length=1)

    def _records(self, code: Code) -> VmList:
        return VmList(self._records_holder(code)[0], I64)

    def _next_record(self, code: Code) -> VmList:
        return self._library.load_list(code, "next_record", I64, length=1)

    def _buffers(self, code: Code) -> VmList:
        return self._library.load_list(code, "segments", BUFFER)

    def _buffer_sizes(self, code: Code) -> VmList:
        return self._library.load_list(code, "segment_sizes", I64)

    # Planning

    def begin(self, code: Code) -> None:
        for items in (*self._holes(code), self._peaks(code)):
            items.resize(0)
        self._records_holder(code)[0] = VmList.create(code, I64).register
        self._next_record(code)[0] = 0

    def reserve(self, code: Code, size: Register) -> Register:
        """Find a place for a temporary, which starts with one reference."""
        (record,) = self._library.call(code, name_for_target("reserve", self._machine), [size], self._reserve)
        return record

    def _reserve(self, code: Code, size: Register) -> list[Register]:
        # IREE cannot bind an empty buffer.
        size = (_larger(size, 1) + (_ALIGNMENT - 1)) & -_ALIGNMENT
        holes, peaks, records = self._holes(code), self._peaks(code), self._records(code)
        best = holes.best_fit(size)
        position = select(best < 0, holes.starts.length(), best)
        with code.when(best < 0):
            holes.add(peaks.length() << _OFFSET_BITS, _larger(size, self._segment_bytes))
            peaks.append(code.integer(0))
        address = holes.take(position, size)
        segment = _segment(address)
        peaks[segment] = _larger(peaks[segment], _offset(address) + size)
        record = records.length()
        records.resize(record + len(_RECORD))
        records[record + _ADDRESS] = address
        records[record + _SIZE] = size
        records[record + _REFERENCES] = 1
        return [record]

    def count_references(self, code: Code, record: Register, change: int) -> None:
        """A temporary's place is free again once it has none."""
        self._library.call(code, "count_references", [record, code.integer(change)], self._count_references)

    def _count_references(self, code: Code, record: Register, change: Register) -> None:
        with code.when(record.differs(NO_RECORD)):
            records = self._records(code)
            references = records[record + _REFERENCES] + change
            records[record + _REFERENCES] = references
            with code.when(references.equals(0)):
                self._holes(code).give_back(records[record + _ADDRESS], records[record + _SIZE])

    # Memory

    def allocate(self, code: Code) -> None:
        """Make each segment's buffer as long as the plan needs."""
        hal = Hal(code)
        peaks, buffers, sizes = self._peaks(code), self._buffers(code), self._buffer_sizes(code)
        count = _larger(peaks.length(), sizes.length())
        buffers.resize(count)
        sizes.resize(count)
        with _each_position(peaks, []) as segment:
            needed, old_size = peaks[segment], sizes[segment]
            with code.when(old_size < needed):
                buffers[segment] = hal.null(BUFFER)
                sizes[segment] = 0
                roomy = old_size + old_size // _HEADROOM
                size = _larger(needed, select(roomy < self._segment_bytes, roomy, self._segment_bytes))
                buffers[segment] = hal.allocate(size, tensor_memory(self._machine))
                sizes[segment] = size

    def _take_record(self, code: Code) -> tuple[Register, Register]:
        """The address and the size of the next temporary."""
        records, cursor = self._records(code), self._next_record(code)
        record = cursor[0]
        cursor[0] = record + len(_RECORD)
        return records[record + _ADDRESS], records[record + _SIZE]

    def next_temporary(self, code: Code) -> Register:
        """The buffer for the next record."""

        def body(code: Code) -> list[Register]:
            address, size = self._take_record(code)
            return [Hal(code).part(self._buffers(code)[_segment(address)], _offset(address), size)]

        (buffer,) = self._library.call(code, "next_temporary", [], body)
        return buffer

    def planned_bytes(self, code: Code) -> Register:
        """For a caller that brings the memory, in one piece. No device has enough for a second segment."""
        peaks = self._peaks(code)
        state = [code.integer(0)]
        with _each_position(peaks, state) as segment:
            state[0] = _larger(state[0], (segment << _OFFSET_BITS) + peaks[segment])
        return state[0]

    def next_offset(self, code: Code) -> Register:
        """Where the next temporary is in that memory."""
        (offset,) = self._library.call(code, "next_offset", [], lambda code: [self._take_record(code)[0]])
        return offset

    def trim(self, code: Code, limit: Register) -> Register:
        """End a call's use of the arena, and free it if it has more bytes than the limit. Returns the bytes kept."""

        def body(code: Code, limit: Register) -> list[Register]:
            self._records_holder(code)[0] = Hal(code).null(VmList.type_of(I64))
            sizes = self._buffer_sizes(code)
            state = [code.integer(0)]
            with _each_position(sizes, state) as segment:
                state[0] += sizes[segment]
            (total,) = state
            with code.when(total > limit):
                sizes.resize(0)
                self._buffers(code).resize(0)
            return [select(total > limit, 0, total)]

        (kept,) = self._library.call(code, "trim", [limit], body)
        return kept
