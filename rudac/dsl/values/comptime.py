"""The border between Python objects and traced values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from rudac.dsl.state.context import current
from rudac.dsl.state.fingerprints import is_opaque
from rudac.dsl.values.merging import Struct
from rudac.dsl.values.tensors import Memory, Tensor
from rudac.dsl.values.tiles import Tile
from rudac.dsl.values.typing_rules import List, known, not_comptime
from rudac.errors import CompileError, RudacError
from rudac.ir import dtypes
from rudac.ir.core import Value, constant

MAX_UNROLL = 4096
#: The most items in a tuple or a string that traced code builds, and in all of a trace's comprehensions.
MAX_ITEMS = 300_000
#: Most operands have one of these types, which hide nothing.
_PLAIN = frozenset({bool, int, float, str, type(None), dtypes.DType})


@dataclass(frozen=True, eq=False, repr=False)
class Position:
    """A name such as `rd.CUBE_POS_X`, which becomes a value each time a kernel reads it."""

    name: str
    read: Callable[[], Any]

    def __repr__(self) -> str:
        return f"rd.{self.name}"


@dataclass(frozen=True)
class Range:
    """A `range` of scalars: what a run-time `for` loop walks."""

    start: Any
    stop: Any
    step: Any

    def __repr__(self) -> str:
        return "a range with run-time bounds"


@dataclass(frozen=True)
class Text:
    """An f-string with run-time values, which only `print` takes: a format string, and what fills it."""

    template: str
    values: tuple[Value, ...] = ()

    @classmethod
    def join(cls, parts: Iterable["str | Text"]) -> "Text":
        texts = [cls(part.replace("{", "{{").replace("}", "}}")) if isinstance(part, str) else part for part in parts]
        return cls("".join(text.template for text in texts), tuple(value for text in texts for value in text.values))

    def __repr__(self) -> str:
        return "an f-string with run-time values"


def admit(value: Any) -> Any:
    """A Python object as traced code sees it. Containers become immutable, so a trace cannot change them."""
    if isinstance(value, Position):
        return value.read()
    if isinstance(value, np.generic) and (dtype := dtypes.from_numpy(value.dtype)):
        return value.item() if dtype in (dtypes.F64, dtypes.I64, dtypes.BOOL) else constant(value, dtype)
    if isinstance(value, list | dict) and isinstance(type(value).__getitem__, FunctionType):
        # A subclass's own indexing may read anything, so it is consulted like any other object's.
        return value
    if isinstance(value, list) or type(value) is tuple:
        return (List if isinstance(value, list) else tuple)(map(admit, value))
    if isinstance(value, dict):
        return MappingProxyType(value)
    return frozenset(value) if isinstance(value, set) else value


def is_run_time(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(is_run_time, value))
    if isinstance(value, slice | Range):
        return is_run_time((value.start, value.stop, value.step))
    if isinstance(value, MappingProxyType):
        return is_run_time(tuple(value.values()))
    if isinstance(value, MethodType):
        return is_run_time(value.__self__)
    return isinstance(known(value), Value | Memory | Struct | Tensor | Tile | Text)


def to_python(value: Any, what: str, remedy: str | None = None) -> Any:
    """A comptime value as a plain Python object."""
    if is_run_time(value):
        raise not_comptime(value, what, remedy)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(to_python(item, what) for item in value)
    if isinstance(value, slice):
        return slice(known(value.start), known(value.stop), known(value.step))
    return known(value)


def collect(elements: Iterable[Any]) -> tuple[Any, ...]:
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


def run(compute: Callable[[], Any]) -> Any:
    """Run Python code on comptime values. Its exceptions become compile errors, and so get a location."""
    try:
        return admit(compute())
    except (RudacError, RecursionError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error


def consult(compute: Callable[..., Any], *operands: Any) -> Any:
    """Like `run`, for an operator. If it asks an object with hidden state, it is asked again before each launch."""
    if not _PLAIN.issuperset(map(type, operands)) and is_opaque(operands):
        return run(lambda: current().guards.observe(compute, *operands))
    return run(lambda: compute(*operands))
