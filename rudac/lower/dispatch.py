"""What a launch passes to its kernel: a binding for each buffer, a control block, and scalars as 32-bit words."""

from collections.abc import Callable
from itertools import count

from rudac.errors import CompileError
from rudac.ir.core import INDEX, Op, Value
from rudac.ir.dtypes import BOOL, U32, U64, accumulator
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.syntax import commas
from rudac.lower.passes.checks import can_fault
from rudac.targets.machine import Machine

#: The words that IREE passes as constants, and the buffers that it binds besides the control block.
_LIMITS = {"cpu": (64, 31), "vulkan": (32, 15), "metal": (32, 15), "cuda": (64, 15), "hip": (64, 15)}

#: On a GPU, cubes are laid out in rows of this many, which is the least that Vulkan allows along an axis.
GRID_ROW = 65535

#: A control block opens with a cache line of its own, and any words that have spilled follow.
CONTROL_WORDS = 16
#: On the CPU, that line has the count of cubes that workers have taken, in two words, and then the distance in bytes
#: back to the call's fault word. On a GPU, launches take turns with one block, which opens with the fault word itself.
COUNTER, FAULT_DISTANCE = 0, 2
#: What the fault word holds until a thread lowers it to the number of a site.
NO_FAULT = 2**31 - 1


class Interface:
    """If the words are too many for IREE's constants, the launch `spills`: they all go in the control block."""

    def __init__(self, launch: Op, machine: Machine) -> None:
        max_words, max_buffers = _LIMITS[machine.driver]
        captures = launch.regions[0].captures()
        self.buffers = [value for value in captures if value.type.memory]
        self.cubes = Value(INDEX)
        self.scalars = [self.cubes, *(value for value in captures if not value.type.memory)]
        if len(self.buffers) > max_buffers:
            raise CompileError(
                f"'{launch.attrs['name']}' uses {len(self.buffers)} tensors, and a kernel can use {max_buffers}",
                "stack tensors of one type, or split the kernel",
                launch.location,
            )
        words = sum(2 if value.dtype.bits == 64 else 1 for value in self.scalars)
        self.spills = words > max_words
        self.can_fault = can_fault(launch.regions[0])
        self.has_control = self.spills or self.can_fault or not machine.is_gpu
        self.control_bytes = 4 * CONTROL_WORDS * (1 + (-(-words // CONTROL_WORDS) if self.spills else 0))
        self.bindings = len(self.buffers) + self.has_control
        bindings = commas(["#hal.pipeline.binding<storage_buffer>"] * self.bindings)
        self.layout = f"#hal.pipeline.layout<constants = {0 if self.spills else words}, bindings = [{bindings}]>"

    def pack(self, register_of: Callable[[Value], Register]) -> list[Register]:
        words = []
        for register in map(register_of, self.scalars):
            if register.dtype.bits == 64:
                words += [register.bitcast(U64).resize(U32), (register.bitcast(U64) >> 32).resize(U32)]
            else:
                words.append(register.resize(U32) if register.dtype is BOOL else register.bitcast(U32))
        return words

    def binding(self, number: int) -> str:
        return f"hal.interface.binding.subspan layout({self.layout}) binding({number})"

    def unpack(self, code: Code, spilled: Callable[[int], Register]) -> dict[Value, Register]:
        """`spilled` reads a word of the control block."""

        def constant(number: int) -> Register:
            return code.value(f"hal.interface.constant.load layout({self.layout}) ordinal({number}) : i32", U32)

        registers, words = {}, map(spilled, count(CONTROL_WORDS)) if self.spills else map(constant, count())
        for value in self.scalars:
            bits = next(words)
            if value.dtype.bits == 64:
                bits = bits.resize(U64) | next(words).resize(U64) << 32
            registers[value] = bits.differs(0) if value.dtype is BOOL else bits.bitcast(accumulator(value.dtype))
        return registers
