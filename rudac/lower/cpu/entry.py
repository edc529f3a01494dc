"""The function that IREE calls for a CPU kernel. It gathers the arguments in a frame, and runs the body on that.

Under IREE's own scheduler, each of its workers does so. rudac's runtime calls it on one thread, and gives it a seat in
a team. A seat opens with the address of `fork(seat, body, frame, scratch, cubes)`, which shares the body out.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rudac.ir.dtypes import U32
from rudac.lower.cpu.pointers import (
    address_of,
    as_pointer,
    call_address,
    load_word,
    stack_words,
    store_word,
    trampoline,
)
from rudac.lower.dispatch import SEAT, WORD_BYTES, Interface
from rudac.lower.mlir.code import Code, Register, types_of
from rudac.lower.mlir.syntax import braces, commas
from rudac.lower.rounding import ceil_div
from rudac.targets.cpus import CACHE_LINE, Cpu

_ADDRESS_BYTES = 8
_BINDING_TYPE = "memref<1xi8>"


class BodyParameters(NamedTuple):
    frame: Register
    #: The address of memory that is this worker's own, on a cache line.
    scratch: Register
    #: How many threads may run the body at once.
    workers: Register


class Frame(NamedTuple):
    """The address of each binding, and then the constants."""

    address: Register
    interface: Interface

    def binding_place(self, number: int) -> Register:
        return self.address + number * _ADDRESS_BYTES

    def constant_place(self, number: int) -> Register:
        return self.address + (self.interface.bindings * _ADDRESS_BYTES + number * WORD_BYTES)

    def binding(self, number: int) -> Register:
        return as_pointer(load_word(self.binding_place(number)))

    def constant(self, number: int) -> Register:
        return load_word(self.constant_place(number), U32)


def _address(code: Code, definition: str, type: str) -> Register:
    """Memory is reached through plain pointers, because IREE takes a memref to be aligned to 64 bytes."""
    memref = code.handle(f"{definition} : {type}")
    return code.from_index(f"memref.extract_aligned_pointer_as_index {memref} : {type} -> index")


@dataclass
class Entry:
    interface: Interface
    cpu: Cpu
    scratch_bytes: int = 0

    def module_ops(self, name: str, body: str, attribute: str) -> list[str]:
        function = braces(f"func.func @{name}() attributes {{{attribute}}}", str(self._write(body)), "return")
        return [function, trampoline(self.cpu.architecture)]

    def _scratch(self, code: Code) -> Register:
        if not self.scratch_bytes:
            return code.integer(0)
        type = f"memref<{self.scratch_bytes + CACHE_LINE}xi8, #iree_codegen.workgroup_local>"
        return (_address(code, "memref.alloc()", type) + (CACHE_LINE - 1)) & -CACHE_LINE

    def _write(self, body: str) -> Code:
        code, interface = Code(), self.interface
        frame = Frame(stack_words(code, interface.bindings + ceil_div(interface.constants, 2)), interface)
        bindings = [_address(code, interface.binding(number), _BINDING_TYPE) for number in range(interface.bindings)]
        for number, binding in enumerate(bindings):
            store_word(frame.binding_place(number), binding)
        for number in range(interface.constants):
            store_word(frame.constant_place(number), interface.constant(code, number))
        control, scratch = bindings[-1], self._scratch(code)
        seat = load_word(control + SEAT * WORD_BYTES)

        def fork() -> None:
            scalars = interface.unpack(frame.constant, lambda position: load_word(control + position * WORD_BYTES, U32))
            function = address_of(code, body, len(BodyParameters._fields))
            call_address(load_word(seat), [seat, function, frame.address, scratch, scalars[interface.cubes]])

        def call() -> None:
            workers = code.from_index("hal.interface.workgroup.count[0] : index")
            arguments = BodyParameters(frame.address, scratch, workers)
            code.emit(f"func.call @{body}({commas(arguments)}) : ({types_of(arguments)}) -> ()")

        code.if_else(seat.differs(0), fork, call)
        return code
