"""Turning Metal's fast math off, which would take every float to be finite and rearrange sums.

IREE has no option for that, but a `.vmfb` holds each kernel's source, which can ask for it.
"""

import re

PRAGMAS = b"#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n"
#: A flatbuffer's string, after its length. The pragmas that SPIRV-Cross puts first only silence warnings.
_SOURCE = re.compile(rb"(?:#pragma clang [^\n\0]*\n+)*(#include <metal_stdlib>\n[^\0]*)")


def _with_pragmas(source: re.Match[bytes]) -> bytes:
    """It has to keep its length, so the pragmas take the place of indentation. Only an empty kernel has too little."""
    length = int.from_bytes(source.string[source.start() - 4 : source.start()], "little")
    changed = PRAGMAS + re.sub(rb"\n\s+", b"\n", source[1])
    return changed.ljust(length) if len(changed) <= length == len(source[0]) else source[0]


def with_safe_math(data: bytes) -> bytes:
    return _SOURCE.sub(_with_pragmas, data)
