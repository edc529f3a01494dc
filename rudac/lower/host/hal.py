"""The instructions of IREE's hardware abstraction layer (HAL) that host code needs.

Host code is written at this level because the layers above it copy the tensors that a loop changes, and drop writes
that nothing reads.
"""

from collections.abc import Sequence
from enum import Enum, IntEnum
from itertools import accumulate

from rudac.ir.dtypes import BOOL, I32, I64, U8, DType
from rudac.lower.dispatch import WORD_BYTES, KernelSymbol
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.syntax import commas, opaque_type, quoted, type_name
from rudac.targets.machine import Machine

BUFFER = opaque_type("!hal.buffer")
BUFFER_VIEW = opaque_type("!hal.buffer_view")
COMMAND_BUFFER = opaque_type("!hal.command_buffer")
FENCE = opaque_type("!hal.fence")
#: Memory of the virtual machine's own.
BYTES = opaque_type("!util.buffer")
#: The global that holds the device on which the module was loaded.
DEVICE = "@__device"
#: The most that one command can write from the host's memory.
_MAX_UPDATE_BYTES = 64 << 10


class Status(IntEnum):
    """The codes of IREE's with which a call fails."""

    INVALID_ARGUMENT = 3
    OUT_OF_RANGE = 11


class Memory(Enum):
    """Where a buffer is, by IREE's name. The host can read and write all but `DEVICE`."""

    DEVICE = "DeviceLocal"
    HOST = "HostLocal|DeviceVisible"
    #: Only the CPU has this.
    UNIFIED = "DeviceLocal|HostVisible"


def tensor_memory(machine: Machine) -> Memory:
    return Memory.DEVICE if machine.is_gpu else Memory.UNIFIED


def tensor_bytes(count: Register, dtype: DType) -> Register:
    """The size of a buffer for so many elements. It has at least one, because IREE cannot bind an empty buffer."""
    return select(count > 0, count, 1) * dtype.itemsize


def device_id(machine: Machine) -> str:
    """IREE's name for the machine's kind of device."""
    return machine.driver if machine.is_gpu else "local"


def _typed(register: Register) -> str:
    return f"{register} : {register.type}"


def constant_bytes(code: Code, data: bytes) -> Register:
    elements = f'dense<"0x{data.hex()}"> : vector<{len(data)}xi8>'
    return code.value(f"util.buffer.constant : {BYTES.name} = {elements}", BYTES)


def packed(code: Code, integers: Sequence[Register]) -> Register:
    """Integers of 32 or 64 bits in a row. Each has to be aligned there."""
    *offsets, size = accumulate((integer.dtype.itemsize for integer in integers), initial=0)
    sized_type = f"{BYTES.name}{{{code.to_index(size)}}}"
    row = code.value(f"util.buffer.alloc uninitialized : {sized_type}", BYTES)
    for offset, integer in zip(offsets, integers, strict=True):
        place = f"{code.to_index(offset)} for {code.to_index(integer.dtype.itemsize)}"
        code.emit(f"util.buffer.store {integer}, {row}[{place}] : {integer.type} -> {sized_type}")
    return row


def load_device(code: Code) -> str:
    """The module's device, as an operand with its type."""
    device = code.handle(f"util.global.load {DEVICE} : !hal.device")
    return f"{device} : !hal.device"


def is_device_of(code: Code, device: str, machine: Machine) -> Register:
    """Whether the device is of the machine's kind."""
    found, matches = code.fresh(BOOL), code.fresh(BOOL)
    key = f'"hal.device.id" :: "{device_id(machine)}*"'
    code.emit(f"hal.device.query<{device}> key({key}) : i1, i1 = false", [found, matches])
    return matches


class Hal:
    """Appends instructions for the module's device to one function. Sizes and offsets are in bytes."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._device = load_device(code)
        self._any_queue = f"affinity({code.integer(-1)})"

    def fail(self, status: Status, message: str) -> None:
        """End the call. It takes no condition: IREE cannot compile a check whose status it can prove to be 0."""
        self._code.emit(f"util.status.check_ok {self._code.constant(status, I32)}, {quoted(message)}")

    def workers(self) -> Register:
        """The threads that run a CPU's kernels."""
        found, count = self._code.fresh(BOOL), self._code.fresh(I64)
        query = f'hal.device.query<{self._device}> key("hal.dispatch" :: "concurrency") : i1, i64 = 1 : i64'
        self._code.emit(query, [found, count])
        return count

    # Buffers

    def allocate(self, size: Register, memory: Memory) -> Register:
        code = self._code
        uses = "Transfer|DispatchStorage" if memory is Memory.DEVICE else "Transfer|DispatchStorage|Mapping"
        allocator = code.handle(f"hal.device.allocator<{self._device}> : !hal.allocator")
        memory_type = code.handle(f'hal.memory_type<"{memory.value}"> : i32')
        usage = code.handle(f'hal.buffer_usage<"{uses}"> : i32')
        return code.value(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> {self._any_queue} type({memory_type})"
            f" usage({usage}) : {BUFFER}{{{code.to_index(size)}}}",
            BUFFER,
        )

    def upload(self, data: bytes) -> Register:
        """A buffer on the device that holds these bytes."""
        code = self._code
        data += bytes(-len(data) % WORD_BYTES)
        buffer = self.allocate(code.integer(len(data)), Memory.DEVICE)
        commands = self.new_command_buffer()
        for start in range(0, len(data), _MAX_UPDATE_BYTES):
            piece = data[start : start + _MAX_UPDATE_BYTES]
            self._update_from(commands, buffer, start, constant_bytes(code, piece), len(piece))
        self.submit(commands)
        return buffer

    def null(self, dtype: DType) -> Register:
        return self._code.value(f"util.null : {dtype}", dtype)

    def part(self, buffer: Register, start: Register, size: Register) -> Register:
        """Part of a buffer, as a buffer."""
        place = f"[{self._code.to_index(start)}, {self._code.to_index(size)}]"
        return self._code.value(f"hal.buffer.subspan<{_typed(buffer)}>{place} : {BUFFER}", BUFFER)

    def span(self, buffer: Register, start: int | Register, size: int | Register) -> str:
        """Part of a buffer, as an operand."""
        return f"({_typed(buffer)})[{self._code.to_index(start)}, {self._code.to_index(size)}]"

    def whole(self, buffer: Register) -> str:
        """The `span` of all of a buffer."""
        length = self._code.handle(f"hal.buffer.length<{_typed(buffer)}> : index")
        return f"({_typed(buffer)})[{self._code.to_index(0)}, {length}]"

    def load_word(self, buffer: Register, start: int) -> Register:
        return self._code.value(f"hal.buffer.load<{_typed(buffer)}>[{self._code.to_index(start)}] : i32", I32)

    def store_word(self, buffer: Register, start: int | Register, word: Register) -> None:
        self._code.emit(f"hal.buffer.store<{_typed(buffer)}>[{self._code.to_index(start)}] value({_typed(word)})")

    # Buffer views, which are dense tensors as IREE's own tools pass them

    def _view_metadata(self, shape: Sequence[Register], dtype: DType) -> str:
        code = self._code
        signedness = {"i": "s", "u": "u"}.get(dtype.kind, "")
        element = code.handle(f"hal.element_type<{signedness}{type_name(dtype)}> : i32")
        encoding = code.handle("hal.encoding_type<dense_row_major> : i32")
        return f"shape([{commas(code.to_index(size) for size in shape)}]) type({element}) encoding({encoding})"

    def wrap(self, buffer: Register, shape: Sequence[Register], dtype: DType) -> Register:
        operands = f"buffer{self.whole(buffer)} {self._view_metadata(shape, dtype)}"
        return self._code.value(f"hal.buffer_view.create {operands} : {BUFFER_VIEW}", BUFFER_VIEW)

    def unwrap(self, view: Register, rank: int, dtype: DType, name: str) -> tuple[Register, list[Register]]:
        """A view's buffer and shape. A view of another rank or type is refused, by that name."""
        code = self._code
        sizes = [code.handle(f"hal.buffer_view.dim<{_typed(view)}>[{axis}] : index") for axis in range(rank)]
        shape = [code.value(f"arith.index_cast {size} : index to i64", I64) for size in sizes]
        wanted = self._view_metadata(shape, dtype)
        code.emit(f"hal.buffer_view.assert<{_typed(view)}> message({quoted(name)}) {wanted}")
        return code.value(f"hal.buffer_view.buffer<{_typed(view)}> : {BUFFER}", BUFFER), shape

    # Commands. They are recorded in a command buffer, and each waits for the one before.

    def new_command_buffer(self) -> Register:
        kind = f'mode("OneShot") categories("Transfer|Dispatch") {self._any_queue}'
        text = f"hal.command_buffer.create device({self._device}) {kind} : {COMMAND_BUFFER}"
        return self._code.value(text, COMMAND_BUFFER)

    def _record(self, commands: Register, name: str, operands: str) -> None:
        stages = 'source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer")'
        self._code.emit(f'hal.command_buffer.{name}<{_typed(commands)}> {operands} flags("None")')
        self._code.emit(f'hal.command_buffer.execution_barrier<{_typed(commands)}> {stages} flags("None")')

    def update(self, commands: Register, buffer: Register, start: int | Register, integers: list[Register]) -> None:
        """Write the integers, `packed`."""
        size = sum(integer.dtype.itemsize for integer in integers)
        self._update_from(commands, buffer, start, packed(self._code, integers), size)

    def _update_from(
        self, commands: Register, buffer: Register, start: int | Register, source: Register, size: int
    ) -> None:
        code = self._code
        length = code.to_index(size)
        source_operand = f"source({source} : !util.buffer{{{length}}})[{code.to_index(0)}]"
        target_operand = f"target({_typed(buffer)})[{code.to_index(start)}]"
        self._record(commands, "update_buffer", f"{source_operand} {target_operand} length({length})")

    def clear(self, commands: Register, buffer: Register, size: Register) -> None:
        zero = self._code.constant(0, U8)
        self._record(commands, "fill_buffer", f"target{self.span(buffer, 0, size)} pattern({_typed(zero)})")

    def copy(self, commands: Register, source: Register, target: Register, size: int) -> None:
        start = self._code.to_index(0)
        ends = f"source({_typed(source)})[{start}] target({_typed(target)})[{start}]"
        self._record(commands, "copy_buffer", f"{ends} length({self._code.to_index(size)})")

    def look_up(self, kernel: KernelSymbol) -> tuple[str, Register]:
        """A kernel's executable, as an operand, and the number of its function there."""
        executable = self._code.handle(
            f"hal.executable.lookup device({self._device}) executable(@{kernel.executable}) : !hal.executable"
        )
        target = f"target({executable} : !hal.executable)"
        return target, self._code.value(f"hal.executable.lookup.function {target} function({kernel}) : i64", I64)

    def dispatch(
        self,
        commands: Register,
        kernel: KernelSymbol,
        workgroups: list[Register],
        constants: list[Register],
        bindings: list[str],
    ) -> None:
        """Run a kernel on a grid of up to three axes. Each binding is a `span`."""
        code = self._code
        target, function = self.look_up(kernel)
        grid = [code.to_index(count) for count in workgroups]
        grid += [code.to_index(1)] * (3 - len(grid))
        words = f"constants([{commas(constants)}])" if constants else ""
        operands = f"{target}[{function}] workgroups([{commas(grid)}]) {words} bindings([{commas(bindings)}])"
        self._record(commands, "dispatch", operands)

    def submit(self, commands: Register) -> None:
        """Run the commands, and wait for them."""
        code = self._code
        code.emit(f"hal.command_buffer.finalize<{_typed(commands)}>")
        done = self.new_fence()
        no_fence = code.handle("util.null : !hal.fence")
        code.emit(
            f"hal.device.queue.execute<{self._device}> {self._any_queue} wait({no_fence}) signal({done})"
            f' commands({commands}) flags("None")'
        )
        self.wait(done, "a kernel failed")

    def new_fence(self) -> Register:
        return self._code.value(f'hal.fence.create device({self._device}) flags("None") : {FENCE.name}', FENCE)

    def wait(self, done: Register, failure: str) -> None:
        code = self._code
        forever = code.constant(-1, I32)
        status = code.handle(f'hal.fence.await until([{done}]) timeout_millis({forever}) flags("None") : i32')
        code.emit(f"util.status.check_ok {status}, {quoted(failure)}")
