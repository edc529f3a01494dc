"""The prologue and outer loop of every CPU kernel. Each worker calls it once, and runs cubes until none is left."""

from collections.abc import Iterator
from contextlib import contextmanager

from rudac.errors import CompileError
from rudac.ir.accessors import Launch
from rudac.ir.dtypes import I32, I64, U8, U32
from rudac.ir.signature import MAX_SCRATCH_BYTES
from rudac.lower.cpu.code import CpuCode
from rudac.lower.cpu.denormals import denormal_mode
from rudac.lower.cpu.entry import Entry
from rudac.lower.cpu.memory import Point, StridedPointer, advance
from rudac.lower.cpu.scheduling import Schedule, take_cubes
from rudac.lower.dispatch import FAULT_DISTANCE, Frame, Interface
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.atomics import through_pointer
from rudac.lower.mlir.code import Register
from rudac.lower.mlir.pointers import as_pointer
from rudac.lower.rounding import ceil_div
from rudac.targets.cpus import Cpu


class Worker:
    """`arguments` holds a pointer for each buffer of the launch, and each of its scalars."""

    def __init__(self, kernel: KernelEmitter, launch: Launch, interface: Interface, cpu: Cpu) -> None:
        self._kernel = kernel
        assert isinstance(kernel.code, CpuCode)
        self._code = kernel.code
        self._launch = launch
        self._interface = interface
        self._cpu = cpu
        self._code.entry = Entry(interface)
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
        schedule, total = Schedule.load(self._code.parameters.schedule), self.arguments[self._interface.cubes]
        with denormal_mode(self._code, self._cpu), take_cubes(schedule, total) as cube:
            yield cube
        if self._interface.can_fault:
            self._kernel.report_fault()

    def _fault_atomic(self, position: int, kind: str, *operands: Register) -> Register:
        word = advance(self._control, -self._control_word(FAULT_DISTANCE).bitcast(I32).resize(I64), U8)
        return through_pointer(advance(word, position, U32), kind, *operands)
