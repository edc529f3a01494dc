"""What is CUDA's own in a unit kernel."""

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import BF16, F32, I32, I64, U32, DType
from rudac.ir.interpret.matrices import COPY_BYTES
from rudac.ir.ops import view_of
from rudac.lower.gpu.kernel import GRID_ROW, LlvmKernel, Memref
from rudac.lower.mlir.text import Register, names, select

_GLOBAL, _SHARED = (DType(f"!llvm.ptr<{space}>", "p", 64) for space in (1, 3))
_PAIR_OF_F16 = "vector<2xf16>"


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

    def _pinned(self, name: str, most: int) -> Register:
        """A position that LLVM cannot see through. It would compute what follows from it early, and keep that."""
        self.assemble(f"mov.u32 $0, %{name};", [], [position := self.code.fresh(U32)])
        return (position & most).resize(I64)

    def emit_unit_pos(self, op: Op) -> None:
        super().emit_unit_pos(op)
        if op.attrs.get("pinned"):
            self.scalars[op.result] = self._pinned("tid.x", self.launch.attrs["units"] - 1)

    def emit_cube_pos(self, op: Op) -> None:
        super().emit_cube_pos(op)
        if op.attrs.get("pinned"):
            self.scalars[op.result] = self._pinned("ctaid.y", 0xFFFF) * GRID_ROW + self._pinned("ctaid.x", 0xFFFF)

    def op(self, op: Op) -> None:
        """One instruction does what takes several in portable arithmetic."""
        is_f32, is_recent = all(arg.dtype is F32 for arg in op.args), self.machine.has_matrix_units
        if is_f32 and op.name == "exp2":
            mode = ".ftz" if self.code.flush_denormals else ""
            self.scalars[op.result] = self._instruction(f"ex2.approx{mode}.f32 $0, $1;", F32, op)
        elif is_f32 and is_recent and op.name in ("min", "max"):
            self.scalars[op.result] = self._instruction(f"{op.name}.NaN.f32 $0, $1, $2;", F32, op)
        elif is_f32 and is_recent and op.name == "cast" and op.result.dtype is BF16:
            self.scalars[op.result] = self._instruction("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", U32, op).bitcast(F32)
        else:
            super().op(op)

    def _instruction(self, ptx: str, dtype: DType, op: Op) -> Register:
        self.assemble(ptx, [*map(self.scalar, op.args)], [result := self.code.fresh(dtype)], is_pure=True)
        return result

    # Matrix units. These are intrinsics and not assembly, so that LLVM keeps the units of a plane together at them.

    def _intrinsic(self, name: str, operands: list[Register], results: list[Value], dtype: DType = U32) -> None:
        whole = f"!llvm.struct<({names([self.code.constant(0, dtype).type] * len(results))})>" if results else "()"
        types = names([operand.type for operand in operands])
        text = f'llvm.call_intrinsic "llvm.nvvm.{name}"({names(operands)}) : ({types}) -> {whole}'
        if not results:
            self.code.emit(text)
            return
        returned = self.code.handle(text)
        for at, result in enumerate(results):
            self.scalars[result] = self.code.value(f"llvm.extractvalue {returned}[{at}] : {whole}", dtype)

    def _pointer(self, buffer: Value, place: Register) -> Register:
        memref = self.memrefs[buffer]
        base = self.address(memref).convert("llvm.inttoptr", space := _SHARED if memref.space == "shared" else _GLOBAL)
        types = f"({base.type}, i64) -> {base.type}, i{memref.bits.bits}"
        return self.code.value(f"llvm.getelementptr inbounds {base}[{place}] : {types}", space)

    def _word(self, view: Value, index: Value) -> Register:
        return self._pointer(view_of(view).buffer, self.scalar(index) + self.number(view_of(view).offset))

    def emit_pack(self, op: Op) -> None:
        self.scalars[op.result] = self._instruction(f"cvt.rn.{op.attrs['dtype']}x2.f32 $0, $2, $1;", U32, op)

    def emit_mma(self, op: Op) -> None:
        operands, is_f16 = [*map(self.scalar, op.args)], op.attrs["dtype"] == "f16"
        if is_f16:
            operands[:6] = [word.convert("llvm.bitcast", DType(_PAIR_OF_F16, "p", 32)) for word in operands[:6]]
        self._intrinsic(f"mma.m16n8k16.row.col.{'f32.f32' if is_f16 else 'bf16'}", operands, op.results, F32)

    def emit_ldmatrix(self, op: Op) -> None:
        name = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * op.attrs['transposed']}.b16"
        self._intrinsic(name, [self._word(*op.args[:2])], op.results)

    def emit_copy_async(self, op: Op) -> None:
        """What it does not read, it fills with zeros."""
        source, name = view_of(op.args[2]), f"cp.async.cg.shared.global.{COPY_BYTES}"
        valid, place = self.scalar(source.valid), self.scalar(source.offset)
        if source.valid.const:
            self._intrinsic(name, [self._word(*op.args[:2]), self._pointer(source.buffer, place)], [])
        else:
            size = select(valid, self.code.constant(COPY_BYTES, I32), 0)
            self._intrinsic(
                f"{name}.s", [self._word(*op.args[:2]), self._pointer(source.buffer, select(valid, place, 0)), size], []
            )

    def emit_copy_out(self, op: Op) -> None:
        target = view_of(op.args[0])
        with self.code.when(self.scalar(target.valid)):
            source, to = self._word(*op.args[1:]), self._pointer(target.buffer, self.scalar(target.offset))
            words = self.code.value(f"llvm.load {source} : {source.type} -> vector<4xi32>", U32, 4)
            self.code.emit(f"llvm.store {words}, {to} : {words.type}, {to.type}")

    def emit_copy_commit(self, op: Op) -> None:
        self._intrinsic("cp.async.commit.group", [], [])

    def emit_copy_wait(self, op: Op) -> None:
        self._intrinsic("cp.async.wait.group", [self.code.constant(op.attrs["pending"], I32)], [])
