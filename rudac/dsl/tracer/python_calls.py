"""Calls to plain Python, which run while tracing and so take only comptime values."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType

from rudac.dsl.state.fingerprints import has_hidden_state, is_generated
from rudac.dsl.state.guards import MISSING
from rudac.dsl.state.namespaces import read_member
from rudac.dsl.values.comptime import collect, evaluate, evaluate_guarded, to_python
from rudac.dsl.values.kinds import describe
from rudac.errors import CompileError


def _only_stores_fields(cls: type[object]) -> bool:
    """Whether this is a frozen dataclass whose constructor runs none of the user's code."""
    options = vars(cls).get("__dataclass_params__")
    if not (options and options.frozen and options.init and dataclasses.is_dataclass(cls)):
        return False
    if cls.__new__ is not object.__new__ or not is_generated(cls.__init__):
        return False
    has_factories = any(field.default_factory is not dataclasses.MISSING for field in dataclasses.fields(cls))
    return not has_factories and read_member(cls, "__post_init__") is MISSING


def _is_pure(callee: object) -> bool:
    """Whether a callable's result depends on its arguments alone."""
    if isinstance(callee, BuiltinFunctionType):
        return callee.__module__ == "math" or isinstance(callee.__self__, str | int | float)
    return isinstance(callee, type) and _only_stores_fields(callee)


def _invoke(keywords: tuple[str, ...], callee: Callable[..., object], *values: object) -> object:
    """The last values go by keyword. Guards need them all in a row, to hold each weakly."""
    if keywords:
        count = len(values) - len(keywords)
        result = callee(*values[:count], **dict(zip(keywords, values[count:], strict=True)))
    else:
        result = callee(*values)
    # Each call gives a new iterator, so only its elements can show that nothing has changed.
    return collect(result) if isinstance(result, Iterator) else result


def call_python(callee: object, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    if not callable(callee):
        raise CompileError(f"{describe(callee)} cannot be called")
    name = getattr(callee, "__name__", repr(callee))
    if isinstance(callee, type):
        remedy = f"mark '{name}' with @rd.struct"
    elif isinstance(callee, FunctionType | MethodType):
        remedy = f"mark '{name}' with @rd.func"
    else:
        remedy = "use one of rudac's builtins, such as rd.exp or rd.where"
    values = [to_python(value, f"an argument of the Python callable '{name}'", remedy) for value in args]
    values += [to_python(value, f"'{key}' of the Python callable '{name}'", remedy) for key, value in kwargs.items()]
    invoke = partial(_invoke, tuple(kwargs))
    if isinstance(callee, MethodType):
        # A guard that held a bound method would keep its object alive.
        return evaluate_guarded(invoke, callee.__func__, callee.__self__, *values)
    if _is_pure(callee) and not has_hidden_state(tuple(values)):
        return evaluate(invoke, callee, *values)
    return evaluate_guarded(invoke, callee, *values)
