"""Scalar code for IREE's virtual machine, which gets much wrong that a kernel gets right."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from rudac.errors import CompileError
from rudac.ir.core import Op
from rudac.ir.dtypes import BOOL, F32, F64, I64, U64, UNSIGNED, DType
from rudac.lower.host.hal import BUFFER
from rudac.lower.host_limits import unsupported_on_host
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.syntax import commas, type_name

HANDLE = DType(BUFFER, "p", 64)
_IN_F64 = ("exp", "exp2", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "pow", "fma")


what_it_lacks = unsupported_on_host  # TEMPORARY


def refuse_what_it_lacks(op: Op) -> None:
    if lack := what_it_lacks(op):
        problem, remedy = lack
        raise CompileError(f"a program's sizes, checks and control flow cannot use {problem}", remedy, op.location)


def _opaque(x: Register) -> Register:
    """The same value, which IREE will not simplify."""
    return x.apply("util.optimization_barrier")


def _convert(x: Register, name: str, dtype: DType) -> Register:
    """A conversion that the machine has, but that IREE makes from no `arith` op."""
    return x.code.value(f"vm.{name} {x} : {x.type} -> {type_name(dtype)}", dtype)


def _cast(x: Register, dtype: DType) -> Register:
    """To or from a float. The machine is reliable only with 64-bit integers."""
    if not x.dtype.is_float:
        wide = _opaque(x.resize(U64 if x.dtype is U64 else I64))
        return wide.convert(f"arith.{wide.dtype.kind.replace('i', 's')}itofp", dtype)
    x = _convert(x, "ext.f32.f64", F64) if x.dtype is F32 else x
    if dtype.is_float:
        return _convert(x, "trunc.f64.f32", F32) if dtype is F32 else x
    # The machine's own conversion rounds to the nearest, and stops at 2**63.
    low, high, half = float(dtype.min), float(dtype.max + 1), 2.0**63
    size = select((x > low) & (x < high), abs(x), 0).apply("math.floor")
    whole = _convert(select(size >= half, size - half, size), "cast.f64.si64", I64)
    whole = select(size >= half, whole ^ I64.min, select(x < 0, -whole, whole)).resize(dtype)
    return select(x >= high, dtype.max, select(x <= low, dtype.min, whole))


def compute_on_host(op: Op, operands: list[Register]) -> Register:
    """An element-wise op, kept from IREE's wrong simplifications."""
    if op.name in ("floordiv", "mod"):
        # IREE simplifies x * n / n to x, although the product may wrap.
        return compute(op, [_opaque(operands[0]), operands[1]])
    if not any(value.dtype.is_float for value in (*op.args, op.result)):
        return compute(op, operands)
    # IREE simplifies the machine's floats as if they were integers: x != x to false, and x * 0 to 0.
    operands, dtype = [_opaque(x) if x.dtype.is_float else x for x in operands], op.result.dtype
    if op.name == "cast" and dtype is not BOOL:
        return _cast(operands[0], dtype)
    if op.name in _IN_F64:
        # The kernels' maths needs tables and a true multiply-add, so the host calls the C library's.
        first, *others = (_cast(x, F64) for x in operands)
        return _cast(first.apply(f"vm.{op.name}.f64", *others), dtype)
    return compute(op, operands)


def _to_word(x: Register) -> Register:
    if x.dtype is HANDLE:
        return x
    return _opaque((x.bitcast(UNSIGNED[x.dtype.bits]) if x.dtype.is_float else x).resize(I64))


def _from_word(word: Register, dtype: DType) -> Register:
    if dtype in (BOOL, HANDLE):
        return word.differs(0) if dtype is BOOL else word
    return word.resize(UNSIGNED[dtype.bits]).bitcast(dtype)


class HostCode(Code):
    """Loops and branches carry only i64 and buffers. IREE's jumps corrupt an f64, and values of mixed widths."""

    nests_long_blocks = False
    #: IREE follows every buffer through every block.
    control_flow_weight = 3

    def _mark(self) -> None:
        """An instruction that does nothing, and is like no other."""
        self.emit(f'"vm.trace"() {{event_name = "{len(self._lines)}"}} : () -> ()')

    @contextmanager
    def _region(
        self, opening: str, results: Sequence[Register], yielded: Sequence[Register], attributes: str = ""
    ) -> Iterator[None]:
        with super()._region(opening, results, yielded, attributes):
            yield
            # IREE would merge blocks that look alike, and pass what differs in a jump.
            self._mark()

    @contextmanager
    def while_loop(self, state: list[Register]) -> Iterator[None]:
        dtypes, words = [x.dtype for x in state], [*map(_to_word, state)]
        tested, params, results, types = (
            *(self.fresh_like(words) for _ in range(3)),
            commas([word.type for word in words]),
        )
        bindings = commas([f"{param} = {first}" for param, first in zip(tested, words, strict=True)])
        self.emit(f"scf.while ({bindings}) : ({types}) -> ({types}) {{", results)
        self.emit(f"scf.condition({tested[0].differs(0)}) {commas(tested)} : {types}")
        with self._region("} do", [], words):
            self.emit(f"^body({commas([f'{param}: {param.type}' for param in params])}):")
            state[:] = map(_from_word, params, dtypes)
            yield
            words[:] = map(_to_word, state)
        state[:] = map(_from_word, results, dtypes)

    def if_else(self, condition: Register, then: Callable[[], Any], otherwise: Callable[[], Any]) -> list[Register]:
        yielded: list[Register] = []

        def as_words(arm: Callable[[], Any]) -> list[Register]:
            yielded[:] = arm() or []
            return [*map(_to_word, yielded)]

        words = super().if_else(condition, partial(as_words, then), partial(as_words, otherwise))
        # If the first instruction after the arms were the last to use a yielded value, IREE would give its register
        # to a result, and the other arm would overwrite it.
        self._mark()
        return [_from_word(word, x.dtype) for word, x in zip(words, yielded, strict=True)]
