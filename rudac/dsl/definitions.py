"""What the decorators make: functions and structs whose source the tracer reads."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from functools import cached_property
from types import FunctionType, MethodType
from typing import Any, TypeVar, dataclass_transform

from rudac.dsl import hints
from rudac.dsl.hints import Hint
from rudac.dsl.source import Source
from rudac.errors import CompileError, Location

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])

LAUNCH_KEYWORDS = ("cubes", "units", "elements", "device")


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
        self.signature = inspect.signature(function, follow_wrapped=False)
        self._scope = hints.defining_scope(function.__annotations__)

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
        return hints.parse(self.signature.return_annotation, self.function.__globals__ | self._scope)

    def _hint(self, parameter: inspect.Parameter) -> Hint:
        plain = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        hint = hints.parse(parameter.annotation, self.function.__globals__ | self._scope) if plain else hints.ANY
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

    def __init__(self, function: Any, role: str, checked: bool = True, flush_denormals: bool = False) -> None:
        self._definition = Definition(function, role, checked, flush_denormals)
        functools.update_wrapper(self, function)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<@rd.{self._definition.role} {self._definition.name}>"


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
        self._cls = cls
        self._scope = hints.defining_scope({field.name: field.type for field in self.fields})

    @cached_property
    def hints(self) -> dict[str, Hint]:
        namespace = getattr(sys.modules.get(self._cls.__module__), "__dict__", {}) | self._scope
        return {field.name: hints.parse(field.type, namespace) for field in self.fields}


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
