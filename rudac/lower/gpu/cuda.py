"""Unit kernels on CUDA."""

from collections.abc import Sequence

from rudac.ir.accessors import Launch, view_of
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import BF16, F32, F64, I32, I64, U32, U64, DType
from rudac.ir.ops import COPY_BYTES
from rudac.lower.dispatch import GRID_ROW
from rudac.lower.gpu.kernel import Memref, Space
from rudac.lower.gpu.llvm import GLOBAL_POINTER, SHARED_POINTER, LlvmKernel
from rudac.lower.mlir.code import Code, Register, select, types_of
from rudac.lower.mlir.syntax import commas, opaque_type, type_name
from rudac.targets.capabilities import Capability

_CONSTRAINTS = {I32: "r", U32: "r", I64: "l", U64: "l", F32: "f", F64: "d"}
_PAIR_OF_F16 = opaque_type("vector<2xf16>")
#: The operands of `mma` open with four words of A and two of B.
_MMA_WORDS = 6
_BYTES = {"i8": "s8", "u8": "u8"}
#: All the bits that a cube's position along one axis of the grid can have.
_GRID_AXIS_MASK = 0xFFFF


def _atomic_suffix(kind: str, dtype: DType) -> str:
    """How PTX's `atom` spells an operation and its type."""
    if kind == "exchange":
        return f"exch.b{dtype.bits}"
    if kind in ("cas", "and", "or", "xor"):
        return f"{kind}.b{dtype.bits}"
    if kind == "add":
        return f"add.{'f' if dtype.is_float else 'u'}{dtype.bits}"
    return f"{kind}.{'s' if dtype.kind == 'i' else 'u'}{dtype.bits}"


class _CudaCode(Code):
    #: Whether `ptxas` may spill registers that it has, so that one more cube fits a multiprocessor.
    may_spill = True

    def module_ops(self, name: str, attribute: str) -> list[str]:
        return super().module_ops(name, attribute if self.may_spill else f"{attribute}, nvvm.minctasm = 1 : i32")

    def operation(self, name: str, operands: Sequence[Register], types: str, dtype: DType, lanes: int = 0) -> Register:
        """IREE makes `sqrt.approx` of MLIR's root of an f32, and `rsqrt.approx` of a division by that."""
        if name == "math.sqrt" and dtype is F32:
            return self.value(f'llvm.inline_asm "sqrt.rn.f32 $0, $1;", "=f,f" {commas(operands)} : (f32) -> f32', F32)
        return super().operation(name, operands, types, dtype, lanes)


class CudaKernel(LlvmKernel):
    def new_code(self, launch: Launch) -> Code:
        code = _CudaCode(launch.flushes_denormals)
        # A loop over tiles would pay for a spill on every trip.
        code.may_spill = not any(op.name == "for" and op.attrs.get("uniform") for op in launch.body.walk())
        return code

    def constraint(self, dtype: DType) -> str:
        return _CONSTRAINTS[dtype]

    # Atomics and barriers

    def any_atomic(self, memref: Memref, position: Register, kind: str, *operands: Register) -> Register:
        if kind == "add":  # PTX has this one for floats too.
            return self.native_atomic(memref, position, kind, *operands)
        return super().any_atomic(memref, position, kind, *operands)

    def native_atomic(self, memref: Memref, position: Register, kind: str, *operands: Register) -> Register:
        dtype = operands[0].dtype
        old = self.code.fresh(dtype)
        placeholders = commas(f"${number}" for number, _ in enumerate(operands, start=2))
        ptx = f"atom.{memref.space}.{_atomic_suffix(kind, dtype)} $0, [$1], {placeholders};"
        self.inline_assembly(ptx, [self.address(memref) + position * dtype.itemsize, *operands], [old])
        return old

    def emit_sync_plane(self, op: Op) -> None:
        self.code.emit(f"nvvm.bar.warp.sync {self.code.constant(-1, I32)} : i32")

    # Positions

    def _opaque_position(self, name: str, mask: int) -> Register:
        """A special register, read so that LLVM cannot see through it, but for the bits that it may have.

        LLVM would compute what follows from a position early, and keep that in registers.
        """
        position = self.code.fresh(U32)
        self.inline_assembly(f"mov.u32 $0, %{name};", [], [position])
        return (position & mask).resize(I64)

    def emit_unit_pos(self, op: Op) -> None:
        super().emit_unit_pos(op)
        if op.attrs.get("no_hoist"):
            assert self.launch.units is not None
            self.scalars[op.result] = self._opaque_position("tid.x", self.launch.units - 1)

    def emit_cube_pos(self, op: Op) -> None:
        super().emit_cube_pos(op)
        if op.attrs.get("no_hoist"):
            row_start = self._opaque_position("ctaid.y", _GRID_AXIS_MASK) * GRID_ROW
            self.scalars[op.result] = row_start + self._opaque_position("ctaid.x", _GRID_AXIS_MASK)

    # Arithmetic

    def visit(self, op: Op) -> None:
        result = self._native_f32(op) if all(arg.dtype is F32 for arg in op.args) else None
        if result is None:
            super().visit(op)
        else:
            self.scalars[op.result] = result

    def _native_f32(self, op: Op) -> Register | None:
        """One instruction for an op on f32 that takes several in portable arithmetic, if there is one."""
        if op.name == "exp2":
            # The one approximate instruction that is used. Its 2 ulp are within the 3 of the portable function.
            mode = ".ftz" if self.code.flush_denormals else ""
            return self._instruction(f"ex2.approx{mode}.f32 $0, $1;", op, F32)
        if op.name in ("min", "max") and self.machine.has(Capability.NAN_MIN_MAX):
            return self._instruction(f"{op.name}.NaN.f32 $0, $1, $2;", op, F32)
        if op.name == "cast" and op.result.dtype is BF16 and self.machine.has(Capability.PACKED_CONVERSION):
            # A bf16 in the high half of a word, over zeros, is the f32 of the same value.
            return self._instruction("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", op, U32).bitcast(F32)
        return None

    def _instruction(self, ptx: str, op: Op, dtype: DType) -> Register:
        """A pure instruction on an op's operands."""
        operands = [self.scalar(arg) for arg in op.args]
        result = self.code.fresh(dtype)
        self.inline_assembly(ptx, operands, [result], is_pure=True)
        return result

    def emit_pack(self, op: Op) -> None:
        self.scalars[op.result] = self._instruction(f"cvt.rn.{op.attrs['dtype']}x2.f32 $0, $2, $1;", op, U32)

    # Matrix units. These are intrinsics and not assembly, so that LLVM keeps the units of a plane together at them.

    def _intrinsic(self, name: str, operands: Sequence[Register] = (), results: Sequence[Value] = ()) -> None:
        """Call one of NVVM's intrinsics. It returns several results, which are of one type, in a struct."""
        call = f'llvm.call_intrinsic "llvm.nvvm.{name}"({commas(operands)}) : ({types_of(operands)})'
        if not results:
            self.code.emit(f"{call} -> ()")
            return
        dtype = results[0].dtype
        if len(results) == 1:
            self.scalars[results[0]] = self.code.value(f"{call} -> {type_name(dtype)}", dtype)
            return
        struct_type = f"!llvm.struct<({commas([self.code.constant(0, dtype).type] * len(results))})>"
        struct = self.code.handle(f"{call} -> {struct_type}")
        for number, result in enumerate(results):
            self.scalars[result] = self.code.value(f"llvm.extractvalue {struct}[{number}] : {struct_type}", dtype)

    def _pointer(self, buffer: Value, position: Register) -> Register:
        memref = self.memrefs[buffer]
        pointer_type = SHARED_POINTER if memref.space is Space.SHARED else GLOBAL_POINTER
        base = self.address(memref).convert("llvm.inttoptr", pointer_type)
        types = f"({base.type}, i64) -> {base.type}, {type_name(memref.element)}"
        return self.code.value(f"llvm.getelementptr inbounds {base}[{position}] : {types}", pointer_type)

    def _shared_pointer(self, words: Value, index: Value) -> Register:
        """The address of a word in a view of shared memory."""
        view = view_of(words)
        return self._pointer(view.buffer, self.scalar(index) + self.number(view.offset))

    def emit_dp4a(self, op: Op) -> None:
        signs = "s.s" if op.attrs["dtype"] == "i8" else "u.u"
        self._intrinsic(f"idp4a.{signs}", [self.scalar(arg) for arg in op.args], op.results)

    def emit_mma(self, op: Op) -> None:
        operands = [self.scalar(arg) for arg in op.args]
        words, sums = operands[:_MMA_WORDS], operands[_MMA_WORDS:]
        dtype = op.attrs["dtype"]
        if dtype in _BYTES:
            types = dict.fromkeys(_BYTES[name] for name in (dtype, op.attrs.get("right_dtype") or dtype))
            self._intrinsic(f"mma.m16n8k32.row.col.{'.'.join(types)}", operands, op.results)
        elif dtype == "tf32":
            self._intrinsic("mma.m16n8k8.row.col.tf32", [*map(self._round_to_tf32, words), *sums], op.results)
        elif dtype == "f16":
            pairs = [word.convert("llvm.bitcast", _PAIR_OF_F16) for word in words]
            self._intrinsic("mma.m16n8k16.row.col.f32.f32", [*pairs, *sums], op.results)
        else:
            self._intrinsic("mma.m16n8k16.row.col.bf16", operands, op.results)

    def _round_to_tf32(self, word: Register) -> Register:
        """`mma` would only ignore the low bits, which rounds toward zero and makes infinities of some NaNs."""
        return self.code.value(f'llvm.call_intrinsic "llvm.nvvm.f2tf32.rna"({word.bitcast(F32)}) : (f32) -> i32', U32)

    def emit_ldmatrix(self, op: Op) -> None:
        words, index = op.args
        modifier = ".trans" if op.attrs["transposed"] else ""
        self._intrinsic(
            f"ldmatrix.sync.aligned.m8n8.x4{modifier}.b16", [self._shared_pointer(words, index)], op.results
        )

    def emit_copy_async(self, op: Op) -> None:
        words, index, source_view = op.args
        source = view_of(source_view)
        name = f"cp.async.cg.shared.global.{COPY_BYTES}"
        valid, position = self.scalar(source.valid), self.scalar(source.offset)
        if source.valid.const:
            self._intrinsic(name, [self._shared_pointer(words, index), self._pointer(source.buffer, position)])
        else:
            # This form takes the number of bytes to read, and fills the rest with zeros.
            size = select(valid, self.code.constant(COPY_BYTES, I32), 0)
            pointers = [self._shared_pointer(words, index), self._pointer(source.buffer, select(valid, position, 0))]
            self._intrinsic(f"{name}.s", [*pointers, size])

    def emit_copy_out(self, op: Op) -> None:
        destination_view, words, index = op.args
        destination = view_of(destination_view)
        with self.code.when(self.scalar(destination.valid)):
            source = self._shared_pointer(words, index)
            pointer = self._pointer(destination.buffer, self.scalar(destination.offset))
            vector = self.code.value(f"llvm.load {source} : {source.type} -> vector<4xi32>", U32, lanes=4)
            self.code.emit(f"llvm.store {vector}, {pointer} : {vector.type}, {pointer.type}")

    def emit_copy_commit(self, op: Op) -> None:
        self._intrinsic("cp.async.commit.group")

    def emit_copy_wait(self, op: Op) -> None:
        self._intrinsic("cp.async.wait.group", [self.code.constant(op.attrs["pending"], I32)])
