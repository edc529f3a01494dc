"""The function that IREE calls for a CPU kernel. It gathers the arguments in a frame, and runs the body on that.

Under IREE's own scheduler, each of its workers does so. rudac's runtime calls it on one thread, and gives it a seat in
a team. A seat opens with the address of `fork(seat, body, frame, scratch, cubes)`, which shares the body out. With
0 for `scratch`, it finds the memory itself.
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
from rudac.lower.cpu.scheduling import CHUNKS_PER_SHARE, Schedule
from rudac.lower.dispatch import COUNTER, SEAT, WORD_BYTES, Interface
from rudac.lower.mlir.code import Code, Register, types_of
from rudac.lower.mlir.syntax import braces, commas
from rudac.lower.rounding import ceil_div
from rudac.targets.cpus import CACHE_LINE, Cpu

_ADDRESS_BYTES = 8
#: Zeroing more scratch memory than this would slow a short launch, and empty the cache.
_MAX_ZEROED_BYTES = 4096
_BINDING_TYPE = "memref<1xi8>"


class BodyParameters(NamedTuple):
    frame: Register
    #: The address of memory that is this worker's own, on a cache line.
    scratch: Register
    #: The address of its `Schedule`.
    schedule: Register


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

    def exports(self, name: str) -> list[str]:
        """IREE zeroes new scratch memory for each launch on the calling thread. A second export uses the seat's."""
        has_second = self.interface.may_have_seat and self.scratch_bytes > _MAX_ZEROED_BYTES
        return [name, f"{name}_seated"] if has_second else [name]

    def module_ops(self, name: str, body: str, attribute: str) -> list[str]:
        functions = [
            braces(
                f"func.func @{export}() attributes {{{attribute}}}", str(self._write(body, export != name)), "return"
            )
            for export in self.exports(name)
        ]
        return [*functions, trampoline(self.cpu.architecture)] if self.interface.may_have_seat else functions

    def _scratch(self, code: Code) -> Register:
        if not self.scratch_bytes:
            return code.integer(0)
        type = f"memref<{self.scratch_bytes + CACHE_LINE}xi8, #iree_codegen.workgroup_local>"
        return (_address(code, "memref.alloc()", type) + (CACHE_LINE - 1)) & -CACHE_LINE

    def _write(self, body: str, is_seated: bool) -> Code:
        code, interface = Code(), self.interface
        frame = Frame(stack_words(code, interface.bindings + ceil_div(interface.constants, 2)), interface)
        bindings = [_address(code, interface.binding(number), _BINDING_TYPE) for number in range(interface.bindings)]
        for number, binding in enumerate(bindings):
            store_word(frame.binding_place(number), binding)
        for number in range(interface.constants):
            store_word(frame.constant_place(number), interface.constant(code, number))
        control, scratch = bindings[-1], code.integer(0) if is_seated else self._scratch(code)
        room = stack_words(code, len(Schedule._fields))
        seat = load_word(control + SEAT * WORD_BYTES)

        def fork() -> None:
            scalars = interface.unpack(frame.constant, lambda position: load_word(control + position * WORD_BYTES, U32))
            function = address_of(code, body, len(BodyParameters._fields))
            call_address(load_word(seat), [seat, function, frame.address, scratch, scalars[interface.cubes]])

        def call() -> None:
            workers = code.from_index("hal.interface.workgroup.count[0] : index")
            # They share one queue. IREE's own way, eight cubes at a time, idles cores when cubes are few and long.
            counter = control + COUNTER * WORD_BYTES
            schedule = Schedule(counter, code.integer(1), code.integer(0), workers * CHUNKS_PER_SHARE)
            arguments = BodyParameters(frame.address, scratch, schedule.store(room))
            code.emit(f"func.call @{body}({commas(arguments)}) : ({types_of(arguments)}) -> ()")

        if is_seated:
            fork()
        elif interface.may_have_seat:
            code.if_else(seat.differs(0), fork, call)
        else:
            call()
        return code
