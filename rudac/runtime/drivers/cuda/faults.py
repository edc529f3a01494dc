"""The faults of calls that have returned before their kernels ran.

Such a call ends with a small kernel that looks at its fault record. If there is a fault, the kernel adds the record to
a ring in the host's memory. So the host finds faults without asking CUDA, and those of a graph's replays too.
"""

import struct
import threading

from rudac.errors import RudacError
from rudac.ir.type_rules import MAX_SHOWN_VALUES
from rudac.runtime.drivers.cuda import memory, streams
from rudac.runtime.drivers.cuda.executables import Export
from rudac.runtime.drivers.cuda.kernels import Kernels
from rudac.runtime.drivers.interface import Module
from rudac.runtime.drivers.outcomes import failure_at

#: A call's fault record: two sites, and the values.
RECORD = struct.Struct(f"<2i{MAX_SHOWN_VALUES}q")

_CAPACITY = 64
#: The ring opens with the number of faults that the host has taken, which only the host writes.
_TAKEN = struct.Struct("<Q")
#: An entry has its fault's number, counting from 1, which is written last. The module's tag and the record follow.
_ENTRY_HEADER = struct.Struct("<2Q")
_ENTRY_BYTES = _ENTRY_HEADER.size + RECORD.size

_COPY_RECORD = "\n".join(
    f"    ld.global.u64 %word, [%record+{at}];\n    st.volatile.u64 [%entry+{_ENTRY_HEADER.size + at}], %word;"
    for at in range(0, RECORD.size, 8)
)
# The count of entries that kernels have claimed is in the card's memory, where atomics work on any system.
_REPORT_PTX = f"""
.version 6.0
.target sm_70
.address_size 64
.visible .entry rudac_report(
    .param .u64 record, .param .u64 ring, .param .u64 claimed, .param .u64 tag, .param .u32 no_fault
) {{
    .reg .pred %holds;
    .reg .u32 %site, %no_fault;
    .reg .u64 %record, %ring, %claimed, %count, %next, %entry, %word;
    ld.param.u64 %record, [record];
    cvta.to.global.u64 %record, %record;
    ld.global.u32 %site, [%record];
    ld.param.u32 %no_fault, [no_fault];
    setp.eq.u32 %holds, %site, %no_fault;
    @%holds ret;
    ld.param.u64 %ring, [ring];
    ld.param.u64 %claimed, [claimed];
claim:
    ld.volatile.u64 %count, [%claimed];
    ld.volatile.u64 %word, [%ring];
    sub.s64 %word, %count, %word;
    setp.ge.s64 %holds, %word, {_CAPACITY};
    @%holds ret;
    add.u64 %next, %count, 1;
    atom.cas.b64 %word, [%claimed], %count, %next;
    setp.ne.u64 %holds, %word, %count;
    @%holds bra claim;
    rem.u64 %entry, %count, {_CAPACITY};
    mad.lo.u64 %entry, %entry, {_ENTRY_BYTES}, %ring;
    add.u64 %entry, %entry, {_TAKEN.size};
    ld.param.u64 %word, [tag];
    st.volatile.u64 [%entry+8], %word;
{_COPY_RECORD}
    membar.sys;
    st.volatile.u64 [%entry], %next;
    ret;
}}
"""
REPORT = Export(_REPORT_PTX.encode(), "rudac_report", (1, 1, 1), 0, (8, 8, 8, 8, 4))


class LateFaults:
    """Those of one card."""

    def __init__(self, kernels: Kernels, stream: int) -> None:
        self._report = kernels.load(REPORT)
        self._ring, self._ring_address = memory.mapped(_TAKEN.size + _CAPACITY * _ENTRY_BYTES)
        self._claimed_address = memory.allocate_directly(8)
        memory.clear(stream, self._claimed_address, 8)
        streams.wait_for(stream)
        self._lock = threading.Lock()
        self._taken = 0
        #: By their tags. They are kept, since their launches may outlast them.
        self._modules: dict[int, Module] = {}

    def report(self, stream: int, module: Module, record: int, no_fault: int) -> None:
        """End a call, whose fault record is at that address."""
        self._modules[id(module)] = module
        addresses = record, self._ring_address, self._claimed_address
        self._report.launch(stream, struct.pack("<4QI", *addresses, id(module), no_fault))

    def _next_entry(self) -> int | None:
        start = _TAKEN.size + self._taken % _CAPACITY * _ENTRY_BYTES
        number, _ = _ENTRY_HEADER.unpack_from(self._ring, start)
        return start if number == self._taken + 1 else None

    def _take(self) -> list[RudacError]:
        errors: list[RudacError] = []
        with self._lock:
            while len(errors) < _CAPACITY and (start := self._next_entry()) is not None:
                _, tag = _ENTRY_HEADER.unpack_from(self._ring, start)
                first, with_values, *values = RECORD.unpack_from(self._ring, start + _ENTRY_HEADER.size)
                errors.append(failure_at(self._modules[tag], first, with_values, values))
                self._taken += 1
            # One store of the whole word, which a kernel may be reading.
            memoryview(self._ring).cast("B").cast("Q")[0] = self._taken
        return errors

    def raise_any(self) -> None:
        """Raise the first fault that has come in. The others that have come are notes on it."""
        if self._next_entry() is None or not (errors := self._take()):
            return
        first, *others = errors
        first.add_note("This fault is from an earlier launch. With CUDA_LAUNCH_BLOCKING=1, that call raises it.")
        for text in dict.fromkeys(map(str, others)):
            first.add_note(f"A later launch faulted too: {text}")
        if len(errors) == _CAPACITY:
            first.add_note(f"At least {_CAPACITY} launches faulted, and only so many are recorded.")
        raise first
