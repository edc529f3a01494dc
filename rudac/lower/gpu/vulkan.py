"""Unit kernels on Vulkan."""

from rudac.ir.dtypes import F16, F32, F64
from rudac.lower.gpu.cooperative import CooperativeMatrices
from rudac.lower.gpu.spirv import SpirvCode, SpirvKernel


class _VulkanCode(SpirvCode):
    def module_ops(self, name: str, attribute: str) -> list[str]:
        """Without these a driver may take every float to be finite, and Mesa makes 0 of inf * 0 and of inf - inf."""
        modes = [
            f'spirv.ExecutionMode @{name} "SignedZeroInfNanPreserve", {dtype.bits}'
            for dtype in (F16, F32, F64)
            if dtype in self.dtypes
        ]
        return [*super().module_ops(name, attribute), *modes]


class VulkanKernel(CooperativeMatrices, SpirvKernel):
    code_class = _VulkanCode
