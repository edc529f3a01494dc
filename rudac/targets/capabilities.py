"""The features that some machines have and others lack."""

from enum import StrEnum
from typing import NamedTuple


class Capability(StrEnum):
    """Artifacts store these values. Those that Vulkan has a name for go by that name, on every driver."""

    INT8 = "shaderInt8"
    INT16 = "shaderInt16"
    INT64 = "shaderInt64"
    FLOAT16 = "shaderFloat16"
    FLOAT64 = "shaderFloat64"
    #: Tensors with elements of one byte, and of two.
    STORAGE_8_BIT = "storageBuffer8BitAccess"
    STORAGE_16_BIT = "storageBuffer16BitAccess"
    #: Exchanging values between the units of a plane.
    SHUFFLE = "subgroupShuffle"

    #: Products of 16-bit floats, of bytes and of tf32 on tensor cores: PTX's `mma.m16n8k16`, `k32` and `k8`.
    MMA = "mma"
    #: Adding the four products of the bytes of two words to a sum: PTX's `dp4a`.
    DP4A = "dp4a"
    #: Loading 8 by 8 matrices from shared memory, in the layout that `mma` takes.
    LDMATRIX = "ldmatrix"
    #: Copies of 16 bytes from a tensor to shared memory that run beside the arithmetic: PTX's `cp.async`.
    ASYNC_COPY = "asyncCopy"
    #: One instruction that rounds two f32 to a pair of f16 or of bf16.
    PACKED_CONVERSION = "packedConversion"
    #: `min` and `max` instructions that give NaN if either operand is NaN.
    NAN_MIN_MAX = "nanMinMax"


#: Vulkan's name for the feature that a `MatrixShape` is part of.
COOPERATIVE_MATRIX = "cooperativeMatrix"


class MatrixShape(NamedTuple):
    """A product of cooperative matrices that a plane can compute. Its operands are of `dtype`, and its sums are f32."""

    dtype: str
    rows: int
    columns: int
    depth: int

    @property
    def feature(self) -> str:
        """Its name among the features that an artifact needs."""
        return f"{COOPERATIVE_MATRIX} {self.rows}x{self.columns}x{self.depth} of {self.dtype}"


FLOAT_WIDTHS = (16, 32, 64)


class FloatControl(StrEnum):
    """SPIR-V's execution modes that make float arithmetic follow IEEE 754. Without one, the driver chooses."""

    SPECIALS = "SignedZeroInfNanPreserve"
    DENORMALS = "DenormPreserve"
    ROUNDING = "RoundingModeRTE"

    def feature(self, bits: int) -> str:
        """Vulkan's name for a device's having it at one width."""
        return f"shader{self}Float{bits}"


#: A machine has these unless its driver says otherwise.
PORTABLE = frozenset(
    {
        Capability.INT8,
        Capability.INT16,
        Capability.INT64,
        Capability.FLOAT16,
        Capability.FLOAT64,
        Capability.STORAGE_8_BIT,
        Capability.STORAGE_16_BIT,
        Capability.SHUFFLE,
    }
)
