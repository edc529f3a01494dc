"""The instructions of IREE's hardware layer that host code needs.

The layers above it copy the tensors that a loop changes, and drop writes that nothing reads.
"""

from collections.abc import Sequence

from rudac.ir.dtypes import BOOL, I32, I64, U8, DType
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.syntax import commas, quoted, type_name

BUFFER, VIEW, COMMANDS = "!hal.buffer", "!hal.buffer_view", "!hal.command_buffer"
DEVICE = "@__device"
#: IREE's status codes.
INVALID_ARGUMENT, OUT_OF_RANGE = 3, 11


class Hal:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._device = f"{code.handle(f'util.global.load {DEVICE} : !hal.device')} : !hal.device"
        self._anywhere = f"affinity({code.integer(-1)})"

    def fail(self, status: int, message: str) -> None:
        """IREE fails to compile a check whose status it can prove to be 0, so only a failure reaches one."""
        self._code.emit(f"util.status.check_ok {self._code.constant(status, I32)}, {quoted(message)}")

    def workers(self) -> Register:
        found, count = self._code.fresh(BOOL), self._code.fresh(I64)
        query = f'hal.device.query<{self._device}> key("hal.dispatch" :: "concurrency") : i1, i64 = 1 : i64'
        self._code.emit(query, [found, count])
        return count

    # Buffers

    def allocate(self, size: Register, on_device: bool, on_host: bool) -> str:
        """So many bytes. Only on the CPU can they be in both places."""
        code = self._code
        kind = ("DeviceLocal" + "|HostVisible" * on_host) if on_device else "HostLocal|DeviceVisible"
        allocator = code.handle(f"hal.device.allocator<{self._device}> : !hal.allocator")
        memory = code.handle(f'hal.memory_type<"{kind}"> : i32')
        usage = code.handle(f'hal.buffer_usage<"Transfer|DispatchStorage{"|Mapping" * on_host}"> : i32')
        return code.handle(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> {self._anywhere} type({memory}) usage({usage})"
            f" : {BUFFER}{{{code.to_index(size)}}}"
        )

    def span(self, buffer: str, start: int | Register, size: int | Register) -> str:
        return f"({buffer} : {BUFFER})[{self._code.to_index(start)}, {self._code.to_index(size)}]"

    def whole(self, buffer: str) -> str:
        length = self._code.handle(f"hal.buffer.length<{buffer} : {BUFFER}> : index")
        return f"({buffer} : {BUFFER})[{self._code.to_index(0)}, {length}]"

    def load(self, buffer: str, start: int) -> Register:
        return self._code.value(f"hal.buffer.load<{buffer} : {BUFFER}>[{self._code.to_index(start)}] : i32", I32)

    def store(self, buffer: str, start: int | Register, word: Register) -> None:
        self._code.emit(f"hal.buffer.store<{buffer} : {BUFFER}>[{self._code.to_index(start)}] value({word} : i32)")

    def _dense(self, shape: Sequence[Register], dtype: DType) -> str:
        signedness = {"i": "s", "u": "u"}.get(dtype.kind, "")
        element = self._code.handle(f"hal.element_type<{signedness}{type_name(dtype)}> : i32")
        encoding = self._code.handle("hal.encoding_type<dense_row_major> : i32")
        return f"shape([{commas([self._code.to_index(size) for size in shape])}]) type({element}) encoding({encoding})"

    def wrap(self, buffer: str, shape: Sequence[Register], dtype: DType) -> str:
        whole, dense = self.whole(buffer), self._dense(shape, dtype)
        return self._code.handle(f"hal.buffer_view.create buffer{whole} {dense} : {VIEW}")

    def unwrap(self, view: str, rank: int, dtype: DType, name: str) -> tuple[str, list[Register]]:
        """A view's buffer and sizes. A view of another rank or type is refused."""
        code, operand = self._code, f"<{view} : {VIEW}>"
        sizes = [code.handle(f"hal.buffer_view.dim{operand}[{axis}] : index") for axis in range(rank)]
        shape = [code.value(f"arith.index_cast {size} : index to i64", I64) for size in sizes]
        code.emit(f"hal.buffer_view.assert{operand} message({quoted(name)}) {self._dense(shape, dtype)}")
        return code.handle(f"hal.buffer_view.buffer{operand} : {BUFFER}"), shape

    # Commands, each of which waits for the one before

    def open_commands(self) -> str:
        kind = f'mode("OneShot") categories("Transfer|Dispatch") {self._anywhere}'
        return self._code.handle(f"hal.command_buffer.create device({self._device}) {kind} : {COMMANDS}")

    def _record(self, commands: Register, name: str, operands: str) -> None:
        stages = 'source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer")'
        self._code.emit(f'hal.command_buffer.{name}<{commands} : {COMMANDS}> {operands} flags("None")')
        self._code.emit(f'hal.command_buffer.execution_barrier<{commands} : {COMMANDS}> {stages} flags("None")')

    def update(self, commands: Register, buffer: str, start: int, words: list[Register]) -> None:
        code, length = self._code, self._code.to_index(4 * len(words))
        source = code.handle(f"util.buffer.alloc uninitialized : !util.buffer{{{length}}}")
        for position, word in enumerate(words):
            place = f"{code.to_index(4 * position)} for {code.to_index(4)}"
            code.emit(f"util.buffer.store {word}, {source}[{place}] : i32 -> !util.buffer{{{length}}}")
        ends = f"source({source} : !util.buffer{{{length}}})[{code.to_index(0)}] target({buffer} : {BUFFER})"
        self._record(commands, "update_buffer", f"{ends}[{code.to_index(start)}] length({length})")

    def clear(self, commands: Register, buffer: str, size: Register) -> None:
        zero = self._code.constant(0, U8)
        self._record(commands, "fill_buffer", f"target{self.span(buffer, 0, size)} pattern({zero} : i8)")

    def copy(self, commands: Register, source: str, target: str, size: int) -> None:
        start, length = self._code.to_index(0), self._code.to_index(size)
        ends = f"source({source} : {BUFFER})[{start}] target({target} : {BUFFER})[{start}]"
        self._record(commands, "copy_buffer", f"{ends} length({length})")

    def dispatch(
        self, commands: Register, kernel: str, workgroups: list[Register], words: list[Register], bindings: list[str]
    ) -> None:
        """`kernel` is its export's full symbol."""
        code, device, symbol = self._code, self._device, kernel.partition("::")[0]
        executable = code.handle(f"hal.executable.lookup device({device}) executable({symbol}) : !hal.executable")
        target = f"target({executable} : !hal.executable)"
        ordinal = code.handle(f"hal.executable.lookup.function {target} function({kernel}) : i64")
        grid = commas([code.to_index(count) for count in workgroups] + [code.to_index(1)] * (3 - len(workgroups)))
        constants = f"constants([{commas(words)}])" if words else ""
        operands = f"{target}[{ordinal}] workgroups([{grid}]) {constants} bindings([{commas(bindings)}])"
        self._record(commands, "dispatch", operands)

    def submit(self, commands: Register) -> None:
        """Run the commands, and wait for them."""
        code, device = self._code, self._device
        code.emit(f"hal.command_buffer.finalize<{commands} : {COMMANDS}>")
        done = code.handle(f'hal.fence.create device({device}) flags("None") : !hal.fence')
        fences = f"wait({code.handle('util.null : !hal.fence')}) signal({done})"
        code.emit(f'hal.device.queue.execute<{device}> {self._anywhere} {fences} commands({commands}) flags("None")')
        forever = code.constant(-1, I32)
        status = code.handle(f'hal.fence.await until([{done}]) timeout_millis({forever}) flags("None") : i32')
        code.emit(f'util.status.check_ok {status}, "a kernel failed"')
