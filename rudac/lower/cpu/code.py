"""The body of a CPU kernel, and tests on the lanes of a mask."""

from collections.abc import Callable, Sequence

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import F16, F32, I64, U32, U64, DType
from rudac.ir.ops import DIVISIONS
from rudac.lower.cpu.entry import BodyParameters, Entry
from rudac.lower.cpu.fused import fused_multiply_add
from rudac.lower.mlir import halves
from rudac.lower.mlir.code import Code, Register, declared, likely
from rudac.lower.mlir.syntax import braces
from rudac.targets.cpus import Cpu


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


def opaque(number: Register) -> Register:
    """The same integer, of 32 or 64 bits. LLVM cannot see where it came from."""
    return number.code.value(f'llvm.inline_asm "", "=r,0" {number} : ({number.type}) -> {number.type}', number.dtype)


def hide_quotient(op: Op, scalars: dict[Value, Register]) -> None:
    """LLVM computes an address anew in the innermost loop if it sees an unsigned division by a variable in it.

    A cube's position is such a quotient.
    """
    if op.name in DIVISIONS and op.result.dtype in (U32, U64) and op.args[1].const is None:
        quotient = scalars[op.result]
        scalars[op.result] = quotient if quotient.lanes else opaque(quotient)


class CpuCode(Code):
    """It is the body of a function that each worker calls. IREE calls `entry`, which a `Worker` sets."""

    entry: Entry

    def __init__(self, cpu: Cpu, flush_denormals: bool = False) -> None:
        super().__init__(flush_denormals)
        self._cpu = cpu
        self.parameters = BodyParameters(self.fresh(I64), self.fresh(I64), self.fresh(I64))

    def operation(self, name: str, operands: Sequence[Register], types: str, dtype: DType, lanes: int = 0) -> Register:
        """For an instruction that the CPU lacks, LLVM would call one of IREE's functions, which are not exact."""
        if name == "math.fma" and not self._cpu.has_fma:
            with self.charged_once():
                return fused_multiply_add(*operands)
        if {operands[0].dtype, dtype} == {F16, F32} and not self._cpu.has_f16_conversions:
            with self.charged_once():
                return halves.narrow(*operands) if dtype is F16 else halves.widen(*operands)
        return super().operation(name, operands, types, dtype, lanes)

    def exports(self, name: str, layout: str) -> dict[str, str]:
        return self.entry.exports(name)

    def module_ops(self, name: str, attribute: str) -> list[str]:
        body = f"{name}_cubes"
        header = f"func.func private @{body}({declared(self.parameters)}) attributes {{{attribute}, no_inline}}"
        return [*self.entry.module_ops(name, body, attribute), braces(header, str(self), "return")]

    def fast_path(self, is_rare: Register, usual: Callable[[], Register], general: Callable[[], Register]) -> Register:
        (result,) = self.if_else(likely(~any_lane(is_rare)), lambda: [usual()], lambda: [general()])
        return result
