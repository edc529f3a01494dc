"""Writing host code and kernels with Python's operators.

with writer.launch("double", [ceil_div(count, 64)], units=64):
    at = writer.cube_pos() * 64 + writer.unit_pos()
    with writer.when(at < count):
        writer.write(buffer, at, writer.read(buffer, at) * 2)
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Type, Value, buffer_type, constant, view_type
from rudac.ir.dtypes import BOOL, I64, DType
from rudac.targets.machine import Machine

#: A Python number stands for a constant of the other operands' type, or else for an i64.
Operand: TypeAlias = "Expr | Value | int | float"
#: Writes one arm of a branch, and returns what it yields, if anything.
Arm: TypeAlias = "Callable[[], Sequence[Operand] | None]"

_TRUE = constant(True, BOOL)


def _operator(name: str, swap: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    def apply(self: "Expr", other: Operand) -> "Expr":
        return self.writer.apply(name, other, self) if swap else self.writer.apply(name, self, other)

    return apply


class Expr:
    """A scalar or a tile. Operators append ops where its writer stands. `==` is Python's identity: use `equals`."""

    __slots__ = ("value", "writer")

    def __init__(self, writer: "Writer", value: Value) -> None:
        self.writer = writer
        self.value = value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def const(self) -> int | float | None:
        return self.value.const

    def __bool__(self) -> bool:
        raise TypeError("only the run knows whether this holds, so use Writer.when or Writer.branch")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swap=True)
    __truediv__ = _operator("div")
    __floordiv__ = _operator("floordiv")
    __rfloordiv__ = _operator("floordiv", swap=True)
    __mod__ = _operator("mod")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    __lt__ = _operator("lt")
    __le__ = _operator("le")
    __gt__ = _operator("lt", swap=True)
    __ge__ = _operator("le", swap=True)
    min = _operator("min")
    max = _operator("max")

    def __invert__(self) -> "Expr":
        return self.writer.apply("not", self)

    def equals(self, other: Operand) -> "Expr":
        """An integer is known to equal itself."""
        other = self.writer(other, self.dtype)
        if self.value is other.value and not self.dtype.is_float:
            return self.writer(_TRUE)
        return self.writer.apply("eq", self, other)

    def differs(self, other: Operand) -> "Expr":
        return self.writer.apply("ne", self, other)

    def cast(self, dtype: DType) -> "Expr":
        return self.writer.apply("cast", self, dtype=dtype)


def ceil_div(count: Expr, divisor: Operand) -> Expr:
    """For a count that is not negative, and a positive divisor."""
    return (count + (count.writer(divisor) - 1)) // divisor


class Writer:
    """Appends through a builder, and through those of the regions that it opens. Constants are folded."""

    def __init__(self, builder: Builder, machine: Machine) -> None:
        #: The builder of the innermost open region.
        self.builder = builder
        self.machine = machine

    def __call__(self, operand: Operand, dtype: DType = I64) -> Expr:
        """An operand as an `Expr`. The dtype is for a Python number."""
        if isinstance(operand, Expr):
            return operand
        if isinstance(operand, Value):
            return Expr(self, operand)
        return Expr(self, constant(operand, BOOL if isinstance(operand, bool) and dtype is I64 else dtype))

    def values(self, operands: Iterable[Operand], dtype: DType = I64) -> list[Value]:
        return [self(operand, dtype).value for operand in operands]

    # Ops

    def op(self, name: str, operands: Sequence[Operand], type: Type, **attrs: object) -> Expr:
        """Any op that has one result."""
        return self(self.builder.value(name, self.values(operands), type, **attrs))

    def do(self, name: str, *operands: Operand, **attrs: object) -> None:
        """Any op that has none."""
        self.builder.emit(name, self.values(operands), **attrs)

    def apply(self, name: str, *operands: Operand, dtype: DType | None = None) -> Expr:
        """An element-wise op. `dtype` is needed for the two casts only."""
        typed = [operand.dtype for operand in operands if isinstance(operand, Expr | Value)]
        return self(self.builder.apply(name, *self.values(operands, typed[-1] if typed else I64), dtype=dtype))

    def select(self, condition: Operand, yes: Operand, no: Operand) -> Expr:
        typed = [operand.dtype for operand in (yes, no) if isinstance(operand, Expr | Value)]
        return self(self.builder.apply("select", *self.values([condition, yes, no], typed[-1] if typed else I64)))

    def all(self, flags: Iterable[Operand]) -> Expr:
        result = self(_TRUE)
        for flag in flags:
            result &= flag
        return result

    def product(self, factors: Iterable[Operand]) -> Expr:
        result = self(1)
        for factor in factors:
            result *= factor
        return result

    def on_host(self, operand: Operand) -> Expr:
        """The same scalar, which kernels will be passed. Otherwise each unit computes it again, from its sources."""
        x = self(operand)
        if x.value.op is None:
            return x
        return self(self.builder.shared("cast", [x.value], x.value.type, on_host=True))

    # Control flow

    @contextmanager
    def region(self, block: Block) -> Iterator[None]:
        """Append to a block for a while. The caller ends it, and makes the op that holds it."""
        outer = self.builder
        self.builder = outer.nested(block)
        yield
        self.builder = outer

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: int = 1, state: list[Expr] | None = None, **attrs: object
    ) -> Iterator[Expr]:
        """A counted loop, which gives its index.

        It replaces the items of `state`: with its parameters on the way in, and with its results on the way out. The
        body leaves the next trip's values in the list.
        """
        state = [] if state is None else state
        inits = self.values(state)
        body = Block([Value(INDEX), *(Value(init.type) for init in inits)])
        index, *state[:] = map(self, body.params)
        with self.region(body):
            yield index
            self.do("yield", _TRUE, *state)
        operands = [*self.values([start, stop, step]), *inits]
        state[:] = map(self, self.builder.emit("for", operands, [init.type for init in inits], [body], **attrs).results)

    @contextmanager
    def when(self, condition: Operand) -> Iterator[None]:
        """A branch with no `else` and no results."""
        flag = self(condition)
        if flag.const:
            yield
            return
        then = Block()
        with self.region(then):
            yield
            self.do("yield")
        if flag.const is None:
            self.builder.emit("if", [flag.value], [], [then, self._arm(lambda: None)])

    def branch(self, condition: Operand, then: Arm, otherwise: Arm) -> list[Expr]:
        """What the arm that is taken returns. If the condition is a constant, only that arm is written."""
        flag = self(condition)
        if flag.const is not None:
            return [self(result) for result in (then if flag.const else otherwise)() or ()]
        arms = [self._arm(then), self._arm(otherwise)]
        types = [value.type for value in arms[0].yields]
        return [self(result) for result in self.builder.emit("if", [flag.value], types, arms).results]

    def _arm(self, arm: Arm) -> Block:
        block = Block()
        with self.region(block):
            self.do("yield", *(arm() or ()))
        return block

    # Kernels

    @contextmanager
    def launch(
        self, name: str, cubes: Sequence[Operand], units: int | None = None, plane_dim: int | None = None
    ) -> Iterator[None]:
        """A kernel, on a grid of up to three axes. Without `units` it is a tile kernel.

        Only ops that have a `site` already can fault in it. A CPU's planes may have any width.
        """
        body = Block()
        with self.region(body):
            yield
            self.do("yield")
        attrs = {} if units is None else {"units": units, "plane_dim": plane_dim or self.machine.plane_dim}
        self.builder.emit("launch", self.values([*cubes, 1, 1][:3]), [], [body], name=name, **attrs)

    def cube_pos(self, axis: int = 0) -> Expr:
        return self(self.builder.shared("cube_pos", [], INDEX, axis=axis))

    def unit_pos(self) -> Expr:
        return self(self.builder.shared("unit_pos", [], INDEX))

    def shuffle(self, x: Expr, lane: Operand) -> Expr:
        """What that lane of the plane holds. The caller has made sure that the plane is together."""
        return self.op("shuffle", [x, lane], x.value.type)

    # Memory

    def alloc(self, count: Operand, dtype: DType) -> Value:
        return self.op("alloc", [count], buffer_type(dtype)).value

    def array(self, space: str, size: int, dtype: DType, **attrs: object) -> Value:
        """A "shared" or a "local" buffer."""
        return self.op(space, [], buffer_type(dtype), size=size, **attrs).value

    def view(self, buffer: Value, offset: Operand, sizes: Sequence[Operand], strides: Sequence[Operand]) -> Value:
        operands = self.values([buffer, _TRUE, offset, *sizes, *strides])
        return self.builder.shared("view", operands, view_type(buffer.dtype, len(sizes)))

    def read(self, buffer: Value, position: Operand) -> Expr:
        """An element of a buffer. Nothing checks that it exists."""
        return self.op("read", [self.view(buffer, position, [], [])], Type(buffer.dtype), in_bounds=True)

    def write(self, buffer: Value, position: Operand, value: Operand) -> None:
        self.do("write", self.view(buffer, position, [], []), self(value, buffer.dtype), in_bounds=True)
