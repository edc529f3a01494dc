"""What differs between kinds of device, as a module sees it: IREE's names for the target, and a kernel's function."""

from rudac.ir.core import Op
from rudac.lower.cpu.tile_kernel import emit_tile_kernel
from rudac.lower.cpu.unit_kernel import emit_unit_kernel
from rudac.lower.dispatch import GRID_ROW, Interface
from rudac.lower.gpu.cuda import CudaKernel
from rudac.lower.gpu.hip import HipKernel
from rudac.lower.gpu.vulkan import VulkanKernel
from rudac.lower.mlir.code import Code
from rudac.targets.cpus import TARGETS
from rudac.targets.machine import Machine

_FLOAT_CONTROLS = "cap:SignedZeroInfNanPreserve,ext:SPV_KHR_float_controls"
_GPUS = {
    "vulkan": ('"vulkan-spirv", "vulkan-spirv-fb"', f"spirv:v1.3,cap:Shader,{_FLOAT_CONTROLS}", VulkanKernel),
    "cuda": ('"cuda", "cuda-nvptx-fb"', "+ptx80", CudaKernel),
    "hip": ('"rocm", "rocm-hsaco-fb"', "", HipKernel),
    "metal": ('"metal-spirv", "metal-msl-fb"', "spirv:v1.3,cap:Shader", VulkanKernel),
}


def executable_target(machine: Machine) -> str:
    """IREE's own GPU targets have no plane operations, or do not parse. What a device lacks is refused before this."""
    if not machine.is_gpu:
        return TARGETS[machine.architecture].attribute
    (backend, features, _), units = _GPUS[machine.driver], machine.max_units
    return (
        f"#hal.executable.target<{backend}, {{iree_codegen.target_info = #iree_gpu.target<"
        f'arch = "{machine.architecture * (machine.driver in ("cuda", "hip"))}", features = "{features}", wgp = <'
        "compute = fp64|fp32|fp16|int64|int32|int16|int8, storage = b64|b32|b16|b8, subgroup = shuffle,"
        f" subgroup_size_choices = [{machine.plane_dim}], max_workgroup_sizes = [{units}, 1, 1],"
        f" max_thread_count_per_workgroup = {units}, max_workgroup_memory_bytes = {machine.shared_bytes},"
        f" max_workgroup_counts = [{GRID_ROW}, {GRID_ROW}, 1]>>}}>"
    )


def kernel_function(launch: Op, interface: Interface, machine: Machine) -> tuple[str, Code]:
    """The function's attribute, which keeps IREE's own code generation away, and its body."""
    units, shape = launch.attrs.get("units"), ""
    if not machine.is_gpu:
        target = TARGETS[machine.architecture]
        body = (emit_unit_kernel if units else emit_tile_kernel)(launch, interface, target)
    else:
        # Without `subgroup_size`, a driver may pick another width, and sums over a plane are silently wrong.
        shape = f" workgroup_size = [{units}, 1, 1] subgroup_size = {machine.plane_dim}"
        body = _GPUS[machine.driver][2](launch, interface, machine).emit()
    return f"translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline{shape}>", body
