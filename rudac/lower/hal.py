"""The instructions of IREE's hardware layer that host code needs.

The layers above it copy the tensors that a loop changes, and drop writes that nothing reads.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rudac.ir.dtypes import BOOL, I32, I64, DType
from rudac.ir.machine import Machine
from rudac.lower.mlir import Code, Register, names, quoted, select, type_name

BUFFER, VIEW = "!hal.buffer", "!hal.buffer_view"
DEVICE = "@__device"
_INVALID_ARGUMENT = 3

#: Commands go to the device in batches, since each wait costs more than a small kernel. A batch holds on to its
#: tensors, so it also ends once so many bytes have been allocated.
_BATCH_LAUNCHES, _BATCH_BYTES = 64, 1 << 20
_COMMANDS = "!hal.command_buffer"


class Hal:
    def __init__(self, code: Code, machine: Machine) -> None:
        self._code, self._is_gpu = code, machine.is_gpu
        self._batch: dict[str, str] = {}
        self._device = f"{code.handle(f'util.global.load {DEVICE} : !hal.device')} : !hal.device"
        self._anywhere = f"affinity({code.integer(-1)})"

    def _whole(self, buffer: str) -> str:
        length = self._code.handle(f"hal.buffer.length<{buffer} : {BUFFER}> : index")
        return f"({buffer} : {BUFFER})[{self._code.to_index(0)}, {length}]"

    def _dense(self, shape: Sequence[Register], dtype: DType) -> str:
        signedness = {"i": "s", "u": "u"}.get(dtype.kind, "")
        element = self._code.handle(f"hal.element_type<{signedness}{type_name(dtype)}> : i32")
        encoding = self._code.handle("hal.encoding_type<dense_row_major> : i32")
        return f"shape([{names([self._code.to_index(size) for size in shape])}]) type({element}) encoding({encoding})"

    def require(self, condition: Register, message: str) -> None:
        # IREE fails to compile a check whose status it can prove to be 0, so only a failure reaches one.
        with self._code.when(~condition):
            self._code.emit(f"util.status.check_ok {self._code.constant(_INVALID_ARGUMENT, I32)}, {quoted(message)}")

    def allocate(self, count: Register, dtype: DType) -> str:
        code = self._code
        # IREE cannot bind an empty buffer.
        size = code.to_index(length := select(count > 0, count, 1) * dtype.itemsize)
        if self._batch:
            self._hold(length)
        allocator = code.handle(f"hal.device.allocator<{self._device}> : !hal.allocator")
        memory = code.handle(f'hal.memory_type<"DeviceLocal{"" if self._is_gpu else "|HostVisible"}"> : i32')
        usage = code.handle(f'hal.buffer_usage<"Transfer|DispatchStorage{"" if self._is_gpu else "|Mapping"}"> : i32')
        return code.handle(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> {self._anywhere} type({memory}) usage({usage})"
            f" : {BUFFER}{{{size}}}"
        )

    def filled(self, words: dict[int, Register]) -> str:
        """A new buffer with words at the given positions."""
        code, count = self._code, max(words) + 1
        buffer, length = self.allocate(code.integer(count), I32), code.to_index(4 * count)
        if not self._is_gpu:
            for position, word in words.items():
                code.emit(f"hal.buffer.store<{buffer} : {BUFFER}>[{code.to_index(4 * position)}] value({word} : i32)")
            return buffer
        source = code.handle(f"util.buffer.alloc uninitialized : !util.buffer{{{length}}}")
        for position, word in words.items():
            place = f"{code.to_index(4 * position)} for {code.to_index(4)}"
            code.emit(f"util.buffer.store {word}, {source}[{place}] : i32 -> !util.buffer{{{length}}}")
        ends = f"source({source} : !util.buffer{{{length}}})[{code.to_index(0)}] target({buffer} : {BUFFER})"
        self._record("update_buffer", f"{ends}[{code.to_index(0)}] length({length})")
        return buffer

    def wrap(self, buffer: str, shape: Sequence[Register], dtype: DType) -> str:
        whole, dense = self._whole(buffer), self._dense(shape, dtype)
        return self._code.handle(f"hal.buffer_view.create buffer{whole} {dense} : {VIEW}")

    def unwrap(self, view: str, rank: int, dtype: DType, name: str) -> tuple[str, list[Register]]:
        """A view's buffer and sizes. A view of another rank or type is refused."""
        code, operand = self._code, f"<{view} : {VIEW}>"
        sizes = [code.handle(f"hal.buffer_view.dim{operand}[{axis}] : index") for axis in range(rank)]
        shape = [code.value(f"arith.index_cast {size} : index to i64", I64) for size in sizes]
        code.emit(f"hal.buffer_view.assert{operand} message({quoted(name)}) {self._dense(shape, dtype)}")
        return code.handle(f"hal.buffer_view.buffer{operand} : {BUFFER}"), shape

    def workers(self) -> Register:
        found, count = self._code.fresh(BOOL), self._code.fresh(I64)
        query = f'hal.device.query<{self._device}> key("hal.dispatch" :: "concurrency") : i1, i64 = 1 : i64'
        self._code.emit(query, [found, count])
        return count

    def dispatch(self, kernel: str, workgroups: list[Register], words: list[Register], buffers: list[str]) -> None:
        """Add a kernel to the batch. `kernel` is its export's full symbol."""
        code, device, symbol = self._code, self._device, kernel.partition("::")[0]
        executable = code.handle(f"hal.executable.lookup device({device}) executable({symbol}) : !hal.executable")
        target = f"target({executable} : !hal.executable)"
        ordinal = code.handle(f"hal.executable.lookup.function {target} function({kernel}) : i64")
        grid = names([code.to_index(count) for count in workgroups] + [code.to_index(1)] * (3 - len(workgroups)))
        constants = f"constants([{names(words)}])" if words else ""
        bindings = f"bindings([{names([self._whole(buffer) for buffer in buffers])}])"
        self._record("dispatch", f"{target}[{ordinal}] workgroups([{grid}]) {constants} {bindings}")
        with code.when(self._hold(_BATCH_BYTES // _BATCH_LAUNCHES) >= _BATCH_BYTES):
            self._submit()
            self._begin()

    def _record(self, command: str, operands: str) -> None:
        commands = f"<{self._get(_COMMANDS)} : {_COMMANDS}>"
        stages = 'source("Dispatch|Transfer|CommandRetire") target("CommandIssue|Dispatch|Transfer")'
        self._code.emit(f'hal.command_buffer.{command}{commands} {operands} flags("None")')
        self._code.emit(f'hal.command_buffer.execution_barrier{commands} {stages} flags("None")')

    def _get(self, type: str) -> Register:
        text = f"util.list.get {self._batch[type]}[{self._code.to_index(0)}] : !util.list<{type}>"
        return self._code.value(text, I64)

    def _set(self, type: str, value: object) -> None:
        self._code.emit(f"util.list.set {self._batch[type]}[{self._code.to_index(0)}], {value} : !util.list<{type}>")

    def _hold(self, size: int | Register) -> Register:
        self._set("i64", held := self._get("i64") + size)
        return held

    @contextmanager
    def batching(self) -> Iterator[None]:
        """The open batch, and the bytes that it holds, are in lists. IREE loses a global's stores in a branch."""
        code = self._code
        for type in (_COMMANDS, "i64"):
            cell = self._batch[type] = code.handle(f"util.list.create : !util.list<{type}>")
            code.emit(f"util.list.resize {cell}, {code.to_index(1)} : !util.list<{type}>")
        self._begin()
        yield
        with code.when(self._get("i64") > 0):
            self._submit()

    def _begin(self) -> None:
        kind = f'mode("OneShot") categories("Transfer|Dispatch") {self._anywhere}'
        self._set(
            _COMMANDS, self._code.handle(f"hal.command_buffer.create device({self._device}) {kind} : {_COMMANDS}")
        )
        self._set("i64", self._code.integer(0))

    def _submit(self) -> None:
        code, device, commands = self._code, self._device, self._get(_COMMANDS)
        code.emit(f"hal.command_buffer.finalize<{commands} : {_COMMANDS}>")
        done = code.handle(f'hal.fence.create device({device}) flags("None") : !hal.fence')
        fences = f"wait({code.handle('util.null : !hal.fence')}) signal({done})"
        code.emit(f'hal.device.queue.execute<{device}> {self._anywhere} {fences} commands({commands}) flags("None")')
        forever = code.constant(-1, I32)
        status = code.handle(f'hal.fence.await until([{done}]) timeout_millis({forever}) flags("None") : i32')
        code.emit(f'util.status.check_ok {status}, "a kernel failed"')
