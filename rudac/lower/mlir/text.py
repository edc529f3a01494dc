"""Writing MLIR text. A `Register` is a scalar or a vector, and Python's operators on it append instructions."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rudac.ir.dtypes import BOOL, I64, UNSIGNED, DType
from rudac.lower import budget

POINTER = DType("!llvm.ptr", "p", 64)
#: The attributes of a loop that LLVM must not unroll.
ROLLED = "{loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>}"
_CONTROL_OPS_IN_A_ROW = 64


def type_name(dtype: DType, lanes: int = 0) -> str:
    element = f"i{dtype.bits}" if dtype.kind in "biu" else dtype.name
    return f"vector<{lanes}x{element}>" if lanes else element


def quoted(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text.encode())
    return f'"{"".join(plain)}"'


def names(registers: Sequence[Any]) -> str:
    return ", ".join(map(str, registers))


def _types(registers: Sequence["Register"]) -> str:
    return ", ".join(register.type for register in registers)


def _literal(number: Any, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if number else "false"
    return hex(int(dtype(number).view(UNSIGNED[dtype.bits].numpy))) if dtype.is_float else str(int(number))


def align(*operands: Any) -> list["Register"]:
    """The operands as registers of one width. Python numbers take the type of the last register among them."""
    registers = [operand for operand in operands if isinstance(operand, Register)]
    code, dtype, lanes = registers[-1].code, registers[-1].dtype, max(register.lanes for register in registers)
    return [x.spread(lanes) if isinstance(x, Register) else code.constant(x, dtype, lanes) for x in operands]


def _operator(floats: str, signed: str, unsigned: str | None = None, *, swap: bool = False, neutral: Any = None) -> Any:
    def method(self: "Register", other: Any) -> "Register":
        if type(other) is int and other == neutral and not self.dtype.is_float:
            return self
        left, right = align(other, self) if swap else align(self, other)
        name = floats if self.dtype.is_float else signed if self.dtype.kind == "i" else unsigned or signed
        dtype = BOOL if name.startswith("cmp") else self.dtype
        return self.code.value(f"arith.{name} {left}, {right} : {left.type}", dtype, left.lanes)

    return method


class Register:
    """An SSA value. `lanes` is 0 for a scalar. `//` and `%` truncate, and may trap, as the hardware's do."""

    def __init__(self, code: "Code", name: str, dtype: DType, lanes: int = 0) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return self.name

    __add__ = __radd__ = _operator("addf", "addi", neutral=0)
    __mul__ = __rmul__ = _operator("mulf", "muli", neutral=1)
    __sub__, __rsub__ = _operator("subf", "subi", neutral=0), _operator("subf", "subi", swap=True)
    __truediv__, __rtruediv__ = _operator("divf", ""), _operator("divf", "", swap=True)
    __floordiv__, __mod__ = _operator("", "divsi", "divui"), _operator("", "remsi", "remui")
    __and__ = __rand__ = _operator("", "andi")
    __or__ = _operator("", "ori")
    __xor__ = _operator("", "xori")
    __lshift__, __rshift__ = _operator("", "shli"), _operator("", "shrsi", "shrui")
    __lt__, __gt__ = (_operator("cmpf olt,", "cmpi slt,", "cmpi ult,", swap=swap) for swap in (False, True))
    __le__, __ge__ = (_operator("cmpf ole,", "cmpi sle,", "cmpi ule,", swap=swap) for swap in (False, True))
    equals, differs = _operator("cmpf oeq,", "cmpi eq,"), _operator("cmpf une,", "cmpi ne,")
    #: Whether 0 <= self < other, for an `other` that is not negative.
    indexes = _operator("", "cmpi ult,")
    #: Whether either is NaN.
    unordered = _operator("cmpf uno,", "")

    def __invert__(self) -> "Register":
        return self ^ (self.dtype.max if self.dtype.kind in "bu" else -1)

    def __neg__(self) -> "Register":
        return self.apply("arith.negf") if self.dtype.is_float else 0 - self

    def __abs__(self) -> "Register":
        return self.apply("math.absf") if self.dtype.is_float else select(self < 0, -self, self)

    def apply(self, name: str, *others: Any) -> "Register":
        """An instruction whose operands and result all have one type."""
        operands = align(self, *others)
        return self.code.value(f"{name} {names(operands)} : {operands[0].type}", self.dtype, operands[0].lanes)

    def convert(self, name: str, dtype: DType) -> "Register":
        wanted = type_name(dtype, self.lanes)
        if wanted == self.type:
            return Register(self.code, self.name, dtype, self.lanes)
        return self.code.value(f"{name} {self} : {self.type} to {wanted}", dtype, self.lanes)

    def bitcast(self, dtype: DType) -> "Register":
        return self.convert("arith.bitcast", dtype)

    def resize(self, dtype: DType) -> "Register":
        """An integer as another integer type, or a float as another float type."""
        extend = {"f": "extf", "i": "extsi"}.get(self.dtype.kind, "extui")
        shorten = "truncf" if dtype.is_float else "trunci"
        return self.convert(f"arith.{extend if dtype.bits > self.dtype.bits else shorten}", dtype)

    def spread(self, lanes: int) -> "Register":
        """A scalar in every lane. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        wanted = type_name(self.dtype, lanes)
        return self.code.value(f"vector.broadcast {self} : {self.type} to {wanted}", self.dtype, lanes)

    def shuffle(self, picks: Sequence[int], other: Any = 0) -> "Register":
        """The given lanes of this vector followed by `other`."""
        if list(picks) == list(range(self.lanes)):
            return self
        pair = align(self, other)
        return self.code.value(f"vector.shuffle {names(pair)} {list(picks)} : {_types(pair)}", self.dtype, len(picks))

    def lane(self, position: "int | Register") -> "Register":
        at = self.code.integer(position)
        return self.code.value(f"llvm.extractelement {self}[{at} : i64] : {self.type}", self.dtype)

    def with_lane(self, position: "int | Register", value: "Register") -> "Register":
        at = self.code.integer(position)
        return self.code.value(f"llvm.insertelement {value}, {self}[{at} : i64] : {self.type}", self.dtype, self.lanes)

    def fold(self, combine: Callable[["Register", "Register"], "Register"]) -> "Register":
        """Combine all lanes into a scalar."""
        if self.lanes <= 1:
            return self.lane(0) if self.lanes else self
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)


def select(condition: Register, yes: Any, no: Any) -> Register:
    """At least one of `yes` and `no` is a register."""
    yes, no = (choice.spread(condition.lanes) for choice in align(yes, no))
    types = _types([condition, yes]) if condition.lanes else yes.type
    return yes.code.value(f"arith.select {condition}, {yes}, {no} : {types}", yes.dtype, yes.lanes)


def likely(condition: Register) -> Register:
    """Tells LLVM to keep the other path out of the way."""
    return condition.apply("llvm.intr.expect", True)


def fma(a: Register, b: Any, c: Any) -> Register:
    return a.apply("math.fma", b, c) if a.dtype.is_float else a * b + c


@dataclass
class _OpenBlock:
    """How many loops and branches a block has so far, and the lines that open the regions with the rest of it."""

    control_ops: int = 0
    nests: list[int] = field(default_factory=list)


def _nest(results: Sequence[Register]) -> str:
    header = f"{names(results)} = scf.execute_region -> ({_types(results)})" if results else "scf.execute_region"
    return f"{header} no_inline {{"


class Code:
    """The body of one function. Loops carry a `state` list, whose items they replace on the way in and out."""

    nests_long_blocks, control_flow_weight = True, 1

    def __init__(self, flush_denormals: bool = False) -> None:
        #: Whether the maths may take denormal numbers to be zero, and give zero for them.
        self.flush_denormals = flush_denormals
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}
        self._numbers = itertools.count()
        self._indent = ""
        self._blocks = [_OpenBlock()]
        self.size, self._limit = 0, budget.scaled(budget.FUNCTION_SIZE)

    def __str__(self) -> str:
        constants = (f"{name} = arith.constant {text}" for text, name in self._constants.items())
        return "\n".join([*constants, *self._lines, *["scf.yield }"] * len(self._blocks[0].nests)])

    def fresh(self, dtype: DType, lanes: int = 0) -> Register:
        return Register(self, f"%v{next(self._numbers)}", dtype, lanes)

    def grow(self, size: int) -> None:
        self.size += size
        if self.size > self._limit:
            raise budget.TooLarge(self._limit)

    def emit(self, text: str, results: Sequence[Any] = ()) -> None:
        self.grow(1)
        self._lines.append(f"{self._indent}{names(results)}{' = ' if results else ''}{text}")

    def value(self, text: str, dtype: DType, lanes: int = 0) -> Register:
        result = self.fresh(dtype, lanes)
        self.emit(text, [result])
        return result

    def handle(self, text: str) -> str:
        """A value that is not a number."""
        return self.value(text, POINTER).name

    def to_index(self, number: int | Register) -> str:
        if isinstance(number, int):
            return self._constants.setdefault(f"{number} : index", f"%c{len(self._constants)}")
        return self.handle(f"arith.index_cast {number} : i64 to index")

    def from_index(self, text: str) -> Register:
        return self.value(f"arith.index_castui {self.handle(text)} : index to i64", I64)

    def constant(self, number: Any, dtype: DType, lanes: int = 0) -> Register:
        """A scalar, a vector of one number, or a vector from a list."""
        if isinstance(number, list):
            text, lanes = f"[{names([_literal(item, dtype) for item in number])}]", len(number)
        else:
            with np.errstate(over="ignore"):
                text = _literal(number, dtype)
        if lanes or dtype is not BOOL:
            text = f"{f'dense<{text}>' if lanes else text} : {type_name(dtype, lanes)}"
        return Register(self, self._constants.setdefault(text, f"%c{len(self._constants)}"), dtype, lanes)

    def integer(self, number: int | Register) -> Register:
        return number if isinstance(number, Register) else self.constant(number, I64)

    @contextmanager
    def _region(self, opening: str, results: Sequence[Register], yielded: Sequence[Register]) -> Iterator[None]:
        self.emit(f"{opening} {{", results)
        self._indent += "  "
        self._blocks.append(_OpenBlock())
        yield
        for header in reversed(self._blocks.pop().nests):
            self._end_region(yielded)
            yielded = self._like(yielded)
            self._lines[header] = _nest(yielded)
        self._end_region(yielded)
        self._indent = self._indent[:-2]

    def _end_region(self, yielded: Sequence[Register]) -> None:
        self.emit(f"scf.yield {names(yielded)} : {_types(yielded)}" if yielded else "scf.yield")
        self._lines.append(f"{self._indent[:-2]}}}")

    def _start_control_flow(self, size: int) -> None:
        """MLIR lowers a loop or a branch by moving all that follows it in its block, which takes quadratic time and
        memory. So now and then the rest of a block goes into a region of its own.
        """
        self.grow(size * self.control_flow_weight)
        block = self._blocks[-1]
        block.control_ops += 1
        if self.nests_long_blocks and block.control_ops % _CONTROL_OPS_IN_A_ROW == 0:
            block.nests.append(len(self._lines))
            self.emit(_nest([]))

    def _like(self, registers: Sequence[Register]) -> list[Register]:
        return [self.fresh(register.dtype, register.lanes) for register in registers]

    @contextmanager
    def loop(
        self,
        start: int | Register,
        stop: int | Register,
        step: int = 1,
        state: list[Register] | None = None,
        attributes: str = "",
    ) -> Iterator[Register]:
        self._start_control_flow(budget.LOOP)
        state = [] if state is None else state
        index, params, results = self.fresh(I64), self._like(state), self._like(state)
        bindings = names([f"{param} = {first}" for param, first in zip(params, state, strict=True)])
        carried = f" iter_args({bindings}) -> ({_types(state)})" if state else ""
        bounds = f"{self.integer(start)} to {self.integer(stop)} step {self.integer(step)}"
        state[:] = params
        with self._region(f"scf.for {index} = {bounds}{carried} : i64", results, state):
            yield index
        self._lines[-1] += attributes
        state[:] = results

    @contextmanager
    def repeat(self, state: list[Register]) -> Iterator[None]:
        """A loop that runs while the first item of its state holds."""
        self._start_control_flow(budget.LOOP)
        tested, params, results, types = self._like(state), self._like(state), self._like(state), _types(state)
        bindings = names([f"{param} = {first}" for param, first in zip(tested, state, strict=True)])
        test = f"{{ scf.condition({tested[0]}) {names(tested)} : {types} }}"
        state[:] = params
        with self._region(f"scf.while ({bindings}) : ({types}) -> ({types}) {test} do", results, state):
            self.emit(f"^body({names([f'{param}: {param.type}' for param in params])}):")
            yield
        state[:] = results

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        self._start_control_flow(budget.BRANCH)
        with self._region(f"scf.if {condition}", [], []):
            yield

    def shortcut(self, is_rare: Register, usual: Callable[[], Register], general: Callable[[], Register]) -> Register:
        """What `general` computes. A back end whose branches are cheap takes `usual` unless `is_rare` holds."""
        return general()

    def branch(self, condition: Register, then: Callable[[], Any], otherwise: Callable[[], Any]) -> list[Register]:
        """Each arm returns a list of registers, or None."""
        self._start_control_flow(budget.BRANCH)
        header = len(self._lines)
        for opening, arm in (("", then), ("else", otherwise)):
            yielded: list[Register] = []
            with self._region(opening, [], yielded):
                yielded += arm() or []
        results = self._like(yielded)
        self.emit(f"scf.if {condition} -> ({_types(results)}) {{", results)
        self._lines[header] = self._lines.pop()
        return results
