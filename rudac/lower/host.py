"""A program's own code, which IREE's virtual machine runs: checks, allocations and dispatches.

It is written in IREE's hardware layer. The layers above copy the tensors that a loop changes, and drop unread writes.
"""

from collections.abc import Callable
from dataclasses import dataclass

from rudac.errors import CompileError
from rudac.ir.core import Op, Program, Value
from rudac.ir.dtypes import BOOL, I32, I64, DType
from rudac.ir.ops import view_of
from rudac.ir.signature import Signature
from rudac.lower.dispatch import Interface
from rudac.lower.emitter import Emitter
from rudac.lower.mlir import Code, Register, names, quoted, select, type_name

BUFFER, VIEW = "!hal.buffer", "!hal.buffer_view"
_INVALID_ARGUMENT = 3
#: The virtual machine has no wide multiplication, and no tables.
_KERNEL_ONLY = ("mul_hi", "sin", "cos")


@dataclass(frozen=True)
class Function:
    parameters: list[str]
    results: list[str]
    body: Code


def _index(code: Code, number: int | Register) -> str:
    return code.handle(f"arith.index_cast {code.integer(number)} : i64 to index")


def _element_type(code: Code, dtype: DType) -> str:
    signedness = {"i": "s", "u": "u"}.get(dtype.kind, "")
    element = code.handle(f"hal.element_type<{signedness}{type_name(dtype)}> : i32")
    return f"type({element}) encoding({code.handle('hal.encoding_type<dense_row_major> : i32')})"


def _refuse_what_the_machine_lacks(op: Op) -> None:
    narrow = [value.dtype for value in (*op.args, *op.results) if value.type.is_scalar and 1 < value.dtype.bits < 32]
    if narrow or op.name in _KERNEL_ONLY:
        raise CompileError(
            f"a program's sizes, checks and control flow cannot use {narrow[0] if narrow else op.name}",
            "use a type of 32 or 64 bits" if narrow else "compute this in a kernel",
            op.location,
        )


class _Host(Emitter):
    """A `rehearsal` makes the checks and nothing else, so that a refused call has written nothing."""

    def __init__(self, export: Callable[[Op, Interface], str]) -> None:
        super().__init__(Code())
        self.export = export
        self.rehearsal = True
        self.buffers: dict[Value, str] = {}
        self.device = f"{self.code.handle('util.global.load @__device : !hal.device')} : !hal.device"
        self.anywhere = f"affinity({self.code.integer(-1)})"

    def op(self, op: Op) -> None:
        if op.name != "view":
            _refuse_what_the_machine_lacks(op)
        if op.name not in (("launch", "alloc") if self.rehearsal else ("require",)):
            super().op(op)

    def emit_require(self, op: Op) -> None:
        # IREE fails to compile a check whose status it can prove to be 0, so only a failure reaches one.
        with self.code.when(~self.scalar(op.args[0])):
            status = self.code.constant(_INVALID_ARGUMENT, I32)
            self.code.emit(f"util.status.check_ok {status}, {quoted(op.attrs['message'])}")

    def _allocate(self, size: int | Register) -> str:
        code = self.code
        allocator = code.handle(f"hal.device.allocator<{self.device}> : !hal.allocator")
        memory = code.handle('hal.memory_type<"DeviceLocal|HostVisible"> : i32')
        usage = code.handle('hal.buffer_usage<"Transfer|DispatchStorage|Mapping"> : i32')
        return code.handle(
            f"hal.allocator.allocate<{allocator} : !hal.allocator> {self.anywhere} type({memory}) usage({usage})"
            f" : {BUFFER}{{{_index(code, size)}}}"
        )

    def emit_alloc(self, op: Op) -> None:
        count = self.scalar(op.args[0])
        # IREE cannot bind or map an empty buffer.
        self.buffers[op.result] = self._allocate(select(count > 0, count, 1) * op.result.dtype.itemsize)

    def _whole(self, buffer: str) -> str:
        length = self.code.handle(f"hal.buffer.length<{buffer} : {BUFFER}> : index")
        return f"({buffer} : {BUFFER})[{_index(self.code, 0)}, {length}]"

    def emit_launch(self, op: Op) -> None:
        code, interface, cubes = self.code, Interface(op), self.scalar(op.args[0])
        with code.when(cubes > 0):
            words, buffers = interface.pack(self.scalar), [self.buffers[buffer] for buffer in interface.buffers]
            if interface.spills:
                buffers.append(spill := self._allocate(4 * len(words)))
                for at, word in enumerate(words):
                    code.emit(f"hal.buffer.store<{spill} : {BUFFER}>[{_index(code, 4 * at)}] value({word} : i32)")
            executable = code.handle(
                f"hal.executable.lookup device({self.device}) executable(@__kernels) : !hal.executable"
            )
            target = f"target({executable} : !hal.executable)"
            function = f"function(@__kernels::@cpu::@{self.export(op, interface)})"
            ordinal = code.handle(f"hal.executable.lookup.function {target} {function} : i64")
            grid = names([_index(code, count) for count in (cubes, 1, 1)])
            constants = f"constants([{names(words)}])" if words and not interface.spills else ""
            bindings = f"bindings([{names([self._whole(buffer) for buffer in buffers])}])"
            self._run(f'{target}[{ordinal}] workgroups([{grid}]) {constants} {bindings} flags("None")')

    def _run(self, dispatch: str) -> None:
        code, device = self.code, self.device
        commands = code.handle(
            f'hal.command_buffer.create device({device}) mode("OneShot") categories("Dispatch") {self.anywhere}'
            " : !hal.command_buffer"
        )
        code.emit(f"hal.command_buffer.dispatch<{commands} : !hal.command_buffer> {dispatch}")
        code.emit(f"hal.command_buffer.finalize<{commands} : !hal.command_buffer>")
        done = code.handle(f'hal.fence.create device({device}) flags("None") : !hal.fence')
        fences = f"wait({code.handle('util.null : !hal.fence')}) signal({done})"
        code.emit(f'hal.device.queue.execute<{device}> {self.anywhere} {fences} commands({commands}) flags("None")')
        forever = code.constant(-1, I32)
        status = code.handle(f'hal.fence.await until([{done}]) timeout_millis({forever}) flags("None") : i32')
        code.emit(f'util.status.check_ok {status}, "a kernel failed"')

    def result(self, value: Value) -> str:
        view, code = view_of(value), self.code
        shape = names([_index(code, self.scalar(size)) for size in view.sizes])
        return code.handle(
            f"hal.buffer_view.create buffer{self._whole(self.buffers[view.buffer])} shape([{shape}])"
            f" {_element_type(code, value.dtype)} : {VIEW}"
        )


def _return(code: Code, views: list[str]) -> list[str]:
    code.emit(f"util.return {names(views)} : {names([VIEW] * len(views))}" if views else "util.return")
    return [VIEW] * len(views)


def strided_entry(program: Program, export: Callable[[Op, Interface], str]) -> Function:
    """The function that takes the program's own parameters. `export` compiles a launch, and returns its name."""
    host, parameters = _Host(export), []
    for value in program.body.params:
        register = host.scalars[value] = host.code.fresh(value.dtype)
        host.buffers[value] = register.name
        parameters.append(f"{register}: {BUFFER if value.type.memory else register.type}")
    for host.rehearsal in (True, False):
        host.block(program.body)
    return Function(parameters, _return(host.code, [host.result(value) for value in program.body.yields]), host.code)


def dense_entry(signature: Signature, strided: str) -> Function:
    """The function for IREE's own tools. It takes dense tensors, and returns the results and then the `Mut` ones."""
    code, parameters, mutated = Code(), [], []
    arguments: list[tuple[object, str]] = []
    for parameter in signature.parameters:
        given = code.fresh(parameter.types[0].dtype)
        parameters.append(f"{given}: {given.type if parameter.shape is None else VIEW}")
        if parameter.shape is None:
            arguments.append((given, given.type))
            continue
        view = f"<{given} : {VIEW}>"
        shape = [code.handle(f"hal.buffer_view.dim{view}[{axis}] : index") for axis in range(len(parameter.shape))]
        element = _element_type(code, parameter.dtype)
        code.emit(f"hal.buffer_view.assert{view} message({quoted(parameter.name)}) shape([{names(shape)}]) {element}")
        sizes = [code.value(f"arith.index_cast {size} : index to i64", I64) for size in shape]
        strides = [code.integer(1)] if sizes else []
        for size in sizes[:0:-1]:
            strides.insert(0, strides[0] * size)
        arguments.append((code.handle(f"hal.buffer_view.buffer{view} : {BUFFER}"), BUFFER))
        arguments += [(number, "i64") for number in (code.integer(0), *sizes, *strides)]
        mutated += [given.name] * parameter.mutable
    cubes = [code.fresh(I64) for _ in range(3 * signature.is_kernel)]
    parameters += [f"{count}: i64" for count in cubes]
    arguments += [(count, "i64") for count in cubes]
    results = [code.fresh(BOOL).name for _ in signature.results]
    operands, types = (names([argument[part] for argument in arguments]) for part in (0, 1))
    code.emit(f"util.call @{quoted(strided)}({operands}) : ({types}) -> ({names([VIEW] * len(results))})", results)
    return Function(parameters, _return(code, results + mutated), code)
