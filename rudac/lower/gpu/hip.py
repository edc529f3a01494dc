"""What is HIP's own in a unit kernel."""

from dataclasses import replace

from rudac.ir.core import Op
from rudac.lower.gpu.kernel import LlvmKernel, Memref
from rudac.lower.mlir.atomics import through_pointer
from rudac.lower.mlir.text import POINTER, Register

_SHARED_SPACE = 3


class HipKernel(LlvmKernel):
    local_space = ", #gpu.address_space<private>"
    constraints = {"i64": "v"}  # noqa: RUF012 - never changed

    def primitive(self, memref: Memref, place: Register, kind: str, *operands: Register) -> Register:
        address = self.address(memref) + place * operands[0].dtype.itemsize
        space = replace(POINTER, name=f"!llvm.ptr<{_SHARED_SPACE}>") if memref.space == "shared" else POINTER
        return through_pointer(address.convert("llvm.inttoptr", space), kind, *operands)

    def emit_sync_plane(self, op: Op) -> None:
        self.code.emit('llvm.fence syncscope("wavefront") acq_rel')
