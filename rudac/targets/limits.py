"""The limits that hold on every device of a driver. Those that differ between devices are fields of `Machine`."""

from typing import NamedTuple


class DriverLimits(NamedTuple):
    #: The 32-bit words that IREE passes to a kernel as constants.
    constant_words: int
    #: The tensors that a kernel can use. IREE binds one buffer more, which is the launch's control block.
    tensors: int
    #: The size of the cubes that `elements=` launches.
    default_units: int = 256
    #: The local arrays of one unit. A GPU reserves as much for every unit that it can hold at once, and a software
    #: driver takes it from its stack.
    local_bytes: int | None = 64 << 10
    #: Whether a tensor that fits in memory may still be too large to address, so that allocations need a check.
    has_small_buffers: bool = False


LIMITS = {
    "cpu": DriverLimits(constant_words=64, tensors=31, default_units=1024, local_bytes=None),
    # The interpreter has no limits on arguments, and nothing reads these two.
    "interpret": DriverLimits(constant_words=64, tensors=31, local_bytes=None),
    "cuda": DriverLimits(constant_words=64, tensors=15),
    "hip": DriverLimits(constant_words=64, tensors=15),
    "vulkan": DriverLimits(constant_words=32, tensors=15, has_small_buffers=True),
    "metal": DriverLimits(constant_words=32, tensors=15, has_small_buffers=True),
}

#: No cube has more units, whatever the device allows.
MAX_UNITS = 1024
#: On Vulkan and Metal, IREE indexes a buffer with 32 bits.
SMALL_BUFFER_BYTES = 1 << 31
