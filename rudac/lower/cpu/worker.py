"""What every CPU kernel starts with. Each worker calls it once, and it runs cubes until none is left."""

from collections.abc import Iterator
from contextlib import nullcontext

from rudac.errors import CompileError
from rudac.ir.core import Op
from rudac.ir.dtypes import BOOL, I64, U8, U32
from rudac.ir.signature import MAX_SCRATCH_BYTES
from rudac.lower.cpu.denormals import keeping_denormals
from rudac.lower.cpu.memory import Point, Window, advance
from rudac.lower.dispatch import FAULT_DISTANCE, Interface
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.atomics import through_pointer
from rudac.lower.mlir.text import POINTER, Register, select
from rudac.targets.cpus import CACHE_LINE, Target

#: A worker takes this fraction of its even share of the remaining cubes.
_SHARES = 16


class Worker:
    """`arguments` holds a pointer for each buffer of the launch, and each of its scalars."""

    def __init__(self, kernel: KernelEmitter, launch: Op, interface: Interface, target: Target) -> None:
        self._kernel, self._launch, self._interface, self._target = kernel, launch, interface, target
        self._code, type = kernel.code, "memref<1xi8>"
        spans = (f"{interface.binding(at)} : {type}" for at in range(interface.bindings))
        *pointers, self._control = (self._address(span, type).convert("llvm.inttoptr", POINTER) for span in spans)
        self.arguments = interface.unpack(self._code, self._control_word)
        self.arguments.update(zip(interface.buffers, pointers, strict=True))
        self._cubes = self.arguments[interface.cubes]

    def _control_word(self, position: int) -> Register:
        return Window(self._control, U32, (1,)).read(Point((position,), 1, 1))

    def _address(self, memref: str, type: str) -> Register:
        """Memory is reached through plain pointers, because IREE takes a memref to be aligned to 64 bytes."""
        held = self._code.handle(memref)
        return self._code.from_index(f"memref.extract_aligned_pointer_as_index {held} : {type} -> index")

    def scratch(self, size: int) -> Register:
        """Memory of this worker's own, on a cache line. Its stack is only 128 KiB."""
        if size > MAX_SCRATCH_BYTES:
            what = "arrays" if "units" in self._launch.attrs else "tiles"
            raise CompileError(
                f"the {what} of '{self._launch.attrs['name']}' take {-(-size // 1024)} KiB,"
                f" and a cube has {MAX_SCRATCH_BYTES >> 10}",
                f"use smaller {what}, and loop over them",
                self._launch.location,
            )
        if not size:
            return self._control
        type = f"memref<{size + CACHE_LINE}xi8, #iree_codegen.workgroup_local>"
        address = self._address(f"memref.alloc() : {type}", type)
        return ((address + (CACHE_LINE - 1)) & -CACHE_LINE).convert("llvm.inttoptr", POINTER)

    def cubes(self) -> Iterator[Register]:
        """The number of each cube that this worker runs. What the consumer emits is the kernel's body."""
        if self._interface.can_fault:
            self._kernel.watch_for_faults()
        with nullcontext() if self._code.flush_denormals else keeping_denormals(self._code, self._target):
            yield from self._take_cubes()
        if self._interface.can_fault:
            self._kernel.report_fault(self._lower_fault_word)

    def _lower_fault_word(self, site: Register) -> None:
        word = advance(self._control, -self._control_word(FAULT_DISTANCE).resize(I64), U8)
        through_pointer(word, "min", site)

    def _take_cubes(self) -> Iterator[Register]:
        """Workers take runs of cubes that shrink towards the end, so that they finish together.

        IREE would hand out eight at a time, which leaves cores idle when cubes are few and long.
        """
        code, cubes = self._code, self._cubes
        shares = code.from_index("hal.interface.workgroup.count[0] : index") * _SHARES
        state = [code.constant(True, BOOL), cubes]
        with code.repeat(state):
            count = state[1] // shares + 1
            first = code.value(f"llvm.atomicrmw add {self._control}, {count} monotonic : !llvm.ptr, i64", I64)
            left = cubes - first - count
            with code.loop(first, select(left < 0, cubes, first + count)) as cube:
                yield cube
            state[:] = left > 0, left
