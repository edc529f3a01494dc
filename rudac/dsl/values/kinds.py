"""The kinds of value that traced code handles.

| in the source | while tracing |
|---|---|
| a number | a `Literal`, which is a Python number with no type yet, or a scalar IR `Value` |
| a tile | an IR `Value` with a shape |
| a tensor | a `TensorView` |
| a struct | a `StructValue` |
| a tuple, a list | a tuple, a `List` |
| anything else | the Python object itself, which is known at compile time |

Because of the last row, a function that takes any of them takes an `object`.
"""

import reprlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import MethodType
from typing import TypeGuard, TypeVar, overload

from rudac.dsl.state.trace import Cell
from rudac.errors import ArgumentError, CompileError
from rudac.ir.accessors import View
from rudac.ir.core import Value, constant, serials
from rudac.ir.dtypes import BOOL, DType

Literal = int | float
#: A scalar or a tile.
Number = Value | Literal
#: A truth value: a Python bool if it is known at compile time.
Condition = Value | bool
#: The element type that each type variable stands for, in one call or one struct.
Bindings = dict[TypeVar, DType]

TRUE = constant(True, BOOL)
FALSE = constant(False, BOOL)

_LITERAL_TYPES = (int, float)
_NUMBER_TYPES = (Value, int, float)


def is_literal(value: object) -> TypeGuard[Literal]:
    return isinstance(value, _LITERAL_TYPES)


def is_number(value: object) -> TypeGuard[Number]:
    return isinstance(value, _NUMBER_TYPES)


def is_tile(value: object) -> TypeGuard[Value]:
    return isinstance(value, Value) and value.type.is_tile


@overload
def unwrap_constant(value: Number) -> Number: ...
@overload
def unwrap_constant(value: object) -> object: ...
def unwrap_constant(value: object) -> object:
    """The Python number behind a typed constant. Anything else is returned as it is."""
    return value.const if isinstance(value, Value) and value.const is not None else value


def as_condition(flag: Number) -> Condition:
    """A boolean scalar, unwrapped if it is a constant."""
    flag = unwrap_constant(flag)
    return flag if isinstance(flag, Value) else bool(flag)


# Sequences


class List(tuple[object, ...]):
    """A list while tracing. It acts as a tuple, and is refused where Python or NumPy would tell the two apart."""


def as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def rebuild(original: tuple[object, ...], items: Iterable[object]) -> tuple[object, ...]:
    """Other items in the same kind of sequence: a list, a named tuple or a plain tuple."""
    if isinstance(original, List):
        return List(items)
    return getattr(original, "_make", tuple)(items)


def rebuild_if_changed(original: tuple[object, ...], items: list[object]) -> tuple[object, ...]:
    is_unchanged = all(new is old for new, old in zip(items, original, strict=True))
    return original if is_unchanged else rebuild(original, items)


# Tensors


@dataclass(frozen=True, eq=False, repr=False)
class TensorView:
    """A tensor: a strided view of a buffer. It is only scalars, so making one costs nothing."""

    #: What errors call it.
    name: str
    buffer: Value
    mutable: bool
    #: In a kernel, false once an index that made this view was out of range. A program refuses such an index.
    valid: Value
    offset: Value
    sizes: tuple[Value, ...]
    strides: tuple[Value, ...]
    #: The number of the parameter or the allocation that the buffer is. It is a run-time value if the buffer is.
    origin: Value
    #: Whether NumPy would have a scalar here, and not an array without axes. It may differ between paths.
    is_scalar: Value = FALSE
    #: Whether it is part of a read-only argument, which no other name can change either.
    is_input: bool = False

    def __repr__(self) -> str:
        return f"the {self.dtype} tensor '{self.name}' with {self.rank} axes"

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def rank(self) -> int:
        return len(self.sizes)

    @property
    def view(self) -> View:
        """The operands of its `view` op."""
        return View(self.buffer, self.valid, self.offset, list(self.sizes), list(self.strides))


class Shape(tuple[Value, ...]):
    """A tensor's sizes, which remember the tensor so that a wrong rank can be blamed on it."""

    tensor: TensorView


class _RankError(CompileError, ArgumentError):
    """A `Tensor` takes its argument's rank, so a mismatch may be the fault of the code or of the call."""


def rank_error(tensor: TensorView, use: str) -> CompileError:
    return _RankError(f"{use} does not fit {tensor}", f"check the rank of the argument for '{tensor.name}'")


def as_number(value: object) -> Number:
    """The value, which has to be a scalar or a tile."""
    if isinstance(value, _NUMBER_TYPES):
        return value
    if isinstance(value, TensorView):
        # This is what happens when an argument has an axis too many.
        raise _RankError(
            f"expected a number or a tile, not {value}",
            "read an element with one index for each axis, or a tile with x.load(offsets, shape)",
        )
    remedy = "pass the array as a Tensor argument, and load it" if getattr(value, "ndim", 0) else None
    raise CompileError(f"expected a number or a tile, not {describe(value)}", remedy)


# Other objects


@dataclass(eq=False, repr=False)
class StructValue:
    """An instance of an `@rd.struct` class. Its fields are cells of the trace."""

    cls: type
    bindings: Bindings
    #: Set once a join of control flow has made it one of several copies. After that, a change could miss an alias.
    is_frozen: bool = False
    #: For a copy that a join made of a function's result: the only cell that holds it until the function ends.
    holder: Cell | None = None
    serial: int = field(default_factory=lambda: next(serials))

    def __repr__(self) -> str:
        return f"a {self.cls.__name__} struct"


@dataclass(frozen=True)
class RunTimeRange:
    """A `range` with a bound that is not known at compile time."""

    start: Value
    stop: Value
    step: Value

    def __repr__(self) -> str:
        return "a range with run-time bounds"


@dataclass(frozen=True)
class RunTimeText:
    """An f-string with run-time values, which only `print` takes: a format string, and what fills it."""

    template: str
    values: tuple[Value, ...] = ()

    @classmethod
    def join(cls, parts: Iterable["str | RunTimeText"]) -> "RunTimeText":
        template = ""
        values: list[Value] = []
        for part in parts:
            if isinstance(part, str):
                template += part.replace("{", "{{").replace("}", "}}")
            else:
                template += part.template
                values += part.values
        return cls(template, tuple(values))

    def __repr__(self) -> str:
        return "an f-string with run-time values"


@dataclass(frozen=True, eq=False, repr=False)
class BuiltinVariable:
    """A name such as `rd.CUBE_POS_X`, which becomes a value each time traced code reads it."""

    name: str
    read: Callable[[], Number]

    def __repr__(self) -> str:
        return f"rd.{self.name}"


class Receiver:
    """Wraps a number or a tensor to give it methods. `rd.Tile` and `rd.Tensor` derive from this."""


@dataclass(frozen=True)
class Unusable:
    """Takes the place of a variable that has no single meaning here. Reading it is the error."""

    problem: str
    remedy: str


UNSET = Unusable("is not assigned on every path that leads here", "give it a value before the branch or loop")


def usable(value: object, name: str) -> object:
    if isinstance(value, Unusable):
        raise CompileError(f"{name} {value.problem}", value.remedy)
    return value


# Error messages


class _Description(reprlib.Repr):
    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, Value):
            return f"a {x.dtype} tile of shape {x.shape}" if x.shape else f"a value of type {x.dtype}"
        if isinstance(x, int) and x.bit_length() > 128:
            return f"an integer of {x.bit_length()} bits"
        if isinstance(x, MethodType):
            return f"the method '{x.__name__}'"
        if isinstance(x, slice):
            return f"slice{self.repr1((x.start, x.stop, x.step), level)}"
        if isinstance(x, tuple):
            return super().repr1(list(x) if isinstance(x, List) else tuple(x), level)
        return super().repr1(x, level) if isinstance(x, str) else repr(x)[:80]


def describe(value: object) -> str:
    """A short description of a value, for an error message."""
    return _Description().repr(value)
