"""Unit kernels on Metal. IREE translates their SPIR-V to Metal's shading language."""

from collections.abc import Sequence

from rudac.ir.accessors import Launch
from rudac.ir.dtypes import DType
from rudac.lower.gpu.spirv import SpirvCode, SpirvKernel
from rudac.lower.mlir.code import Code, Register
from rudac.targets.machine import Machine


class _MetalCode(SpirvCode):
    def operation(self, name: str, operands: Sequence[Register], types: str, dtype: DType, lanes: int = 0) -> Register:
        """`rudac.lower.metal_source` makes the whole kernel exact.

        An instruction that is marked so would become a call that is never optimised, and -1 * 0 would be 0.
        """
        return Code.operation(self, name, operands, types, dtype, lanes)


class MetalKernel(SpirvKernel):
    def new_code(self, launch: Launch, machine: Machine) -> SpirvCode:
        return _MetalCode(launch.flushes_denormals)
