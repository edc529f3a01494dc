"""Unit kernels on HIP."""

from rudac.ir.core import Op
from rudac.ir.dtypes import DType
from rudac.lower.gpu.kernel import Memref, Space
from rudac.lower.gpu.llvm import SHARED_POINTER, LlvmKernel
from rudac.lower.mlir.atomics import through_pointer
from rudac.lower.mlir.code import Register
from rudac.lower.mlir.syntax import POINTER


class HipKernel(LlvmKernel):
    local_space = ", #gpu.address_space<private>"

    def constraint(self, dtype: DType) -> str:
        return "v"

    def native_atomic(self, memref: Memref, position: Register, kind: str, *operands: Register) -> Register:
        address = self.address(memref) + position * operands[0].dtype.itemsize
        pointer = address.convert("llvm.inttoptr", SHARED_POINTER if memref.space is Space.SHARED else POINTER)
        return through_pointer(pointer, kind, *operands)

    def emit_sync_plane(self, op: Op) -> None:
        self.code.emit('llvm.fence syncscope("wavefront") acq_rel')
