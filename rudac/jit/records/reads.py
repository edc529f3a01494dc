"""Reads: the look-ups that a record lists. A record only chooses among these, so nothing in the cache is executed."""

import builtins
import dataclasses
import enum
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from rudac.dsl.declare.definitions import BACKWARD_PASSES, Decorated, Definition, as_func, struct_info
from rudac.dsl.declare.gradients import GradientDefinition
from rudac.dsl.declare.hints import is_struct_class
from rudac.dsl.state.fingerprints import own_attributes
from rudac.dsl.state.guards import MISSING, Guards
from rudac.dsl.state.namespaces import closure_contents, guarded_global, guarded_member
from rudac.errors import CompileError
from rudac.jit.records import library
from rudac.jit.records.anatomy import Unprovable, is_dunder, is_generated
from rudac.jit.records.digests import Digest

#: The attributes of a `Definition` that `_definition` has in another form. All others are options.
_NOT_OPTIONS = ("function", "source", "signature", "scope", "hints", "result_hint")


class Kind(enum.StrEnum):
    GLOBAL = enum.auto()
    CLOSURE = enum.auto()
    MEMBER = enum.auto()
    #: Only a guard, since the digest of a class has the names of its members.
    MEMBER_NAMES = enum.auto()
    FIELD = enum.auto()
    ATTRIBUTE = enum.auto()
    ATTRIBUTES = enum.auto()
    FUNCTION_ATTRIBUTES = enum.auto()
    #: A plain function's code and defaults.
    BODY = enum.auto()
    #: What a class's generated constructor takes.
    CONSTRUCTOR = enum.auto()
    #: The source, options and parameters of a function that is traced.
    DEFINITION = enum.auto()


class Read(NamedTuple):
    kind: Kind
    #: The number that the digest of the call, or of an earlier read, has given to the owner.
    owner: int
    name: str


def _in_dict(namespace: dict[str, object], name: str) -> object:
    return namespace.get(name, MISSING)


def _member(cls: type, name: str) -> object:
    return vars(cls).get(name, MISSING)


def _member_names(cls: type) -> str:
    return " ".join(vars(cls))


def _field(owner: object, name: str) -> object:
    return own_attributes(owner)[name]


def _attribute(owner: object, name: str) -> tuple[type, object]:
    """An instance's class can be assigned to, like its attributes."""
    return type(owner), own_attributes(owner).get(name, MISSING)


def _attributes(owner: object, _: str) -> tuple[object, ...]:
    held = own_attributes(owner)
    return type(owner), *held, *held.values()


def _function_attributes(function: FunctionType | Decorated, _: str) -> tuple[object, ...]:
    return tuple(part for item in vars(function).items() if not is_dunder(item[0]) for part in item)


def _body(function: FunctionType, _: str) -> tuple[object, ...]:
    return function.__code__, function.__defaults__, function.__kwdefaults__


def _parsed(parse: Callable[[], object]) -> object:
    """A trace that had needed annotations that cannot be parsed would have failed."""
    try:
        return parse()
    except CompileError:
        return None


def _constructor(cls: type, _: str) -> tuple[object, ...]:
    methods = [vars(cls).get(name) for name in ("__init__", "__new__")]
    functions = [getattr(method, "__func__", method) for method in methods if is_generated(method)]
    defaults = [(function.__defaults__, function.__kwdefaults__) for function in functions if function]
    if dataclasses.is_dataclass(cls):
        defaults += [(field.default, field.default_factory) for field in dataclasses.fields(cls)]
    if not is_struct_class(cls):
        return (*defaults,)
    info = struct_info(cls)
    return (*defaults, (info.initialiser, _parsed(lambda: tuple(info.hints.items()))))


def _definition_of(function: FunctionType | Decorated) -> Definition:
    return (function if isinstance(function, Decorated) else as_func(function))._definition


def _defaults(definition: Definition) -> tuple[object, ...]:
    parameters = definition.signature.parameters.values()
    return tuple((each.name, each.default) for each in parameters if each.default is not each.empty)


def _definition(function: FunctionType | Decorated, _: str) -> tuple[object, ...]:
    definition = _definition_of(function)
    options = tuple(item for item in vars(definition).items() if item[0] not in _NOT_OPTIONS)
    if library.is_own(definition.function.__globals__.get("__name__")) and library.name_of(definition.function):
        # The digest of rudac's own source is in the key.
        return _defaults(definition), options
    # The text has what the bytecode lacks: the annotations of variables, and all that an error shows of a line.
    source = definition.location.file, definition.location.line, "".join(definition.source.lines)
    hints = tuple(definition.hints.items()), _parsed(lambda: definition.result_hint)
    return _defaults(definition), options, source, hints


#: For each kind, the class of its owner, and the look-up.
_LOOKUPS: dict[Kind, tuple[type | tuple[type, ...], Callable[[Any, str], Any]]] = {
    Kind.GLOBAL: (dict, _in_dict),
    Kind.CLOSURE: (FunctionType, closure_contents),
    Kind.MEMBER: (type, _member),
    Kind.MEMBER_NAMES: (type, lambda cls, name: None),
    Kind.FIELD: (object, _field),
    Kind.ATTRIBUTE: (object, _attribute),
    Kind.ATTRIBUTES: (object, _attributes),
    Kind.FUNCTION_ATTRIBUTES: ((FunctionType, Decorated), _function_attributes),
    Kind.BODY: (FunctionType, _body),
    Kind.CONSTRUCTOR: (type, _constructor),
    Kind.DEFINITION: ((FunctionType, Decorated), _definition),
}


def _guarded(guards: Guards, kind: Kind, owner: Any, name: str) -> object:
    """The look-up, with the guard that a trace would have on it."""
    _, look_up = _LOOKUPS[kind]
    match kind:
        case Kind.GLOBAL:
            return guarded_global(guards, owner, name)
        case Kind.MEMBER:
            return guarded_member(guards, owner, name)
        case Kind.MEMBER_NAMES:
            guards.observe(_member_names, owner)
            return None
        case Kind.CLOSURE:
            return guards.observe(closure_contents, owner, name)
        case Kind.FIELD:
            return guards.read_field(owner, name)
        case Kind.CONSTRUCTOR:
            value = _constructor(owner, name)
            for defaults in value:
                guards.watch(defaults)
            return value
        case Kind.DEFINITION:
            value = _definition(owner, name)
            guards.watch(value[0])
            if isinstance(_definition_of(owner), GradientDefinition):
                guards.read_name(BACKWARD_PASSES, "version")
            return value
        case _:
            return guards.read_parts(look_up, owner, name)


def perform(read: Read, digest: Digest, guards: Guards | None = None) -> object:
    """Make the read, add it and its value to the digest, and return the value."""
    kind, number, name = read
    owner = digest.objects[number]
    owner_class, look_up = _LOOKUPS[kind]
    if not isinstance(owner, owner_class):
        raise Unprovable("an earlier read has given another value")
    value = _guarded(guards, kind, owner, name) if guards else look_up(owner, name)
    if kind is Kind.GLOBAL and value is MISSING:
        digest.add(MISSING)
        value = vars(builtins).get(name, MISSING)
    digest.add((kind.value, number, name, value))
    return value
