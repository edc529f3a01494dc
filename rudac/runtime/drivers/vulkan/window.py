"""Keeping IREE out of a discrete card's host-visible window, which without Resizable BAR has about 256 MiB.

IREE's allocator prefers memory that is both on the card and visible to the host, whatever it is asked for, and fails
when that is full. It has no setting for this, but it takes the name of Vulkan's loader. So it gets a loader that
reports the window as plain device memory. Of two equal types IREE takes the first, which is the card's main memory.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_void_p
from functools import cache

from rudac.runtime.drivers import elf
from rudac.runtime.drivers.vulkan.properties import CHAINED, DEVICE_LOCAL, LOADER, MemoryProperties, loader

_NAME = "librudac_vulkan.so"


class _MemoryProperties2(ctypes.Structure):
    _fields_ = (
        *CHAINED,
        ("memory", MemoryProperties),
    )


_LookUp = CFUNCTYPE(c_void_p, c_void_p, c_char_p)


def _get_memory_properties(device: int, properties: "ctypes._Pointer[_MemoryProperties2]") -> None:
    loader().vkGetPhysicalDeviceMemoryProperties2(c_void_p(device), properties)
    for window in properties.contents.memory.windows():
        window.flags = DEVICE_LOCAL


_GET_MEMORY_PROPERTIES = CFUNCTYPE(None, c_void_p, POINTER(_MemoryProperties2))(_get_memory_properties)


def _get_instance_proc_addr(instance: int | None, name: bytes) -> int | None:
    if name == b"vkGetPhysicalDeviceMemoryProperties2":
        return ctypes.cast(_GET_MEMORY_PROPERTIES, c_void_p).value
    return _LookUp(("vkGetInstanceProcAddr", loader()))(instance, name)


_GET_INSTANCE_PROC_ADDR = _LookUp(_get_instance_proc_addr)


@cache
def loader_without_windows() -> str:
    """Load that loader, and return the name by which IREE finds it. This needs Linux."""
    address = ctypes.cast(_GET_INSTANCE_PROC_ADDR, c_void_p).value or 0
    elf.load_alias(_NAME, LOADER, {"vkGetInstanceProcAddr": address})
    return _NAME
