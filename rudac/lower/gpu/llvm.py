"""What the GPUs whose code goes through LLVM share: CUDA and HIP."""

from abc import abstractmethod
from collections.abc import Sequence

from rudac.ir.accessors import Launch
from rudac.ir.core import Op
from rudac.ir.dtypes import DType
from rudac.ir.effects import written_buffers
from rudac.ir.ops import BARRIERS
from rudac.lower.dispatch import Interface
from rudac.lower.gpu.kernel import GpuKernel, Memref
from rudac.lower.mlir.code import Code, Register, types_of
from rudac.lower.mlir.syntax import ROLLED, commas, opaque_type
from rudac.targets.machine import Machine

GLOBAL_POINTER = opaque_type("!llvm.ptr<1>")
SHARED_POINTER = opaque_type("!llvm.ptr<3>")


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

    def emit_sync_cube(self, op: Op) -> None:
        self.code.emit("gpu.barrier")
