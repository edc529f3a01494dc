"""Tensors that IREE's own tools read from a parameter archive, through their module `io_parameters`."""

import math
import struct
from collections.abc import Sequence

from rudac.ir.dtypes import I32
from rudac.ir.signature import Parameter
from rudac.lower.host.functions import Library
from rudac.lower.host.hal import BUFFER, BYTES, DEVICE, FENCE, Hal, Status, constant_bytes, tensor_memory
from rudac.lower.host.virtual_machine import VmList
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.syntax import opaque_type
from rudac.targets.machine import Machine

_DEVICE = opaque_type("!hal.device")


def fixed_shape(parameter: Parameter) -> list[int]:
    """That of a tensor in an archive, which has no run-time sizes."""
    return [size for size in parameter.shape or () if isinstance(size, int)]


def _tables(parameters: Sequence[Parameter]) -> tuple[bytes, bytes, bytes]:
    """Where each key lies in the text of all keys, that text, and each span: two offsets and a length."""
    places, keys, spans = bytearray(), bytearray(), bytearray()
    for parameter in parameters:
        key = parameter.name.encode()
        places += struct.pack("<2I", len(keys), len(key))
        keys += key
        spans += struct.pack("<3Q", 0, 0, max(math.prod(fixed_shape(parameter)), 1) * parameter.dtype.itemsize)
    return bytes(places), bytes(keys), bytes(spans)


def _without_the_module(code: Code, *_: Register) -> list[Register]:
    """The import is optional, because `rd.load` passes these tensors as arguments."""
    Hal(code).fail(Status.INVALID_ARGUMENT, "this function needs IREE's module io_parameters, and its archive")
    return [VmList.create(code, BUFFER).register]


def load_parameters(library: Library, code: Code, parameters: Sequence[Parameter], machine: Machine) -> list[Register]:
    """A buffer for each. The first call reads them, and the module keeps them."""
    kept = library.load_list(code, "parameters", BUFFER)
    with code.when(kept.length() < 1):
        hal = Hal(code)
        device = code.value(f"util.global.load {DEVICE} : {_DEVICE.name}", _DEVICE)
        done, any_queue = hal.new_fence(), code.integer(-1)
        memory_type = code.value(f'hal.memory_type<"{tensor_memory(machine).value}"> : i32', I32)
        usage = code.value('hal.buffer_usage<"Transfer|DispatchStorage|SharingImmutable"> : i32', I32)
        arguments = [device, any_queue, hal.null(FENCE), done, hal.null(BYTES), any_queue, memory_type, usage]
        arguments += [constant_bytes(code, table) for table in _tables(parameters)]
        (loaded,) = library.call_import(code, "io_parameters.load", arguments, _without_the_module)
        hal.wait(done, "the parameters could not be read")
        for position in range(len(parameters)):
            kept.append(VmList(loaded, BUFFER)[position])
    return [kept[position] for position in range(len(parameters))]
