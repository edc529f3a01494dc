"""A program's host code, which is emitted twice: as a dry run that only checks, and then as the run that launches.

So a call that is refused has written nothing.
"""

from collections.abc import Callable, Sequence

from rudac.errors import CompileError
from rudac.ir.accessors import Launch, launches
from rudac.ir.core import Op, Program, Value
from rudac.ir.host_limits import unsupported_on_host
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.dispatch import GRID_ROW, NO_FAULT, Interface, KernelSymbol
from rudac.lower.host.batches import MAX_BYTES, Batches
from rudac.lower.host.hal import BUFFER, Hal, Status, tensor_bytes, tensor_memory
from rudac.lower.host.virtual_machine import Cell, HostCode, compute_on_host
from rudac.lower.mlir.code import Register, select
from rudac.lower.mlir.emitter import Emitter
from rudac.targets.machine import Machine

#: Adds a launch's kernel to the module.
AddKernel = Callable[[Launch, Interface], KernelSymbol]


class HostFunction:
    """A function that is being written, and what each walk over the program needs to add to it."""

    def __init__(self, parameters: list[Value], machine: Machine, faults: Sequence[str]) -> None:
        self.code = HostCode()
        self.hal = Hal(self.code)
        self.parameters = {value: self.code.fresh(BUFFER if value.type.memory else value.dtype) for value in parameters}
        self.machine = machine
        #: The message for each site at which the program can fault.
        self.faults = faults


class _HostEmitter(Emitter):
    def __init__(self, function: HostFunction) -> None:
        super().__init__(function.code)
        self.function = function
        self.hal = function.hal
        self.scalars.update(function.parameters)

    def visit(self, op: Op) -> None:
        if unsupported := unsupported_on_host(op):
            problem = f"a program's sizes, checks and control flow cannot use {unsupported.what}"
            raise CompileError(problem, unsupported.remedy, op.location)
        if op.name in ELEMENTWISE:
            self.scalars[op.result] = compute_on_host(op, [self.scalar(arg) for arg in op.args])
        else:
            super().visit(op)

    def is_parameter(self, buffer: Value) -> bool:
        """Whether the caller supplies a buffer. That is also so for the `alloc` of each result."""
        return buffer in self.function.parameters


class DryRun(_HostEmitter):
    """Makes the checks, and neither allocates nor launches."""

    def _fail_unless(self, condition: Value, status: Status, message: str) -> None:
        with self.code.when(~self.scalar(condition)):
            self.hal.fail(status, message)

    def emit_require(self, op: Op) -> None:
        self._fail_unless(op.args[0], Status.INVALID_ARGUMENT, op.attrs["message"])

    def emit_check(self, op: Op) -> None:
        self._fail_unless(op.args[0], Status.OUT_OF_RANGE, self.function.faults[op.attrs["site"]])

    def emit_alloc(self, op: Op) -> None:
        self.scalars[op.result] = self.hal.null_buffer()

    def emit_clear(self, op: Op) -> None:
        pass

    def emit_launch(self, op: Op) -> None:
        pass


class AllocatingDryRun(DryRun):
    """Also allocates each large temporary, and holds it as long as the run will. So it runs out of memory first."""

    def __init__(self, function: HostFunction) -> None:
        super().__init__(function)
        self._last_used = Cell.create(self.code, BUFFER)

    def emit_alloc(self, op: Op) -> None:
        if self.is_parameter(op.result):
            return
        size = tensor_bytes(self.scalar(op.args[0]), op.result.dtype)
        memory = tensor_memory(self.function.machine)
        (self.scalars[op.result],) = self.code.if_else(
            size >= MAX_BYTES, lambda: [self.hal.allocate(size, memory)], lambda: [self.hal.null_buffer()]
        )

    def emit_launch(self, op: Op) -> None:
        """A buffer is freed after its last use, so this uses those that the kernel will."""
        for value in Launch(op).body.captures():
            if value.type.memory and not self.is_parameter(value):
                self._last_used.set(self.scalars[value])
        self._last_used.set(self.hal.null_buffer())


class Run(_HostEmitter):
    """Allocates and launches."""

    def __init__(self, function: HostFunction, program: Program, add_kernel: AddKernel) -> None:
        super().__init__(function)
        self._add_kernel = add_kernel
        self._interfaces = {launch.op: Interface(launch, function.machine) for launch in launches(program)}
        self._batches = Batches(self.code, self.hal, function.machine, self._interfaces.values())

    def emit_require(self, op: Op) -> None:
        """The dry run has passed it."""

    emit_check = emit_require

    def emit_alloc(self, op: Op) -> None:
        if not self.is_parameter(op.result):
            self.scalars[op.result] = self._batches.allocate(self.scalar(op.args[0]), op.result.dtype)

    def emit_clear(self, op: Op) -> None:
        buffer, count = op.args
        self._batches.clear(self.scalars[buffer], self.scalar(count) * buffer.dtype.itemsize)

    def emit_launch(self, op: Op) -> None:
        launch, interface = Launch(op), self._interfaces[op]
        cubes = self.scalar(launch.cubes[0])  # The grid has been flattened to one axis.
        self.scalars[interface.cubes] = cubes
        if not interface.buffers and not interface.can_fault:
            return  # Nothing could show that it ran, and IREE has no dispatch without a buffer.
        with self.code.when(cubes > 0):
            words = interface.pack(self.scalar)
            buffers = [self.scalars[buffer] for buffer in interface.buffers]
            workgroups = self._workgroups(cubes)
            self._batches.dispatch(self._add_kernel(launch, interface), interface, workgroups, words, buffers)

    def _workgroups(self, cubes: Register) -> list[Register]:
        """IREE's grid. On a GPU a workgroup is a cube. On the CPU it is a worker, which runs many."""
        if not self.function.machine.is_gpu:
            workers = self.hal.workers()
            return [select(cubes < workers, cubes, workers)]
        row = self.code.integer(GRID_ROW)
        return [select(cubes < row, cubes, row), (cubes - 1) // row + 1]

    def finish(self) -> None:
        """Wait for the kernels, and fail if one has faulted."""
        fault_word = self._batches.finish()
        if fault_word is None:
            return
        sites = {op.attrs["site"] for launch in self._interfaces for op in launch.walk() if "site" in op.attrs}
        with self.code.when(fault_word.differs(NO_FAULT)):
            for site in sorted(sites):
                with self.code.when(fault_word.equals(site)):
                    self.hal.fail(Status.OUT_OF_RANGE, self.function.faults[site])
