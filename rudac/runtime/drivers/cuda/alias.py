"""Lets IREE find NVIDIA's library.

IREE opens it as libcuda.so. Containers often have only libcuda.so.1, and a toolkit's libcuda.so may be a stub. But the
loader first looks among the libraries that are loaded. So this loads an empty one of that name, which depends on the
real one.
"""

import ctypes
import struct
import sys
import tempfile
from functools import cache

from rudac.runtime.drivers.cuda import api

_ALIAS = "libcuda.so"

# From the ELF specification, for 64 bits.
_HEADER = struct.Struct("=7s9xHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("=IIQQQQQQ")
_TAG = struct.Struct("=qQ")
_SYMBOL_BYTES = 24
_SHARED_OBJECT, _READ_AND_WRITE = 3, 6
_LOAD, _DYNAMIC, _GNU_STACK = 1, 2, 0x6474E551
_END, _NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 0, 1, 4, 5, 6, 10, 11, 14
#: No system has larger pages.
_PAGE_BYTES = 1 << 16


def _empty_library(name: str, dependency: str) -> bytes:
    """An ELF file with no code and no symbols, for the machine that Python is for."""
    with open("/proc/self/exe", "rb") as python:
        identity, _, machine, _, _, _, _, flags, *_ = _HEADER.unpack(python.read(_HEADER.size))
    symbols = bytes(_SYMBOL_BYTES)
    hash_table = struct.pack("=4I", 1, 1, 0, 0)
    strings = f"\0{name}\0{dependency}\0".encode()
    segment_count, tag_count = 3, 8
    tags_start = _HEADER.size + segment_count * _SEGMENT.size
    symbols_start = tags_start + tag_count * _TAG.size
    hash_start = symbols_start + len(symbols)
    strings_start = hash_start + len(hash_table)
    tags = {
        _SONAME: 1,
        _NEEDED: len(name) + 2,
        _SYMBOLS: symbols_start,
        _SYMBOL_SIZE: _SYMBOL_BYTES,
        _HASH: hash_start,
        _STRINGS: strings_start,
        _STRINGS_SIZE: len(strings),
        _END: 0,
    }

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, _READ_AND_WRITE, start, start, start, size, size, alignment)

    sizes = _HEADER.size, _SEGMENT.size, segment_count
    parts = [
        _HEADER.pack(identity, _SHARED_OBJECT, machine, 1, 0, _HEADER.size, 0, flags, *sizes, 0, 0, 0),
        segment(_LOAD, 0, strings_start + len(strings), _PAGE_BYTES),
        segment(_DYNAMIC, tags_start, tag_count * _TAG.size, 8),
        # Without this, the loader would make the stack executable.
        segment(_GNU_STACK, 0, 0, 16),
        *(_TAG.pack(*tag) for tag in tags.items()),
    ]
    return b"".join([*parts, symbols, hash_table, strings])


@cache
def load_alias() -> None:
    """Raises `OSError` if NVIDIA's library is not there."""
    api.library()
    if sys.platform == "linux":
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(_empty_library(_ALIAS, api.LIBRARY))
            file.flush()
            ctypes.CDLL(file.name)
