"""The calling convention between host code and a kernel.

A launch passes a binding for each buffer that its kernel uses, and each scalar as one or two 32-bit words. A last
binding, the control block, has what threads use to coordinate, and the words that are too many for IREE's constants.
"""

from collections.abc import Callable
from enum import Flag, auto
from itertools import count
from typing import NamedTuple

from rudac.errors import CompileError
from rudac.ir.accessors import Launch
from rudac.ir.core import INDEX, Value
from rudac.ir.dtypes import BOOL, I64, U32, U64, UNSIGNED, accumulator
from rudac.ir.effects import can_fault
from rudac.ir.type_rules import MAX_SHOWN_VALUES
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.pointers import as_pointer, load_word, stack_words
from rudac.lower.mlir.syntax import commas
from rudac.lower.rounding import ceil_div
from rudac.targets.machine import Machine

WORD_BYTES = 4
#: On a GPU, cubes are laid out in rows of this many, which is the least that Vulkan allows along an axis.
GRID_ROW = 65535

#: A control block opens with a header of so many words, which is a cache line. Any words that have spilled follow.
#: On a GPU, launches take turns with one block, whose first word is the call's fault word.
CONTROL_WORDS = 16
#: On the CPU, the header's first two words count the cubes that workers have taken.
COUNTER = 0
#: The word after those has the distance in bytes back to the call's fault word. It may be negative.
FAULT_DISTANCE = 2

#: What the fault word holds until a thread lowers it to the number of a site.
NO_FAULT = 2**31 - 1
#: The words after the fault word are for the first thread that fails a `check` with values. It claims them by putting
#: its site in the first, which holds `NO_FAULT` until then. The values follow, in two words each.
CLAIM = 1
SHOWN_VALUES = 2
FAULT_RECORD_WORDS = SHOWN_VALUES + 2 * MAX_SHOWN_VALUES


class Hosts(Flag):
    """The kinds of host code that launch a kernel. Only a CPU has native host code."""

    VM = auto()
    NATIVE = auto()


def pipeline_layout(bindings: int, constants: int = 0) -> str:
    """IREE's attribute for a kernel's arguments."""
    buffers = commas(["#hal.pipeline.binding<storage_buffer>"] * bindings)
    return f"#hal.pipeline.layout<constants = {constants}, bindings = [{buffers}]>"


def locator(export: str) -> str:
    """The name of the export that stores the address of a kernel's body in its one binding, for native host code."""
    return f"{export}_locator"


def binding_address(code: Code, layout: str, number: int) -> Register:
    """On the CPU, memory is reached through plain pointers, because IREE takes a memref to be aligned to 64 bytes."""
    memref = code.handle(f"hal.interface.binding.subspan layout({layout}) binding({number}) : memref<1xi8>")
    return code.from_index(f"memref.extract_aligned_pointer_as_index {memref} : memref<1xi8> -> index")


class KernelSymbol(NamedTuple):
    """Where a kernel is in its module: IREE's executable, the variant for one target, and the exported function."""

    executable: str
    variant: str
    export: str

    def __str__(self) -> str:
        return f"@{self.executable}::@{self.variant}::@{self.export}"


class Interface:
    """The arguments of one launch. Host code calls `pack`, and the kernel `unpack`."""

    def __init__(self, launch: Launch, machine: Machine, is_in_function: bool = False, hosts: Hosts = Hosts.VM) -> None:
        captures = launch.body.captures()
        self.hosts = hosts
        #: Stands for the count of cubes, which every kernel gets.
        self.cubes = Value(INDEX)
        #: Stands for what is added to the numbers of its fault sites. Only a kernel in a function gets that.
        self.first_site = Value(INDEX)
        self.can_fault = can_fault(launch.body)
        #: Whether it has a `check` with values.
        self.shows_values = any(op.name == "check" and len(op.args) > 1 for op in launch.body.walk())
        self.scalars = [self.cubes, *(value for value in captures if not value.type.memory)]
        if is_in_function and self.can_fault:
            self.scalars.append(self.first_site)
        # The wide ones come first, so that each is aligned.
        self.scalars.sort(key=lambda value: value.dtype.bits != 64)
        self.buffers = [value for value in captures if value.type.memory]
        if len(self.buffers) > machine.limits.tensors:
            raise CompileError(
                f"'{launch.name}' uses {len(self.buffers)} tensors, and a kernel can use {machine.limits.tensors}",
                "stack tensors of one type, or split the kernel",
                launch.op.location,
            )
        self._words = sum(2 if value.dtype.bits == 64 else 1 for value in self.scalars)
        #: Whether the words are too many for IREE's constants. They then all go in the control block.
        self.spills = self._words > machine.limits.constant_words
        self.has_control = self.spills or self.can_fault or not machine.is_gpu
        #: The number of bindings.
        self.bindings = len(self.buffers) + (1 if self.has_control else 0)

    @property
    def control_bytes(self) -> int:
        """The size of the control block, which is a multiple of its header's."""
        spilled_lines = ceil_div(self._words, CONTROL_WORDS) if self.spills else 0
        return (1 + spilled_lines) * CONTROL_WORDS * WORD_BYTES

    @property
    def constants(self) -> int:
        """The number of words that go as IREE's constants."""
        return 0 if self.spills else self._words

    @property
    def layout(self) -> str:
        return pipeline_layout(self.bindings, self.constants)

    def binding(self, number: int) -> str:
        """The instruction that gives a kernel one of its buffers, but for the result's type."""
        return f"hal.interface.binding.subspan layout({self.layout}) binding({number})"

    def bits(self, register_of: Callable[[Value], Register]) -> list[Register]:
        """Each scalar as an unsigned integer of one word or two."""
        return [
            register.resize(U32) if register.dtype is BOOL else register.bitcast(UNSIGNED[register.dtype.bits])
            for register in map(register_of, self.scalars)
        ]

    def pack(self, register_of: Callable[[Value], Register]) -> list[Register]:
        """The scalars as words, with the low half of a wide one first."""
        words = []
        for bits in self.bits(register_of):
            words += [bits.resize(U32), (bits >> 32).resize(U32)] if bits.dtype is U64 else [bits]
        return words

    def constant(self, code: Code, number: int) -> Register:
        return code.value(f"hal.interface.constant.load layout({self.layout}) ordinal({number}) : i32", U32)

    def unpack(
        self, read_constant: Callable[[int], Register], read_control_word: Callable[[int], Register]
    ) -> dict[Value, Register]:
        """The register of each scalar, in a kernel."""
        words = map(read_control_word, count(CONTROL_WORDS)) if self.spills else map(read_constant, count())
        registers = {}
        for value in self.scalars:
            bits = next(words)
            if value.dtype.bits == 64:
                bits = bits.resize(U64) | (next(words).resize(U64) << 32)
            registers[value] = bits.differs(0) if value.dtype is BOOL else bits.bitcast(accumulator(value.dtype))
        return registers


class Frame(NamedTuple):
    """What the body of a CPU's kernel is given: the address of each binding, and then the constants."""

    address: Register
    interface: Interface

    @classmethod
    def on_stack(cls, code: Code, interface: Interface) -> "Frame":
        return cls(stack_words(code, interface.bindings + ceil_div(interface.constants, 2)), interface)

    def binding_place(self, number: int) -> Register:
        return self.address + number * I64.itemsize

    def constant_place(self, number: int) -> Register:
        return self.address + (self.interface.bindings * I64.itemsize + number * WORD_BYTES)

    def binding(self, number: int) -> Register:
        return as_pointer(load_word(self.binding_place(number)))

    def constant(self, number: int) -> Register:
        return load_word(self.constant_place(number), U32)


class Dispatch(NamedTuple):
    """A kernel, and how host code passes its arguments."""

    kernel: KernelSymbol
    interface: Interface
