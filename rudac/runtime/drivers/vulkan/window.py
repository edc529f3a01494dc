"""Keeping IREE out of a discrete card's host-visible window, which without Resizable BAR has about 256 MiB.

IREE's allocator prefers memory that is both on the card and visible to the host, whatever it is asked for, and fails
when that is full. It has no setting for this, but it takes the name of Vulkan's loader. So it gets a loader that
reports the window as plain device memory. Of two equal types IREE takes the first, which is the card's main memory.
"""

import ctypes
import os
import struct
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_void_p
from functools import cache

from rudac.runtime.drivers.vulkan.properties import DEVICE_LOCAL, Chained, MemoryProperties, loader

_NAME = "librudac_vulkan.so"
#: From ELF's specification.
_PT_LOAD, _PT_DYNAMIC, _READ_WRITE = 1, 2, 6
_DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT, _DT_SONAME = 4, 5, 6, 10, 11, 14
_PT_GNU_STACK, _ET_DYN, _GLOBAL_FUNCTION, _SHN_ABS = 0x6474E551, 3, 0x12, 0xFFF1
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_SYMBOL, _DYNAMIC = struct.Struct("<IBBHQQ"), struct.Struct("<14Q")


class _MemoryProperties2(Chained):
    _fields_ = (("memory", MemoryProperties),)


_LookUp = CFUNCTYPE(c_void_p, c_void_p, c_char_p)


@CFUNCTYPE(None, c_void_p, POINTER(_MemoryProperties2))
def _get_memory_properties(device: int, properties: "ctypes._Pointer[_MemoryProperties2]") -> None:
    loader().vkGetPhysicalDeviceMemoryProperties2(c_void_p(device), properties)
    for window in properties.contents.memory.windows():
        window.flags = DEVICE_LOCAL


@_LookUp
def _get_instance_proc_addr(instance: int | None, name: bytes) -> int | None:
    if name == b"vkGetPhysicalDeviceMemoryProperties2":
        return ctypes.cast(_get_memory_properties, c_void_p).value
    return _LookUp(("vkGetInstanceProcAddr", loader()))(instance, name)


def _library(symbol: str, address: int) -> bytes:
    """A shared library for this machine that has no code, and one symbol at an absolute address."""
    with open("/proc/self/exe", "rb") as python:
        identity, _, machine, version, _, _, _, flags, *_ = _HEADER.unpack(python.read(_HEADER.size))
    strings = f"\0{symbol}\0{_NAME}\0".encode()
    symbols = bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _SHN_ABS, address, 0)
    # One bucket, which holds symbol 1.
    hashes = struct.pack("<5I", 1, 2, 1, 0, 0)
    dynamic_at = _HEADER.size + 3 * _SEGMENT.size
    symbols_at = dynamic_at + _DYNAMIC.size
    hashes_at = symbols_at + len(symbols)
    strings_at = hashes_at + len(hashes)
    size = strings_at + len(strings)
    tables = _DT_SYMTAB, symbols_at, _DT_SYMENT, _SYMBOL.size, _DT_HASH, hashes_at, _DT_STRTAB, strings_at
    parts = [
        _HEADER.pack(
            identity, _ET_DYN, machine, version, 0, _HEADER.size, 0, flags, _HEADER.size, _SEGMENT.size, 3, 0, 0, 0
        ),
        _SEGMENT.pack(_PT_LOAD, _READ_WRITE, 0, 0, 0, size, size, os.sysconf("SC_PAGESIZE")),
        _SEGMENT.pack(_PT_DYNAMIC, _READ_WRITE, dynamic_at, dynamic_at, dynamic_at, _DYNAMIC.size, _DYNAMIC.size, 8),
        _SEGMENT.pack(_PT_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 0),
        _DYNAMIC.pack(*tables, _DT_STRSZ, len(strings), _DT_SONAME, strings.index(_NAME.encode()), 0, 0),
    ]
    return b"".join([*parts, symbols, hashes, strings])


@cache
def loader_without_windows() -> str:
    """Load that loader, from memory, and return the name by which IREE finds it. This needs Linux."""
    address = ctypes.cast(_get_instance_proc_addr, c_void_p).value or 0
    # It stays open, or the next library that is loaded through this descriptor's path would be taken for this one.
    descriptor = os.memfd_create(_NAME)
    os.write(descriptor, _library("vkGetInstanceProcAddr", address))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")
    return _NAME
