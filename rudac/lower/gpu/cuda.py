"""What is CUDA's own in a unit kernel."""

from collections.abc import Sequence

from rudac.ir.core import Op
from rudac.ir.dtypes import I32
from rudac.ir.ops import written_buffers
from rudac.lower.dispatch import Interface
from rudac.lower.gpu.kernel import GpuKernel, Memref
from rudac.lower.mlir import Code, Register, names

_CONSTRAINTS = {"i32": "r", "i64": "l", "f32": "f", "f64": "d"}


class CudaKernel(GpuKernel):
    def __init__(self, launch: Op, interface: Interface) -> None:
        super().__init__(Code(), launch, interface)
        if any(op.name in ("sync_cube", "sync_plane") for op in launch.regions[0].walk()):
            # IREE marks buffers `noalias`, so LLVM may move an access across a barrier unless they escape.
            for buffer in filter(written_buffers(launch).__contains__, interface.buffers):
                self._assemble("", [self._address(self.memrefs[buffer])])

    def _address(self, memref: Memref) -> Register:
        return self.code.from_index(f"memref.extract_aligned_pointer_as_index {memref.name} : {memref.type} -> index")

    def _assemble(self, ptx: str, operands: list[Register], results: Sequence[Register] = ()) -> None:
        letters = [f"={_CONSTRAINTS[x.type]}" for x in results] + [_CONSTRAINTS[x.type] for x in operands]
        inputs, outputs = (names([register.type for register in group]) for group in (operands, results))
        constraints = ",".join([*letters, "~{memory}"])
        text = (
            f'llvm.inline_asm has_side_effects "{ptx}", "{constraints}" {names(operands)} : ({inputs}) -> ({outputs})'
        )
        self.code.emit(text, results)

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
        self._assemble(ptx, [self._address(memref) + place * dtype.itemsize, *operands], [old])
        return old

    def emit_sync_cube(self, op: Op) -> None:
        self.code.emit("gpu.barrier")

    def emit_sync_plane(self, op: Op) -> None:
        self.code.emit(f"nvvm.bar.warp.sync {self.code.constant(-1, I32)} : i32")
