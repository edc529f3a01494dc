"""The body of a CPU kernel, and tests on the lanes of a mask."""

from collections.abc import Callable

from rudac.ir.dtypes import I64, DType
from rudac.lower.mlir.code import Code, Register, likely


def _as_integer(mask: Register) -> Register:
    """An integer with one bit for each lane."""
    return mask.code.value(f"llvm.bitcast {mask} : {mask.type} to i{mask.lanes}", DType("bits", "u", mask.lanes))


def any_lane(mask: Register) -> Register:
    return _as_integer(mask).differs(0) if mask.lanes else mask


def every_lane(mask: Register) -> Register:
    return ~any_lane(~mask)


def first_lane(mask: Register | None) -> int | Register:
    """The number of the first lane that is set. With no mask, all are."""
    return 0 if mask is None else _as_integer(mask).resize(I64).apply("math.cttz")


class CpuCode(Code):
    def fast_path(self, is_rare: Register, usual: Callable[[], Register], general: Callable[[], Register]) -> Register:
        (result,) = self.if_else(likely(~any_lane(is_rare)), lambda: [usual()], lambda: [general()])
        return result
