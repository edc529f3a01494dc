"""Host code's commands go to the device in batches, since each wait costs more than a small kernel.

A module has two buffers for as long as it is loaded. The host can read and write the first, which opens with a call's
fault word. On the CPU, the control block of each launch in the open batch follows. A GPU's launches take turns with
the second buffer as their control block, and its fault word is copied to the first when the call ends.
"""

from collections.abc import Sequence

from rudac.ir.dtypes import I32, I64, DType
from rudac.lower.dispatch import CONTROL_WORDS, COUNTER, FAULT_DISTANCE, NO_FAULT, Interface
from rudac.lower.host.hal import BUFFER, COMMANDS, Hal
from rudac.lower.host.virtual_machine import HostCode
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.syntax import commas
from rudac.targets.machine import Machine

#: A batch holds on to its tensors, so it also ends before so many bytes have been allocated.
MAX_COMMANDS, MAX_BYTES = 64, 1 << 20

_ON_HOST, _ON_DEVICE = "@__host_words", "@__device_words"
#: The open batch: its commands, how many they are, and the bytes that have been allocated meanwhile.
_CELLS = COMMANDS, "i64", "i64"


class Cell:
    """A variable, as a list of one item. IREE loses a global's stores in a branch."""

    def __init__(self, code: Code, type: str, name: str | None = None) -> None:
        self._code, self.type = code, f"!util.list<{type}>"
        self.name = name or code.handle(f"util.list.create : {self.type}")
        if name is None:
            code.emit(f"util.list.resize {self.name}, {code.to_index(1)} : {self.type}")

    def get(self) -> Register:
        return self._code.value(f"util.list.get {self.name}[{self._code.to_index(0)}] : {self.type}", I64)

    def set(self, value: object) -> None:
        self._code.emit(f"util.list.set {self.name}[{self._code.to_index(0)}], {value} : {self.type}")


def largest_control_block(interfaces: Sequence[Interface]) -> int:
    return max((interface.control_bytes for interface in interfaces), default=4 * CONTROL_WORDS)


def declarations(machines: Sequence[Machine], interfaces: Sequence[Interface]) -> list[str]:
    """The module's two buffers, and the function that its calls share."""
    control_bytes = largest_control_block(interfaces)
    start, on_gpu = HostCode(), any(machine.is_gpu for machine in machines)
    sizes = {_ON_HOST: 4 * CONTROL_WORDS + MAX_COMMANDS * control_bytes} | (
        {_ON_DEVICE: control_bytes} if on_gpu else {}
    )
    for name, size in sizes.items():
        buffer = Hal(start).allocate(start.integer(size), on_device=name == _ON_DEVICE, on_host=name == _ON_HOST)
        start.emit(f"util.global.store {buffer}, {name} : {BUFFER}")
    return [
        *(f"util.global private {name} : {BUFFER}" for name in sizes),
        f"util.initializer {{\n{start}\nutil.return\n}}",
        _advance(),
    ]


def _advance() -> str:
    """The function that counts more commands and bytes, and runs the batch once it is full.

    Tensors that only the batch still holds are thus freed before a large one is allocated.
    """
    code = HostCode()
    hal, more_commands, more_bytes = Hal(code), code.fresh(I64), code.fresh(I64)
    commands, count, held = cells = [Cell(code, type, code.fresh(I64).name) for type in _CELLS]
    count.set(counted := count.get() + more_commands)
    held.set(total := held.get() + more_bytes)
    with code.when((counted >= MAX_COMMANDS) | ((total >= MAX_BYTES) & (more_bytes > 0) & (counted > 0))):
        hal.submit(commands.get())
        commands.set(hal.open_commands())
        count.set(code.integer(0))
        held.set(more_bytes)
    parameters = commas(
        [*(f"{cell.name}: {cell.type}" for cell in cells), f"{more_commands}: i64", f"{more_bytes}: i64"]
    )
    header = f"util.func private @__advance({parameters}) attributes {{inlining_policy = #util.inline.never}}"
    return f"{header} {{\n{code}\nutil.return\n}}"


class Batches:
    """The open batch of one call, whose launches have the given interfaces."""

    def __init__(self, code: Code, hal: Hal, machine: Machine, interfaces: Sequence[Interface]) -> None:
        self._code, self._hal, self._is_gpu = code, hal, machine.is_gpu
        self._can_fault = any(interface.can_fault for interface in interfaces)
        self._stride = largest_control_block(interfaces)
        self._host_words = code.handle(f"util.global.load {_ON_HOST} : {BUFFER}")
        self._control = code.handle(f"util.global.load {_ON_DEVICE} : {BUFFER}") if self._is_gpu else self._host_words
        self._commands, self._count, self._bytes = (Cell(code, type) for type in _CELLS)
        self._commands.set(hal.open_commands())
        self._count.set(code.integer(0))
        self._bytes.set(code.integer(0))
        if self._can_fault and self._is_gpu:
            hal.update(self._commands.get(), self._control, 0, [code.constant(NO_FAULT, I32)])
        elif self._can_fault:
            hal.store(self._host_words, 0, code.constant(NO_FAULT, I32))

    def _advance(self, commands: int = 0, size: int | Register = 0) -> None:
        cells = self._commands, self._count, self._bytes
        operands = commas([*(cell.name for cell in cells), self._code.integer(commands), self._code.integer(size)])
        self._code.emit(f"util.call @__advance({operands}) : ({commas([cell.type for cell in cells])}, i64, i64) -> ()")

    def allocate(self, count: Register, dtype: DType) -> str:
        self._advance(size=(size := tensor_bytes(count, dtype)))
        return self._hal.allocate(size, on_device=True, on_host=not self._is_gpu)

    def clear(self, buffer: str, size: Register) -> None:
        with self._code.when(size > 0):
            self._hal.clear(self._commands.get(), buffer, size)
            self._advance(commands=1)

    def _control_block(self, interface: Interface, spilled: list[Register]) -> str:
        """Fill in a launch's control block, and return its binding."""
        code, hal = self._code, self._hal
        if self._is_gpu:
            if spilled:
                hal.update(self._commands.get(), self._control, 4 * CONTROL_WORDS, spilled)
            return hal.span(self._control, 0, interface.control_bytes)
        start, zero = self._count.get() * self._stride + 4 * CONTROL_WORDS, code.constant(0, I32)
        words = {COUNTER: zero, COUNTER + 1: zero, **dict(enumerate(spilled, CONTROL_WORDS))}
        if interface.can_fault:
            words[FAULT_DISTANCE] = start.resize(I32)
        for position, word in words.items():
            hal.store(self._control, start + 4 * position, word)
        return hal.span(self._control, start, interface.control_bytes)

    def dispatch(
        self, kernel: str, interface: Interface, grid: list[Register], words: list[Register], buffers: list[str]
    ) -> None:
        constants, spilled = ([], words) if interface.spills else (words, [])
        bindings = [self._hal.whole(buffer) for buffer in buffers]
        if interface.has_control:
            bindings.append(self._control_block(interface, spilled))
        self._hal.dispatch(self._commands.get(), kernel, grid, constants, bindings)
        self._advance(commands=1)

    def finish(self) -> Register | None:
        """Run what is left. Returns the fault word, if a kernel can fault."""
        if self._can_fault and self._is_gpu:
            self._hal.copy(self._commands.get(), self._control, self._host_words, 4)
            self._hal.submit(self._commands.get())
        else:
            with self._code.when(self._count.get() > 0):
                self._hal.submit(self._commands.get())
        return self._hal.load(self._host_words, 0) if self._can_fault else None


def tensor_bytes(count: Register, dtype: DType) -> Register:
    """IREE cannot bind an empty buffer."""
    return select(count > 0, count, 1) * dtype.itemsize
