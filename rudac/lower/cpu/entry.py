"""The functions by which host code reaches a CPU kernel's body.

For host code in the VM, each of IREE's workers calls one that gathers the arguments in a frame, and runs the body on
that. Native host code makes the frame itself, and needs only the body's address.
"""

from dataclasses import dataclass
from typing import NamedTuple

from rudac.lower.cpu.scheduling import CHUNKS_PER_SHARE, Schedule
from rudac.lower.dispatch import (
    COUNTER,
    WORD_BYTES,
    Frame,
    Hosts,
    Interface,
    binding_address,
    locator,
    pipeline_layout,
)
from rudac.lower.mlir.code import Code, Register, types_of
from rudac.lower.mlir.pointers import address_of, stack_words, store_word
from rudac.lower.mlir.syntax import commas
from rudac.targets.cpus import CACHE_LINE

_LOCATOR_LAYOUT = pipeline_layout(1)


class BodyParameters(NamedTuple):
    frame: Register
    #: The address of memory that is this worker's own, on a cache line.
    scratch: Register
    #: The address of its `Schedule`.
    schedule: Register


@dataclass
class Entry:
    interface: Interface
    scratch_bytes: int = 0

    def exports(self, name: str) -> dict[str, str]:
        layouts = {}
        if Hosts.VM in self.interface.hosts:
            layouts[name] = self.interface.layout
        if Hosts.NATIVE in self.interface.hosts:
            layouts[locator(name)] = _LOCATOR_LAYOUT
        return layouts

    def module_ops(self, name: str, body: str, attribute: str) -> list[str]:
        functions = []
        for export in self.exports(name):
            code = self._calling(body) if export == name else _locating(body)
            functions += code.module_ops(export, attribute)
        return functions

    def _scratch(self, code: Code) -> Register:
        if not self.scratch_bytes:
            return code.integer(0)
        type = f"memref<{self.scratch_bytes + CACHE_LINE}xi8, #iree_codegen.workgroup_local>"
        memref = code.handle(f"memref.alloc() : {type}")
        address = code.from_index(f"memref.extract_aligned_pointer_as_index {memref} : {type} -> index")
        return (address + (CACHE_LINE - 1)) & -CACHE_LINE

    def _calling(self, body: str) -> Code:
        code, interface = Code(), self.interface
        frame = Frame.on_stack(code, interface)
        bindings = [binding_address(code, interface.layout, number) for number in range(interface.bindings)]
        for number, binding in enumerate(bindings):
            store_word(frame.binding_place(number), binding)
        for number in range(interface.constants):
            store_word(frame.constant_place(number), interface.constant(code, number))
        workers = code.from_index("hal.interface.workgroup.count[0] : index")
        # They share one queue. IREE's own way, eight cubes at a time, idles cores when cubes are few and long.
        counter = bindings[-1] + COUNTER * WORD_BYTES
        schedule = Schedule(counter, code.integer(1), code.integer(0), workers * CHUNKS_PER_SHARE)
        room = stack_words(code, len(Schedule._fields))
        arguments = BodyParameters(frame.address, self._scratch(code), schedule.store(room))
        code.emit(f"func.call @{body}({commas(arguments)}) : ({types_of(arguments)}) -> ()")
        return code


def _locating(body: str) -> Code:
    code = Code()
    store_word(binding_address(code, _LOCATOR_LAYOUT, 0), address_of(code, body, len(BodyParameters._fields)))
    return code
