"""The back end of each driver: what emits its kernels, and how IREE spells its target."""

from collections.abc import Callable
from dataclasses import dataclass

from rudac.ir.accessors import Launch
from rudac.lower.cpu.tile.kernel import emit_tile_kernel
from rudac.lower.cpu.unit.kernel import emit_unit_kernel
from rudac.lower.dispatch import GRID_ROW, Interface
from rudac.lower.gpu.cuda import CudaKernel
from rudac.lower.gpu.hip import HipKernel
from rudac.lower.gpu.kernel import GpuKernel
from rudac.lower.gpu.metal import MetalKernel
from rudac.lower.gpu.vulkan import VulkanKernel
from rudac.lower.mlir.code import Code
from rudac.targets.capabilities import FloatControl
from rudac.targets.cpus import Cpu
from rudac.targets.cuda import CudaArchitecture
from rudac.targets.machine import Machine


@dataclass(frozen=True)
class _GpuBackend:
    kernel: Callable[[Launch, Interface, Machine], GpuKernel]
    #: IREE's names for its code generator, for the format of what that makes, and for the features that it may use.
    name: str
    format: str
    features: str = ""
    #: Whether the code is for one architecture. SPIR-V is for any.
    names_architecture: bool = False


_SPIRV = "spirv:v1.3,cap:Shader"
_FLOAT_CONTROLS = ",".join([*(f"cap:{control}" for control in FloatControl), "ext:SPV_KHR_float_controls"])
_GPU_BACKENDS = {
    "cuda": _GpuBackend(CudaKernel, "cuda", "cuda-nvptx-fb", names_architecture=True),
    "hip": _GpuBackend(HipKernel, "rocm", "rocm-hsaco-fb", names_architecture=True),
    "vulkan": _GpuBackend(VulkanKernel, "vulkan-spirv", "vulkan-spirv-fb", f"{_SPIRV},{_FLOAT_CONTROLS}"),
    "metal": _GpuBackend(MetalKernel, "metal-spirv", "metal-msl-fb", _SPIRV),
}
_CPU_FORMATS = {"x86_64": "embedded-elf-x86_64", "aarch64": "embedded-elf-arm_64", "riscv64": "embedded-elf-riscv_64"}


def emit_kernel(launch: Launch, interface: Interface, machine: Machine) -> Code:
    """The body of a kernel's function."""
    if machine.is_gpu:
        return _GPU_BACKENDS[machine.driver].kernel(launch, interface, machine).emit()
    if launch.units:
        return emit_unit_kernel(launch, interface, machine.cpu)
    return emit_tile_kernel(launch, interface, machine.cpu)


def kernel_attribute(units: int | None, machine: Machine) -> str:
    """The attribute of a kernel's function. It keeps IREE's own code generation away."""
    info = "pipeline = #iree_codegen.no_pipeline"
    if machine.is_gpu:
        # Without `subgroup_size`, a driver may pick another width, and sums over a plane are silently wrong.
        info += f" workgroup_size = [{units}, 1, 1] subgroup_size = {machine.plane_dim}"
    return f"translation_info = #iree_codegen.translation_info<{info}>"


def executable_target(machine: Machine) -> str:
    """The attribute that tells IREE what to compile kernels for."""
    return _gpu_target(machine) if machine.is_gpu else _cpu_target(machine.cpu)


def _cpu_target(cpu: Cpu) -> str:
    abi = f'target_abi = "{cpu.abi}", ' if cpu.abi else ""
    return (
        f'#hal.executable.target<"llvm-cpu", "{_CPU_FORMATS[cpu.architecture]}", {{cpu = "{cpu.cpu}", '
        f'cpu_features = "{cpu.features}", native_vector_size = {4 * cpu.lanes} : i64, {abi}'
        f'target_triple = "{cpu.architecture}-unknown-unknown-eabi-elf", data_layout = "{cpu.data_layout}"}}>'
    )


def _features(machine: Machine) -> str:
    if machine.driver == "cuda":
        return f"+ptx{CudaArchitecture.parse(machine.architecture).ptx_version}"
    return _GPU_BACKENDS[machine.driver].features


def _gpu_target(machine: Machine) -> str:
    """The targets that IREE knows by name have no plane operations, or do not parse, so this spells one out.

    It claims every type: a program that needs what the device lacks has been refused before this.
    """
    backend = _GPU_BACKENDS[machine.driver]
    architecture = machine.architecture if backend.names_architecture else ""
    return (
        f'#hal.executable.target<"{backend.name}", "{backend.format}", {{iree_codegen.target_info = #iree_gpu.target<'
        f'arch = "{architecture}", features = "{_features(machine)}", wgp = <'
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle,"
        f" subgroup_size_choices = [{machine.plane_dim}], max_workgroup_sizes = [{machine.max_units}, 1, 1],"
        f" max_thread_count_per_workgroup = {machine.max_units}, max_workgroup_memory_bytes = {machine.shared_bytes},"
        f" max_workgroup_counts = [{GRID_ROW}, {GRID_ROW}, 1]>>}}>"
    )
