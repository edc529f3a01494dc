"""Checking values against hints, and converting them, when they are passed or assigned."""

from dataclasses import replace
from typing import Any, TypeVar

from rudac.dsl.declare import hints
from rudac.dsl.declare.hints import Bindings, Hint
from rudac.dsl.values import tensors
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.comptime import to_python
from rudac.dsl.values.merging import Struct
from rudac.dsl.values.tensors import Memory
from rudac.errors import CompileError
from rudac.ir.core import Value
from rudac.ir.dtypes import F32, F64, WEAK, WEAK32, DType


def _refuse(name: str, wanted: str, value: Any) -> CompileError:
    return CompileError(f"'{name}' must be {wanted}, not {rules.describe(value)}")


def _match(hint: Hint, dtype: DType, bindings: Bindings, name: str) -> None:
    wanted = bindings.get(hint.of, hint.of)
    if isinstance(wanted, DType) and wanted.alone is dtype.alone:
        return
    if wanted := hints.mismatch(hint.of, dtype, bindings):
        raise CompileError(f"'{name}' holds {dtype}, but must hold {wanted}")


def _fitted(hint: Hint, dtype: DType, bindings: Bindings, name: str) -> DType:
    """The type that the hint gives to elements. A weak float takes the one that is asked for, if that is not narrow."""
    if dtype.is_weak:
        wanted = bindings.get(hint.of, hint.of)
        if isinstance(wanted, DType) and (wanted in (F32, F64) or wanted.is_weak):
            return wanted
        options = WEAK32 if dtype is WEAK else dtype, dtype.alone, F32
        dtype = next((option for option in options if not hints.mismatch(hint.of, option, dict(bindings))), dtype)
    _match(hint, dtype, bindings, name)
    return dtype


def _comptime(value: Any, hint: Hint, bindings: Bindings, name: str) -> Any:
    value = to_python(value, f"'{name}'")
    if hint.of and not isinstance(value, int | float if hint.of is float else hint.of):
        raise _refuse(name, f"of type {hint.of.__name__}", value)
    return float(value) if hint.of is float else value


def _tensor(value: Any, hint: Hint, bindings: Bindings, name: str) -> Memory:
    if not isinstance(value, Memory):
        raise _refuse(name, "a tensor", value)
    value = replace(value, buffer=rules.retyped(value.buffer, _fitted(hint, value.buffer.dtype, bindings, name)))
    if hint.mutable and not value.mutable:
        raise CompileError(f"'{name}' is Mut, but '{value.name}' is read-only", f"declare '{value.name}' as Mut[...]")
    return replace(tensors.flatten(value) if hint.flat else value, mutable=hint.mutable)


def _tile(value: Any, hint: Hint, bindings: Bindings, name: str) -> Any:
    if not rules.is_tile(value):
        raise _refuse(name, "a tile", value)
    return rules.convert(value, _fitted(hint, value.dtype, bindings, name))


def scalar_dtype(hint: Hint, values: list[Any], bindings: Bindings, name: str) -> DType:
    """The type that a scalar hint gives to all of `values`."""
    if isinstance(hint.of, DType) or hint.of in bindings:
        return bindings.get(hint.of, hint.of)
    dtype = rules.common_dtype(*values)
    if all(map(rules.is_literal, values)) and hints.mismatch(hint.of, dtype, dict(bindings)):
        dtype = WEAK
    return _fitted(hint, dtype, bindings, name)


def _scalar(value: Any, hint: Hint, bindings: Bindings, name: str) -> Any:
    """A tile passes for a scalar, so that a function of numbers applies to each element."""
    if not rules.is_number(value):
        raise value.not_a_number() if isinstance(value, Memory) else _refuse(name, "a number", value)
    return rules.assign(value, scalar_dtype(hint, [value], bindings, name), f"'{name}'")


def _tuple(value: Any, hint: Hint, bindings: Bindings, name: str) -> tuple[Any, ...]:
    if not isinstance(value, tuple) or len(value) != len(hint.parts):
        raise _refuse(name, f"a tuple of {len(hint.parts)}", value)
    return tuple(conform(item, hint.parts[at], bindings, f"{name}[{at}]") for at, item in enumerate(value))


def _instance(value: Any, hint: Hint, bindings: Bindings, name: str) -> Any:
    cls = value.cls if isinstance(value, Struct) else type(value)
    if getattr(hint.of, "_is_protocol", False):
        for member, held in vars(hint.of).items():
            if callable(held) and not member.startswith("_") and not hasattr(cls, member):
                raise _refuse(name, f"a {hint.of.__name__}, with a method '{member}'", value)
    elif not issubclass(cls, hint.of):
        raise _refuse(name, f"a {hint.of.__name__}", value)
    elif isinstance(value, Struct):
        for variable, argument in zip(getattr(hint.of, "__parameters__", ()), hint.parts, strict=False):
            if variable in value.bindings and (part := hints.parse(argument, {})).kind == "scalar":
                _match(part, value.bindings[variable], bindings, name)
    return value


_RULES = {
    "comptime": _comptime,
    "tensor": _tensor,
    "tile": _tile,
    "scalar": _scalar,
    "tuple": _tuple,
    "class": _instance,
}


def conform(value: Any, hint: Hint, bindings: Bindings, name: str) -> Any:
    """The value as a parameter or field of this hint holds it."""
    if hint.kind == "any" or (value is None and hint.optional):
        return value
    return _RULES[hint.kind](value, hint, bindings, name)


def result(value: Any, hint: Hint, bindings: Bindings) -> Any:
    """A returned value, with its numbers in the annotated types, so that all of a function's returns agree."""
    if hint.kind == "tuple" and type(value) is tuple and len(value) == len(hint.parts):
        return tuple(result(item, part, bindings) for item, part in zip(value, hint.parts, strict=True))
    return conform(value, hint, bindings, "the result") if hint.kind == "scalar" and rules.is_number(value) else value


def _is_weak(value: Any) -> bool:
    held = value.buffer if isinstance(value, Memory) else value
    return isinstance(held, Value) and held.dtype.is_weak


def conform_all(values: dict[str, Any], wanted: dict[str, Hint], bindings: Bindings) -> dict[str, Any]:
    """Tensors and tiles bind type variables first, weak ones last; the scalars that share one promote together."""
    scalars = {name: value for name, value in values.items() if wanted[name].kind == "scalar"}
    arrays = sorted((name for name in values if name not in scalars), key=lambda name: _is_weak(values[name]))
    result = {name: conform(values[name], wanted[name], bindings, name) for name in arrays}
    for name, value in scalars.items():
        variable = wanted[name].of
        if isinstance(variable, TypeVar) and rules.is_number(value):
            peers = [peer for key, peer in scalars.items() if wanted[key].of is variable and rules.is_number(peer)]
            scalar_dtype(wanted[name], peers, bindings, name)
        result[name] = conform(value, wanted[name], bindings, name)
    return result
