"""What is CUDA's own in a unit kernel."""

from rudac.ir.core import Op
from rudac.ir.dtypes import I32
from rudac.lower.gpu.kernel import LlvmKernel, Memref
from rudac.lower.mlir import Register, names


class CudaKernel(LlvmKernel):
    constraints = {"i32": "r", "i64": "l", "f32": "f", "f64": "d"}  # noqa: RUF012 - never changed

    def update(self, memref: Memref, place: Register, kind: str, operands: list[Register]) -> Register:
        return (
            self.primitive(memref, place, kind, *operands)
            if kind == "add"
            else super().update(memref, place, kind, operands)
        )

    def primitive(self, memref: Memref, place: Register, kind: str, *operands: Register) -> Register:
        dtype, old = operands[0].dtype, self.code.fresh(operands[0].dtype)
        letter = {"exchange": "b", "cas": "b", "add": "f" if dtype.is_float else "u"}.get(
            kind, "s" if dtype.min else "u"
        )
        slots = names([f"${2 + at}" for at in range(len(operands))])
        ptx = f"atom.{memref.space}.{kind.replace('exchange', 'exch')}.{letter}{dtype.bits} $0, [$1], {slots};"
        self.assemble(ptx, [self.address(memref) + place * dtype.itemsize, *operands], [old])
        return old

    def emit_sync_plane(self, op: Op) -> None:
        self.code.emit(f"nvvm.bar.warp.sync {self.code.constant(-1, I32)} : i32")
