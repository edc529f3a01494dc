"""Runs a module on a card. Its host code lists the commands of a call, and this puts them on the caller's stream."""

import struct
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial

from rudac.errors import DeviceError, RudacError
from rudac.ir.signature import COMMANDS_SUFFIX, PREPARE_SUFFIX, SETUP_SUFFIX, Command
from rudac.runtime import arenas, process, profiling
from rudac.runtime.drivers import vm
from rudac.runtime.drivers.cuda import calls, cards, executables, memory, streams
from rudac.runtime.drivers.cuda.calls import ALIGNMENT, Call
from rudac.runtime.drivers.cuda.faults import RECORD
from rudac.runtime.drivers.gpu import GpuDriver, marshal
from rudac.runtime.drivers.interface import Argument, DeviceInfo, Module
from rudac.runtime.drivers.outcomes import failure_at, record_launches
from rudac.runtime.operands import Operand
from rudac.runtime.process import IreeObject

#: How each kind of command opens.
_KIND = struct.Struct("<q")
_LAUNCH = struct.Struct("<8x5q")
_ADDRESS = struct.Struct("<8xq")
_ADDRESS_AND_NUMBER = struct.Struct("<8x2q")


def _strings(items: IreeObject) -> list[memoryview]:
    """The items of one of IREE's lists, which are strings of bytes."""
    string_type = process.iree().VmBuffer
    return [memoryview(items.get_as_object(at, string_type)) for at in range(len(items))]


def _marshal(
    module: Module, call: Call, arguments: list[Argument], push_buffer: Callable[[IreeObject, int, int], None]
) -> IreeObject:
    """IREE's list of arguments. `push_buffer` adds a buffer to it, given an address and a size."""

    def push_aligned(marshalled: IreeObject, at: int, tensor: Operand) -> int:
        address = call.argument(tensor, module.signature.parameters[at].mutable)
        skipped = address % ALIGNMENT
        push_buffer(marshalled, address - skipped, tensor.layout.span + skipped)
        return skipped

    return marshal(arguments, push_aligned)


class _OnStream:
    """A module whose kernels rudac launches."""

    def __init__(self, module: Module, context: vm.Context, card: cards.Card) -> None:
        self._module = module
        self._context = context
        self._card = card
        self._without_code = module._replace(data=b"")
        self._prepare_entry = context.entry(PREPARE_SUFFIX)
        self._commands_entry = context.entry(COMMANDS_SUFFIX)
        setup = context.call(context.entry(SETUP_SUFFIX), context.new_list(0))
        names, constants = (bytes(string[:-1]) for string in _strings(setup))
        kernels = {export.name: card.kernels.load(export) for export in executables.exports(module.data)}
        self._kernels = [kernels[name] for name in names.decode().split()]
        self._constants = card.constant(constants)

    def run(self, call: Call, arguments: list[Argument]) -> list[object]:
        context = self._context
        marshalled = _marshal(self._module, call, arguments, lambda items, address, size: items.push_int(address))
        results = []
        with context.lock:
            prepared = self._call(self._prepare_entry, marshalled)
            for result_type in context.types_from(prepared):
                result, address = call.result(*result_type)
                results.append(result)
                marshalled.push_int(address)
            marshalled.push_int(call.workspace(prepared.get_variant(len(prepared) - 1)))
            marshalled.push_int(self._constants)
            commands = self._call(self._commands_entry, marshalled).get_as_list(0)
        call.follow_other_streams()
        fault = self._enqueue(call, _strings(commands))
        call.copy_back()
        if fault:
            raise fault
        return results

    def _call(self, entry: IreeObject, arguments: IreeObject) -> IreeObject:
        try:
            return self._context.call(entry, arguments)
        except vm.FAILURES as error:
            raise self._context.explain(error) from None

    def _enqueue(self, call: Call, commands: Sequence[memoryview]) -> RudacError | None:
        """Returns the fault of a call that waits."""
        stream, card = call.stream, self._card
        for command in commands:
            (kind,) = _KIND.unpack_from(command)
            if kind == Command.LAUNCH:
                self._launch(stream, command)
            elif kind == Command.WRITE:
                (address,) = _ADDRESS.unpack_from(command)
                card.kernels.write(stream, address, command[_ADDRESS.size :])
            elif kind == Command.CLEAR:
                memory.clear(stream, *_ADDRESS_AND_NUMBER.unpack(command))
            elif call.waits:
                return self._read_fault(stream, *_ADDRESS_AND_NUMBER.unpack(command))
            else:
                card.faults.report(stream, self._without_code, *_ADDRESS_AND_NUMBER.unpack(command))
        return None

    def _launch(self, stream: int, command: memoryview) -> None:
        number, name, line, x, y = _LAUNCH.unpack_from(command)
        launch = partial(self._kernels[number].launch, stream, command[_LAUNCH.size :], x, y)
        if profiling.active.get():
            record_launches(self._module, [name, line, streams.nanoseconds_for(stream, launch)])
        else:
            launch()

    def _read_fault(self, stream: int, address: int, no_fault: int) -> RudacError | None:
        first, with_values, *values = RECORD.unpack(memory.download(stream, address, RECORD.size).data)
        return None if first == no_fault else failure_at(self._module, first, with_values, values)


class _ThroughIree:
    """A module that lists no commands. IREE runs it on a stream of its own, and returns once that is idle."""

    def __init__(self, module: Module, context: vm.Context, driver: GpuDriver, device: DeviceInfo) -> None:
        self._module = module
        self._context = context
        self._driver = driver
        self._device = device

    def _push_buffer(self, marshalled: IreeObject, address: int, size: int) -> None:
        marshalled.push_ref(self._driver.borrow(self._device, address, size or ALIGNMENT).buffer)

    def run(self, call: Call, arguments: list[Argument]) -> list[object]:
        marshalled = _marshal(self._module, call, arguments, self._push_buffer)
        results = []
        with self._context.lock:
            try:
                for dtype, shape, size in self._context.result_types(marshalled):
                    result, address = call.result(dtype, shape, size)
                    results.append(result)
                    self._push_buffer(marshalled, address, size)
                call.follow_other_streams()
                streams.wait_for(call.stream)
                self._context.run(marshalled)
            except vm.FAILURES as error:
                raise self._context.explain(error) from None
            finally:
                arenas.note_use(self._context, self._device.name)
                call.copy_back()
        return results


def _unload(ordinal: int, loaded: list[_OnStream | _ThroughIree]) -> None:
    """IREE frees its copy of the code now, which may be in any thread, and during a capture."""
    with suppress(DeviceError), cards.entered(ordinal):
        loaded.clear()


class CudaExecutor:
    def __init__(self, driver: GpuDriver, module: Module, device: DeviceInfo) -> None:
        self._driver = driver
        self._module = module
        self._device = device
        #: It has one item from the first call on.
        self._loaded: list[_OnStream | _ThroughIree] = []
        weakref.finalize(self, _unload, device.number, self._loaded).atexit = False

    def _load(self, card: cards.Card) -> _OnStream | _ThroughIree:
        context = vm.Context(self._module, self._driver.hal_device(self._device))
        if context.entry(COMMANDS_SUFFIX):
            return _OnStream(self._module, context, card)
        return _ThroughIree(self._module, context, self._driver, self._device)

    def _refuse_capture_if(self, reason: str | None) -> None:
        if reason:
            raise DeviceError(f"'{self._module.signature.name}' cannot be captured in a CUDA graph, as {reason}")

    def __call__(self, arguments: list[Argument], size: int) -> list[object]:
        ordinal = self._device.number
        tensors = [argument for argument in arguments if isinstance(argument, Operand)]
        lent = calls.lent_streams(tensors, ordinal)
        with cards.entered(ordinal):
            is_captured = any(streams.is_capturing(stream) for stream in lent.values() if stream is not None)
            if is_captured:
                self._refuse_capture_if(calls.reason_to_wait(tensors, lent) or self._obstacle_to_capture())
            card = cards.card(ordinal)
            card.faults.raise_any()
            if not self._loaded:
                self._loaded.append(self._load(card))
            call = Call(card, tensors, lent)
            if is_captured:
                self._refuse_capture_if(call.obstacle_to_capture())
            with closing(call):
                results = self._loaded[0].run(call, arguments)
            if call.waits:
                card.faults.raise_any()
            return results

    def _obstacle_to_capture(self) -> str | None:
        if not self._loaded:
            return "it has not been loaded yet: make the same call once before the capture"
        if isinstance(self._loaded[0], _ThroughIree):
            return "its file does not list its commands: compile it again"
        return None
