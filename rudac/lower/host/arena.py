"""The arena of host code in the VM, which holds all of a call's temporaries.

Each of the plan's segments becomes one buffer. The buffers stay with the module for its next call, since new memory
costs a page fault for each page.
"""

from rudac.ir.dtypes import I64
from rudac.lower.host.functions import Library
from rudac.lower.host.hal import BUFFER, Hal, tensor_memory
from rudac.lower.host.planner import ADDRESS, RECORD, SIZE, Holes, Planner, each_position, larger, offset_of, segment_of
from rudac.lower.host.virtual_machine import VmList
from rudac.lower.mlir.code import Code, Register, select
from rudac.targets.machine import Machine

#: A segment that has to grow gets so large a share on top, since a cache's temporaries grow with each token.
_HEADROOM = 8


class Arena(Planner):
    """Emits one target's use of the arena."""

    def __init__(self, library: Library, machine: Machine) -> None:
        super().__init__(library, machine)
        self._library = library

    def _holes(self, code: Code) -> Holes:
        return Holes(*(self._library.load_list(code, name, I64) for name in ("hole_starts", "hole_sizes")))

    def _peaks(self, code: Code) -> VmList:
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

    def begin(self, code: Code) -> None:
        for items in (*self._holes(code), self._peaks(code)):
            items.resize(0)
        self._records_holder(code)[0] = VmList.create(code, I64).register
        self._next_record(code)[0] = 0

    def allocate(self, code: Code) -> None:
        """Make each segment's buffer as long as the plan needs."""
        hal = Hal(code)
        peaks, buffers, sizes = self._peaks(code), self._buffers(code), self._buffer_sizes(code)
        count = larger(peaks.length(), sizes.length())
        buffers.resize(count)
        sizes.resize(count)
        with each_position(peaks, []) as segment:
            needed, old_size = peaks[segment], sizes[segment]
            with code.when(old_size < needed):
                buffers[segment] = hal.null(BUFFER)
                sizes[segment] = 0
                roomy = old_size + old_size // _HEADROOM
                size = larger(needed, select(roomy < self._segment_bytes, roomy, self._segment_bytes))
                buffers[segment] = hal.allocate(size, tensor_memory(self._machine))
                sizes[segment] = size

    def _take_record(self, code: Code) -> tuple[Register, Register]:
        """The address and the size of the next temporary."""
        records, cursor = self._records(code), self._next_record(code)
        record = cursor[0]
        cursor[0] = record + len(RECORD)
        return records[record + ADDRESS], records[record + SIZE]

    def next_temporary(self, code: Code) -> Register:
        def body(code: Code) -> list[Register]:
            address, size = self._take_record(code)
            return [Hal(code).part(self._buffers(code)[segment_of(address)], offset_of(address), size)]

        (buffer,) = self._library.call(code, "next_temporary", [], body)
        return buffer

    def planned_bytes(self, code: Code) -> Register:
        """For a caller that brings the memory, in one piece. No device has enough for a second segment."""
        peaks = self._peaks(code)
        state = [code.integer(0)]
        with each_position(peaks, state) as segment:
            state[0] += peaks[segment]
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
            with each_position(sizes, state) as segment:
                state[0] += sizes[segment]
            (total,) = state
            with code.when(total > limit):
                sizes.resize(0)
                self._buffers(code).resize(0)
            return [select(total > limit, 0, total)]

        (kept,) = self._library.call(code, "trim", [limit], body)
        return kept
