"""Taking the required subgroup size out of compiled code, for a device that offers no choice of size.

Many such devices cannot be asked even for the size that they have. IREE would refuse the code there, and does not
choose between variants by this.
"""

import struct

from rudac.runtime.drivers import flatbuffers

#: The numbers of `ExecutableDef.pipelines` and of `PipelineDef.subgroup_size`, in IREE's vulkan_executable_def.fbs.
_PIPELINES, _SUBGROUP_SIZE = 0, 3


def without_required_size(data: bytes) -> bytes:
    changed = bytearray(data)
    for executable in flatbuffers.executables(data, b"VKE1"):
        for pipeline in executable.tables(_PIPELINES):
            if position := pipeline.position(_SUBGROUP_SIZE):
                struct.pack_into("<I", changed, position, 0)
    return bytes(changed)
