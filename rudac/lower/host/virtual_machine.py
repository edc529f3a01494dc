"""Workarounds for IREE's virtual machine (the VM), which gets much wrong that a kernel gets right.

They are for its arithmetic, its control flow and its variables. `host_limits` has what it cannot do at all.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

from rudac.ir.core import Op
from rudac.ir.dtypes import BOOL, F32, F64, I64, U64, UNSIGNED, DType
from rudac.ir.ops import TRANSCENDENTALS
from rudac.lower.host.hal import BUFFER
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Arm, Code, Register, declared, initialised, select, types_of
from rudac.lower.mlir.syntax import commas, opaque_type, type_name

# Arithmetic


def _opaque(x: Register) -> Register:
    """The same value, which IREE will not simplify."""
    return x.apply("util.optimization_barrier")


def _convert(x: Register, name: str, dtype: DType) -> Register:
    """A conversion that the VM has, but that IREE makes from no `arith` op."""
    return x.code.operation(name, [x], f"{x.type} -> {type_name(dtype)}", dtype)


def _integer_to_float(x: Register, dtype: DType) -> Register:
    """The VM converts only 64-bit integers reliably."""
    if x.dtype is U64:
        return _opaque(x).convert("arith.uitofp", dtype)
    return _opaque(x.resize(I64)).convert("arith.sitofp", dtype)


def _f64_to_integer(x: Register, dtype: DType) -> Register:
    """Truncate and saturate. The VM's own conversion rounds to the nearest, and stops at 2**63."""
    low, high = float(dtype.min), float(dtype.max + 1)
    top_bit = 2.0**63
    magnitude = select((x > low) & (x < high), abs(x), 0).apply("math.floor")
    low_bits = _convert(select(magnitude >= top_bit, magnitude - top_bit, magnitude), "vm.cast.f64.si64", I64)
    inside = select(magnitude >= top_bit, low_bits ^ I64.min, select(x < 0, -low_bits, low_bits)).resize(dtype)
    return select(x >= high, dtype.max, select(x <= low, dtype.min, inside))


def _cast(x: Register, dtype: DType) -> Register:
    """To or from a float."""
    if not x.dtype.is_float:
        return _integer_to_float(x, dtype)
    if x.dtype is F32:
        x = _convert(x, "vm.ext.f32.f64", F64)
    if not dtype.is_float:
        return _f64_to_integer(x, dtype)
    return _convert(x, "vm.trunc.f64.f32", F32) if dtype is F32 else x


def compute_on_host(op: Op, operands: list[Register]) -> Register:
    """Emit an element-wise op."""
    if not any(value.dtype.is_float for value in (*op.args, op.result)):
        return compute(op, operands)
    # IREE simplifies the VM's floats as if they were integers: x != x to false, and x * 0 to 0.
    operands = [_opaque(x) if x.dtype.is_float else x for x in operands]
    dtype = op.result.dtype
    if op.name == "cast" and dtype is not BOOL:
        return _cast(operands[0], dtype)
    if op.name in TRANSCENDENTALS or op.name == "fma":
        # The kernels' maths needs tables and a true multiply-add, so the host calls the C library's, in f64.
        first, *others = (_cast(x, F64) for x in operands)
        return _cast(first.apply(f"vm.{op.name}.f64", *others), dtype)
    return compute(op, operands)


# Control flow


def _to_carried(x: Register) -> Register:
    """A value as a loop or a branch carries it."""
    if x.dtype is BUFFER:
        return x
    bits = x.bitcast(UNSIGNED[x.dtype.bits]) if x.dtype.is_float else x
    return _opaque(bits.resize(I64))


def _from_carried(carried: Register, dtype: DType) -> Register:
    if dtype is BUFFER:
        return carried
    if dtype is BOOL:
        return carried.differs(0)
    return carried.resize(UNSIGNED[dtype.bits]).bitcast(dtype)


class HostCode(Code):
    """Loops and branches carry only i64 and buffers. The VM's jumps corrupt an f64, and values of mixed widths."""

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
        dtypes = [x.dtype for x in state]
        carried = [_to_carried(x) for x in state]
        tested = self.fresh_like(carried)
        parameters = self.fresh_like(carried)
        results = self.fresh_like(carried)
        types = types_of(carried)
        self.emit(f"scf.while ({initialised(tested, carried)}) : ({types}) -> ({types}) {{", results)
        self.emit(f"scf.condition({tested[0].differs(0)}) {commas(tested)} : {types}")
        with self._region("} do", [], carried):
            self.emit(f"^body({declared(parameters)}):")
            state[:] = map(_from_carried, parameters, dtypes)
            yield
            carried[:] = map(_to_carried, state)
        state[:] = map(_from_carried, results, dtypes)

    def if_else(self, condition: Register, then: Arm, otherwise: Arm) -> list[Register]:
        dtypes: list[DType] = []

        def carrying(arm: Arm) -> list[Register]:
            yielded = arm() or ()
            dtypes[:] = [x.dtype for x in yielded]
            return [_to_carried(x) for x in yielded]

        results = super().if_else(condition, partial(carrying, then), partial(carrying, otherwise))
        # If the first instruction after the arms were the last to use a yielded value, IREE would give its register
        # to a result, and the other arm would overwrite it.
        self._mark()
        return list(map(_from_carried, results, dtypes))


# Variables


@dataclass(frozen=True)
class VmList:
    """A list of the VM's. One of one item is a variable. A global would not do: IREE loses its stores in a branch."""

    register: Register
    dtype: DType

    @staticmethod
    def type_of(dtype: DType) -> DType:
        return opaque_type(f"!util.list<{type_name(dtype)}>")

    @classmethod
    def create(cls, code: Code, dtype: DType, length: int = 0) -> Self:
        list_type = cls.type_of(dtype)
        items = cls(code.value(f"util.list.create : {list_type.name}", list_type), dtype)
        items.resize(length)
        return items

    def _item(self, position: int | Register) -> str:
        return f"{self.register}[{self.register.code.to_index(position)}]"

    def __getitem__(self, position: int | Register) -> Register:
        return self.register.code.value(f"util.list.get {self._item(position)} : {self.register.type}", self.dtype)

    def __setitem__(self, position: int | Register, value: int | Register) -> None:
        code = self.register.code
        code.emit(f"util.list.set {self._item(position)}, {code.integer(value)} : {self.register.type}")

    def length(self) -> Register:
        return self.register.code.from_index(f"util.list.size {self.register} : {self.register.type}")

    def resize(self, length: int | Register) -> None:
        """New items are 0 or null."""
        code = self.register.code
        code.emit(f"util.list.resize {self.register}, {code.to_index(length)} : {self.register.type}")

    def append(self, value: Register) -> None:
        position = self.length()
        self.resize(position + 1)
        self[position] = value
