"""The body of a CPU kernel, and questions about the lanes of its vectors."""

from collections.abc import Callable

from rudac.ir.dtypes import I64, DType
from rudac.lower.mlir.text import Code, Register, likely


def _bits(flags: Register) -> Register:
    return flags.code.value(f"llvm.bitcast {flags} : {flags.type} to i{flags.lanes}", DType("bits", "u", flags.lanes))


def any_lane(flags: Register) -> Register:
    return _bits(flags).differs(0) if flags.lanes else flags


def every_lane(flags: Register) -> Register:
    return ~any_lane(~flags)


def first_lane(flags: Register | None) -> int | Register:
    return 0 if flags is None else _bits(flags).resize(I64).apply("math.cttz")


class CpuCode(Code):
    def shortcut(self, is_rare: Register, usual: Callable[[], Register], general: Callable[[], Register]) -> Register:
        return self.branch(likely(~any_lane(is_rare)), lambda: [usual()], lambda: [general()])[0]
