"""Choosing the reads whose values decide a trace.

A look-up in the log is a read as it stands. Plain Python is opaque, so whatever it was given is *exposed*: the plan
takes all that code could reach from there, on any path. Exposing what has hidden state makes the trace unprovable.
"""

import dataclasses
import enum
import math
from collections.abc import Iterable, Iterator
from functools import partial
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace

import numpy as np

from rudac.dsl.declare.definitions import Decorated, Definition, Func
from rudac.dsl.declare.hints import is_struct_class
from rudac.dsl.state.fingerprints import is_compared_by_identity, is_frozen_dataclass, own_attributes
from rudac.dsl.state.guards import MISSING
from rudac.dsl.state.log import Computation, Log, Lookup, Place
from rudac.dsl.state.namespaces import closure_contents
from rudac.jit.records import library, reads
from rudac.jit.records.anatomy import SHOWN_TYPES, Unprovable, dissect, is_dunder, is_generated
from rudac.jit.records.digests import Digest
from rudac.jit.records.reads import Kind, Read
from rudac.jit.records.usage import Load, usage_of

#: The most bytes of arrays and containers that only plain Python reaches. After a hit, every call compares them.
MAX_EXPOSED_BYTES = 256 << 10

_KINDS = {Place.GLOBAL: Kind.GLOBAL, Place.MEMBER: Kind.MEMBER, Place.FIELD: Kind.FIELD}
#: Any other special attribute may lead into the interpreter's own state.
_SAFE_DUNDERS = ("__class__", "__name__", "__qualname__", "__init__", "__new__", "__post_init__", "__setattr__")
#: These lead to frames, files and addresses.
_UNSAFE_ATTRIBUTES = ("gi_frame", "cr_frame", "ag_frame", "tofile", "dump", "ctypes")
#: What these show of an array is not in its digest.
_LAYOUT_ATTRIBUTES = ("base", "data", "flags", "strides")
#: The special methods that run only when an instance is made or changed.
_NOT_IMPLICIT = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__setattr__", "__delattr__")
#: Those that a trace runs only under a guard, or never, on an opaque object.
_GUARDED = (
    *("__repr__", "__str__", "__eq__", "__ne__", "__contains__", "__call__", "__getattr__", "__dir__"),
    *("__getstate__", "__setstate__", "__reduce__", "__copy__", "__deepcopy__"),
)


def _user_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not library.is_library_class(base)]


def _special_methods(cls: type) -> Iterator[str]:
    """The class's own members that Python, or the tracer, calls without their names being in any bytecode."""
    of_named_tuple = ("_make", *getattr(cls, "_fields", ())) if issubclass(cls, tuple) else ()
    for name, member in vars(cls).items():
        is_special = (name.startswith("_") and name.endswith("_")) or name in of_named_tuple
        is_code = callable(member) or isinstance(member, classmethod | property)
        if is_special and is_code and not is_generated(member) and not name.startswith("__annotate"):
            yield name


def _has_implicit_code(cls: type, is_opaque: bool = False) -> bool:
    """Whether using an instance, say as a key or an index, may run the user's Python with no event in the log."""
    harmless = _NOT_IMPLICIT + _GUARDED if is_opaque else _NOT_IMPLICIT
    return any(
        name not in harmless and not library.name_of(vars(base)[name])
        for base in _user_bases(cls)
        for name in _special_methods(base)
    )


def _is_opaque(value: object) -> bool:
    """Whether the tracer guards every operator on it."""
    return is_compared_by_identity(value) and not isinstance(value, enum.Enum)


def _binds_without_code(member: object) -> bool:
    """Whether reading an attribute that is this member of its class runs nothing of the user's."""
    if type(member) is classmethod or type(member) is staticmethod:
        member = member.__func__
    return isinstance(member, FunctionType | Func | MemberDescriptorType) or not hasattr(type(member), "__get__")


class _Planner:
    def __init__(self, digest: Digest) -> None:
        self._digest = digest
        self.values: dict[Read, object] = {}
        #: How many of the digest's objects `_vet` has seen.
        self._vetted = 0
        self._allowance: float = MAX_EXPOSED_BYTES
        self._pending: list[object] = []
        #: By `id`. It holds them, so that no `id` is used again.
        self._exposed: dict[int, object] = {}
        self._exposed_classes: list[type] = []
        self._exposes_array = False
        #: The names that exposed code uses as attributes. `dict` looks for the first.
        self._attributes = {"keys": None}

    def _read(self, kind: Kind, owner: object, name: str = "") -> object:
        number = self._digest.number_of(owner, as_namespace=kind is Kind.GLOBAL)
        if number is None:
            raise Unprovable(f"no read has led to this {type(owner).__name__}")
        read = Read(kind, number, name)
        if read not in self.values:
            self.values[read] = reads.perform(read, self._digest)
        return self.values[read]

    # The log

    def follow(self, event: Lookup | Computation) -> None:
        self.settle()
        if isinstance(event, Computation):
            self._computation(event)
        elif isinstance(event.owner, Definition):
            self._definition(event.owner)
        else:
            place, owner, name = event
            is_known = self._digest.number_of(owner, as_namespace=place is Place.GLOBAL) is not None
            if is_known or not _is_internal(owner):
                self._read(_KINDS[place], owner, name)

    def _definition(self, definition: Definition) -> None:
        function = definition.function
        if self._digest.number_of(function) is None and _is_internal(function.__globals__):
            return
        # A plain method gets a new definition each time that it is traced.
        decorated = (each for each in self._digest.objects if isinstance(each, Decorated))
        self._read(Kind.DEFINITION, next((each for each in decorated if each._definition is definition), function))

    def _computation(self, computation: Computation) -> None:
        compute, operands = computation
        if compute is closure_contents:
            function, name = operands
            self._read(Kind.CLOSURE, function, str(name))
        elif compute is getattr:
            owner, name = operands
            if not self._read_stored_attribute(owner, str(name)):
                self._use_attributes([str(name)])
                self._pending.append(owner)
        elif isinstance(compute, partial):
            self._pending += compute.func, *compute.args, *operands
        else:
            self._pending += compute, *operands

    def _read_stored_attribute(self, owner: object, name: str) -> bool:
        """If the attribute is only looked up, and not computed, read it and nothing else of its owner."""
        cls = owner if isinstance(owner, type) else type(owner)
        if isinstance(owner, enum.EnumType) and name in owner.__members__:
            return True
        if is_dunder(name) or not (cls is SimpleNamespace or _user_bases(cls)):
            return False
        if owner is not cls and _has_implicit_code(cls, _is_opaque(owner)):
            return False
        member = MISSING
        for base in cls.__mro__:
            member = vars(base).get(name, MISSING) if library.is_library_class(base) else self._member(base, name)
            if member is not MISSING:
                break
        if not _binds_without_code(member):
            return False
        if owner is not cls and self._has_own_state(owner):
            self._read(Kind.ATTRIBUTE, owner, name)
            return member is not MISSING or name in own_attributes(owner)
        return member is not MISSING

    def _has_own_state(self, instance: object) -> bool:
        """Whether its attributes may change, or are not in its digest. One that the trace made has neither trait."""
        is_known = self._digest.number_of(instance) is not None
        return is_compared_by_identity(instance) or (is_known and not is_frozen_dataclass(instance))

    def _member(self, cls: type, name: str) -> object:
        return self._read(Kind.MEMBER, cls, name)

    # What the tracer uses without a guard

    def _vet(self, value: object) -> None:
        cls = value if isinstance(value, type) else type(value)
        if library.is_library_class(cls):
            return
        if value is cls:
            is_frozen = dataclasses.is_dataclass(cls) and getattr(cls, "__dataclass_params__").frozen  # noqa: B009
            is_made_by_tracer = is_frozen or issubclass(cls, tuple)
            if is_made_by_tracer or is_struct_class(cls):
                self._read(Kind.CONSTRUCTOR, cls)
            if "__class_getitem__" in _special_methods(cls) or (is_made_by_tracer and _has_implicit_code(cls)):
                self._pending.append(cls)
        elif _has_implicit_code(cls, _is_opaque(value)):
            self._pending.append(value)

    def settle(self) -> None:
        """Follow up all that the reads so far have led to."""
        objects = self._digest.objects
        while self._pending or self._vetted < len(objects):
            if self._pending:
                self._digest.allowance = self._allowance
                self._expose(self._pending.pop())
                self._allowance, self._digest.allowance = self._digest.allowance, math.inf
            else:
                self._vetted += 1
                self._vet(objects[self._vetted - 1])
        if self._exposes_array and any(name in self._attributes for name in _LAYOUT_ATTRIBUTES):
            raise Unprovable("plain Python may read the layout of an array")

    # Plain Python

    def _use_attributes(self, names: Iterable[str]) -> None:
        for name in names:
            if name in _UNSAFE_ATTRIBUTES or (is_dunder(name) and name not in _SAFE_DUNDERS):
                raise Unprovable(f"plain Python uses the attribute {name}")
            if name not in self._attributes:
                self._attributes[name] = None
                for cls in self._exposed_classes:
                    self._expose_members(cls, [name])

    def _expose(self, value: object) -> None:
        if type(value) in SHOWN_TYPES or type(value) in (int, float) or id(value) in self._exposed:
            return
        self._exposed[id(value)] = value
        name = library.name_of(value)
        if name and not (isinstance(value, FunctionType) and name.startswith("rudac.ops.")):
            if not library.is_pure(value, name):
                raise Unprovable(f"plain Python uses {name}")
        elif isinstance(value, FunctionType):
            self._expose_function(value)
        elif isinstance(value, Func):
            self._pending.append(value._definition.function)
            self._expose_attributes(value)
        elif isinstance(value, type):
            self._expose_class(value)
        elif isinstance(value, ModuleType | Decorated | set | frozenset):
            raise Unprovable(f"plain Python has a {type(value).__name__}")
        else:
            self._expose_instance(value)

    def _expose_instance(self, value: object) -> None:
        self._exposes_array |= isinstance(value, np.ndarray)
        if isinstance(value, BuiltinFunctionType):
            self._use_attributes([value.__name__])
        self._pending += dissect(value).parts
        cls = type(value)
        if _user_bases(cls):
            self._pending.append(cls)
        if is_frozen_dataclass(value):
            for name in own_attributes(value) if self._digest.number_of(value) is not None else ():
                self._read(Kind.FIELD, value, name)
        elif (_user_bases(cls) or cls is SimpleNamespace) and self._has_own_state(value):
            self._pending.append(self._read(Kind.ATTRIBUTES, value))

    def _expose_attributes(self, function: FunctionType | Func) -> None:
        """Few functions have any, and a guard on none would only cost time."""
        if not all(map(is_dunder, vars(function))):
            self._pending.append(self._read(Kind.FUNCTION_ATTRIBUTES, function))

    def _expose_class(self, cls: type) -> None:
        if not library.is_plain_base(cls):
            raise Unprovable(f"{cls.__name__} is written in C")
        self._exposed_classes.append(cls)
        self._read(Kind.MEMBER_NAMES, cls)
        self._pending += cls.__mro__[1:]
        if dataclasses.is_dataclass(cls):
            # Its generated methods read these.
            self._use_attributes(field.name for field in dataclasses.fields(cls))
        if dataclasses.is_dataclass(cls) or issubclass(cls, tuple):
            self._pending.append(self._read(Kind.CONSTRUCTOR, cls))
        if isinstance(cls, enum.EnumType):
            self._pending += cls.__members__.values()
        self._expose_members(cls, [*_special_methods(cls), *self._attributes])

    def _expose_members(self, cls: type, names: list[str]) -> None:
        for name in names:
            if name in vars(cls) and not is_generated(member := self._member(cls, name)):
                self._pending.append(member)

    def _expose_function(self, function: FunctionType) -> None:
        self._read(Kind.BODY, function)
        self._pending += function.__defaults__, function.__kwdefaults__
        self._expose_attributes(function)
        usage = usage_of(function.__code__)
        self._use_attributes(usage.attributes)
        for load in usage.loads:
            self._expose_load(function, load)

    def _expose_load(self, function: FunctionType, load: Load) -> None:
        """A module is never exposed. Only those of its variables are, that the code names."""
        if load.is_global:
            value = self._read(Kind.GLOBAL, function.__globals__, load.name)
        else:
            value = self._read(Kind.CLOSURE, function, load.name)
        attributes = list(load.attributes)
        while attributes and type(value) is ModuleType:
            name, namespace = attributes.pop(0), vars(value)
            if name not in namespace:
                raise Unprovable(f"the module's __getattr__ may give '{name}'")
            value = self._read(Kind.GLOBAL, namespace, name)
        if isinstance(value, set | frozenset) and load.is_only_searched and not attributes:
            self._pending += value
        else:
            self._pending.append(value)


def _is_internal(owner: object) -> bool:
    """Whether this is a namespace or a class that rudac's builtins reach by themselves."""
    if isinstance(owner, dict):
        return library.is_own(owner.get("__name__"))
    return isinstance(owner, type) and library.is_library_class(owner)


def plan(digest: Digest, log: Log) -> list[Read]:
    """The reads that cover the log. They are made on `digest`, which has the call in it. Raises `Unprovable`."""
    if not log.is_repeatable:
        raise Unprovable("the trace cannot be left out")
    planner = _Planner(digest)
    for event in log.events:
        planner.follow(event)
    planner.settle()
    return list(planner.values)
