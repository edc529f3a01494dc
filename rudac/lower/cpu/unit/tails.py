"""Reading and writing the first lanes of a vector, in a loop's last trip.

Where a CPU has no masked instruction, or a slow one, there is a plain access for each bit that is set in the count.
"""

from rudac.ir.dtypes import I32, DType, accumulator
from rudac.lower.cpu.memory import Number, Point, Ramp, StridedPointer
from rudac.lower.mlir.code import Register
from rudac.targets.cpus import Cpu


def first_lanes(count: Register, width: int) -> Register:
    """A mask. Comparing in 32 bits gives it in the form that most instructions want."""
    return count.code.constant(list(range(width)), I32) < count.resize(I32)


def has_masked_reads(cpu: Cpu, dtype: DType) -> bool:
    return cpu.masked_read_bytes is not None and dtype.itemsize >= cpu.masked_read_bytes


def _run(start: Number, length: int) -> Point:
    return Point((Ramp(start),), length, length)


def read_first(memory: StridedPointer, start: Number, count: Register, width: int) -> Register:
    """The other lanes are 0. The count is less than the width."""
    if width == 1:
        return count.code.constant(0, accumulator(memory.dtype), 1)
    half = width // 2
    # The piece for a bit lies behind those for the higher bits, and in front of those for the lower ones.
    rest = read_first(memory, start, count, half)
    (result,) = count.code.if_else(
        (count & half).differs(0),
        lambda: [memory.read(_run(start + (count & -width), half)).shuffle(range(width), rest)],
        lambda: [rest.shuffle(range(width))],
    )
    return result


def write_first(memory: StridedPointer, start: Number, count: Register, value: Register) -> None:
    """The count is less than the value's width."""
    if value.lanes == 1:
        return
    half = value.lanes // 2
    low, high = value.shuffle(range(half)), value.shuffle(range(half, value.lanes))

    def write_low() -> list[Register]:
        memory.write(_run(start + (count & -value.lanes), half), low)
        return [high]

    (rest,) = count.code.if_else((count & half).differs(0), write_low, lambda: [low])
    write_first(memory, start, count, rest)
