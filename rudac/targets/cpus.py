"""The CPUs that code is made for: their vector registers, and LLVM's and NumPy's names for their features."""

from dataclasses import dataclass

CACHE_LINE = 64

_X86_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128"
_ARM_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i8:8:32-i16:16:32-i64:64-i128:128-n32:64-S128-Fn32"
_AVX2 = ("AVX2", "FMA3", "F16C")


@dataclass(frozen=True, kw_only=True)
class Cpu:
    #: The number of f32 in a vector register.
    lanes: int
    #: A matrix product keeps its sums in a block of `rows` by `columns` registers.
    rows: int
    columns: int
    #: The steps that a product's inner loop takes at a time. With more steps of a large block, LLVM spills registers.
    unroll: int
    #: The smallest elements that a masked load takes, if there is one, and whether masked stores are fast everywhere.
    masked_read_bytes: int | None = None
    has_masked_writes: bool = False

    #: LLVM's names for the instruction set, the processor, its further features and its data layout.
    architecture: str
    cpu: str
    features: str = ""
    data_layout: str

    #: What a machine must have to run the code, by NumPy's names.
    required_features: tuple[str, ...]


#: Of those that one machine can run, the fastest comes first.
CPUS = {
    "x86-64-v4": Cpu(
        lanes=16,
        rows=6,
        columns=4,
        unroll=1,
        masked_read_bytes=1,
        has_masked_writes=True,
        architecture="x86_64",
        cpu="x86-64-v4",
        data_layout=_X86_LAYOUT,
        required_features=(*_AVX2, "AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
    ),
    "x86-64-v3": Cpu(
        lanes=8,
        rows=6,
        columns=2,
        unroll=4,
        masked_read_bytes=4,
        architecture="x86_64",
        cpu="x86-64-v3",
        data_layout=_X86_LAYOUT,
        required_features=_AVX2,
    ),
    "aarch64": Cpu(
        lanes=4,
        rows=6,
        columns=4,
        unroll=1,
        architecture="aarch64",
        cpu="generic",
        # Apple and Windows keep x18 for themselves.
        features="+neon,+reserve-x18",
        data_layout=_ARM_LAYOUT,
        required_features=("ASIMD",),
    ),
}
