"""Taking Python objects apart, without running their code."""

import collections
import enum
import struct
import typing
from collections.abc import Iterable
from fractions import Fraction
from types import (
    BuiltinFunctionType,
    CodeType,
    DynamicClassAttribute,
    EllipsisType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    NoneType,
    NotImplementedType,
    SimpleNamespace,
)
from typing import NamedTuple

import numpy as np

from rudac.dsl.declare.definitions import Func
from rudac.dsl.state.fingerprints import is_compared_by_identity, own_attributes
from rudac.dsl.state.guards import MISSING
from rudac.dsl.state.namespaces import package_of
from rudac.dsl.values.kinds import BuiltinVariable
from rudac.ir.dtypes import DType
from rudac.jit.records import library

#: The types of which `repr` shows all.
SHOWN_TYPES = frozenset({str, bytes, bool, NoneType, EllipsisType, NotImplementedType})
_VIEWS = tuple(map(type, ({}.keys(), {}.values(), {}.items())))
#: The classes in C whose instances `dissect` sees all of.
_KNOWN_BASES = {object, int, float, str, bytes, tuple, list, dict, collections.OrderedDict, SimpleNamespace}
#: The packages that write methods into the user's classes, from their fields.
_GENERATORS = ("collections", "dataclasses", "enum", "typing")


class Unprovable(Exception):
    """A trace depends on something of which no digest could show that it is unchanged."""


class Anatomy(NamedTuple):
    """All of an object but its class, and but the attributes of one that is compared by identity."""

    #: What holds no other object.
    data: object = None
    #: What code can get from it.
    parts: tuple[object, ...] = ()


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_generated(member: object) -> bool:
    """Whether a class's member is a method that a library wrote, as `dataclasses` and `namedtuple` do."""
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if isinstance(function, Func):
        # `@rd.struct` has wrapped it.
        function = function._definition.function
    if not isinstance(function, FunctionType):
        return False
    module = str(function.__globals__.get("__name__"))
    if module in ("dataclasses", "reprlib") and "__wrapped__" in vars(function):
        # A dataclass's `__repr__` is wrapped, against recursion.
        return is_generated(vars(function)["__wrapped__"])
    is_from_text = function.__code__.co_qualname.startswith("__create_fn__.") or module.startswith("namedtuple_")
    return is_from_text or module in _GENERATORS


def _flat(pairs: Iterable[tuple[object, object]]) -> tuple[object, ...]:
    return tuple(part for pair in pairs for part in pair)


def _of_code(code: CodeType) -> Anatomy:
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_qualname, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return Anatomy((code.co_code, code.co_exceptiontable, counts, names), code.co_consts)


def _of_array(array: np.ndarray | np.generic) -> Anatomy:
    """The elements are left to the caller, who may want to know their size first."""
    if array.dtype.hasobject:
        return Anatomy(array.shape, tuple(np.ravel(array).tolist()))
    return Anatomy(array.shape, (array.dtype,))


def _of_library_value(value: object) -> Anatomy | None:
    if isinstance(value, DType | BuiltinVariable):
        return Anatomy(value.name)
    if type(value) is np.ndarray or (isinstance(value, np.generic) and type(value) is value.dtype.type):
        return _of_array(value)
    if isinstance(value, np.dtype) or type(value) in (Fraction, range):
        return Anatomy(repr(value))
    if type(value) is complex:
        return Anatomy(parts=(value.real, value.imag))
    if isinstance(value, np.finfo | np.iinfo):
        return Anatomy(repr(value.dtype))
    if type(value) is set or type(value) is frozenset:
        is_sortable = all(type(item) in SHOWN_TYPES for item in value)
        return Anatomy(parts=tuple(sorted(value, key=repr) if is_sortable else value))
    if type(value) is MappingProxyType:
        return Anatomy(parts=_flat(value.items()))
    if type(value) in _VIEWS:
        return Anatomy(parts=tuple(typing.cast(Iterable[object], value)))
    if type(value) is slice:
        return Anatomy(parts=(value.start, value.stop, value.step))
    return Anatomy("missing") if value is MISSING else None


def _of_callable(value: object) -> Anatomy | None:
    if isinstance(value, CodeType):
        return _of_code(value)
    if isinstance(value, MethodType):
        return Anatomy(parts=(value.__func__, value.__self__))
    if isinstance(value, BuiltinFunctionType):
        return Anatomy(value.__name__, (value.__self__,))
    if type(value) is staticmethod or type(value) is classmethod:
        return Anatomy(parts=(value.__func__,))
    if isinstance(value, property | DynamicClassAttribute) and library.is_library_class(type(value)):
        return Anatomy(parts=(value.fget, value.fset, value.fdel))
    if isinstance(value, MemberDescriptorType) or type(value).__name__ == "_tuplegetter":
        return Anatomy(repr(value))
    return None


def _of_annotation(value: object) -> Anatomy | None:
    if isinstance(value, typing.TypeVar):
        return Anatomy(value.__name__, (value.__bound__, *value.__constraints__))
    if origin := typing.get_origin(value):
        return Anatomy(parts=(origin, *typing.get_args(value)))
    is_special_form = package_of(type(value).__module__) == "typing" and library.is_library_class(type(value))
    return Anatomy(repr(value)) if is_special_form else None


def _of_instance(value: object) -> Anatomy:
    """A list, a dict, or an instance of a class that is written in Python."""
    for base in type(value).__mro__:
        if base not in _KNOWN_BASES and not library.is_plain_base(base):
            raise Unprovable(f"a {type(value).__name__} has hidden state")
    data: object = None
    parts: tuple[object, ...] = ()
    if isinstance(value, dict):
        parts = _flat(value.items())
    elif isinstance(value, list):
        parts = tuple(list.__iter__(value))
    elif isinstance(value, tuple):
        parts = tuple(tuple.__iter__(value))
    elif isinstance(value, float):
        data = struct.pack("d", value)
    elif isinstance(value, int):
        data = int.__format__(value, "x")
    elif isinstance(value, str):
        data = str.__repr__(value)
    elif isinstance(value, bytes):
        data = bytes.hex(value)
    if isinstance(value, enum.Enum):
        parts += value._name_, value._value_
    elif type(value) not in _KNOWN_BASES and not is_compared_by_identity(value):
        parts += _flat(own_attributes(value).items())
    return Anatomy(data, parts)


def dissect(value: object) -> Anatomy:
    """Anything but a class, a module or a function."""
    return _of_library_value(value) or _of_callable(value) or _of_annotation(value) or _of_instance(value)
