"""Host code's commands go to the device in batches, since each wait costs more than a small kernel.

A module has two buffers for as long as it is loaded. The host can read and write the first, which opens with a call's
fault word. On the CPU, the control block of each launch in the open batch follows. A GPU's launches take turns with
the second buffer as their control block, and its fault word is copied to the first when the call ends.
"""

from collections.abc import Sequence
from functools import partial

from rudac.ir.dtypes import I32, I64, U32
from rudac.ir.signature import LAUNCHES_MODULE, UNNUMBERED
from rudac.lower.dispatch import (
    CLAIM,
    CONTROL_WORDS,
    COUNTER,
    FAULT_DISTANCE,
    FAULT_RECORD_WORDS,
    GRID_ROW,
    NO_FAULT,
    SHOWN_VALUES,
    WORD_BYTES,
    Dispatch,
    Interface,
)
from rudac.lower.host import reports
from rudac.lower.host.functions import Library, name_for_target
from rudac.lower.host.hal import BUFFER, COMMAND_BUFFER, Hal, Memory
from rudac.lower.host.virtual_machine import VmList
from rudac.lower.mlir.code import Code, Register, select
from rudac.targets.machine import Machine

MAX_COMMANDS = 64

_HEADER_BYTES = CONTROL_WORDS * WORD_BYTES


def profiling_flag(library: Library, code: Code) -> VmList:
    """While it is not 0, each command is a batch of its own, and is timed."""
    return library.load_list(code, "is_profiling", I64, length=1)


def gpu_grid(cubes: Register) -> list[Register]:
    return [select(cubes < GRID_ROW, cubes, GRID_ROW), (cubes - 1) // GRID_ROW + 1]


class Batches:
    """Records the commands of one target's calls. Its `dispatch` ops refer to `dispatches` by number."""

    def __init__(self, library: Library, machine: Machine, dispatches: Sequence[Dispatch]) -> None:
        self._library = library
        self._machine = machine
        self._dispatches = dispatches
        interfaces = [dispatch.interface for dispatch in dispatches]
        self._can_fault = any(interface.can_fault for interface in interfaces)
        self._shows_values = any(interface.shows_values for interface in interfaces)
        self._control_stride = max((interface.control_bytes for interface in interfaces), default=_HEADER_BYTES)

    # The module's state

    def _commands(self, code: Code) -> VmList:
        """Holds the open batch's command buffer."""
        return self._library.load_list(code, "commands", COMMAND_BUFFER, length=1)

    def _length(self, code: Code) -> VmList:
        """Holds the number of commands in it."""
        return self._library.load_list(code, "batch_length", I64, length=1)

    def _host_words(self, code: Code) -> Register:
        def allocate(code: Code) -> Register:
            return Hal(code).allocate(code.integer(_HEADER_BYTES + MAX_COMMANDS * self._control_stride), Memory.HOST)

        return self._library.load(code, name_for_target("host_words", self._machine), BUFFER, allocate)

    def _device_words(self, code: Code) -> Register:
        def allocate(code: Code) -> Register:
            return Hal(code).allocate(code.integer(self._control_stride), Memory.DEVICE)

        return self._library.load(code, name_for_target("device_words", self._machine), BUFFER, allocate)

    # A call

    def _open(self, code: Code, commands: Register) -> None:
        self._commands(code)[0] = commands
        self._length(code)[0] = 0

    def begin(self, code: Code) -> None:
        hal = Hal(code)
        self._open(code, hal.new_command_buffer())
        no_fault = code.constant(NO_FAULT, I32)
        positions = [0, CLAIM] if self._shows_values else [0]
        if self._can_fault and self._machine.is_gpu:
            hal.update(self._commands(code)[0], self._device_words(code), 0, [no_fault for _ in positions])
        elif self._can_fault:
            for position in positions:
                hal.store_word(self._host_words(code), WORD_BYTES * position, no_fault)

    def finish(self, code: Code) -> Register | None:
        """Run what is left. Returns the fault word, if a kernel can fault."""
        hal = Hal(code)
        holder = self._commands(code)
        commands = holder[0]
        # The commands hold on to the caller's buffers.
        holder[0] = hal.null(COMMAND_BUFFER)
        if self._can_fault and self._machine.is_gpu:
            hal.copy(commands, self._device_words(code), self._host_words(code), FAULT_RECORD_WORDS * WORD_BYTES)
            hal.submit(commands)
        else:
            with code.when(self._length(code)[0] > 0):
                hal.submit(commands)
        return hal.load_word(self._host_words(code), 0) if self._can_fault else None

    def shown_values(self, code: Code) -> list[Register]:
        """After a fault, the site that has claimed the record, or `NO_FAULT`, and then its values."""
        if not self._shows_values:
            return [code.integer(NO_FAULT)]
        hal, record = Hal(code), self._host_words(code)

        def word(position: int) -> Register:
            return hal.load_word(record, WORD_BYTES * position).bitcast(U32).resize(I64)

        values = [word(low) | word(low + 1) << 32 for low in range(SHOWN_VALUES, FAULT_RECORD_WORDS, 2)]
        return [word(CLAIM), *values]

    # Commands

    def _advance(self, code: Code, name: Register, line: Register) -> None:
        """Count a command, and run the batch once it is full. The numbers of its name and line are for profiles."""

        def body(code: Code, name: Register, line: Register) -> None:
            holder = self._length(code)
            length = holder[0] + 1
            holder[0] = length
            is_profiling = profiling_flag(self._library, code)[0].differs(0)
            with code.when((length >= MAX_COMMANDS) | is_profiling):
                hal = Hal(code)
                commands = self._commands(code)[0]
                code.if_else(
                    is_profiling, partial(self._submit_timed, hal, commands, name, line), partial(hal.submit, commands)
                )
                self._open(code, hal.new_command_buffer())

        self._library.call(code, "advance", [name, line], body)

    def _submit_timed(self, hal: Hal, commands: Register, name: Register, line: Register) -> None:
        code = commands.code
        start = reports.clock(self._library, code, LAUNCHES_MODULE)
        hal.submit(commands)
        nanoseconds = reports.clock(self._library, code, LAUNCHES_MODULE) - start
        reports.append(self._library, code, LAUNCHES_MODULE, name, line, nanoseconds)

    def clear(self, code: Code, buffer: Register, size: Register) -> None:
        def body(code: Code, buffer: Register, size: Register) -> None:
            with code.when(size > 0):
                Hal(code).clear(self._commands(code)[0], buffer, size)
                self._advance(code, code.integer(UNNUMBERED), code.integer(UNNUMBERED))

        self._library.call(code, "clear", [buffer, size], body)

    def dispatch(self, code: Code, number: int, operands: list[Register]) -> None:
        name = name_for_target(f"dispatch{number}", self._machine)
        self._library.call(code, name, operands, partial(self._record, self._dispatches[number]))

    def _record(self, dispatch: Dispatch, code: Code, name: Register, line: Register, *operands: Register) -> None:
        interface = dispatch.interface
        registers = dict(zip([*interface.scalars, *interface.buffers], operands, strict=True))
        cubes = registers[interface.cubes]
        with code.when(cubes > 0):
            hal = Hal(code)
            commands = self._commands(code)[0]
            constants = [] if interface.spills else interface.pack(registers.__getitem__)
            spilled = interface.bits(registers.__getitem__) if interface.spills else []
            bindings = [hal.whole(registers[buffer]) for buffer in interface.buffers]
            if not self._machine.is_gpu:
                bindings.append(self._cpu_control_block(hal, commands, interface, spilled))
            elif interface.has_control:
                control = self._device_words(code)
                if spilled:
                    hal.update(commands, control, _HEADER_BYTES, spilled)
                bindings.append(hal.span(control, 0, interface.control_bytes))
            hal.dispatch(commands, dispatch.kernel, self._workgroups(hal, cubes), constants, bindings)
            self._advance(code, name, line)

    def _workgroups(self, hal: Hal, cubes: Register) -> list[Register]:
        """IREE's grid. On a GPU a workgroup is a cube. On the CPU it is a worker, which runs many."""
        if not self._machine.is_gpu:
            workers = hal.workers()
            return [select(cubes < workers, cubes, workers)]
        return gpu_grid(cubes)

    def _cpu_control_block(self, hal: Hal, commands: Register, interface: Interface, spilled: list[Register]) -> str:
        """Fill in the block that belongs to the launch's place in the batch, and return its binding."""
        code = commands.code
        control = self._host_words(code)
        start = self._length(code)[0] * self._control_stride + _HEADER_BYTES
        for position in COUNTER, COUNTER + 1:
            hal.store_word(control, start + WORD_BYTES * position, code.constant(0, I32))
        if interface.can_fault:
            hal.store_word(control, start + WORD_BYTES * FAULT_DISTANCE, start.resize(I32))
        if spilled:
            # One command takes a fraction of the time of a store for each word.
            hal.update(commands, control, start + _HEADER_BYTES, spilled)
        return hal.span(control, start, interface.control_bytes)
