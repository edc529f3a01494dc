"""NVIDIA's architectures: their order, their shared memory, and the instructions that each one adds."""

import re
from dataclasses import dataclass
from typing import Self

from rudac.errors import DeviceError
from rudac.targets.capabilities import Capability


@dataclass(frozen=True, order=True)
class CudaArchitecture:
    """A name such as sm_80 or sm_90a. Older ones sort first: sm_89 < sm_90 < sm_90a < sm_100."""

    #: The compute capability without its point.
    number: int
    #: With "a", code may use instructions that only this one architecture has.
    suffix: str = ""

    @classmethod
    def parse(cls, name: str) -> Self:
        match = re.fullmatch(r"sm_([0-9]+)([a-z]?)", name)
        if match is None:
            raise DeviceError(f"{name!r} is not a CUDA architecture", "give a name such as sm_80 or sm_90a")
        return cls(int(match[1]), match[2])

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"

    @property
    def capabilities(self) -> frozenset[Capability]:
        """Those beyond the portable ones."""
        return frozenset(capability for capability, first in _INTRODUCED_IN.items() if first <= self)

    @property
    def ptx_version(self) -> int:
        """The version of PTX that its code is written in, without the point. A later one needs a later driver."""
        return max(version for first, version in _PTX_VERSIONS.items() if first <= self)

    def runs_code_for(self, other: Self) -> bool:
        """A card compiles the PTX of any older architecture, unless that has a suffix."""
        return other.number == self.number if other.suffix else other <= self


_INTRODUCED_IN = {
    Capability.DP4A: CudaArchitecture(61),
    Capability.MMA: CudaArchitecture(80),
    # sm_75 has the instruction too, but only the operands of `mma` are loaded with it.
    Capability.LDMATRIX: CudaArchitecture(80),
    Capability.ASYNC_COPY: CudaArchitecture(80),
    Capability.PACKED_CONVERSION: CudaArchitecture(80),
    Capability.NAN_MIN_MAX: CudaArchitecture(80),
}

#: Each version serves from that architecture on. Version 8.0 came with driver 525, and the others with driver 570.
_PTX_VERSIONS = {CudaArchitecture(0): 80, CudaArchitecture(100): 86, CudaArchitecture(120): 87}

#: The architectures that code is made for, and the shared memory that a cube may use on each.
SHARED_BYTES = {
    CudaArchitecture(70): 96 << 10,
    CudaArchitecture(75): 64 << 10,
    CudaArchitecture(80): 163 << 10,
    CudaArchitecture(86): 99 << 10,
    CudaArchitecture(89): 99 << 10,
    CudaArchitecture(90): 227 << 10,
    CudaArchitecture(90, "a"): 227 << 10,
    CudaArchitecture(100): 227 << 10,
    CudaArchitecture(120): 99 << 10,
}
OLDEST = min(SHARED_BYTES)


def portable_shared_bytes(architecture: CudaArchitecture) -> int:
    """The shared memory that every card has, of those that run an architecture's code."""
    return min(size for card, size in SHARED_BYTES.items() if card.runs_code_for(architecture))


def best_for(card: CudaArchitecture) -> CudaArchitecture | None:
    """The newest architecture without a suffix that code is made for and that a card runs."""
    return max((known for known in SHARED_BYTES if not known.suffix and card.runs_code_for(known)), default=None)
