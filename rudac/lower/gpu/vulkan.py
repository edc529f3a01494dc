"""What is Vulkan's own in a unit kernel."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from rudac.errors import DeviceError
from rudac.ir.core import Op
from rudac.ir.dtypes import U32, DType
from rudac.lower.dispatch import Interface
from rudac.lower.gpu.kernel import GpuKernel, Memref
from rudac.lower.mlir.text import Code, Register, names
from rudac.targets.machine import Machine

#: `gpu.barrier` would order only shared memory.
_ALL_MEMORY = "<AcquireRelease|UniformMemory|WorkgroupMemory>"
_ATOMICS = {"add": "IAdd", "exchange": "Exchange", "cas": "CompareExchange"}
_FLOAT_OPS = {f"arith.{name.lower()}f": f"spirv.F{name}" for name in ("Add", "Sub", "Mul", "Div")}
_FLOAT_OPS |= {"arith.extf": "spirv.FConvert", "arith.truncf": "spirv.FConvert", "math.fma": "spirv.GL.Fma"}


def float_modes(name: str, body: str) -> list[str]:
    """Without these a driver may take every float to be finite, and Mesa makes 0 of inf * 0 and of inf - inf."""
    widths = [bits for bits in (16, 32, 64) if re.search(rf"\bf{bits}\b", body)]
    return [f'spirv.ExecutionMode @{name} "SignedZeroInfNanPreserve", {bits}' for bits in widths]


class _ExactCode(Code):
    """Without `no_contraction`, a driver turns (a + b) - a into b, and skips roundings to f16."""

    nests_long_blocks = False

    def value(self, text: str, dtype: DType, lanes: int = 0) -> Register:
        name, _, rest = text.partition(" ")
        exact = name in _FLOAT_OPS and f"{_FLOAT_OPS[name]} {rest.replace(' : ', ' {no_contraction} : ')}"
        return super().value(exact or text, dtype, lanes)

    def branch(self, condition: Register, then: Callable[[], Any], otherwise: Callable[[], Any]) -> list[Register]:
        """MLIR merges arms that differ only in their operands, and its SPIR-V then has one arm's on both paths.

        So each arm opens with an unused variable, of a type that the other's does not have.
        """

        def marked(type: str, arm: Callable[[], Any]) -> Any:
            self.handle(f"spirv.Variable : !spirv.ptr<{type}, Function>")
            return arm()

        return super().branch(condition, partial(marked, "i32", then), partial(marked, "f32", otherwise))


class VulkanKernel(GpuKernel):
    local_space = ", #spirv.storage_class<Function>"

    def __init__(self, launch: Op, interface: Interface, machine: Machine) -> None:
        super().__init__(_ExactCode(launch.attrs.get("flush_denormals", False)), launch, interface, machine)

    def emit_atomic(self, op: Op) -> None:
        if op.result.dtype.bits == 64:
            raise DeviceError(
                f"IREE's Vulkan driver does not enable atomics on {op.result.dtype}", "use a 32-bit array", op.location
            )
        super().emit_atomic(op)

    def primitive(self, memref: Memref, place: Register, kind: str, *operands: Register) -> Register:
        code, is_shared = self.code, memref.space == "shared"
        array = f"!spirv.array<{memref.size} x i32>" if is_shared else "!spirv.rtarray<i32, stride=4> [0]"
        storage, scope = ("Workgroup", "Workgroup") if is_shared else ("StorageBuffer", "Device")
        whole, element = f"!spirv.ptr<!spirv.struct<({array})>, {storage}>", f"!spirv.ptr<i32, {storage}>"
        # MLIR has no compare-and-swap on a memref, so this names the pointer that the memref will become.
        base = code.handle(f"builtin.unrealized_conversion_cast {memref.name} : {memref.type} to {whole}")
        indices = f"{code.handle('spirv.Constant 0 : i32')}, {place.resize(U32)}"
        pointer = code.handle(f"spirv.AccessChain {base}[{indices}] : {whole}, i32, i32 -> {element}")
        dtype = operands[0].dtype
        name = _ATOMICS.get(kind) or f"{'S' if dtype.min else 'U'}{kind.capitalize()}"
        orders = " <None>" * len(operands)
        return code.value(f"spirv.Atomic{name} <{scope}>{orders} {pointer}, {names(operands[::-1])} : {element}", dtype)

    def emit_sync_cube(self, op: Op) -> None:
        self.code.emit(f"spirv.ControlBarrier <Workgroup>, <Workgroup>, {_ALL_MEMORY}")

    def emit_sync_plane(self, op: Op) -> None:
        """Narrow planes run in step, and need no wait. On lavapipe, one in a branch of some planes loses stores."""
        barrier = "MemoryBarrier" if self.plane_dim < 32 else "ControlBarrier <Subgroup>,"
        self.code.emit(f"spirv.{barrier} <Subgroup>, {_ALL_MEMORY}")
