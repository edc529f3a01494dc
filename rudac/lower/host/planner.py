"""Planning where a call's temporaries lie. Sizes are known only at run time, so host code does it.

A call plays through its allocations with a best-fit allocator that hands out addresses, and keeps a record of each.
Addresses lie in *segments*. Only a device with small buffers needs more than one.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from rudac.ir.dtypes import I64
from rudac.lower.host.functions import Functions, name_for_target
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
ADDRESS, SIZE, _REFERENCES = RECORD = range(3)


class Words(Protocol):
    """A list of i64 that lasts from one function to the next."""

    def __getitem__(self, position: int | Register) -> Register: ...

    def __setitem__(self, position: int | Register, value: int | Register) -> None: ...

    def length(self) -> Register: ...

    def resize(self, length: int | Register) -> None: ...

    def append(self, value: Register) -> None: ...


def segment_of(address: Register) -> Register:
    return address >> _OFFSET_BITS


def offset_of(address: Register) -> Register:
    return address & ((1 << _OFFSET_BITS) - 1)


def larger(first: Register, second: Register | int) -> Register:
    return select(first < second, second, first)


@contextmanager
def each_position(items: Words, state: list[Register]) -> Iterator[Register]:
    """A loop from the last position to the first, which carries `state`."""
    last = items.length() - 1
    carried = [last >= 0, last, *state]
    with last.code.while_loop(carried):
        _, position, *state[:] = carried
        yield position
        carried[:] = position > 0, position - 1, *state
    state[:] = carried[2:]


class Holes(NamedTuple):
    """The free stretches of addresses, in no order. No two are adjacent."""

    starts: Words
    sizes: Words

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
        with each_position(self.sizes, state) as position:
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
        with each_position(self.starts, state) as position:
            start, end = state
            low = self.starts[position]
            high = low + self.sizes[position]
            is_before, is_after = high.equals(start), low.equals(end)
            with size.code.when(is_before | is_after):
                self.remove(position)
            state[:] = select(is_before, low, start), select(is_after, high, end)
        start, end = state
        self.add(start, end - start)


class Planner(ABC):
    """Emits one target's plan. A temporary is known by the position of its record."""

    def __init__(self, functions: Functions, machine: Machine) -> None:
        self._functions = functions
        self._machine = machine
        self._segment_bytes = min(machine.buffer_bytes, _MAX_SEGMENT_BYTES)

    @abstractmethod
    def _holes(self, code: Code) -> Holes: ...

    @abstractmethod
    def _peaks(self, code: Code) -> Words:
        """How many bytes of each segment the plan reaches."""

    @abstractmethod
    def _records(self, code: Code) -> Words: ...

    @abstractmethod
    def next_temporary(self, code: Code) -> Register:
        """The buffer for the next record. Launches take their temporaries in the order of the plan."""

    def reserve(self, code: Code, size: Register) -> Register:
        """Find a place for a temporary, which starts with one reference."""
        (record,) = self._functions.call(code, name_for_target("reserve", self._machine), [size], self._reserve)
        return record

    def _reserve(self, code: Code, size: Register) -> list[Register]:
        # IREE cannot bind an empty buffer.
        size = (larger(size, 1) + (_ALIGNMENT - 1)) & -_ALIGNMENT
        holes, peaks, records = self._holes(code), self._peaks(code), self._records(code)
        best = holes.best_fit(size)
        position = select(best < 0, holes.starts.length(), best)
        with code.when(best < 0):
            holes.add(peaks.length() << _OFFSET_BITS, larger(size, self._segment_bytes))
            peaks.append(code.integer(0))
        address = holes.take(position, size)
        segment = segment_of(address)
        peaks[segment] = larger(peaks[segment], offset_of(address) + size)
        record = records.length()
        records.resize(record + len(RECORD))
        records[record + ADDRESS] = address
        records[record + SIZE] = size
        records[record + _REFERENCES] = 1
        return [record]

    def count_references(self, code: Code, record: Register, change: int) -> None:
        """A temporary's place is free again once it has none."""
        self._functions.call(code, "count_references", [record, code.integer(change)], self._count_references)

    def _count_references(self, code: Code, record: Register, change: Register) -> None:
        with code.when(record.differs(NO_RECORD)):
            records = self._records(code)
            references = records[record + _REFERENCES] + change
            records[record + _REFERENCES] = references
            with code.when(references.equals(0)):
                self._holes(code).give_back(records[record + ADDRESS], records[record + SIZE])
