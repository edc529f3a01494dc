"""Asking Vulkan's loader about its devices, since IREE reports only some of what the generated code relies on."""

import ctypes
import struct
import sys
from ctypes import Structure, byref, c_byte, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import NamedTuple

from rudac.runtime.drivers.vulkan.matrices import read_matrix_shapes
from rudac.targets.capabilities import FLOAT_WIDTHS, Capability, FloatControl, MatrixShape

LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_VERSION_1_3 = 1 << 22 | 3 << 12

#: From VkStructureType.
_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _VULKAN_1_1_PROPERTIES = 0, 1, 50
_PROPERTIES_2, _FLOAT_CONTROLS_PROPERTIES, _SUBGROUP_SIZE_CONTROL_PROPERTIES = 1000059001, 1000197000, 1000225000
#: Offsets into VkPhysicalDeviceProperties.
_API_VERSION = 0
_MAX_STORAGE_BUFFER_RANGE = 324
_MAX_STORAGE_BUFFERS = 372
_MAX_SHARED_MEMORY_SIZE = 512
_MAX_WORKGROUP_INVOCATIONS = 528
_MAX_WORKGROUP_SIZE_X = 532
#: Indices into VkPhysicalDeviceFeatures.
_CORE_FEATURES = {Capability.FLOAT64: 39, Capability.INT64: 40, Capability.INT16: 41}
#: In VkSubgroupFeatureFlags, and in VkShaderStageFlags.
_SHUFFLE_BIT, _COMPUTE_BIT = 0x10, 0x20
#: For each VkShaderFloatControlsIndependence, the widths that have to be set alike.
_TIED_WIDTHS = {0: {16, 64}, 1: set(), 2: {16, 32, 64}}

#: In VkMemoryPropertyFlags.
DEVICE_LOCAL, HOST_VISIBLE = 0x1, 0x2
#: How each structure opens that can be part of a chain.
CHAINED = ("type", c_uint32), ("next", c_void_p)


class _Properties2(Structure):
    _fields_ = (
        *CHAINED,
        ("properties", c_uint64 * 103),
    )


class _Vulkan11Properties(Structure):
    _fields_ = (
        *CHAINED,
        ("device_uuid", c_byte * 16),
        ("other_ids", c_byte * 32),
        ("subgroup_size", c_uint32),
        ("subgroup_stages", c_uint32),
        ("subgroup_operations", c_uint32),
        ("for_graphics", c_uint32 * 6),
        ("max_allocation_size", c_uint64),
    )


class _FloatControlsProperties(Structure):
    """Each array has a flag for each of `FLOAT_WIDTHS`."""

    _fields_ = (
        *CHAINED,
        ("denormal_independence", c_uint32),
        ("rounding_independence", c_uint32),
        ("preserves_specials", c_uint32 * 3),
        ("preserves_denormals", c_uint32 * 3),
        ("flushes_denormals", c_uint32 * 3),
        ("rounds_to_even", c_uint32 * 3),
        ("rounds_to_zero", c_uint32 * 3),
    )


class _SubgroupSizeControlProperties(Structure):
    _fields_ = (
        *CHAINED,
        ("least", c_uint32),
        ("greatest", c_uint32),
        ("max_subgroups", c_uint32),
        ("stages", c_uint32),
    )


class MemoryType(Structure):
    _fields_ = (("flags", c_uint32), ("heap", c_uint32))


class _MemoryHeap(Structure):
    _fields_ = (("size", c_uint64), ("flags", c_uint32))


class MemoryProperties(Structure):
    _fields_ = (
        ("type_count", c_uint32),
        ("types", MemoryType * 32),
        ("heap_count", c_uint32),
        ("heaps", _MemoryHeap * 16),
    )

    def windows(self) -> list[MemoryType]:
        """The types through which the host sees only a part of the device's memory, as without Resizable BAR."""
        local = [memory for memory in self.types[: self.type_count] if memory.flags & DEVICE_LOCAL]
        largest = max((self.heaps[memory.heap].size for memory in local), default=0)
        return [memory for memory in local if memory.flags & HOST_VISIBLE and self.heaps[memory.heap].size < largest]


class Properties(NamedTuple):
    max_units: int
    shared_bytes: int
    buffer_bytes: int
    #: The buffers that a kernel can have.
    bindings: int
    #: The width of a plane unless a kernel requires another, and those that it can require if there is a choice.
    plane_dim: int
    plane_dims: tuple[int, ...]
    #: The most planes in a cube of a kernel that requires a width.
    max_planes: int
    has_window: bool
    lacks: list[str]
    matrix_shapes: list[MatrixShape]


@cache
def loader() -> ctypes.CDLL:
    return ctypes.CDLL(LOADER)


def _missing_float_controls(floats: _FloatControlsProperties) -> list[str]:
    missing = []
    for control, flags, tied in (
        (FloatControl.SPECIALS, floats.preserves_specials, set()),
        (FloatControl.DENORMALS, floats.preserves_denormals, _TIED_WIDTHS[floats.denormal_independence]),
        (FloatControl.ROUNDING, floats.rounds_to_even, _TIED_WIDTHS[floats.rounding_independence]),
    ):
        absent = {bits for bits, flag in zip(FLOAT_WIDTHS, flags, strict=True) if not flag}
        missing += [control.feature(bits) for bits in sorted(absent | tied if absent & tied else absent)]
    return missing


def _limit(core: _Properties2, offset: int) -> int:
    return c_uint32.from_buffer(core.properties, offset).value


def _is_recent(handle: c_void_p) -> bool:
    core = _Properties2()
    loader().vkGetPhysicalDeviceProperties(handle, core.properties)
    return _limit(core, _API_VERSION) >= _VERSION_1_3


def _read_device(instance: c_void_p, handle: c_void_p) -> tuple[str, Properties]:
    sizes = _SubgroupSizeControlProperties(_SUBGROUP_SIZE_CONTROL_PROPERTIES)
    floats = _FloatControlsProperties(_FLOAT_CONTROLS_PROPERTIES, ctypes.addressof(sizes))
    general = _Vulkan11Properties(_VULKAN_1_1_PROPERTIES, ctypes.addressof(floats))
    core = _Properties2(_PROPERTIES_2, ctypes.addressof(general))
    features, memory = (c_uint32 * 55)(), MemoryProperties()
    loader().vkGetPhysicalDeviceProperties2(handle, byref(core))
    loader().vkGetPhysicalDeviceFeatures(handle, features)
    loader().vkGetPhysicalDeviceMemoryProperties(handle, byref(memory))

    lacks = [capability.value for capability, index in _CORE_FEATURES.items() if not features[index]]
    if not (general.subgroup_operations & _SHUFFLE_BIT and general.subgroup_stages & _COMPUTE_BIT):
        lacks.append(Capability.SHUFFLE.value)
    widths = tuple(1 << power for power in range(8) if sizes.least <= 1 << power <= sizes.greatest)
    return f"GPU-{bytes(general.device_uuid).hex()}", Properties(
        max_units=min(_limit(core, _MAX_WORKGROUP_INVOCATIONS), _limit(core, _MAX_WORKGROUP_SIZE_X)),
        shared_bytes=_limit(core, _MAX_SHARED_MEMORY_SIZE),
        buffer_bytes=min(_limit(core, _MAX_STORAGE_BUFFER_RANGE), general.max_allocation_size),
        bindings=_limit(core, _MAX_STORAGE_BUFFERS),
        plane_dim=general.subgroup_size,
        plane_dims=widths if sizes.stages & _COMPUTE_BIT and len(widths) > 1 else (),
        max_planes=sizes.max_subgroups,
        has_window=bool(memory.windows()),
        lacks=lacks + _missing_float_controls(floats),
        matrix_shapes=read_matrix_shapes(loader(), instance, handle),
    )


def read_properties() -> dict[str, Properties]:
    """Those of each device that has Vulkan 1.3, by the path in IREE's URI for it."""
    application = ctypes.create_string_buffer(struct.pack("IPPIPII", _APPLICATION_INFO, 0, 0, 0, 0, 0, _VERSION_1_3))
    create_info = struct.pack("IPIPIPIP", _INSTANCE_CREATE_INFO, 0, 0, ctypes.addressof(application), 0, 0, 0, 0)
    instance = c_void_p()
    if loader().vkCreateInstance(create_info, None, byref(instance)):
        return {}
    handles = (c_void_p * 64)()
    count = c_uint32(len(handles))
    if loader().vkEnumeratePhysicalDevices(instance, byref(count), handles) < 0:
        count.value = 0
    found = dict(
        _read_device(instance, handle) for handle in map(c_void_p, handles[: count.value]) if _is_recent(handle)
    )
    loader().vkDestroyInstance(instance, None)
    return found
