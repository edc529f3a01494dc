"""What the decorators make: functions and structs whose source the tracer reads."""

import ast
import dataclasses
import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from functools import cached_property
from types import FunctionType, MethodType
from typing import NamedTuple, Self, TypeVar, cast, dataclass_transform, overload

from rudac.dsl.declare import hints, pickling
from rudac.dsl.declare.hints import Hint, Namespace
from rudac.dsl.declare.source import Source
from rudac.errors import CompileError, Location

C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., object])

LAUNCH_KEYWORDS = ("cubes", "units", "elements", "device")

#: How often `defvjp` has been called. Compiled gradients are guarded by it, so that none outlives its backward passes.
BACKWARD_PASSES: dict[str, object] = {"version": 0}
_versions = itertools.count(1)


class Backward(NamedTuple):
    """What `defvjp` was given."""

    function: "Decorated"
    forward: "Decorated | None"


def _own_signature(function: FunctionType, annotations: dict[str, object]) -> inspect.Signature:
    """The parameters of the def itself, whatever `__wrapped__` and `__signature__` say."""
    bare = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    bare.__annotations__ = annotations
    return inspect.signature(bare)


class Definition:
    """A function in the language. `role` is the decorator that made it: "func", "launch" or "program"."""

    def __init__(self, function: object, role: str, checked: bool = True, flush_denormals: bool = False) -> None:
        if not isinstance(function, FunctionType):
            raise CompileError(f"@rd.{role} decorates a function defined with def, not {function!r}")
        self.function = function
        self.name = function.__name__
        self.role = role
        self.checked = checked
        self.flush_denormals = flush_denormals
        self.backward: Backward | None = None
        self.source = Source(function)
        annotations = self._written_annotations() if hasattr(function, "__wrapped__") else function.__annotations__
        self.signature = _own_signature(function, annotations)
        #: The local names that its annotations use.
        self.scope = hints.defining_scope(annotations)

    def _written_annotations(self) -> dict[str, object]:
        """`functools.wraps` replaces a wrapper's annotations with those of what it wraps, so they are read as text."""
        try:
            tree = self.source.tree
        except CompileError:
            # A function without source can still be called from Python.
            return {}
        nodes = {node.arg: node.annotation for node in ast.walk(tree.args) if isinstance(node, ast.arg)}
        nodes["return"] = tree.returns
        return {name: ast.unparse(node) for name, node in nodes.items() if node}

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
        return self._parse(self.signature.return_annotation)

    @property
    def result_count(self) -> int:
        """How many tensors it returns, as far as its annotation or its `return` statements tell before it is traced."""
        if self.result_hint.kind == "tuple" and not self.result_hint.repeats:
            return len(self.result_hint.parts)
        returned = [node.value for node in ast.walk(self.source.tree) if isinstance(node, ast.Return) and node.value]
        if not returned or self.signature.return_annotation in (None, "None"):
            return 0
        return max(len(node.elts) if isinstance(node, ast.Tuple) else 1 for node in returned)

    def takes_none(self, position: int) -> bool:
        """Whether the argument at this position is declared to be optional."""
        for at, parameter in enumerate(self.signature.parameters.values()):
            if parameter.kind is parameter.VAR_POSITIONAL:
                return self._parse(parameter.annotation).optional
            if at == position:
                return self.hints[parameter.name].optional
        return False

    def _parse(self, annotation: object) -> Hint:
        return hints.parse(annotation, self.function.__globals__ | self.scope)

    def _declared(self, parameter: inspect.Parameter) -> Hint:
        """A kernel's parameter needs a type. If a wrapper gives it none, it has the one in the wrapped function."""
        wrapped = getattr(self.function, "__wrapped__", None)
        lacks_type = parameter.annotation is parameter.empty and self.role != "func"
        if lacks_type and isinstance(wrapped, Decorated | FunctionType):
            inner = wrapped._definition if isinstance(wrapped, Decorated) else Definition(wrapped, self.role)
            if namesake := inner.signature.parameters.get(parameter.name):
                return inner._declared(namesake)
        return self._parse(parameter.annotation)

    def _hint(self, parameter: inspect.Parameter) -> Hint:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        hint = hints.ANY if is_variadic else self._declared(parameter)
        if self.role != "func":
            if parameter.name in LAUNCH_KEYWORDS:
                raise CompileError(f"'{parameter.name}' is a launch keyword, and cannot name a parameter")
            if hint.kind in ("any", "tile"):
                raise CompileError(
                    f"the parameter '{parameter.name}' needs a type that can be passed from Python",
                    "annotate it as Tensor[...], Array[...], a scalar type, a struct or Comptime[...]",
                )
        return dataclasses.replace(hint, optional=True) if parameter.default is None else hint


class _Pickled(NamedTuple):
    """The state of a decorated function that no name leads to."""

    arguments: list[object]
    scope: Namespace
    attributes: dict[str, object]
    backward: Backward | None = None


class Decorated:
    """The object that a decorator puts in a function's place."""

    # `functools.wraps` copies `__dict__`, so all state is in slots. Otherwise a wrapper would become what it wraps.
    __slots__ = ("__dict__", "__weakref__", "_definition")
    __qualname__: str

    def __init__(self, function: object, role: str, checked: bool = True, flush_denormals: bool = False) -> None:
        self._definition = Definition(function, role, checked, flush_denormals)
        functools.update_wrapper(self, self._definition.function)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"<@rd.{self._definition.role} {self._definition.name}>"

    @overload
    def defvjp(self, backward: F, *, forward: Callable[..., object] | None = None) -> F: ...
    @overload
    def defvjp(self, *, forward: Callable[..., object] | None = None) -> Callable[[F], F]: ...
    def defvjp(self, backward: object = None, *, forward: Callable[..., object] | None = None) -> object:
        """Give this program a backward pass of its own, which `rd.grad` and `rd.vjp` then use in place of its code.

        `backward` takes the gradient of each result, and then the program's arguments. It returns a gradient for each
        parameter that can hold float tensors, or None where there is none. It may also have these keyword parameters:

        - `saved` gets the program's result. With `forward`, that function runs in the program's place, and returns
          `(result, saved)`.
        - `needed` gets the names of the parameters whose gradients are wanted.
        """
        if backward is None:
            return functools.partial(self.defvjp, forward=forward)
        if self._definition.role == "launch":
            raise CompileError(
                f"'{self._definition.name}' is a kernel, which has no results to take gradients from",
                "launch it from an @rd.program that returns new tensors, and give that one the backward pass",
            )
        self._definition.backward = Backward(_as_decorated(backward), _as_decorated(forward) if forward else None)
        BACKWARD_PASSES["version"] = next(_versions)
        return backward

    def _options(self) -> tuple[object, ...]:
        """The arguments of `__init__` that follow the function."""
        return self._definition.role, self._definition.checked, self._definition.flush_denormals

    def __reduce__(self) -> str | tuple[object, ...]:
        if pickling.is_named(self):
            return self.__qualname__
        definition = self._definition
        arguments = [pickling.portable(value) for value in (definition.function, *self._options())]
        scope = {name: pickling.portable(value) for name, value in definition.scope.items()}
        attributes = {name: pickling.portable(value) for name, value in vars(self).items() if name != "__wrapped__"}
        # These go as state, so that the function's closure may hold this object.
        return _blank, (type(self),), _Pickled(arguments, scope, attributes, definition.backward)

    def __setstate__(self, state: _Pickled) -> None:
        # A subclass's `__init__` has parameters of its own.
        initialise: Callable[..., None] = type(self).__init__
        initialise(self, *state.arguments)
        self._definition.scope = state.scope
        self._definition.backward = state.backward
        vars(self).update(state.attributes)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self


def _blank(cls: type[Decorated]) -> Decorated:
    return object.__new__(cls)


class Func(Decorated):
    """An `@rd.func`."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._definition.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Self | MethodType:
        return self if instance is None else MethodType(self, instance)


def as_func(function: object) -> Func:
    return function if isinstance(function, Func) else Func(function, "func")


def _as_decorated(function: object) -> Decorated:
    return function if isinstance(function, Decorated) else as_func(function)


def func(function: F) -> F:
    """Make a function callable from kernels and programs, where it is inlined. From Python it runs as Python."""
    return cast(F, as_func(function))


class StructInfo:
    """What `@rd.struct` records of a class, as its `__rudac_struct__`."""

    def __init__(self, cls: type) -> None:
        self.fields = dataclasses.fields(cls)
        #: The `__init__` that `dataclasses` wrote.
        self.initialiser = vars(cls)["__init__"]
        self._cls = cls
        self._members: dict[str, list[tuple[str, Hint, str]]] = {}
        self._scope = hints.defining_scope({field.name: field.type for field in self.fields})

    @cached_property
    def hints(self) -> dict[str, Hint]:
        namespace = getattr(sys.modules.get(self._cls.__module__), "__dict__", {}) | self._scope
        return {field.name: hints.parse(field.type, namespace) for field in self.fields}

    def members(self, argument: str) -> list[tuple[str, Hint, str]]:
        """For each field: its name, its hint, and its name as a part of that argument. Every launch asks for them."""
        if argument not in self._members:
            self._members[argument] = [(name, hint, f"{argument}.{name}") for name, hint in self.hints.items()]
        return self._members[argument]


def struct_info(cls: type) -> StructInfo:
    return cls.__rudac_struct__  # type: ignore[attr-defined]


@dataclass_transform(eq_default=False)
def struct(cls: C) -> C:
    """Make a class usable in kernels. It constructs like a dataclass, passes by reference and costs nothing."""
    if not isinstance(cls, type) or "__init__" in vars(cls):
        raise CompileError("@rd.struct decorates a class with annotated fields and no __init__")
    for name, member in list(vars(cls).items()):
        if isinstance(member, FunctionType) and not name.startswith("__annotate"):
            setattr(cls, name, as_func(member))
        elif isinstance(member, staticmethod | classmethod):
            setattr(cls, name, type(member)(as_func(member.__func__)))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(as_func(member.fget)))
    dataclasses.dataclass(cls, eq=False)
    cls.__rudac_struct__ = StructInfo(cls)  # type: ignore[attr-defined]
    return cls
