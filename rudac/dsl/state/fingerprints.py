"""Keys for Python objects, which are equal only if the objects compile alike."""

import enum
import numbers
from collections.abc import Hashable, ItemsView, Iterable, KeysView, ValuesView
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from rudac.ir.dtypes import DType

_BY_IDENTITY = frozenset({DType, FunctionType, ModuleType, type, object})
_MUTABLE = list, dict, set, np.ndarray, MappingProxyType, KeysView, ValuesView, ItemsView
_COLLECTIONS = tuple, list, set, frozenset, KeysView, ValuesView, ItemsView
_ARRAYS = np.ndarray, np.generic
#: Set for a class that was defined in Python, whose instances may have attributes of their own.
_HEAP_TYPE = 1 << 9
#: About what one item of a collection takes in a fingerprint.
_ITEM_BYTES = 64
#: The special methods that no operator calls.
_NOT_OPERATORS = {"__init__", "__new__", "__post_init__", "__repr__", "__hash__", "__getnewargs__", "__annotate_func__"}
_NOT_OPERATORS |= {"__setattr__", "__delattr__", "__getstate__", "__setstate__", "__replace__"}


class Survey:
    """What taking fingerprints has come across."""

    __slots__ = ("identified", "size", "visited")

    def __init__(self) -> None:
        #: The objects that stand for themselves, by address. A fingerprint means nothing once one of them is freed.
        self.identified: list[Any] = []
        #: About how many bytes the fingerprints take.
        self.size = 0
        #: A number for each object that may contain itself, by `id`.
        self.visited: dict[int, int] = {}


def is_frozen(value: Any) -> bool:
    """Whether this is an instance of a frozen dataclass."""
    return getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False) is True


def own_attributes(value: Any) -> dict[str, Any]:
    """What the instance holds, in its dict and its slots. A dataclass may have more than its fields."""
    state: Any = object.__getstate__(value)
    return (state[0] or {}) | state[1] if type(state) is tuple else state or {}


def _contents(value: Any) -> Iterable[Any] | None:
    """What an object holds besides attributes, or None if it is compared by identity."""
    if type(value) in _BY_IDENTITY or isinstance(value, enum.Enum):
        return None
    if is_frozen(value):
        return ()
    if isinstance(value, dict | MappingProxyType):
        return value.items()
    if isinstance(value, _ARRAYS):
        return value.flat if value.dtype.hasobject else ()
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, range | slice):
        return value.start, value.stop, value.step
    if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
        return value.__name__, value.__self__
    return () if value is None or isinstance(value, str | bytes | np.dtype | numbers.Number) else None


def _parts(value: Any) -> list[Any]:
    """The objects inside one that is compared by value."""
    if (contents := _contents(value)) is None:
        return []
    return [*contents, *own_attributes(value).values()] if type(value).__flags__ & _HEAP_TYPE else [*contents]


def is_identified(value: Any) -> bool:
    """Whether the object is compared by identity."""
    return _contents(value) is None


def _plain_data(value: Any, survey: Survey) -> Hashable:
    """The bits of an array or a number, or of a subclass of a string."""
    if isinstance(value, _ARRAYS):
        survey.size += value.nbytes
        return value.dtype, value.shape, None if value.dtype.hasobject else np.asarray(value).tobytes()
    if isinstance(value, float):
        return float.hex(value)
    if isinstance(value, str | bytes | int | np.dtype):
        return value
    return repr(value) if isinstance(value, numbers.Number) else None


def fingerprint(value: Any, survey: Survey | None = None) -> Hashable:
    """The key. In it 1, 1.0 and True differ, as do 0.0 and -0.0. It keeps no function or other such object alive."""
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is bool:
        return kind, value
    if kind is float:
        return kind, value.hex()
    if kind is tuple:
        if survey:
            survey.size += _ITEM_BYTES * len(value)
        return kind, *[fingerprint(item, survey) for item in value]
    if kind is np.ndarray and not survey and not value.dtype.hasobject:
        return kind, (value.dtype, value.shape, value.tobytes()), (), ()
    if (contents := value if kind is list else _contents(value)) is None:
        if survey:
            survey.identified.append(value)
        return id, id(value)
    survey = survey or Survey()
    if id(value) in survey.visited:
        return Survey, survey.visited[id(value)]
    attributes = own_attributes(value) if kind.__flags__ & _HEAP_TYPE else {}
    # It is marked only while its parts are taken, so that sharing a part does not change the key.
    survey.visited[id(value)] = len(survey.visited)
    parts = tuple([fingerprint(part, survey) for part in contents])
    named = (*attributes, *[fingerprint(part, survey) for part in attributes.values()]) if attributes else ()
    del survey.visited[id(value)]
    survey.size += _ITEM_BYTES * (len(parts) + len(named))
    return kind, None if kind is list or is_frozen(value) else _plain_data(value, survey), parts, named


def _reachable(value: Any) -> Iterable[Any]:
    """The object, and all that its fingerprint covers."""
    pending, visited = [value], dict[int, Any]()
    while pending:
        if id(item := pending.pop()) not in visited:
            visited[id(item)] = item
            yield item
            pending += _parts(item)


def _has_own_operators(cls: type) -> bool:
    """Whether an operator may run the user's Python, which can read anything. Generated methods have no file."""
    bases = [base for base in cls.__mro__ if base.__flags__ & _HEAP_TYPE]
    return any(
        name.startswith("__") and name not in _NOT_OPERATORS and not _is_generated(member)
        for base in bases
        if base.__module__.partition(".")[0] not in ("enum", "fractions", "numbers", "rudac", "typing")
        for name, member in vars(base).items()
        if callable(member)
    )


def _is_generated(method: Any) -> bool:
    return isinstance(method, FunctionType) and method.__code__.co_filename == "<string>"


def is_opaque(value: Any) -> bool:
    """Whether an operator on the object may depend on more than its fingerprint shows."""
    return any(
        _has_own_operators(type(item)) or (is_identified(item) and not isinstance(item, type | DType | enum.Enum))
        for item in _reachable(value)
    )


def can_change(value: Any) -> bool:
    """Whether the same object could have another fingerprint later."""
    return any(isinstance(item, _MUTABLE) for item in _reachable(value))
