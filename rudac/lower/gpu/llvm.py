"""What the GPUs whose code goes through LLVM share: CUDA and HIP."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial

from rudac.ir.accessors import Launch
from rudac.ir.core import Op
from rudac.ir.dtypes import DType
from rudac.ir.effects import written_buffers
from rudac.ir.ops import BARRIERS, COPY_BYTES
from rudac.lower.dispatch import Interface
from rudac.lower.gpu.kernel import GpuKernel, Memref
from rudac.lower.mlir.code import Code, Register, types_of
from rudac.lower.mlir.syntax import ROLLED, commas, opaque_type, type_name
from rudac.targets.machine import Machine

GLOBAL_POINTER = opaque_type("!llvm.ptr<1>")
SHARED_POINTER = opaque_type("!llvm.ptr<3>")


def _as_vectors(elements: list[Register], lanes: int) -> list[Register]:
    vectors = [first.broadcast(lanes) for first in elements[::lanes]]
    for number, element in enumerate(elements):
        vectors[number // lanes] = vectors[number // lanes].with_lane(number % lanes, element)
    return vectors


class LlvmKernel(GpuKernel):
    no_unroll_attributes = ROLLED

    def __init__(self, launch: Launch, interface: Interface, machine: Machine) -> None:
        super().__init__(self.new_code(launch), launch, interface, machine)
        if any(op.name in BARRIERS for op in launch.body.walk()):
            # MLIR would search the whole of a nest for each barrier, to see whether that is needed.
            self.code.nests_long_blocks = False
            # IREE marks buffers `noalias`, so LLVM may move an access across a barrier unless they escape.
            written = written_buffers(launch)
            for buffer in interface.buffers:
                if buffer in written:
                    self.inline_assembly("", [self.address(self.memrefs[buffer])])

    def new_code(self, launch: Launch) -> Code:
        return Code(launch.flushes_denormals)

    @abstractmethod
    def constraint(self, dtype: DType) -> str:
        """Inline assembly's letter for the registers that hold this type."""

    def address(self, memref: Memref) -> Register:
        """Where a memref starts, as an integer."""
        return self.code.from_index(f"memref.extract_aligned_pointer_as_index {memref.name} : {memref.type} -> index")

    def inline_assembly(
        self, assembly: str, operands: Sequence[Register], results: Sequence[Register] = (), is_pure: bool = False
    ) -> None:
        """Unless it is pure, LLVM keeps it in its place, and takes it to read and write any memory."""
        constraints = [f"={self.constraint(result.dtype)}" for result in results]
        constraints += [self.constraint(operand.dtype) for operand in operands]
        effects = ""
        if not is_pure:
            constraints.append("~{memory}")
            effects = "has_side_effects"
        text = f'llvm.inline_asm {effects} "{assembly}", "{",".join(constraints)}" {commas(operands)}'
        self.code.emit(f"{text} : ({types_of(operands)}) -> ({types_of(results)})", results)

    def _line_vectors(self, memref: Memref, position: Register, length: int) -> tuple[Register, list[Register]]:
        """Whether a line is aligned for the widest vectors that it divides into, and a pointer to each of those."""
        size = length * memref.element.itemsize
        width, start = math.gcd(size, COPY_BYTES), self.address(memref) + position * memref.element.itemsize
        pointers = [(start + offset).convert("llvm.inttoptr", GLOBAL_POINTER) for offset in range(0, size, width)]
        return (start & (width - 1)).equals(0), pointers

    def load_line(self, memref: Memref, position: Register, length: int) -> list[Register]:
        one_by_one = partial(super().load_line, memref, position, length)
        is_aligned, pointers = self._line_vectors(memref, position, length)
        lanes = length // len(pointers)
        if lanes == 1:
            return one_by_one()
        types = f"{GLOBAL_POINTER.name} -> {type_name(memref.element, lanes)}"
        # Both arms give vectors. LLVM would split a load whose lanes are all that is used.
        vectors = self.code.if_else(
            is_aligned,
            lambda: [self.code.value(f"llvm.load {at} : {types}", memref.element, lanes) for at in pointers],
            lambda: _as_vectors(one_by_one(), lanes),
        )
        return [vector.lane(lane) for vector in vectors for lane in range(lanes)]

    def store_line(self, memref: Memref, position: Register, elements: list[Register]) -> None:
        one_by_one = partial(super().store_line, memref, position, elements)
        is_aligned, pointers = self._line_vectors(memref, position, len(elements))
        lanes = len(elements) // len(pointers)

        def by_vectors() -> None:
            for vector, pointer in zip(_as_vectors(elements, lanes), pointers, strict=True):
                self.code.emit(f"llvm.store {vector}, {pointer} : {types_of([vector, pointer])}")

        if lanes > 1:
            self.code.if_else(is_aligned, by_vectors, one_by_one)
        else:
            one_by_one()

    def emit_sync_cube(self, op: Op) -> None:
        self.code.emit("gpu.barrier")
