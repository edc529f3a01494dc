"""Unit kernels on Metal."""

from rudac.lower.gpu.spirv import SpirvKernel


class MetalKernel(SpirvKernel):
    """IREE translates the SPIR-V to Metal's shading language. It is Vulkan's, without the float controls."""
