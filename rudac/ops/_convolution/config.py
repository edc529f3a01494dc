"""The sizes and types that the convolution's kernels are specialised on, and how they are chosen for a device."""

from dataclasses import dataclass

import rudac.language as rd
from rudac.language import Comptime
from rudac.ops._common.types import FloatType

#: With its taps unrolled, a convolution is one pass over a block. More than these would take long to compile.
MAX_UNROLLED_TAPS = 8


@dataclass(frozen=True)
class Config:
    """A cube takes a block of `tokens` by `channels`, and sums in the type `compute`."""

    taps: int
    tokens: int
    channels: int
    silu: bool
    compute: FloatType


@rd.func
def configure(taps: Comptime[int], silu: Comptime[bool], compute: FloatType, is_packed: Comptime[bool]) -> Config:
    if rd.ON_GPU:
        tokens = 16
    else:
        # A CPU skips a block's rows past the end of the batch, but not those past the end of a packed sequence.
        tokens = 32 if is_packed else 128
    channels = 128 if taps <= 4 else 32
    return Config(taps, tokens, channels, silu, compute)
