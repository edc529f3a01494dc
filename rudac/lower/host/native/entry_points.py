"""The two native functions that the runtime calls, and the function of the VM's through which it finds them."""

from collections.abc import Callable, Mapping
from functools import partial

from rudac.ir.core import Value
from rudac.ir.dtypes import I64
from rudac.ir.native_host import IMPORTS, NATIVE_ENTRY, HostState, Outcome
from rudac.ir.signature import Signature
from rudac.lower.dispatch import NO_FAULT, KernelSymbol, binding_address, locator, pipeline_layout
from rudac.lower.host.emitters import Check, Plan, Run, StageEmitter, load_constant
from rudac.lower.host.functions import Library, VmFunction
from rudac.lower.host.hal import BUFFER, Hal, Memory
from rudac.lower.host.native.emitters import NativeHost, fail
from rudac.lower.host.native.functions import is_going_well, load_field, store_field
from rudac.lower.host.planner import NO_RECORD
from rudac.lower.host.stages import Stage, Stages
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.pointers import address_of, load_word, maths_trampoline, store_word, trampoline
from rudac.lower.mlir.syntax import commas, quoted

#: A tensor's words are its address, the distance from there to its buffer, and the buffer's size. Its numbers follow.
_BUFFER_WORDS = 3


def _places(signature: Signature) -> list[tuple[int, int]]:
    """For each of the program's parameters, the position of its argument, and that of its first word there."""
    places = []
    for at, parameter in enumerate(signature.parameters):
        places += [(at, 0), *((at, _BUFFER_WORDS + number) for number in range(len(parameter.types) - 1))]
    others = 3 * signature.is_kernel + len(signature.results)
    return places + [(len(signature.parameters) + at, 0) for at in range(others)]


class _OnDemand(dict[Value, Register]):
    """A program may have thousands of parameters, so each is loaded wherever it is used."""

    def __init__(self, load: Callable[[Value], Register]) -> None:
        self._load = load

    def __missing__(self, value: Value) -> Register:
        return self._load(value)


class HostExecutable(Code):
    """Its first export fills in a `HostState`. Its locator stores the address of its second binding in its first."""

    layout = pipeline_layout(2)

    def __init__(self, host: NativeHost, stages: Stages, signature: Signature) -> None:
        super().__init__()
        self._host = host
        self._stages = stages
        self._places = _places(signature)
        state = binding_address(self, self.layout, 0)
        store_word(state + HostState.table.offset, binding_address(self, self.layout, 1))
        for name, body in ("run", self._run), ("find_sizes", self._find_sizes):
            host.library.define(name, [state], body)
            store_word(state + getattr(HostState, name).offset, address_of(self, name, parameters=2, results=1))

    def exports(self, name: str, layout: str) -> dict[str, str]:
        return {name: layout, locator(name): layout}

    def module_ops(self, name: str, attribute: str) -> list[str]:
        locating = Code()
        store_word(binding_address(locating, self.layout, 0), binding_address(locating, self.layout, 1))
        architecture = self._host.machine.cpu.architecture
        return [
            *super().module_ops(name, attribute),
            *locating.module_ops(locator(name), attribute),
            *self._host.library.definitions(attribute),
            trampoline(architecture),
            maths_trampoline(architecture),
        ]

    def _write_stage(self, stage: Stage, kind: type[StageEmitter], code: Code, arguments: Register) -> None:
        body = stage.function.body
        positions = dict(zip(body.params, stage.positions, strict=True))

        def load(parameter: Value) -> Register:
            if parameter.type.is_buffer and kind is Plan:
                return code.integer(NO_RECORD)
            argument, word = self._places[positions[parameter]]
            address = load_word(arguments + argument * I64.itemsize) + word * I64.itemsize
            if parameter.type.is_buffer:
                return load_word(address) + load_word(address + I64.itemsize)
            return load_word(address, parameter.dtype)

        emitter = kind(self._host, code)
        emitter.scalars = _OnDemand(load)
        emitter.visit_block(body)
        for position, size in enumerate(body.yields):
            store_word(load_field(code, "sizes") + position * I64.itemsize, emitter.scalar(size))

    def _call_stage(self, code: Code, stage: Stage | None, kind: type[StageEmitter], arguments: Register) -> None:
        if stage:
            self._host.library.call(code, f"{kind.stage}_stage", [arguments], partial(self._write_stage, stage, kind))

    def _find_sizes(self, code: Code, arguments: Register) -> list[Register]:
        store_field(code, "outcome", int(Outcome.DONE))
        self._call_stage(code, self._stages.check, Check, arguments)
        return [load_field(code, "outcome")]

    def _run(self, code: Code, arguments: Register) -> list[Register]:
        arena, launches, stages = self._host.arena, self._host.batches, self._stages
        if launches.can_fault:
            launches.begin(code)
        self._find_sizes(code, arguments)
        if stages.plan:
            with code.when(is_going_well(code)):
                arena.begin(code)
                self._call_stage(code, stages.plan, Plan, arguments)
                arena.check_room(code)
        with code.when(is_going_well(code)):
            self._call_stage(code, stages.run, Run, arguments)
        if launches.can_fault:
            report = launches.fault(code)
            with code.when(report[0].differs(NO_FAULT)):
                fail(code, *report)
        return [load_field(code, "outcome")]


def native_entry(host: NativeHost, symbol: KernelSymbol, library: Library, reflection: Mapping[str, str]) -> str:
    """The definition of `NATIVE_ENTRY`. `symbol` is the first export of the `HostExecutable`."""
    table_bytes = max(len(host.table.entries), 1) * I64.itemsize

    def allocate_table(code: Code) -> Register:
        return Hal(code).allocate(code.integer(table_bytes), Memory.HOST)

    def body(code: Code, state: Register) -> None:
        hal = Hal(code)
        table = library.load(code, "table", BUFFER, allocate_table)
        commands = hal.new_command_buffer()

        def run(kernel: KernelSymbol, *bindings: str) -> None:
            hal.dispatch(commands, kernel, [code.integer(1)], [], list(bindings))

        for entry, position in host.table.entries.items():
            place = hal.span(table, position * I64.itemsize, I64.itemsize)
            if isinstance(entry, bytes):
                constant = load_constant(library, code, entry)
                run(symbol._replace(export=locator(symbol.export)), place, hal.whole(constant))
            else:
                run(entry._replace(export=locator(entry.export)), place)
        run(symbol, hal.whole(state), hal.whole(table))
        hal.submit(commands)

    attributes = {IMPORTS: " ".join(host.library.imports), **reflection}
    pairs = commas(f"{name} = {quoted(text)}" for name, text in attributes.items())
    return VmFunction.write([BUFFER], body).definition(NATIVE_ENTRY, "iree.abi.stub", f"iree.reflection = {{{pairs}}}")
