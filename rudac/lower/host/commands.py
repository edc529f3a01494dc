"""Host code that lists a call's commands, for rudac's runtime to put on a CUDA stream.

IREE's CUDA driver runs everything on a stream of its own, from another thread, so it can neither follow the caller's
stream nor be captured in a graph. Here a buffer is just its address. `rudac.ir.signature` describes the commands.

The caller gives each call a workspace. It opens with the control block, and the arena follows.
"""

from collections.abc import Sequence
from functools import partial

from rudac.ir.dtypes import I32, I64
from rudac.ir.signature import Command
from rudac.lower.dispatch import CONTROL_WORDS, NO_FAULT, WORD_BYTES, Dispatch
from rudac.lower.host.batches import gpu_grid
from rudac.lower.host.functions import Library
from rudac.lower.host.hal import BYTES, Hal, constant_bytes, packed
from rudac.lower.host.virtual_machine import VmList
from rudac.lower.mlir.code import Code, Register
from rudac.lower.rounding import round_up
from rudac.targets.machine import Machine

#: Of the arena in the workspace, and of each constant.
_ALIGNMENT = 256


def lists_commands(machine: Machine) -> bool:
    return machine.driver == "cuda"


class CommandList:
    """Its `dispatch` ops refer to `dispatches` by number, and so do the commands."""

    def __init__(self, library: Library, dispatches: Sequence[Dispatch]) -> None:
        self._library = library
        self._dispatches = dispatches
        interfaces = [dispatch.interface for dispatch in dispatches]
        self._can_fault = any(interface.can_fault for interface in interfaces)
        largest = max((each.control_bytes for each in interfaces if each.has_control), default=0)
        self.control_bytes = round_up(largest, _ALIGNMENT)
        #: All constants in a row, and where each starts.
        self._constants = bytearray()
        self._constant_offsets: dict[bytes, int] = {}

    # The module's state

    def _listed(self, code: Code) -> VmList:
        """Holds the call's list of commands."""
        return self._library.load_list(code, "listed_commands", VmList.type_of(BYTES), length=1)

    def _workspace(self, code: Code) -> VmList:
        return self._library.load_list(code, "workspace_address", I64, length=1)

    def _constants_address(self, code: Code) -> VmList:
        return self._library.load_list(code, "constants_address", I64, length=1)

    # What the runtime reads once

    def setup(self, code: Code) -> list[Register]:
        """Write this after the rest, which finds the constants."""
        names = "".join(f"{dispatch.kernel.export}\n" for dispatch in self._dispatches)
        return [constant_bytes(code, data + b"\0") for data in (names.encode(), bytes(self._constants))]

    def name_kernels(self, code: Code) -> list[Register]:
        """IREE drops a kernel that no function names."""
        kernels = dict.fromkeys(dispatch.kernel for dispatch in self._dispatches)
        return [Hal(code).look_up(kernel)[1] for kernel in kernels]

    # A call

    def begin(self, code: Code, workspace: Register, constants: Register) -> None:
        self._listed(code)[0] = VmList.create(code, BYTES).register
        self._workspace(code)[0] = workspace
        self._constants_address(code)[0] = constants
        if self._can_fault:
            # The fault word, and the claim on the record beside it.
            self._add(code, Command.WRITE, workspace, *[code.constant(NO_FAULT, I32)] * 2)

    def finish(self, code: Code) -> Register:
        """Returns the list."""
        if self._can_fault:
            self._add(code, Command.REPORT, self._workspace(code)[0], code.integer(NO_FAULT))
        holder = self._listed(code)
        commands = holder[0]
        holder[0] = Hal(code).null(commands.dtype)
        return commands

    def temporary(self, code: Code, offset: Register) -> Register:
        return self._workspace(code)[0] + self.control_bytes + offset

    def constant(self, code: Code, data: bytes) -> Register:
        if data not in self._constant_offsets:
            self._constant_offsets[data] = len(self._constants)
            self._constants += data.ljust(round_up(len(data) or 1, _ALIGNMENT), b"\0")
        return self._constants_address(code)[0] + self._constant_offsets[data]

    def _add(self, code: Code, kind: Command, *integers: Register) -> None:
        VmList(self._listed(code)[0], BYTES).append(packed(code, [code.integer(kind.value), *integers]))

    def clear(self, code: Code, address: Register, size: Register) -> None:
        def body(code: Code, address: Register, size: Register) -> None:
            with code.when(size > 0):
                self._add(code, Command.CLEAR, address, size)

        self._library.call(code, "list_clear", [address, size], body)

    def dispatch(self, code: Code, number: int, operands: list[Register]) -> None:
        self._library.call(code, f"list_dispatch{number}", operands, partial(self._launch, number))

    def _launch(self, number: int, code: Code, name: Register, line: Register, *operands: Register) -> None:
        interface = self._dispatches[number].interface
        registers = dict(zip([*interface.scalars, *interface.buffers], operands, strict=True))
        cubes = registers[interface.cubes]
        with code.when(cubes > 0):
            control = self._workspace(code)[0]
            parameters = [registers[buffer] for buffer in interface.buffers]
            if interface.has_control:
                parameters.append(control)
            scalars = interface.bits(registers.__getitem__)
            if interface.spills:
                self._add(code, Command.WRITE, control + CONTROL_WORDS * WORD_BYTES, *scalars)
            else:
                parameters += scalars
            self._add(code, Command.LAUNCH, code.integer(number), name, line, *gpu_grid(cubes), *parameters)
