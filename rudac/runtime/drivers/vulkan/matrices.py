"""Asks Vulkan which cooperative matrices a device has. IREE's report says only that it has some."""

import ctypes
from collections.abc import Collection

from rudac.targets.capabilities import COOPERATIVE_MATRIX, Capability, MatrixShape

_QUERY = b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
_STRUCTURE_TYPE = 1000506001
#: From VkComponentTypeKHR and VkScopeKHR.
_OPERAND_TYPES = {0: "f16", 1000141000: "bf16"}
_FLOAT32 = 1
_SUBGROUP = 3
#: The features that each type of operand needs, as IREE's report names them.
_FEATURES = {"f16": [Capability.FLOAT16.value], "bf16": ["shaderBFloat16Type", "shaderBFloat16CooperativeMatrix"]}
#: With these sides, every block of a matrix in shared memory is aligned to 16 bytes.
_SIDES = (8, 16, 32, 64)


class _Properties(ctypes.Structure):
    """VkCooperativeMatrixPropertiesKHR."""

    _fields_ = (
        ("structure_type", ctypes.c_int32),
        ("next", ctypes.c_void_p),
        ("sides", ctypes.c_uint32 * 3),
        ("left_type", ctypes.c_int32),
        ("right_type", ctypes.c_int32),
        ("sum_type", ctypes.c_int32),
        ("result_type", ctypes.c_int32),
        ("saturates", ctypes.c_uint32),
        ("scope", ctypes.c_int32),
    )

    def is_usable(self) -> bool:
        has_operands = self.left_type == self.right_type and self.left_type in _OPERAND_TYPES
        has_sums = self.sum_type == self.result_type == _FLOAT32 and not self.saturates
        return has_operands and has_sums and self.scope == _SUBGROUP and all(side in _SIDES for side in self.sides)


def _has_extension(loader: ctypes.CDLL, device: ctypes.c_void_p) -> bool:
    count = ctypes.c_uint32()
    loader.vkEnumerateDeviceExtensionProperties(device, None, ctypes.byref(count), None)
    # A VkExtensionProperties is a name of 256 bytes, and a version.
    extensions = ((ctypes.c_char * 260) * count.value)()
    loader.vkEnumerateDeviceExtensionProperties(device, None, ctypes.byref(count), extensions)
    return any(extension.value == b"VK_KHR_cooperative_matrix" for extension in extensions)


def read_matrix_shapes(loader: ctypes.CDLL, instance: ctypes.c_void_p, device: ctypes.c_void_p) -> list[MatrixShape]:
    """The products of 16-bit floats with f32 sums that a plane of the device can compute."""
    if not _has_extension(loader, device):
        return []
    pointer = ctypes.c_void_p
    look_up = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_char_p)(("vkGetInstanceProcAddr", loader))
    query = ctypes.CFUNCTYPE(ctypes.c_int32, pointer, pointer, pointer)(look_up(instance, _QUERY))
    count = ctypes.c_uint32()
    query(device, ctypes.byref(count), None)
    rows = (_Properties * count.value)(*[_Properties(_STRUCTURE_TYPE)] * count.value)
    query(device, ctypes.byref(count), rows)
    return [MatrixShape(_OPERAND_TYPES[row.left_type], *row.sides) for row in rows if row.is_usable()]


def enabled_shapes(shapes: Collection[MatrixShape], lacks: Collection[str]) -> tuple[MatrixShape, ...]:
    """Those whose features IREE turns on, given the ones that it reports to be absent."""
    return tuple(shape for shape in shapes if {COOPERATIVE_MATRIX, *_FEATURES[shape.dtype]}.isdisjoint(lacks))
