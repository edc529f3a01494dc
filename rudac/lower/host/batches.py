"""Host code's commands go to the device in batches, since each wait costs more than a small kernel.

A module has two buffers for as long as it is loaded. The host can read and write the first, which opens with a call's
fault word. On the CPU, the control block of each launch in the open batch follows. A GPU's launches take turns with
the second buffer as their control block, and its fault word is copied to the first when the call ends.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rudac.ir.dtypes import I32, I64, DType
from rudac.lower.dispatch import CONTROL_WORDS, COUNTER, FAULT_DISTANCE, NO_FAULT, WORD_BYTES, Interface, KernelSymbol
from rudac.lower.host.functions import NEVER_INLINE
from rudac.lower.host.hal import BUFFER, COMMAND_BUFFER, Hal, Memory, tensor_bytes, tensor_memory
from rudac.lower.host.virtual_machine import Cell, HostCode
from rudac.lower.mlir.code import Code, Register, declared, types_of
from rudac.lower.mlir.syntax import braces, commas
from rudac.targets.machine import Machine

MAX_COMMANDS = 64
#: A batch holds on to its tensors, so it also ends before so many bytes have been allocated.
MAX_BYTES = 1 << 20

_HOST_WORDS = "@__host_words"
_DEVICE_WORDS = "@__device_words"
_ADVANCE = "@__advance"
_HEADER_BYTES = CONTROL_WORDS * WORD_BYTES


class _OpenBatch(NamedTuple):
    commands: Cell
    #: The number of commands.
    length: Cell
    #: The bytes that have been allocated since it was opened.
    allocated: Cell

    @property
    def lists(self) -> list[Register]:
        return [cell.list for cell in self]


def _batch_cells(code: Code, make: Callable[[Code, DType], Cell]) -> _OpenBatch:
    return _OpenBatch(make(code, COMMAND_BUFFER), make(code, I64), make(code, I64))


def _largest_control_block(interfaces: Collection[Interface]) -> int:
    return max((interface.control_bytes for interface in interfaces), default=_HEADER_BYTES)


def declarations(machines: Sequence[Machine], interfaces: Collection[Interface]) -> list[str]:
    """The module's buffers, the initialiser that allocates them, and the function that its entry points share."""
    code = HostCode()

    def declare(name: str, size: int, memory: Memory) -> str:
        buffer = Hal(code).allocate(code.integer(size), memory)
        code.emit(f"util.global.store {buffer}, {name} : {BUFFER}")
        return f"util.global private {name} : {BUFFER}"

    control_bytes = _largest_control_block(interfaces)
    buffers = [declare(_HOST_WORDS, _HEADER_BYTES + MAX_COMMANDS * control_bytes, Memory.HOST)]
    if any(machine.is_gpu for machine in machines):
        buffers.append(declare(_DEVICE_WORDS, control_bytes, Memory.DEVICE))
    return [*buffers, braces("util.initializer", str(code), "util.return"), _advance_function()]


def _advance_function() -> str:
    """The function that counts more commands and bytes, and runs the batch once it is full.

    Tensors that only the batch still holds are thus freed before a large one is allocated.
    """
    code = HostCode()
    hal = Hal(code)
    batch = _batch_cells(code, Cell.declare)
    more_commands, more_bytes = code.fresh(I64), code.fresh(I64)
    length = batch.length.get() + more_commands
    batch.length.set(length)
    allocated = batch.allocated.get() + more_bytes
    batch.allocated.set(allocated)
    is_long = length >= MAX_COMMANDS
    holds_too_much = (allocated >= MAX_BYTES) & (more_bytes > 0) & (length > 0)
    with code.when(is_long | holds_too_much):
        hal.submit(batch.commands.get())
        batch.commands.set(hal.new_command_buffer())
        batch.length.set(code.integer(0))
        batch.allocated.set(more_bytes)
    parameters = declared([*batch.lists, more_commands, more_bytes])
    return braces(f"util.func private {_ADVANCE}({parameters}) attributes {{{NEVER_INLINE}}}", str(code), "util.return")


class Batches:
    """Records the commands of one call, whose launches have the given interfaces."""

    def __init__(self, code: Code, hal: Hal, machine: Machine, interfaces: Collection[Interface]) -> None:
        self._code = code
        self._hal = hal
        self._machine = machine
        self._can_fault = any(interface.can_fault for interface in interfaces)
        self._control_stride = _largest_control_block(interfaces)
        self._host_words = self._load_global(_HOST_WORDS)
        #: The buffer that the control blocks are in.
        self._control = self._load_global(_DEVICE_WORDS) if machine.is_gpu else self._host_words
        self._batch = _batch_cells(code, Cell.create)
        self._batch.commands.set(hal.new_command_buffer())
        self._batch.length.set(code.integer(0))
        self._batch.allocated.set(code.integer(0))
        if self._can_fault:
            self._reset_fault_word()

    def _load_global(self, name: str) -> Register:
        return self._code.value(f"util.global.load {name} : {BUFFER}", BUFFER)

    def _reset_fault_word(self) -> None:
        no_fault = self._code.constant(NO_FAULT, I32)
        if self._machine.is_gpu:
            self._hal.update(self._batch.commands.get(), self._control, 0, [no_fault])
        else:
            self._hal.store_word(self._host_words, 0, no_fault)

    def _advance(self, commands: int = 0, size: int | Register = 0) -> None:
        arguments = [*self._batch.lists, self._code.integer(commands), self._code.integer(size)]
        self._code.emit(f"util.call {_ADVANCE}({commas(arguments)}) : ({types_of(arguments)}) -> ()")

    def allocate(self, count: Register, dtype: DType) -> Register:
        """A buffer for so many elements."""
        size = tensor_bytes(count, dtype)
        self._advance(size=size)
        return self._hal.allocate(size, tensor_memory(self._machine))

    def clear(self, buffer: Register, size: Register) -> None:
        with self._code.when(size > 0):
            self._hal.clear(self._batch.commands.get(), buffer, size)
            self._advance(commands=1)

    def dispatch(
        self,
        kernel: KernelSymbol,
        interface: Interface,
        workgroups: list[Register],
        words: list[Register],
        buffers: list[Register],
    ) -> None:
        constants = [] if interface.spills else words
        spilled = words if interface.spills else []
        bindings = [self._hal.whole(buffer) for buffer in buffers]
        if not self._machine.is_gpu:
            bindings.append(self._cpu_control_block(interface, spilled))
        elif interface.has_control:
            bindings.append(self._gpu_control_block(interface, spilled))
        self._hal.dispatch(self._batch.commands.get(), kernel, workgroups, constants, bindings)
        self._advance(commands=1)

    def _cpu_control_block(self, interface: Interface, spilled: list[Register]) -> str:
        """Fill in the block that belongs to the launch's place in the batch, and return its binding."""
        start = self._batch.length.get() * self._control_stride + _HEADER_BYTES
        zero = self._code.constant(0, I32)
        words = {COUNTER: zero, COUNTER + 1: zero}
        words.update(enumerate(spilled, CONTROL_WORDS))
        if interface.can_fault:
            words[FAULT_DISTANCE] = start.resize(I32)
        for position, word in words.items():
            self._hal.store_word(self._control, start + WORD_BYTES * position, word)
        return self._hal.span(self._control, start, interface.control_bytes)

    def _gpu_control_block(self, interface: Interface, spilled: list[Register]) -> str:
        if spilled:
            self._hal.update(self._batch.commands.get(), self._control, _HEADER_BYTES, spilled)
        return self._hal.span(self._control, 0, interface.control_bytes)

    def finish(self) -> Register | None:
        """Run what is left. Returns the fault word, if a kernel can fault."""
        commands = self._batch.commands
        if self._can_fault and self._machine.is_gpu:
            self._hal.copy(commands.get(), self._control, self._host_words, WORD_BYTES)
            self._hal.submit(commands.get())
        else:
            with self._code.when(self._batch.length.get() > 0):
                self._hal.submit(commands.get())
        return self._hal.load_word(self._host_words, 0) if self._can_fault else None
