"""Taking the required subgroup size out of compiled code, for a device that offers no choice of size.

Many such devices cannot be asked even for the size that they have. IREE would refuse the code there, and does not
choose between variants by this. An executable in a `.vmfb` is a header and then a flatbuffer, whose schema is IREE's
`vulkan_executable_def.fbs`.
"""

import re
import struct

#: A header of 64 bytes, the offset of the root table, and the flatbuffer's identifier.
_EXECUTABLE = re.compile(rb"VKE1\0{4}.{56}(.{4})VKE1", re.DOTALL)
#: The numbers of `ExecutableDef.pipelines` and of `PipelineDef.subgroup_size`.
_PIPELINES, _SUBGROUP_SIZE = 0, 3


def _follow(data: bytes, position: int) -> int:
    (offset,) = struct.unpack_from("<I", data, position)
    return position + offset


def _field(data: bytes, table: int, number: int) -> int | None:
    """Where a table's field is, unless it has its default."""
    (distance,) = struct.unpack_from("<i", data, table)
    (vtable_size,) = struct.unpack_from("<H", data, table - distance)
    slot = 4 + 2 * number
    (offset,) = struct.unpack_from("<H", data, table - distance + slot) if slot < vtable_size else (0,)
    return table + offset if offset else None


def without_required_size(data: bytes) -> bytes:
    changed = bytearray(data)
    for executable in _EXECUTABLE.finditer(data):
        if field := _field(data, _follow(data, executable.start(1)), _PIPELINES):
            pipelines = _follow(data, field)
            (count,) = struct.unpack_from("<I", data, pipelines)
            for number in range(count):
                if size := _field(data, _follow(data, pipelines + 4 + 4 * number), _SUBGROUP_SIZE):
                    struct.pack_into("<I", changed, size, 0)
    return bytes(changed)
