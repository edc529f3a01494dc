"""GPUs through Vulkan, and lavapipe, which runs Vulkan on the CPU."""

import ctypes
import re
import struct
import sys
from functools import cache
from typing import NamedTuple

from rudac.runtime.drivers.gpu import GpuDriver, Listing
from rudac.targets.capabilities import Capability
from rudac.targets.machine import Machine
from rudac.targets.named import vulkan_machine

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")

#: A VkInstanceCreateInfo that asks for nothing: its structure type, and then zeros.
_CREATE_INFO = struct.pack("i60x", 1)
#: Offsets into VkPhysicalDeviceProperties.
_DEVICE_NAME = 20
_MAX_STORAGE_BUFFER_RANGE = 324
_MAX_SHARED_MEMORY_SIZE = 512
_MAX_WORKGROUP_INVOCATIONS = 528
_MAX_WORKGROUP_SIZE_X = 532
#: Indices into VkPhysicalDeviceFeatures.
_CORE_FEATURES = {Capability.FLOAT64: 39, Capability.INT64: 40, Capability.INT16: 41}
#: In VkSubgroupFeatureFlags.
_SHUFFLE_BIT = 0x10


class _Properties(NamedTuple):
    """What Vulkan says of a device, and IREE leaves out of its report."""

    max_units: int
    shared_bytes: int
    buffer_bytes: int
    lacks: list[str]


@cache
def _loader() -> ctypes.CDLL:
    return ctypes.CDLL(_LOADER)


def _read_device(handle: ctypes.c_void_p) -> tuple[str, _Properties]:
    properties = ctypes.create_string_buffer(1024)
    features = (ctypes.c_uint32 * 55)()
    _loader().vkGetPhysicalDeviceProperties(handle, properties)
    _loader().vkGetPhysicalDeviceFeatures(handle, features)

    def limit(offset: int) -> int:
        return ctypes.c_uint32.from_buffer(properties, offset).value

    name = properties.raw[_DEVICE_NAME:].split(b"\0")[0].decode()
    return name, _Properties(
        max_units=min(limit(_MAX_WORKGROUP_INVOCATIONS), limit(_MAX_WORKGROUP_SIZE_X)),
        shared_bytes=limit(_MAX_SHARED_MEMORY_SIZE),
        buffer_bytes=limit(_MAX_STORAGE_BUFFER_RANGE),
        lacks=[capability.value for capability, index in _CORE_FEATURES.items() if not features[index]],
    )


def _properties_by_name() -> dict[str, _Properties]:
    instance = ctypes.c_void_p()
    if _loader().vkCreateInstance(_CREATE_INFO, None, ctypes.byref(instance)):
        return {}
    handles = (ctypes.c_void_p * 64)()
    count = ctypes.c_uint32(len(handles))
    _loader().vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    found = dict(_read_device(ctypes.c_void_p(handle)) for handle in handles[: count.value])
    _loader().vkDestroyInstance(instance, None)
    return found


def _machine(report: str, properties_by_name: dict[str, _Properties]) -> Machine:
    """`report` is IREE's text about the device."""
    [name] = re.findall(r"(?m)^name: (.*)", report)
    [(plane_dim, plane_operations)] = re.findall(r"size=(\d+) operations=(\w+)", report)
    properties = properties_by_name[name]
    lacks = re.findall(r"(\w+)=no\b", report) + properties.lacks
    if not int(plane_operations, 16) & _SHUFFLE_BIT:
        lacks.append(Capability.SHUFFLE.value)
    return vulkan_machine(
        int(plane_dim), properties.max_units, properties.shared_bytes, properties.buffer_bytes, tuple(lacks)
    )


class VulkanDriver(GpuDriver):
    name = "vulkan"
    remedy = "install a Vulkan 1.3 driver and its loader; without a GPU, conda-forge's mesa-lavapipe 26 is one"

    def is_usable(self, listing: Listing) -> bool:
        """The lavapipe of Mesa 22.3 silently ends a loop after 65,535 trips. That of 26 is known not to."""
        lavapipe = re.search(r"llvmpipe.*Mesa (\d+)", listing["name"])
        return lavapipe is None or int(lavapipe[1]) >= 26

    def read_machines(self, listings: list[Listing]) -> list[Machine]:
        properties = _properties_by_name()
        return [_machine(self.hal_driver.dump_device_info(listing["device_id"]), properties) for listing in listings]
