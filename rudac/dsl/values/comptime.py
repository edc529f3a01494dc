"""The border between Python objects and traced values, and running Python on values that are known at compile time."""

from collections.abc import Callable, Iterable
from itertools import islice
from types import FunctionType, MappingProxyType, MethodType
from typing import TypeVar

import numpy as np

from rudac.dsl.state.fingerprints import has_hidden_state
from rudac.dsl.state.trace import current
from rudac.dsl.values.kinds import (
    BuiltinVariable,
    List,
    Receiver,
    RunTimeRange,
    RunTimeText,
    StructValue,
    TensorView,
    describe,
    rebuild,
    unwrap_constant,
)
from rudac.errors import CompileError, RudacError
from rudac.ir import dtypes
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import BOOL, F64, I64, DType

T = TypeVar("T")

MAX_UNROLL = 4096
#: The most items in a tuple or a string that traced code builds, and in all of a trace's comprehensions.
MAX_ITEMS = 300_000
#: Most operands have one of these types, which have no hidden state.
_PLAIN_TYPES = frozenset({bool, int, float, str, type(None), DType})


def from_python(value: object) -> object:
    """A Python object as traced code sees it. Containers become immutable, so that a trace cannot change them."""
    if isinstance(value, BuiltinVariable):
        return value.read()
    if isinstance(value, np.generic) and (dtype := dtypes.from_numpy(value.dtype)):
        return value.item() if dtype in (F64, I64, BOOL) else constant(value.item(), dtype)
    if isinstance(value, list | dict) and isinstance(type(value).__getitem__, FunctionType):
        # A subclass's own indexing may read anything, so it is guarded like any other object's.
        return value
    if isinstance(value, list):
        return List(map(from_python, value))
    if type(value) is tuple:
        return tuple(map(from_python, value))
    if isinstance(value, dict):
        return MappingProxyType(value)
    return frozenset(value) if isinstance(value, set) else value


def is_run_time(value: object) -> bool:
    """Whether any part of the value is not known at compile time."""
    if isinstance(value, tuple):
        return any(map(is_run_time, value))
    if isinstance(value, slice | RunTimeRange):
        return is_run_time((value.start, value.stop, value.step))
    if isinstance(value, MappingProxyType):
        return is_run_time(tuple(value.values()))
    if isinstance(value, MethodType):
        return is_run_time(value.__self__)
    return isinstance(unwrap_constant(value), Value | TensorView | StructValue | Receiver | RunTimeText)


def _not_comptime(value: object, what: str, remedy: str | None = None) -> CompileError:
    remedy = remedy or "make it a Comptime parameter, or specialise on a size with rd.static(...)"
    return CompileError(f"{what} must be known at compile time, but it is {describe(value)}", remedy)


def to_python(value: object, what: str, remedy: str | None = None) -> object:
    """A comptime value as a plain Python object. `what` names it in the error if it is not comptime."""
    if is_run_time(value):
        raise _not_comptime(value, what, remedy)
    if isinstance(value, tuple):
        return rebuild(value, [to_python(item, what) for item in value])
    if isinstance(value, slice):
        return slice(unwrap_constant(value.start), unwrap_constant(value.stop), unwrap_constant(value.step))
    return unwrap_constant(value)


def all_to_python(values: tuple[object, ...], what: str, remedy: str | None = None) -> tuple[object, ...]:
    """`to_python`, for what is known to be a tuple."""
    if is_run_time(values):
        raise _not_comptime(values, what, remedy)
    return tuple(to_python(value, what) for value in values)


def comptime_int(value: object, what: str) -> int:
    number = unwrap_constant(value)
    if isinstance(number, Value):
        raise _not_comptime(value, what)
    if not isinstance(number, int):
        raise CompileError(f"{what} must be an integer, not {describe(value)}")
    return int(number)


def as_dtype(value: object) -> DType:
    dtype = dtypes.lookup(value)
    if dtype is None:
        raise CompileError(f"expected an element type such as rd.f32, not {describe(value)}")
    return dtype


def collect(elements: Iterable[T]) -> tuple[T, ...]:
    """The elements of something that may never end."""
    result = tuple(islice(elements, MAX_UNROLL + 1))
    if len(result) > MAX_UNROLL:
        raise CompileError(f"cannot unroll more than {MAX_UNROLL} elements", "use a run-time loop over range")
    return result


def limit_items(count: int, what: str = "a tuple or a string") -> None:
    if count > MAX_ITEMS:
        raise CompileError(
            f"{what} cannot have more than {MAX_ITEMS} items", "pass a large table as a tensor, or loop with range"
        )


def evaluate(function: Callable[..., object], *operands: object) -> object:
    """Call Python code on comptime values. Its exceptions become compile errors, and so get a location."""
    try:
        return from_python(function(*operands))
    except (RudacError, RecursionError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error


def evaluate_guarded(function: Callable[..., object], *operands: object) -> object:
    """Like `evaluate`, but the call is made again before each launch, to see that its result stands."""
    return evaluate(current().guards.observe, function, *operands)


def evaluate_operator(function: Callable[..., object], *operands: object) -> object:
    """Like `evaluate`, for a function of its operands alone. It is guarded if one of those has hidden state."""
    if not _PLAIN_TYPES.issuperset(map(type, operands)) and has_hidden_state(operands):
        return evaluate_guarded(function, *operands)
    return evaluate(function, *operands)


def as_text(value: object) -> str:
    """`str`, for a message that becomes part of the code."""
    return str(evaluate_operator(str, value))
