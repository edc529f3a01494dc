"""What the GPUs whose code goes through SPIR-V share: Vulkan and Metal."""

from collections.abc import Sequence
from functools import partial

from rudac.errors import DeviceError
from rudac.ir.accessors import Launch
from rudac.ir.core import Op
from rudac.ir.dtypes import F32, I32, U32, DType
from rudac.lower.dispatch import Interface
from rudac.lower.gpu.kernel import GpuKernel, Memref, Space
from rudac.lower.mlir.code import Arm, Code, Register
from rudac.lower.mlir.syntax import commas, type_name
from rudac.targets.machine import Machine

#: SPIR-V's own float instructions, which unlike those of `arith` can be marked exact.
_FLOAT_INSTRUCTIONS = {
    "arith.addf": "spirv.FAdd",
    "arith.subf": "spirv.FSub",
    "arith.mulf": "spirv.FMul",
    "arith.divf": "spirv.FDiv",
    "arith.extf": "spirv.FConvert",
    "arith.truncf": "spirv.FConvert",
    "math.fma": "spirv.GL.Fma",
}
_SIGNED_ATOMICS = {"add": "IAdd", "exchange": "Exchange", "cas": "CompareExchange", "min": "SMin", "max": "SMax"}
_SIGNED_ATOMICS |= {"and": "And", "or": "Or", "xor": "Xor"}
_UNSIGNED_ATOMICS = _SIGNED_ATOMICS | {"min": "UMin", "max": "UMax"}
#: `gpu.barrier` would order only shared memory.
_ALL_MEMORY = "<AcquireRelease|UniformMemory|WorkgroupMemory>"
#: Planes that are narrower than this run in step.
_MIN_WAITING_PLANE = 32


class SpirvCode(Code):
    nests_long_blocks = False

    def operation(self, name: str, operands: Sequence[Register], types: str, dtype: DType, lanes: int = 0) -> Register:
        """Without `no_contraction`, a driver turns (a + b) - a into b, and skips roundings to f16."""
        if name not in _FLOAT_INSTRUCTIONS:
            return super().operation(name, operands, types, dtype, lanes)
        return self.value(f"{_FLOAT_INSTRUCTIONS[name]} {commas(operands)} {{no_contraction}} : {types}", dtype, lanes)

    def if_else(self, condition: Register, then: Arm, otherwise: Arm) -> list[Register]:
        """MLIR merges arms that differ only in their operands, and its SPIR-V then has one arm's on both paths.

        So each arm opens with an unused variable, of a type that the other's does not have.
        """

        def marked(dtype: DType, arm: Arm) -> Sequence[Register] | None:
            self.dtypes.add(dtype)
            self.handle(f"spirv.Variable : !spirv.ptr<{type_name(dtype)}, Function>")
            return arm()

        return super().if_else(condition, partial(marked, I32, then), partial(marked, F32, otherwise))


class SpirvKernel(GpuKernel):
    local_space = ", #spirv.storage_class<Function>"

    def __init__(self, launch: Launch, interface: Interface, machine: Machine) -> None:
        super().__init__(self.new_code(launch, machine), launch, interface, machine)

    def new_code(self, launch: Launch, machine: Machine) -> SpirvCode:
        return SpirvCode(launch.flushes_denormals)

    def emit_atomic(self, op: Op) -> None:
        if op.result.dtype.bits == 64:
            raise DeviceError(
                f"IREE's Vulkan driver does not enable atomics on {op.result.dtype}", "use a 32-bit array", op.location
            )
        super().emit_atomic(op)

    def native_atomic(self, memref: Memref, position: Register, kind: str, *operands: Register) -> Register:
        code = self.code
        if self.interface.has_control and memref is self._control and kind == "min":
            # A fault is reported with a standard op. An export to linalg cannot hold the cast below.
            place = f"{memref.name}[{code.to_index(position)}]"
            return code.value(f"memref.atomic_rmw minu {operands[0]}, {place} : (i32, {memref.type}) -> i32", U32)
        if memref.space is Space.SHARED:
            array, storage, scope = f"!spirv.array<{memref.size} x i32>", "Workgroup", "Workgroup"
        else:
            array, storage, scope = "!spirv.rtarray<i32, stride=4> [0]", "StorageBuffer", "Device"
        base_type = f"!spirv.ptr<!spirv.struct<({array})>, {storage}>"
        pointer_type = f"!spirv.ptr<i32, {storage}>"
        # MLIR has no compare-and-swap on a memref, so this names the pointer that the memref will become.
        base = code.handle(f"builtin.unrealized_conversion_cast {memref.name} : {memref.type} to {base_type}")
        indices = f"{code.handle('spirv.Constant 0 : i32')}, {position.resize(U32)}"
        pointer = code.handle(f"spirv.AccessChain {base}[{indices}] : {base_type}, i32, i32 -> {pointer_type}")

        dtype = operands[0].dtype
        name = _SIGNED_ATOMICS[kind] if dtype.kind == "i" else _UNSIGNED_ATOMICS[kind]
        # Compare-and-swap has a memory order for success and one for failure, and takes the new value first.
        orders = " ".join("<None>" for _ in operands)
        text = f"spirv.Atomic{name} <{scope}> {orders} {pointer}, {commas(reversed(operands))} : {pointer_type}"
        return code.value(text, dtype)

    def emit_sync_cube(self, op: Op) -> None:
        self.code.emit(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, {_ALL_MEMORY}")

    def emit_sync_plane(self, op: Op) -> None:
        """Narrow planes need no wait. On lavapipe, one in a branch that only some planes take loses stores."""
        if self.launch.plane_dim < _MIN_WAITING_PLANE:
            self.code.emit(f"spirv.MemoryBarrier <Subgroup>, {_ALL_MEMORY}")
        else:
            self.code.emit(f"spirv.ControlBarrier <Subgroup>, <Subgroup>, {_ALL_MEMORY}")
