"""Calls: to builtins, functions, structs and plain Python. Functions are inlined."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, TypeVar

from rudac.dsl.declare import binding
from rudac.dsl.declare.definitions import Decorated, Definition, Func, func
from rudac.dsl.declare.hints import Bindings
from rudac.dsl.state.context import builder, current, program_builder
from rudac.dsl.state.fingerprints import is_opaque
from rudac.dsl.state.guards import MISSING
from rudac.dsl.tracer import launching
from rudac.dsl.tracer.frames import Frame, read_member
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.comptime import admit, collect, is_run_time, run, to_python
from rudac.dsl.values.merging import Struct
from rudac.dsl.values.tensors import Tensor
from rudac.dsl.values.tiles import Tile
from rudac.errors import CompileError
from rudac.ir import dtypes

F = TypeVar("F", bound=Callable[..., Any])

MAX_CALL_DEPTH = 32

#: For the `id` of each callable that takes traced values, the function that traces it.
BUILTINS: dict[int, Callable[..., Any]] = {}


def builtin(function: F) -> F:
    BUILTINS[id(function)] = function
    return function


_signature = cache(inspect.signature)


def _is_plain(parameter: inspect.Parameter) -> bool:
    return parameter.kind is parameter.POSITIONAL_OR_KEYWORD


def _bind(name: str, signature: inspect.Signature, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    if not kwargs and len(args) == len(parameters := signature.parameters) and all(map(_is_plain, parameters.values())):
        # This is nearly every call, and `bind` would take a twentieth of a trace's time.
        return {
            key: value if isinstance(value, tuple) else admit(value)
            for key, value in zip(parameters, args, strict=True)
        }
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise CompileError(f"in the call to '{name}': {error}") from None
    for parameter in signature.parameters.values():
        if parameter.name not in bound.arguments and parameter.default is not parameter.empty:
            current().guards.watch(parameter.default)
    bound.apply_defaults()
    return {key: value if isinstance(value, tuple) else admit(value) for key, value in bound.arguments.items()}


def inline(definition: Definition, arguments: dict[str, Any], bindings: Bindings) -> Any:
    """Trace a function's body here, on arguments that already conform to its hints."""
    from rudac.dsl.tracer.statements import Statements  # Statements contain calls, which contain statements.

    trace = current()
    if trace.call_depth >= MAX_CALL_DEPTH:
        raise CompileError(
            f"calls are nested more than {MAX_CALL_DEPTH} deep", "recursion must end on a comptime condition"
        )
    frame = Frame(definition, bindings, builder().location)
    trace.call_depth += 1
    try:
        return Statements(frame).function(arguments)
    finally:
        trace.call_depth -= 1
        frame.close()


def _function(definition: Definition, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if definition.role != "func":
        program_builder(f"calling the @rd.{definition.role} '{definition.name}'")
    grid = launching.take_grid(definition.name, kwargs) if definition.role == "launch" else None
    scope = definition.function.__qualname__.rpartition(".")[0]
    is_method = args and isinstance(args[0], Struct) and scope and not scope.endswith("<locals>")
    bindings = dict(args[0].bindings) if is_method else {}
    given = _bind(definition.name, definition.signature, args, kwargs)
    arguments = binding.conform_all(given, definition.hints, bindings)
    if grid is None:
        return inline(definition, arguments, bindings)
    return launching.launch_kernel(definition, grid, arguments, lambda: inline(definition, arguments, bindings))


def make_struct(cls: Any, fields: dict[str, Any], bindings: Bindings) -> Struct:
    struct = Struct(cls, bindings)
    conformed = binding.conform_all(fields, cls.__rudac_struct__.hints, bindings)
    current().cells.update({(struct, name): value for name, value in conformed.items()})
    return struct


def _construct(cls: Any, type_arguments: tuple[Any, ...], args: Sequence[Any], kwargs: dict[str, Any]) -> Struct:
    if read_member(cls, "__init__") is not cls.__rudac_struct__.initialiser:
        raise CompileError(f"the struct {cls.__name__} cannot have an __init__ of its own", "write __post_init__")
    fields = _bind(cls.__name__, inspect.signature(cls), args, kwargs)
    for field in cls.__rudac_struct__.fields:
        if not field.init:
            raise CompileError(f"the field '{field.name}' of {cls.__name__} cannot have init=False")
        if field.default_factory is not dataclasses.MISSING and type(fields[field.name]).__module__ == "dataclasses":
            fields[field.name] = call(field.default_factory, [])
    variables = zip(getattr(cls, "__parameters__", ()), map(dtypes.lookup, type_arguments), strict=False)
    struct = make_struct(cls, fields, {variable: dtype for variable, dtype in variables if dtype})
    if (finish := read_member(cls, "__post_init__")) is not MISSING:
        call(func(finish), [struct])
    return struct


def _is_pure(callee: Any) -> bool:
    """Whether a Python callable's result depends on its arguments alone."""
    if isinstance(callee, BuiltinFunctionType):
        return callee.__module__ == "math" or isinstance(callee.__self__, str | int | float)
    return isinstance(callee, type) and _only_stores(callee)


def _only_stores(cls: Any) -> bool:
    """Whether this is a frozen dataclass whose constructor runs none of the user's code."""
    options = vars(cls).get("__dataclass_params__")
    if not (options and options.frozen and options.init) or cls.__new__ is not object.__new__:
        return False
    is_generated = getattr(cls.__init__, "__code__", None) and cls.__init__.__code__.co_filename == "<string>"
    has_factories = any(field.default_factory is not dataclasses.MISSING for field in dataclasses.fields(cls))
    return bool(is_generated) and not has_factories and read_member(cls, "__post_init__") is MISSING


def _call_python(names: tuple[str, ...], callee: Any, *values: Any) -> Any:
    """The last values go by keyword."""
    if names:
        result = callee(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))
    else:
        result = callee(*values)
    # Each call gives a new iterator, so only its elements can show that nothing has changed.
    return collect(result) if isinstance(result, Iterator) else result


def _python(callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Plain Python runs while tracing, so it can take only comptime values."""
    if not callable(callee):
        raise CompileError(f"{rules.describe(callee)} cannot be called")
    name = getattr(callee, "__name__", repr(callee))
    remedy = f"mark '{name}' with @rd.{'struct' if isinstance(callee, type) else 'func'}"
    if not isinstance(callee, type | FunctionType | MethodType):
        remedy = "use one of rudac's builtins, such as rd.exp or rd.where"
    values = [to_python(value, f"an argument of the Python callable '{name}'", remedy) for value in args]
    keywords = {
        key: to_python(value, f"'{key}' of the Python callable '{name}'", remedy) for key, value in kwargs.items()
    }
    # A guard that held a bound method would keep its object alive.
    head = [callee.__func__, callee.__self__] if isinstance(callee, MethodType) else [callee]
    compute, operands = partial(_call_python, tuple(keywords)), [*head, *values, *keywords.values()]
    if _is_pure(callee) and not is_opaque(tuple(operands[1:])):
        return run(lambda: compute(*operands))
    return run(lambda: current().guards.observe(compute, *operands))


def call(callee: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
    kwargs = kwargs or {}
    if isinstance(callee, MethodType) and isinstance(callee.__func__, Func):
        callee, args = callee.__func__, [callee.__self__, *args]
    if isinstance(callee, Struct) and isinstance(method := read_member(callee.cls, "__call__"), Func | FunctionType):
        callee, args = func(method), [callee, *args]
    if isinstance(callee, Decorated):
        return _function(callee._definition, args, kwargs)
    if typing.get_origin(callee) is typing.Annotated:
        callee = typing.get_args(callee)[0]
    cls = typing.get_origin(callee) or callee
    if isinstance(cls, type) and hasattr(cls, "__rudac_struct__"):
        return _construct(cls, typing.get_args(callee), args, kwargs)
    if isinstance(cls, type) and issubclass(cls, Tensor | Tile):
        raise CompileError(
            f"rd.{cls.__name__} is an annotation, and cannot be called", "use rd.zeros, rd.full, rd.local or rd.empty"
        )
    if isinstance(callee, type) and issubclass(callee, tuple) and hasattr(callee, "_fields"):
        constructing = next(base for base in callee.__mro__ if "__new__" in vars(base))
        # A subclass's own `__new__` is plain Python.
        if "_fields" in vars(constructing) or is_run_time((*args, *kwargs.values())):
            return run(lambda: callee(*args, **kwargs))
    is_method = isinstance(callee, MethodType) and isinstance(callee.__self__, Tensor | Tile)
    if rule := callee if is_method else BUILTINS.get(id(callee)):
        _bind(callee.__name__, _signature(getattr(rule, "__func__", rule)), [callee, *args][not is_method :], kwargs)
        return rule(*args, **kwargs)
    if dtype := dtypes.lookup(callee):
        if len(args) != 1 or kwargs:
            raise CompileError(f"{dtype}(...) takes one value")
        from rudac.dsl.tracer.objects import cast  # It makes calls too.

        return cast(args[0], dtype)
    return _python(callee, args, kwargs)
