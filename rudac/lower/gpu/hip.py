"""Unit kernels on HIP."""

from rudac.ir.core import Op
from rudac.ir.dtypes import F16, F32, DType
from rudac.lower.gpu.kernel import Memref, Space
from rudac.lower.gpu.llvm import SHARED_POINTER, LlvmKernel
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.atomics import through_pointer
from rudac.lower.mlir.code import Register
from rudac.lower.mlir.syntax import POINTER


class HipKernel(LlvmKernel):
    local_space = ", #gpu.address_space<private>"

    def constraint(self, dtype: DType) -> str:
        return "v"

    def visit(self, op: Op) -> None:
        if op.name in ("div", "sqrt") and op.result.dtype is F16:
            # LLVM would see that the operands were f16, and use `v_rcp_f16` or `v_sqrt_f16`, which may round wrongly.
            self.scalars[op.result] = compute(op, [self._hidden(self.scalar(arg)) for arg in op.args])
        else:
            super().visit(op)

    def _hidden(self, value: Register) -> Register:
        """A copy of an f32 that LLVM knows nothing about."""
        copy = self.code.fresh(F32)
        self.inline_assembly("v_mov_b32 $0, $1", [value], [copy], is_pure=True)
        return copy

    def native_atomic(self, memref: Memref, position: Register, kind: str, *operands: Register) -> Register:
        address = self.address(memref) + position * operands[0].dtype.itemsize
        pointer = address.convert("llvm.inttoptr", SHARED_POINTER if memref.space is Space.SHARED else POINTER)
        return through_pointer(pointer, kind, *operands)

    def emit_sync_plane(self, op: Op) -> None:
        self.code.emit('llvm.fence syncscope("wavefront") acq_rel')
