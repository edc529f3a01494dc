"""What the back end knows about each CPU."""

from dataclasses import dataclass

_X86_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128"
_ARM_LAYOUT = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i8:8:32-i16:16:32-i64:64-i128:128-n32:64-S128-Fn32"

CACHE_LINE = 64


@dataclass(frozen=True)
class Target:
    """`lanes` is the number of f32 in a vector register. A product's block is `rows` by `columns` registers.

    Its inner loop takes `unroll` steps at a time. With more than one step of a large block, LLVM spills registers.
    """

    lanes: int
    rows: int
    columns: int
    unroll: int
    architecture: str
    cpu: str
    features: str
    data_layout: str

    @property
    def attribute(self) -> str:
        name = {"aarch64": "arm_64"}.get(self.architecture, self.architecture)
        return (
            f'#hal.executable.target<"llvm-cpu", "embedded-elf-{name}", {{cpu = "{self.cpu}", '
            f'cpu_features = "{self.features}", native_vector_size = {4 * self.lanes} : i64, '
            f'target_triple = "{self.architecture}-unknown-unknown-eabi-elf", data_layout = "{self.data_layout}"}}>'
        )


TARGETS = {
    "x86-64-v4": Target(16, 6, 4, 1, "x86_64", "x86-64-v4", "", _X86_LAYOUT),
    "x86-64-v3": Target(8, 6, 2, 4, "x86_64", "x86-64-v3", "", _X86_LAYOUT),
    # Apple and Windows keep x18 for themselves.
    "aarch64": Target(4, 6, 4, 1, "aarch64", "generic", "+neon,+reserve-x18", _ARM_LAYOUT),
}
