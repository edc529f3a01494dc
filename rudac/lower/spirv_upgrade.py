"""Moves a program that has cooperative matrices to SPIR-V 1.6 and Vulkan's memory model. It is invalid without them.

IREE gives every module the GLSL model, and has no option for another. So its compiler is stopped once it has made the
modules, and their text is changed. In Vulkan's model a barrier orders only the accesses that are marked for it.
"""

import re

_COOPERATIVE = "spirv.KHR.CooperativeMatrix"
_FEATURES = (
    "spirv:v1.6,cap:CooperativeMatrixKHR,ext:SPV_KHR_cooperative_matrix,"
    "cap:BFloat16TypeKHR,cap:BFloat16CooperativeMatrixKHR,ext:SPV_KHR_bfloat16"
)
#: A kernel for Vulkan, up to the brace that is indented as its first line is.
_VARIANT = re.compile(r'(?ms)^( *)"hal\.executable\.variant"\(\) <\{sym_name = "vulkan".*?^\1\}')
_ORDERED = "#spirv.memory_access<NonPrivatePointer>"

_TO_VULKAN_MODEL = {
    r"memory_model<GLSL450>(, vce_triple = #spirv\.vce<v1\.6, \[)": r"memory_model<Vulkan>\1VulkanMemoryModel, ",
    r'("spirv\.(?:Load|Store)"\(.*?\)) (: .*(?:Workgroup|StorageBuffer)>)': rf"\1 <{{memory_access = {_ORDERED}}}> \2",
    r"(coop_matrix_layout_khr<\w+>)": rf"\1, memory_operand = {_ORDERED}",
    r'("spirv\.(?:Control|Memory)Barrier".*Memory)>': r"\1|MakeAvailable|MakeVisible>",
    # This is what the GLSL model means by the device. The wider scope of that name is an optional feature.
    r"scope<Device>": r"scope<QueueFamily>",
}


def is_needed(mlir: str) -> bool:
    return _COOPERATIVE in mlir


def with_features(mlir: str) -> str:
    """The program, with a Vulkan target that allows cooperative matrices."""
    return re.sub(r'(?m)^(#vulkan = .* features = ")spirv:v1\.\d', rf"\1{_FEATURES}", mlir)


def _upgrade_kernel(variant: re.Match[str]) -> str:
    # Even a kernel that needs no more than SPIR-V 1.3 has been given the entry point of 1.6.
    text = re.sub(r"#spirv\.vce<v1\.\d", "#spirv.vce<v1.6", variant[0])
    if is_needed(text):
        for pattern, replacement in _TO_VULKAN_MODEL.items():
            text = re.sub(pattern, replacement, text)
    return text


def upgrade(translated: str) -> str:
    """`translated` is a program whose kernels are in the SPIR-V dialect, in MLIR's generic syntax."""
    return _VARIANT.sub(_upgrade_kernel, translated)
