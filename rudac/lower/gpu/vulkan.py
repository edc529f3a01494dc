"""Unit kernels on Vulkan."""

from collections.abc import Sequence

from rudac.ir.accessors import Launch
from rudac.ir.core import Op
from rudac.ir.demands import uses_int64
from rudac.ir.dtypes import F16, F32, F64, DType
from rudac.lower.gpu.cooperative import CooperativeMatrices
from rudac.lower.gpu.int64.code import PairedCode
from rudac.lower.gpu.spirv import SpirvCode, SpirvKernel
from rudac.lower.mlir import halves
from rudac.lower.mlir.code import Register
from rudac.targets.machine import Machine

#: The ops in which the units of a plane work together.
_PLANE_OPS = {"shuffle", "sync_plane", "cooperative_product"}


class _VulkanCode(SpirvCode):
    def __init__(self, flush_denormals: bool, machine: Machine) -> None:
        super().__init__(flush_denormals)
        self._machine = machine

    def operation(self, name: str, operands: Sequence[Register], types: str, dtype: DType, lanes: int = 0) -> Register:
        conversion = operands[0].dtype, dtype
        if conversion not in ((F16, F32), (F32, F16)) or self._machine.float_controls(16):
            return super().operation(name, operands, types, dtype, lanes)
        with self.charged_once():
            return halves.narrow(*operands) if dtype is F16 else halves.widen(*operands)

    def module_ops(self, name: str, attribute: str) -> list[str]:
        """Without these a driver may round toward zero, flush denormals, and take every float to be finite."""
        modes = [
            f'spirv.ExecutionMode @{name} "{control}", {dtype.bits}'
            for dtype in (F16, F32, F64)
            if dtype in self.dtypes
            for control in self._machine.float_controls(dtype.bits)
        ]
        return [*super().module_ops(name, attribute), *modes]


class _PairedVulkanCode(_VulkanCode, PairedCode):
    """For a kernel that has to do without `shaderInt64`."""


class VulkanKernel(CooperativeMatrices, SpirvKernel):
    def new_code(self, launch: Launch, machine: Machine) -> SpirvCode:
        kind = _VulkanCode if uses_int64(launch, machine) else _PairedVulkanCode
        return kind(launch.flushes_denormals, machine)

    def emit_unit_pos(self, op: Op) -> None:
        """Vulkan does not say which invocations make up a subgroup, so where that matters, subgroups number them."""
        launch, code = self.launch, self.code
        if (launch.units or 0) % launch.plane_dim or not any(inner.name in _PLANE_OPS for inner in launch.body.walk()):
            super().emit_unit_pos(op)
            return
        # MLIR declares the capability that these variables need only if it finds one of its instructions.
        code.handle("spirv.GroupNonUniformElect <Subgroup> : i1")
        plane, lane = code.from_index("gpu.subgroup_id : index"), code.from_index("gpu.lane_id")
        self.scalars[op.result] = plane * launch.plane_dim + lane
