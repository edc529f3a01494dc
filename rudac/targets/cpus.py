"""The CPUs that code is made for: their vector registers, and LLVM's and NumPy's names for their features."""

from dataclasses import dataclass, replace

CACHE_LINE = 64

_X86_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128"
_ARM_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i8:8:32-i16:16:32-i64:64-i128:128-n32:64-S128-Fn32"
_RISCV_LAYOUT = "e-m:e-p:64:64-i64:64-i128:128-n32:64-S128"
_AVX2 = ("AVX2", "FMA3", "F16C")


@dataclass(frozen=True)
class DotInstruction:
    """Each 32-bit lane of an operand is a word of two or four elements. Their products are added to that lane's sum."""

    #: The names of the operands' element types.
    operands: tuple[str, str]
    #: LLVM's intrinsic, and the lanes that it takes. Any other vector is multiplied with plain arithmetic.
    intrinsic: str = ""
    lanes: int = 0
    #: If that takes only the even elements, the one that then takes the odd ones.
    odd_intrinsic: str = ""
    #: Whether it takes denormal numbers for zero, whatever the floating-point mode.
    flushes_denormals: bool = False


#: LLVM makes `vpmaddwd` of its arithmetic, and `vpdpwssd` with VNNI.
_PMADDWD = DotInstruction(("i16", "i16"))
_DPBUSD = DotInstruction(("u8", "i8"), "llvm.x86.avx512.vpdpbusd.512", lanes=16)
_DPBUSD_VEX = DotInstruction(("u8", "i8"), "llvm.x86.avx512.vpdpbusd.256", lanes=8)
_DPBF16PS = DotInstruction(("bf16", "bf16"), "llvm.x86.avx512bf16.dpbf16ps.512", lanes=16, flushes_denormals=True)
_SDOT = DotInstruction(("i8", "i8"), "llvm.aarch64.neon.sdot", lanes=4)
_UDOT = DotInstruction(("u8", "u8"), "llvm.aarch64.neon.udot", lanes=4)
#: These round as multiply-adds do. `bfdot` would be one instruction, but it rounds to odd.
_BFMLAL = DotInstruction(
    ("bf16", "bf16"), "llvm.aarch64.neon.bfmlalb", lanes=4, odd_intrinsic="llvm.aarch64.neon.bfmlalt"
)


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
    #: Without the instruction, products multiply and then add, and any other multiply-add is computed exactly.
    has_fma: bool = True
    has_f16_conversions: bool = True
    #: A product uses the first of these that can take its operands.
    dot_instructions: tuple[DotInstruction, ...] = ()

    #: LLVM's names for the instruction set, the processor, its further features and its data layout.
    architecture: str
    cpu: str
    features: str = ""
    data_layout: str
    #: LLVM's name for the calling convention, where the architecture has several.
    abi: str = ""

    #: What a machine must have to run the code, by NumPy's names where it has any.
    required_features: tuple[str, ...]
    #: A machine that has one of these runs the code, but is better served by a later target.
    slow_with_features: tuple[str, ...] = ()


_X86_V2 = Cpu(
    lanes=4,
    rows=4,
    columns=2,
    unroll=2,
    has_fma=False,
    has_f16_conversions=False,
    dot_instructions=(_PMADDWD,),
    architecture="x86_64",
    cpu="x86-64-v2",
    data_layout=_X86_LAYOUT,
    required_features=("SSSE3", "SSE41", "SSE42", "POPCNT"),
)
_X86_V3 = Cpu(
    lanes=8,
    rows=6,
    columns=2,
    unroll=4,
    masked_read_bytes=4,
    dot_instructions=(_PMADDWD,),
    architecture="x86_64",
    cpu="x86-64-v3",
    data_layout=_X86_LAYOUT,
    required_features=_AVX2,
)
_X86_V3_VNNI = replace(
    _X86_V3,
    dot_instructions=(_DPBUSD_VEX, _PMADDWD),
    features="+avxvnni,+fast-dpwssd",
    required_features=(*_AVX2, "AVXVNNI"),
)
_X86_V4 = Cpu(
    lanes=16,
    rows=6,
    columns=4,
    unroll=1,
    masked_read_bytes=1,
    has_masked_writes=True,
    dot_instructions=(_PMADDWD,),
    architecture="x86_64",
    cpu="x86-64-v4",
    data_layout=_X86_LAYOUT,
    required_features=(*_AVX2, "AVX512F", "AVX512CD", "AVX512VL", "AVX512BW", "AVX512DQ"),
)
_X86_V4_VNNI = replace(
    _X86_V4,
    dot_instructions=(_DPBUSD, _PMADDWD),
    # Without the second, LLVM splits `vpdpwssd` in two to shorten a chain of sums. A block has many such chains.
    features="+avx512vnni,+fast-dpwssd",
    required_features=(*_X86_V4.required_features, "AVX512VNNI"),
)
_X86_V4_BF16 = replace(
    _X86_V4_VNNI,
    dot_instructions=(*_X86_V4_VNNI.dot_instructions, _DPBF16PS),
    features=f"{_X86_V4_VNNI.features},+avx512bf16",
    required_features=(*_X86_V4_VNNI.required_features, "AVX512BF16"),
    # It marks Intel's cores since Sapphire Rapids, where `vdpbf16ps` is expected to gain nothing on multiply-adds.
    slow_with_features=("AVX512FP16",),
)
_AARCH64 = Cpu(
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
)
_AARCH64_DOTPROD = replace(
    _AARCH64,
    dot_instructions=(_SDOT, _UDOT),
    features=f"{_AARCH64.features},+dotprod",
    required_features=(*_AARCH64.required_features, "ASIMDDP"),
)
_AARCH64_BF16 = replace(
    _AARCH64_DOTPROD,
    dot_instructions=(*_AARCH64_DOTPROD.dot_instructions, _BFMLAL),
    features=f"{_AARCH64_DOTPROD.features},+bf16",
    required_features=(*_AARCH64_DOTPROD.required_features, "ASIMDBF16"),
)
#: RV64GC has no vectors, so each lane is a register of its own.
_RISCV64 = Cpu(
    lanes=4,
    rows=4,
    columns=1,
    unroll=1,
    has_f16_conversions=False,
    architecture="riscv64",
    cpu="generic-rv64",
    features="+m,+a,+f,+d,+c",
    data_layout=_RISCV_LAYOUT,
    abi="lp64d",
    required_features=("RV64GC",),
)

#: Of those that one machine can run, the fastest comes first.
CPUS = {
    "x86-64-v4-bf16": _X86_V4_BF16,
    "x86-64-v4-vnni": _X86_V4_VNNI,
    "x86-64-v4": _X86_V4,
    "x86-64-v3-vnni": _X86_V3_VNNI,
    "x86-64-v3": _X86_V3,
    "x86-64-v2": _X86_V2,
    "aarch64-bf16": _AARCH64_BF16,
    "aarch64-dotprod": _AARCH64_DOTPROD,
    "aarch64": _AARCH64,
    "riscv64": _RISCV64,
}
