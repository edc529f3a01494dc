"""What the decorators make: functions and structs whose source the tracer reads."""

import ast
import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any, Self, TypeVar, dataclass_transform

from rudac.dsl.declare import hints, pickling
from rudac.dsl.declare.hints import Hint
from rudac.dsl.declare.source import Source
from rudac.errors import CompileError, Location

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])

LAUNCH_KEYWORDS = ("cubes", "units", "elements", "device")


def _own_signature(function: FunctionType, annotations: dict[str, Any]) -> inspect.Signature:
    """The parameters of the def itself, whatever `__wrapped__` and `__signature__` say."""
    bare = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__, bare.__annotations__ = function.__kwdefaults__, annotations
    return inspect.signature(bare)


class Definition:
    """A function in the language. `role` is the decorator that made it: "func", "launch" or "program"."""

    def __init__(self, function: Any, role: str, checked: bool = True, flush_denormals: bool = False) -> None:
        if not isinstance(function, FunctionType):
            raise CompileError(f"@rd.{role} decorates a function defined with def, not {function!r}")
        self.function = function
        self.name = function.__name__
        self.role = role
        self.checked = checked
        self.flush_denormals = flush_denormals
        self.source = Source(function)
        annotations = self._written_annotations() if hasattr(function, "__wrapped__") else function.__annotations__
        self.signature = _own_signature(function, annotations)
        self.scope = hints.defining_scope(annotations)

    def _written_annotations(self) -> dict[str, Any]:
        """`functools.wraps` replaces a wrapper's annotations with those of what it wraps, so they are read as text."""
        # A function without source can still be called from Python.
        with contextlib.suppress(CompileError):
            tree = self.source.tree
            nodes = {node.arg: node.annotation for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
            return {name: ast.unparse(node) for name, node in (nodes | {"return": tree.returns}).items() if node}
        return {}

    @property
    def location(self) -> Location:
        return self.source.locate(self.source.tree, None)

    def locate(self, parameter: str, caller: Location | None = None) -> Location:
        arguments = self.source.tree.args
        nodes = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg, arguments.kwarg]
        return self.source.locate(next(node for node in nodes if node and node.arg == parameter), caller)

    @cached_property
    def hints(self) -> dict[str, Hint]:
        parsed = {}
        for name, parameter in self.signature.parameters.items():
            try:
                parsed[name] = self._hint(parameter)
            except CompileError as error:
                error.location = self.locate(name)
                raise
        return parsed

    @cached_property
    def result_hint(self) -> Hint:
        return hints.parse(self.signature.return_annotation, self.function.__globals__ | self.scope)

    def _declared(self, parameter: inspect.Parameter) -> Hint:
        """A kernel's parameter needs a type. If a wrapper gives it none, it has the one in the wrapped function."""
        wrapped = getattr(self.function, "__wrapped__", None)
        if parameter.annotation is parameter.empty and self.role != "func":
            if isinstance(wrapped, Decorated | FunctionType):
                inner = wrapped._definition if isinstance(wrapped, Decorated) else Definition(wrapped, self.role)
                if namesake := inner.signature.parameters.get(parameter.name):
                    return inner._declared(namesake)
        return hints.parse(parameter.annotation, self.function.__globals__ | self.scope)

    def _hint(self, parameter: inspect.Parameter) -> Hint:
        plain = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        hint = self._declared(parameter) if plain else hints.ANY
        if self.role != "func":
            if parameter.name in LAUNCH_KEYWORDS:
                raise CompileError(f"'{parameter.name}' is a launch keyword, and cannot name a parameter")
            if hint.kind in ("any", "tile"):
                raise CompileError(
                    f"the parameter '{parameter.name}' needs a type that can be passed from Python",
                    "annotate it as Tensor[...], Array[...], a scalar type, a struct or Comptime[...]",
                )
        return dataclasses.replace(hint, optional=True) if parameter.default is None else hint


class Decorated:
    """The object that a decorator puts in a function's place."""

    # `functools.wraps` copies `__dict__`, so all state is in slots. Otherwise a wrapper would become what it wraps.
    __slots__ = ("__dict__", "__weakref__", "_definition")
    __qualname__: str

    def __init__(self, function: Any, role: str, checked: bool = True, flush_denormals: bool = False) -> None:
        self._definition = Definition(function, role, checked, flush_denormals)
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<@rd.{self._definition.role} {self._definition.name}>"

    def _options(self) -> tuple[Any, ...]:
        """The arguments of `__init__` that follow the function."""
        return self._definition.role, self._definition.checked, self._definition.flush_denormals

    def __reduce__(self) -> str | tuple[Any, ...]:
        if pickling.is_named(self):
            return self.__qualname__
        definition = self._definition
        arguments = [*map(pickling.portable, (definition.function, *self._options()))]
        scope = {name: pickling.portable(value) for name, value in definition.scope.items()}
        attributes = {name: pickling.portable(value) for name, value in vars(self).items() if name != "__wrapped__"}
        # These go as state, so that the function's closure may hold this object.
        return _blank, (type(self),), (arguments, scope, attributes)

    def __setstate__(self, state: tuple[list[Any], dict[str, Any], dict[str, Any]]) -> None:
        arguments, scope, attributes = state
        type(self).__init__(self, *arguments)
        self._definition.scope = scope
        vars(self).update(attributes)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def _blank(cls: type[Decorated]) -> Decorated:
    return object.__new__(cls)


class Func(Decorated):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._definition.function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


def func(function: F) -> F:
    """Make a function callable from kernels and programs, where it is inlined. From Python it runs as Python."""
    decorated: Any = function if isinstance(function, Func) else Func(function, "func")
    return decorated


class StructInfo:
    def __init__(self, cls: Any) -> None:
        self.fields = dataclasses.fields(cls)
        self.initialiser = cls.__init__
        self._cls = cls
        self._members: dict[str, list[tuple[str, Hint, str]]] = {}
        self._scope = hints.defining_scope({field.name: field.type for field in self.fields})

    @cached_property
    def hints(self) -> dict[str, Hint]:
        namespace = getattr(sys.modules.get(self._cls.__module__), "__dict__", {}) | self._scope
        return {field.name: hints.parse(field.type, namespace) for field in self.fields}

    def members(self, argument: str) -> list[tuple[str, Hint, str]]:
        """For each field its name, its hint, and its name as a part of that argument. Every call asks for them."""
        if argument not in self._members:
            self._members[argument] = [(name, hint, f"{argument}.{name}") for name, hint in self.hints.items()]
        return self._members[argument]


@dataclass_transform(eq_default=False)
def struct(cls: C) -> C:
    """Make a class usable in kernels. It constructs like a dataclass, passes by reference and costs nothing."""
    if not isinstance(cls, type) or "__init__" in vars(cls):
        raise CompileError("@rd.struct decorates a class with annotated fields and no __init__")
    for name, member in list(vars(cls).items()):
        if isinstance(member, FunctionType) and not name.startswith("__annotate"):
            setattr(cls, name, func(member))
        elif isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(func(member.__func__)))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(func(member.fget)))
    made: Any = dataclasses.dataclass(cls, eq=False)
    made.__rudac_struct__ = StructInfo(made)
    return made
