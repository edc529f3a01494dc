"""Fingerprints: hashable keys for Python objects, which are equal only if the objects compile alike.

Numbers, containers, arrays and frozen dataclasses are compared by value. All else is compared by identity.
"""

import enum
import numbers
from collections.abc import Hashable, ItemsView, Iterable, Iterator, KeysView, ValuesView
from dataclasses import dataclass, field
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType

import numpy as np

from rudac.ir.dtypes import DType

#: The commonest types that are compared by identity, which are recognised first for speed.
_BY_IDENTITY = frozenset({DType, FunctionType, ModuleType, type, object})
_MUTABLE = list, dict, set, np.ndarray, MappingProxyType, KeysView, ValuesView, ItemsView
_COLLECTIONS = tuple, list, set, frozenset, KeysView, ValuesView, ItemsView
_ARRAYS = np.ndarray, np.generic
#: CPython's `Py_TPFLAGS_HEAPTYPE`.
_HEAP_TYPE = 1 << 9
#: About what one item of a collection takes in a fingerprint.
_ITEM_BYTES = 64
#: The special methods that no operator calls.
_NOT_OPERATORS = {
    *("__init__", "__new__", "__post_init__", "__repr__", "__hash__", "__annotate_func__"),
    *("__setattr__", "__delattr__", "__getnewargs__", "__getstate__", "__setstate__", "__replace__"),
}
#: The packages whose classes' operators depend on their operands alone.
_PURE_PACKAGES = "enum", "fractions", "numbers", "rudac", "typing"


@dataclass(slots=True)
class Survey:
    """What taking a fingerprint has come across."""

    #: The objects that are keyed by their addresses. The fingerprint means nothing once one of them is freed.
    by_identity: list[object] = field(default_factory=list)
    #: About how many bytes the fingerprint takes.
    size: int = 0
    #: The depth of each container that is being walked, by `id`, in case it contains itself.
    enclosing: dict[int, int] = field(default_factory=dict)


def is_frozen_dataclass(value: object) -> bool:
    """Whether this is an instance of a frozen dataclass."""
    options = getattr(type(value), "__dataclass_params__", None)
    return getattr(options, "frozen", False) is True


def own_attributes(value: object) -> dict[str, object]:
    """What the instance holds, in its dict and its slots. A dataclass may have more than its fields."""
    state = object.__getstate__(value)
    if isinstance(state, tuple):
        in_dict, in_slots = state
        return (in_dict or {}) | in_slots
    return state if isinstance(state, dict) else {}


def _is_defined_in_python(cls: type) -> bool:
    """Only the instances of such a class can have attributes of their own."""
    return bool(cls.__flags__ & _HEAP_TYPE)


def _contents(value: object) -> Iterable[object] | None:
    """What an object holds besides attributes, or None if it is compared by identity."""
    if type(value) in _BY_IDENTITY or isinstance(value, enum.Enum):
        return None
    if is_frozen_dataclass(value):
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
    if value is None or isinstance(value, str | bytes | np.dtype | np.iinfo | numbers.Number):
        return ()
    return None


def is_compared_by_identity(value: object) -> bool:
    return _contents(value) is None


def _bits(value: object, survey: Survey) -> Hashable:
    """The data of an array, a number or a string, or of an instance of a subclass of one."""
    if isinstance(value, _ARRAYS):
        survey.size += value.nbytes
        data = None if value.dtype.hasobject else np.asarray(value).tobytes()
        return value.dtype, value.shape, data
    if isinstance(value, float):
        return float.hex(value)
    if isinstance(value, str | bytes | int | np.dtype):
        return value
    return repr(value) if isinstance(value, numbers.Number) else None


def fingerprint(value: object, survey: Survey | None = None) -> Hashable:
    """The object's key. In it 1, 1.0 and True differ, as do 0.0 and -0.0. It keeps no function or the like alive."""
    # Every launch takes fingerprints, so the commonest types have short cuts.
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is bool:
        return bool, value
    if type(value) is float:
        return float, value.hex()
    if type(value) is tuple:
        if survey:
            survey.size += _ITEM_BYTES * len(value)
        return tuple, *[fingerprint(item, survey) for item in value]
    if type(value) is np.ndarray and not survey and not value.dtype.hasobject:
        return np.ndarray, (value.dtype, value.shape, value.tobytes()), (), ()
    contents = value if type(value) is list else _contents(value)
    if contents is None:
        if survey:
            survey.by_identity.append(value)
        return id, id(value)
    return _fingerprint_by_value(value, contents, survey or Survey())


def _fingerprint_by_value(value: object, contents: Iterable[object], survey: Survey) -> Hashable:
    if id(value) in survey.enclosing:
        return Survey, survey.enclosing[id(value)]
    kind: type = type(value)
    # It is marked only while its parts are walked, so that sharing a part does not change the key.
    survey.enclosing[id(value)] = len(survey.enclosing)
    items = tuple([fingerprint(item, survey) for item in contents])
    attributes: tuple[Hashable, ...] = ()
    if _is_defined_in_python(kind):
        held = own_attributes(value)
        attributes = (*held, *[fingerprint(attribute, survey) for attribute in held.values()])
    del survey.enclosing[id(value)]
    survey.size += _ITEM_BYTES * (len(items) + len(attributes))
    bits = None if kind is list or is_frozen_dataclass(value) else _bits(value, survey)
    return kind, bits, items, attributes


def _reachable(value: object) -> Iterator[object]:
    """The object, and all that its fingerprint covers."""
    # This holds the objects too, so that no `id` is used again.
    visited: dict[int, object] = {}
    pending = [value]
    while pending:
        item = pending.pop()
        if id(item) in visited:
            continue
        visited[id(item)] = item
        yield item
        if (contents := _contents(item)) is not None:
            pending += contents
            if _is_defined_in_python(type(item)):
                pending += own_attributes(item).values()


def is_generated(method: object) -> bool:
    """Whether `dataclasses` wrote this method. Such a one has no file."""
    return isinstance(method, FunctionType) and method.__code__.co_filename == "<string>"


def _has_own_operators(cls: type) -> bool:
    """Whether an operator may run the user's Python, which can read anything."""
    for base in cls.__mro__:
        if not _is_defined_in_python(base) or base.__module__.partition(".")[0] in _PURE_PACKAGES:
            continue
        for name, member in vars(base).items():
            if name.startswith("__") and name not in _NOT_OPERATORS and callable(member) and not is_generated(member):
                return True
    return False


def has_hidden_state(value: object) -> bool:
    """Whether an operator on the object may depend on more than its fingerprint shows."""
    for item in _reachable(value):
        if _has_own_operators(type(item)):
            return True
        if is_compared_by_identity(item) and not isinstance(item, type | DType | enum.Enum):
            return True
    return False


def can_change(value: object) -> bool:
    """Whether the same object could have another fingerprint later."""
    return any(isinstance(item, _MUTABLE) for item in _reachable(value))


def can_be_forced_to_change(value: object) -> bool:
    """The same, if `object.__setattr__` counts too."""
    parts = (item for item in _reachable(value) if not is_compared_by_identity(item))
    return any(isinstance(item, _MUTABLE) or _is_defined_in_python(type(item)) for item in parts)
