"""Building the body of an MLIR function.

A `Register` is an SSA value. Python's operators on registers append instructions to their `Code`, so `a * b + 1` emits
a multiplication and an addition. `Code` has the constants and the structured control flow.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from rudac.ir.dtypes import BOOL, I64, DType
from rudac.lower import budget
from rudac.lower.mlir.syntax import POINTER, braces, commas, literal, type_name

#: A Python number stands for a constant of the other operands' type.
Operand: TypeAlias = "Register | int | float"
#: Emits one arm of a branch, and returns the registers that it yields, if there are any.
Arm: TypeAlias = "Callable[[], Sequence[Register] | None]"
_Operator: TypeAlias = "Callable[[Register, Operand], Register]"

#: After so many loops and branches in a row, the rest of a block is nested. See `Code._start_control_flow`.
_CONTROL_OPS_IN_A_ROW = 64


@dataclass(frozen=True)
class _Variants:
    """An instruction's spelling for floats, for signed integers, and for unsigned ones if that differs."""

    floats: str = ""
    signed: str = ""
    unsigned: str = ""

    def pick(self, dtype: DType) -> str:
        if dtype.is_float:
            return self.floats
        return self.signed if dtype.kind == "i" else self.unsigned or self.signed


def _arithmetic(variants: _Variants, *, swap: bool = False, identity: int | None = None) -> _Operator:
    """A binary operator of `Register`. On integers, it emits nothing if the other operand is the `identity`."""

    def operator(self: "Register", other: Operand) -> "Register":
        if type(other) is int and other == identity and not self.dtype.is_float:
            return self
        left, right = align(other, self) if swap else align(self, other)
        name = f"arith.{variants.pick(self.dtype)}"
        return self.code.operation(name, [left, right], left.type, self.dtype, left.lanes)

    return operator


def _comparison(predicates: _Variants, *, swap: bool = False) -> _Operator:
    def operator(self: "Register", other: Operand) -> "Register":
        left, right = align(other, self) if swap else align(self, other)
        name = f"{'arith.cmpf' if self.dtype.is_float else 'arith.cmpi'} {predicates.pick(self.dtype)},"
        return self.code.operation(name, [left, right], left.type, BOOL, left.lanes)

    return operator


class Register:
    """An SSA value: a scalar if `lanes` is 0, and otherwise a vector.

    `//` and `%` truncate, and may trap, as the hardware's do. `==` is Python's identity, and `equals` the instruction.
    """

    def __init__(self, code: "Code", name: str, dtype: DType, lanes: int = 0) -> None:
        self.code = code
        self.name = name
        self.dtype = dtype
        self.lanes = lanes
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return self.name

    __add__ = __radd__ = _arithmetic(_Variants("addf", "addi"), identity=0)
    __mul__ = __rmul__ = _arithmetic(_Variants("mulf", "muli"), identity=1)
    __sub__ = _arithmetic(_Variants("subf", "subi"), identity=0)
    __rsub__ = _arithmetic(_Variants("subf", "subi"), swap=True)
    __truediv__ = _arithmetic(_Variants(floats="divf"))
    __rtruediv__ = _arithmetic(_Variants(floats="divf"), swap=True)
    __floordiv__ = _arithmetic(_Variants(signed="divsi", unsigned="divui"))
    __mod__ = _arithmetic(_Variants(signed="remsi", unsigned="remui"))
    __and__ = __rand__ = _arithmetic(_Variants(signed="andi"))
    __or__ = _arithmetic(_Variants(signed="ori"))
    __xor__ = _arithmetic(_Variants(signed="xori"))
    __lshift__ = _arithmetic(_Variants(signed="shli"))
    __rshift__ = _arithmetic(_Variants(signed="shrsi", unsigned="shrui"))

    __lt__ = _comparison(_Variants("olt", "slt", "ult"))
    __gt__ = _comparison(_Variants("olt", "slt", "ult"), swap=True)
    __le__ = _comparison(_Variants("ole", "sle", "ule"))
    __ge__ = _comparison(_Variants("ole", "sle", "ule"), swap=True)
    equals = _comparison(_Variants("oeq", "eq"))
    differs = _comparison(_Variants("une", "ne"))
    #: Whether 0 <= self < other, for an `other` that is not negative.
    in_range = _comparison(_Variants(signed="ult"))
    #: Whether either is NaN.
    unordered = _comparison(_Variants(floats="uno"))

    def __invert__(self) -> "Register":
        all_ones = -1 if self.dtype.kind == "i" else self.dtype.max
        return self ^ all_ones

    def __neg__(self) -> "Register":
        return self.apply("arith.negf") if self.dtype.is_float else 0 - self

    def __abs__(self) -> "Register":
        return self.apply("math.absf") if self.dtype.is_float else select(self < 0, -self, self)

    def apply(self, name: str, *others: Operand) -> "Register":
        """An instruction whose operands and result all have one type."""
        operands = align(self, *others)
        return self.code.operation(name, operands, operands[0].type, self.dtype, operands[0].lanes)

    # Conversions

    def convert(self, name: str, dtype: DType) -> "Register":
        """The named conversion. Types that MLIR spells alike, such as i32 and u32, need no instruction."""
        wanted = type_name(dtype, self.lanes)
        if wanted == self.type:
            return Register(self.code, self.name, dtype, self.lanes)
        return self.code.operation(name, [self], f"{self.type} to {wanted}", dtype, self.lanes)

    def bitcast(self, dtype: DType) -> "Register":
        return self.convert("arith.bitcast", dtype)

    def resize(self, dtype: DType) -> "Register":
        """An integer as another integer type, or a float as another float type."""
        is_wider = dtype.bits > self.dtype.bits
        variants = _Variants("extf", "extsi", "extui") if is_wider else _Variants("truncf", "trunci")
        return self.convert(f"arith.{variants.pick(self.dtype)}", dtype)

    # Vectors

    def broadcast(self, lanes: int) -> "Register":
        """A scalar in every lane. A vector stays as it is."""
        if self.lanes or not lanes:
            return self
        wanted = type_name(self.dtype, lanes)
        vector = self.code.value(f"vector.broadcast {self} : {self.type} to {wanted}", self.dtype, lanes)
        if self.code.is_constant(self):
            self.code.splats.add(vector.name)
        return vector

    def shuffle(self, picks: Sequence[int], other: Operand = 0) -> "Register":
        """The given lanes of the vector that has this one's lanes and then those of `other`."""
        if list(picks) == list(range(self.lanes)):
            return self
        pair = align(self, other)
        text = f"vector.shuffle {commas(pair)} {list(picks)} : {types_of(pair)}"
        return self.code.value(text, self.dtype, len(picks))

    def lane(self, position: "int | Register") -> "Register":
        index = self.code.integer(position)
        return self.code.value(f"llvm.extractelement {self}[{index} : i64] : {self.type}", self.dtype)

    def with_lane(self, position: "int | Register", value: "Register") -> "Register":
        index = self.code.integer(position)
        text = f"llvm.insertelement {value}, {self}[{index} : i64] : {self.type}"
        return self.code.value(text, self.dtype, self.lanes)

    def reduce(self, combine: Callable[["Register", "Register"], "Register"]) -> "Register":
        """Combine all lanes into a scalar, by halves."""
        if not self.lanes:
            return self
        if self.lanes == 1:
            return self.lane(0)
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).reduce(combine)


def align(*operands: Operand) -> list[Register]:
    """The operands as registers of one width. Python numbers take the type of the last register among them."""
    registers = [operand for operand in operands if isinstance(operand, Register)]
    last = registers[-1]
    lanes = max(register.lanes for register in registers)
    return [
        operand.broadcast(lanes) if isinstance(operand, Register) else last.code.constant(operand, last.dtype, lanes)
        for operand in operands
    ]


def select(condition: Register, yes: Operand, no: Operand) -> Register:
    """At least one of `yes` and `no` is a register."""
    first, second = (choice.broadcast(condition.lanes) for choice in align(yes, no))
    types = types_of([condition, first]) if condition.lanes else first.type
    return first.code.operation("arith.select", [condition, first, second], types, first.dtype, first.lanes)


def likely(condition: Register) -> Register:
    """Tells LLVM to keep the other path out of the way."""
    return condition.apply("llvm.intr.expect", True)


def fma(a: Register, b: Operand, c: Operand) -> Register:
    """a * b + c. For floats it rounds once."""
    return a.apply("math.fma", b, c) if a.dtype.is_float else a * b + c


def types_of(registers: Iterable[Register]) -> str:
    return commas(register.type for register in registers)


def declared(parameters: Iterable[Register]) -> str:
    """The parameter list of a function or a block."""
    return commas(f"{parameter}: {parameter.type}" for parameter in parameters)


def initialised(parameters: Iterable[Register], values: Iterable[Register]) -> str:
    """A loop's parameters, each with its first value."""
    return commas(f"{parameter} = {value}" for parameter, value in zip(parameters, values, strict=True))


@dataclass
class _OpenBlock:
    """A block that is being written."""

    #: The loops and branches that it has so far.
    control_ops: int = 0
    #: The numbers of the lines that open the nested regions with the rest of it.
    nests: list[int] = field(default_factory=list)


def _nest_header(results: Sequence[Register]) -> str:
    if not results:
        return "scf.execute_region no_inline {"
    return f"{commas(results)} = scf.execute_region -> ({types_of(results)}) no_inline {{"


class Code:
    """The body of one function. A back end subclasses it to change how some instructions are written.

    A loop takes the values that it carries as a list, `state`, and replaces the list's items: with its parameters
    on the way in, and with its results on the way out. The body leaves the next iteration's values in the list.
    """

    #: Whether long blocks may be nested. See `_start_control_flow`.
    nests_long_blocks = True
    #: Multiplies what a loop or a branch is charged.
    control_flow_weight = 1

    def __init__(self, flush_denormals: bool = False) -> None:
        #: Whether the maths may take denormal numbers to be zero, and give zero for them.
        self.flush_denormals = flush_denormals
        #: The size so far, in the units of `budget`.
        self.size = 0
        #: The element types of all registers and constants so far.
        self.dtypes: set[DType] = set()
        #: The names of the vectors that were made by broadcasting a constant.
        self.splats: set[str] = set()
        self._limit = budget.scaled(budget.FUNCTION_SIZE)
        self._lines: list[str] = []
        self._constants: dict[str, str] = {}
        self._numbers = itertools.count()
        self._blocks = [_OpenBlock()]

    def __str__(self) -> str:
        constants = [f"{name} = arith.constant {text}" for text, name in self._constants.items()]
        ends_of_nests = ["scf.yield }" for _ in self._blocks[0].nests]
        return "\n".join([*constants, *self._lines, *ends_of_nests])

    def exports(self, name: str, layout: str) -> dict[str, str]:
        """The functions among `module_ops` that can be dispatched, with their layouts. `layout` is the kernel's."""
        return {name: layout}

    def module_ops(self, name: str, attribute: str) -> list[str]:
        """The module of a kernel with this code: its function, and any ops that have to stand beside that."""
        return [braces(f"func.func @{name}() attributes {{{attribute}}}", str(self), "return")]

    def charge(self, size: int) -> None:
        """Count towards the limit on a function's size."""
        self.size += size
        if self.size > self._limit:
            raise budget.TooLarge(self._limit)

    @contextmanager
    def charged_once(self) -> Iterator[None]:
        """What stands in for one instruction counts as one, so that a kernel's limits are the same without it."""
        before = self.size
        yield
        self.size = before + 1

    # Instructions

    def fresh(self, dtype: DType, lanes: int = 0) -> Register:
        """A new name, for a result or a parameter."""
        self.dtypes.add(dtype)
        return Register(self, f"%v{next(self._numbers)}", dtype, lanes)

    def fresh_like(self, registers: Iterable[Register]) -> list[Register]:
        return [self.fresh(register.dtype, register.lanes) for register in registers]

    def emit(self, text: str, results: Sequence[Register] = ()) -> None:
        """Append an instruction."""
        self.charge(1)
        self._append(f"{commas(results)} = {text}" if results else text)

    def _append(self, line: str) -> None:
        self._lines.append(self._indented(line))

    def _indented(self, line: str) -> str:
        return "  " * (len(self._blocks) - 1) + line

    def value(self, text: str, dtype: DType, lanes: int = 0) -> Register:
        """Append an instruction that has one result."""
        result = self.fresh(dtype, lanes)
        self.emit(text, [result])
        return result

    def operation(self, name: str, operands: Sequence[Register], types: str, dtype: DType, lanes: int = 0) -> Register:
        """An instruction of the form `name operands : types`. All arithmetic on registers comes through here."""
        return self.value(f"{name} {commas(operands)} : {types}", dtype, lanes)

    def handle(self, text: str) -> str:
        """Append an instruction whose result is only ever passed on by name, such as a memref or an index."""
        return self.value(text, POINTER).name

    def to_index(self, number: int | Register) -> str:
        """An i64 as MLIR's `index`."""
        if isinstance(number, int):
            return self._constant_name(f"{number} : index")
        return self.handle(f"arith.index_cast {number} : i64 to index")

    def from_index(self, text: str) -> Register:
        """Append an instruction that gives an `index`, and return that as an i64."""
        return self.value(f"arith.index_castui {self.handle(text)} : index to i64", I64)

    # Constants. Each is written once, at the top of the function.

    def _constant_name(self, text: str) -> str:
        return self._constants.setdefault(text, f"%c{len(self._constants)}")

    def constant(self, number: float | Sequence[float], dtype: DType, lanes: int = 0) -> Register:
        """A scalar, a vector with one number in all its lanes, or a vector of the numbers in a sequence."""
        if isinstance(number, Sequence):
            lanes = len(number)
            text = f"[{commas(literal(item, dtype) for item in number)}]"
        else:
            text = literal(number, dtype)
        if lanes:
            text = f"dense<{text}> : {type_name(dtype, lanes)}"
        elif dtype is not BOOL:
            text = f"{text} : {type_name(dtype)}"
        self.dtypes.add(dtype)
        return Register(self, self._constant_name(text), dtype, lanes)

    def is_constant(self, register: Register) -> bool:
        """Whether it is a constant, or one in every lane."""
        return register.name.startswith("%c") or register.name in self.splats

    def integer(self, number: int | Register) -> Register:
        """A Python integer as an i64. A register stays as it is."""
        return number if isinstance(number, Register) else self.constant(number, I64)

    # Control flow

    @contextmanager
    def for_loop(
        self,
        start: int | Register,
        stop: int | Register,
        step: int = 1,
        state: list[Register] | None = None,
        attributes: str = "",
    ) -> Iterator[Register]:
        """A counted loop. It gives its index."""
        self._start_control_flow(budget.LOOP)
        if state is None:
            state = []
        index = self.fresh(I64)
        parameters = self.fresh_like(state)
        results = self.fresh_like(state)
        header = f"scf.for {index} = {self.integer(start)} to {self.integer(stop)} step {self.integer(step)}"
        if state:
            header += f" iter_args({initialised(parameters, state)}) -> ({types_of(state)})"
        state[:] = parameters
        with self._region(f"{header} : i64", results, state, attributes):
            yield index
        state[:] = results

    @contextmanager
    def while_loop(self, state: list[Register]) -> Iterator[None]:
        """A loop that runs while the first item of its state holds."""
        self._start_control_flow(budget.LOOP)
        tested = self.fresh_like(state)
        parameters = self.fresh_like(state)
        results = self.fresh_like(state)
        types = types_of(state)
        test = f"{{ scf.condition({tested[0]}) {commas(tested)} : {types} }}"
        header = f"scf.while ({initialised(tested, state)}) : ({types}) -> ({types}) {test} do"
        state[:] = parameters
        with self._region(header, results, state):
            self.emit(f"^body({declared(parameters)}):")
            yield
        state[:] = results

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        """A branch with no `else` and no results."""
        self._start_control_flow(budget.BRANCH)
        with self._region(f"scf.if {condition}", [], []):
            yield

    def if_else(self, condition: Register, then: Arm, otherwise: Arm) -> list[Register]:
        """A branch. Its results are what its arms yield."""
        self._start_control_flow(budget.BRANCH)
        # The header names the results, whose types only the arms can tell. So it is filled in last.
        header = len(self._lines)
        self._arm("", then)
        results = self.fresh_like(self._arm("else", otherwise))
        self.emit(f"scf.if {condition} -> ({types_of(results)}) {{", results)
        self._lines[header] = self._lines.pop()
        return results

    def fast_path(self, is_rare: Register, usual: Callable[[], Register], general: Callable[[], Register]) -> Register:
        """What `general` computes. A back end whose branches are cheap takes `usual` unless `is_rare` holds."""
        return general()

    def _arm(self, opening: str, arm: Arm) -> list[Register]:
        yielded: list[Register] = []
        with self._region(opening, [], yielded):
            yielded.extend(arm() or ())
        return yielded

    def _start_control_flow(self, size: int) -> None:
        """Call this before each loop and branch.

        MLIR lowers one by moving all that follows it in its block, which takes quadratic time and memory. So now and
        then, the rest of a block goes into a region of its own.
        """
        self.charge(size * self.control_flow_weight)
        block = self._blocks[-1]
        block.control_ops += 1
        if self.nests_long_blocks and block.control_ops % _CONTROL_OPS_IN_A_ROW == 0:
            block.nests.append(len(self._lines))
            self.emit(_nest_header([]))

    @contextmanager
    def _region(
        self, opening: str, results: Sequence[Register], yielded: Sequence[Register], attributes: str = ""
    ) -> Iterator[None]:
        """A region of an op with these results. It yields what the list `yielded` holds when the region ends."""
        self.emit(f"{opening} {{", results)
        self._blocks.append(_OpenBlock())
        yield
        for header in reversed(self._blocks[-1].nests):
            # A nested region hands the values on to the one around it.
            self._yield(yielded)
            self._append("}")
            yielded = self.fresh_like(yielded)
            self._lines[header] = self._indented(_nest_header(yielded))
        self._yield(yielded)
        self._blocks.pop()
        self._append("}" + attributes)

    def _yield(self, values: Sequence[Register]) -> None:
        self.emit(f"scf.yield {commas(values)} : {types_of(values)}" if values else "scf.yield")
