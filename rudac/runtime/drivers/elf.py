"""Shared libraries with no code, made in memory, to decide what IREE finds when it opens a library by name.

Linux's loader first looks among the libraries that are loaded already.
"""

import ctypes
import os
import struct
from collections.abc import Mapping

# From the ELF specification, for 64 bits.
_HEADER = struct.Struct("=7s9xHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("=IIQQQQQQ")
_TAG = struct.Struct("=qQ")
_SYMBOL = struct.Struct("=IBBHQQ")
_SHARED_OBJECT, _READ_AND_WRITE, _GLOBAL_FUNCTION, _ABSOLUTE = 3, 6, 0x12, 0xFFF1
_LOAD, _DYNAMIC, _GNU_STACK = 1, 2, 0x6474E551
_END, _NEEDED, _HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _SYMBOL_SIZE, _SONAME = 0, 1, 4, 5, 6, 10, 11, 14
#: No system has larger pages.
_PAGE_BYTES = 1 << 16


def _library(name: str, dependency: str, functions: Mapping[str, int]) -> bytes:
    with open("/proc/self/exe", "rb") as python:
        identity, _, machine, _, _, _, _, flags, *_ = _HEADER.unpack(python.read(_HEADER.size))
    strings = "\0".join(["", name, dependency, *functions, ""]).encode()

    def string(text: str) -> int:
        return strings.index(f"\0{text}\0".encode()) + 1

    symbols = bytes(_SYMBOL.size) + b"".join(
        _SYMBOL.pack(string(function), _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0)
        for function, address in functions.items()
    )
    # There is one bucket. It holds the last symbol, and each symbol leads to the one before.
    count = len(functions)
    hash_table = struct.pack(f"={4 + count}I", 1, 1 + count, count, 0, *range(count))
    segment_count, tag_count = 3, 8
    tags_start = _HEADER.size + segment_count * _SEGMENT.size
    symbols_start = tags_start + tag_count * _TAG.size
    hash_start = symbols_start + len(symbols)
    strings_start = hash_start + len(hash_table)
    tags = {
        _SONAME: string(name),
        _NEEDED: string(dependency),
        _SYMBOLS: symbols_start,
        _SYMBOL_SIZE: _SYMBOL.size,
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


def load_alias(name: str, original: str, replacements: Mapping[str, int]) -> None:
    """Make `name` stand for the library `original`, except that some functions are at the addresses given."""
    # It stays open, or the next library that is loaded through this descriptor's path would be taken for this one.
    descriptor = os.memfd_create(name)
    os.write(descriptor, _library(name, original, replacements))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")
