"""The prologue and outer loop of every CPU kernel. Each worker calls it once, and runs cubes until none is left."""

from collections.abc import Iterator
from contextlib import contextmanager

from rudac.errors import CompileError
from rudac.ir.accessors import Launch
from rudac.ir.dtypes import BOOL, I32, I64, U8, U32
from rudac.ir.signature import MAX_SCRATCH_BYTES
from rudac.lower.cpu.code import CpuCode
from rudac.lower.cpu.denormals import denormal_mode
from rudac.lower.cpu.entry import Entry, Frame
from rudac.lower.cpu.memory import Point, StridedPointer, advance
from rudac.lower.cpu.pointers import as_pointer
from rudac.lower.dispatch import FAULT_DISTANCE, Interface
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.atomics import through_pointer
from rudac.lower.mlir.code import Register, select
from rudac.lower.rounding import ceil_div
from rudac.targets.cpus import Cpu

#: A worker's even share of the remaining cubes is cut into so many chunks, of which it takes one at a time.
_CHUNKS_PER_SHARE = 16


class Worker:
    """`arguments` holds a pointer for each buffer of the launch, and each of its scalars."""

    def __init__(self, kernel: KernelEmitter, launch: Launch, interface: Interface, cpu: Cpu) -> None:
        self._kernel = kernel
        assert isinstance(kernel.code, CpuCode)
        self._code = kernel.code
        self._launch = launch
        self._interface = interface
        self._cpu = cpu
        self._code.entry = Entry(interface, cpu)
        frame = Frame(self._code.parameters.frame, interface)
        *buffers, self._control = map(frame.binding, range(interface.bindings))
        self.arguments = interface.unpack(frame.constant, self._control_word)
        self.arguments.update(zip(interface.buffers, buffers, strict=True))

    def _control_word(self, position: int) -> Register:
        return StridedPointer(self._control, U32, (1,)).read(Point.scalar(position))

    def allocate_scratch(self, size: int) -> Register:
        """Memory of this worker's own, aligned to a cache line. Its stack is only 128 KiB."""
        if size > MAX_SCRATCH_BYTES:
            what = "tiles" if self._launch.units is None else "arrays"
            raise CompileError(
                f"the {what} of '{self._launch.name}' take {ceil_div(size, 1024)} KiB,"
                f" and a cube has {MAX_SCRATCH_BYTES // 1024}",
                f"use smaller {what}, and loop over them",
                self._launch.op.location,
            )
        self._code.entry.scratch_bytes = size
        return as_pointer(self._code.parameters.scratch)

    @contextmanager
    def each_cube(self) -> Iterator[Register]:
        """What is emitted inside runs for each cube that this worker takes. Gives the cube's number."""
        if self._interface.can_fault:
            self._kernel.watch_for_faults(self._fault_atomic, self.arguments.get(self._interface.first_site))
        with denormal_mode(self._code, self._cpu), self._take_cubes() as cube:
            yield cube
        if self._interface.can_fault:
            self._kernel.report_fault()

    def _fault_atomic(self, position: int, kind: str, *operands: Register) -> Register:
        word = advance(self._control, -self._control_word(FAULT_DISTANCE).bitcast(I32).resize(I64), U8)
        return through_pointer(advance(word, position, U32), kind, *operands)

    @contextmanager
    def _take_cubes(self) -> Iterator[Register]:
        """Guided self-scheduling: chunks come off a shared counter, and shrink so that workers finish together.

        IREE would hand out eight at a time, which leaves cores idle when cubes are few and long.
        """
        code = self._code
        total = self.arguments[self._interface.cubes]
        workers = code.parameters.workers
        chunks = select(workers > 1, workers * _CHUNKS_PER_SHARE, 1)
        state = [code.constant(True, BOOL), total]
        with code.while_loop(state):
            _, remaining = state
            count = remaining // chunks + 1
            first = code.value(f"llvm.atomicrmw add {self._control}, {count} monotonic : !llvm.ptr, i64", I64)
            remaining = total - first - count
            with code.for_loop(first, select(remaining < 0, total, first + count)) as cube:
                yield cube
            state[:] = remaining > 0, remaining
