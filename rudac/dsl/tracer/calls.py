"""Calls: to functions, which are inlined, to kernels and programs, and to structs, builtins, types and plain Python."""

import dataclasses
import inspect
import typing
from collections.abc import Mapping, Sequence
from functools import cache, partial
from types import FunctionType, MethodType

from rudac.dsl.declare import binding
from rudac.dsl.declare.annotations import Tensor, Tile
from rudac.dsl.declare.definitions import Decorated, Definition, Func, as_func, struct_info
from rudac.dsl.declare.gradients import GradientDefinition
from rudac.dsl.declare.hints import is_struct_class
from rudac.dsl.state.guards import MISSING
from rudac.dsl.state.namespaces import read_member
from rudac.dsl.state.trace import MAX_CALL_DEPTH, builder, current, require_program
from rudac.dsl.tracer import launching, tensor_dispatch
from rudac.dsl.tracer.frames import Frame
from rudac.dsl.tracer.gradients.custom import call_with_backward, uses_own_backward
from rudac.dsl.tracer.gradients.derived import trace_gradient
from rudac.dsl.tracer.language import Rule, language
from rudac.dsl.tracer.python_calls import call_python
from rudac.dsl.tracer.sharing.functions import active_functions
from rudac.dsl.values.comptime import evaluate, from_python, is_run_time
from rudac.dsl.values.kinds import Bindings, Receiver, StructValue
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.core import Value

Keywords = Mapping[str, object]

_signature_of_rule = cache(inspect.signature)


def _bind(name: str, signature: inspect.Signature, args: Sequence[object], kwargs: Keywords) -> dict[str, object]:
    """The value of each parameter."""
    parameters = signature.parameters
    is_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters.values())
    if is_plain and len(args) == len(parameters) and not kwargs:
        # This is nearly every call, and `bind` would take a twentieth of a trace's time.
        arguments = dict(zip(parameters, args, strict=True))
    else:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise CompileError(f"in the call to '{name}': {error}") from None
        for parameter in parameters.values():
            if parameter.name not in bound.arguments and parameter.default is not parameter.empty:
                current().guards.watch(parameter.default)
        bound.apply_defaults()
        arguments = bound.arguments
    return {key: value if isinstance(value, tuple) else from_python(value) for key, value in arguments.items()}


# Functions and kernels


def inline(definition: Definition, arguments: Mapping[str, object], bindings: Bindings) -> object:
    """Trace a function's body here, on arguments that already conform to its hints."""
    trace = current()
    if trace.call_depth >= MAX_CALL_DEPTH:
        raise CompileError(
            f"calls are nested more than {MAX_CALL_DEPTH} deep", "recursion must end on a comptime condition"
        )
    frame = Frame(definition, bindings, builder().location)
    trace.call_depth += 1
    try:
        if isinstance(definition, GradientDefinition):
            primal = partial(_call_conformed, definition.primal._definition, bindings=bindings)
            return trace_gradient(definition, arguments, primal, is_outermost=trace.call_depth == 1)
        return language().trace_body(frame, arguments)
    finally:
        trace.call_depth -= 1
        frame.close()


def _initial_bindings(definition: Definition, args: Sequence[object]) -> Bindings:
    """A method starts with the type variables of its struct."""
    scope, _, _ = definition.function.__qualname__.rpartition(".")
    is_in_class = scope and not scope.endswith("<locals>")
    if is_in_class and args and isinstance(args[0], StructValue):
        return dict(args[0].bindings)
    return {}


def _call_definition(definition: Definition, args: Sequence[object], kwargs: Keywords) -> object:
    if definition.role != "func":
        require_program(f"calling the @rd.{definition.role} '{definition.name}'")
    kwargs = dict(kwargs)
    grid = launching.pop_grid(definition.name, kwargs) if definition.role == "launch" else None
    bindings = _initial_bindings(definition, args)
    given = _bind(definition.name, definition.signature, args, kwargs)
    return _call_conformed(definition, binding.conform_all(given, definition.hints, bindings), bindings, grid)


def _call_conformed(
    definition: Definition, arguments: Mapping[str, object], bindings: Bindings, grid: launching.Grid | None = None
) -> object:
    if uses_own_backward(definition, arguments):
        # Within it no gradient is being taken, unless that of another gradient.
        return call_with_backward(
            definition, arguments, partial(_call_conformed, definition, arguments, bindings), call
        )
    if definition.role == "func":
        return inline(definition, arguments, bindings)
    if grid:
        launching.require_no_aliasing(definition.name, arguments)

    def trace_callee(arguments: Mapping[str, object], cubes: list[Value]) -> object:
        body = partial(inline, definition, arguments, dict(bindings))
        if grid is None:
            return body()
        launching.launch_kernel(definition, grid._replace(cubes=cubes), arguments, body)
        return None

    cubes = grid.cubes if grid else []
    if current().recording:
        # The ops of a forward pass have to be in sight.
        return trace_callee(arguments, cubes)
    key = definition, grid and grid.units, frozenset(bindings.items())
    return active_functions.get().call(definition.name, key, arguments, cubes, trace_callee)


# Structs and named tuples


def find_method(owner: object, name: str) -> MethodType | None:
    """A struct's bound method. One that comes from a plain base class or a protocol is traced like the rest."""
    if not isinstance(owner, StructValue):
        return None
    member = read_member(owner.cls, name)
    return MethodType(as_func(member), owner) if isinstance(member, Func | FunctionType) else None


def make_struct(cls: type, fields: Mapping[str, object], bindings: Bindings, prefix: str = "") -> StructValue:
    struct = StructValue(cls, bindings)
    for name, value in binding.conform_all(fields, struct_info(cls).hints, bindings, prefix).items():
        current().cells[struct, name] = value
    return struct


def _construct(cls: type, type_arguments: tuple[object, ...], args: Sequence[object], kwargs: Keywords) -> StructValue:
    info = struct_info(cls)
    if read_member(cls, "__init__") is not info.initialiser:
        raise CompileError(f"the struct {cls.__name__} cannot have an __init__ of its own", "write __post_init__")
    fields = _bind(cls.__name__, inspect.signature(cls), args, kwargs)
    for field in info.fields:
        if not field.init:
            raise CompileError(f"the field '{field.name}' of {cls.__name__} cannot have init=False")
        # In the signature, the default of a field that has a factory is a private marker of `dataclasses`.
        if field.default_factory is not dataclasses.MISSING and type(fields[field.name]).__module__ == "dataclasses":
            fields[field.name] = call(field.default_factory, [])
    bindings = {}
    for variable, argument in zip(getattr(cls, "__parameters__", ()), type_arguments, strict=False):
        if dtype := dtypes.lookup(argument):
            bindings[variable] = dtype
    struct = make_struct(cls, fields, bindings)
    if (post_init := read_member(cls, "__post_init__")) is not MISSING:
        call(as_func(post_init), [struct])
    return struct


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _overrides_new(named_tuple: type) -> bool:
    """Whether a subclass has a `__new__` of its own, which is plain Python."""
    constructing = next(base for base in named_tuple.__mro__ if "__new__" in vars(base))
    return "_fields" not in vars(constructing)


# All calls


def _call_rule(name: str, rule: Rule, args: Sequence[object], kwargs: Keywords) -> object:
    """The arguments are bound first, so that a wrong one is a `CompileError`."""
    if isinstance(rule, MethodType):
        _bind(name, _signature_of_rule(rule.__func__), [rule.__self__, *args], kwargs)
    else:
        _bind(name, _signature_of_rule(rule), args, kwargs)
    return rule(*args, **kwargs)


def call(callee: object, args: Sequence[object], kwargs: Keywords | None = None) -> object:
    kwargs = kwargs or {}
    callee = find_method(callee, "__call__") or callee
    if isinstance(callee, MethodType):
        if isinstance(callee.__func__, Func):
            return _call_definition(callee.__func__._definition, [callee.__self__, *args], kwargs)
        if isinstance(callee.__self__, Receiver):
            return _call_rule(callee.__name__, callee, args, kwargs)
    if isinstance(callee, Decorated):
        return _call_definition(callee._definition, args, kwargs)
    if rule := language().builtins.get(id(callee)):
        return _call_rule(getattr(callee, "__name__", rule.__name__), rule, args, kwargs)

    if typing.get_origin(callee) is typing.Annotated:
        # `Mut[T](x)` and `Comptime[T](x)` are `T(x)`.
        return call(typing.get_args(callee)[0], args, kwargs)
    cls = typing.get_origin(callee) or callee
    if isinstance(cls, type) and is_struct_class(cls):
        return _construct(cls, typing.get_args(callee), args, kwargs)
    if isinstance(cls, type) and issubclass(cls, Tensor | Tile):
        raise CompileError(
            f"rd.{cls.__name__} is an annotation, and cannot be called", "use rd.zeros, rd.full, rd.local or rd.empty"
        )
    if isinstance(callee, type) and _is_named_tuple(callee):
        if not _overrides_new(callee) or is_run_time((*args, *kwargs.values())):
            return evaluate(partial(callee, *args, **kwargs))
    if dtype := dtypes.lookup(callee):
        if len(args) != 1 or kwargs:
            raise CompileError(f"{dtype}(...) takes one value")
        return tensor_dispatch.cast(args[0], dtype)
    return call_python(callee, args, kwargs)
