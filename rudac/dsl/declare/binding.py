"""Checking values against hints, and converting them, when they are passed, returned or assigned to a field."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from rudac.dsl.declare import hints
from rudac.dsl.declare.hints import Hint
from rudac.dsl.values import tensors
from rudac.dsl.values.comptime import to_python
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import coerce, convert, retype
from rudac.dsl.values.kinds import (
    Bindings,
    List,
    StructValue,
    TensorView,
    describe,
    is_literal,
    is_number,
    is_tile,
    rebuild,
)
from rudac.dsl.values.promotion import common_dtype
from rudac.errors import CompileError
from rudac.ir.core import Value
from rudac.ir.dtypes import F32, F64, WEAK, WEAK32, DType


def _refusal(name: str, wanted: str, value: object) -> CompileError:
    return CompileError(f"'{name}' must be {wanted}, not {describe(value)}")


def _require_match(hint: Hint, dtype: DType, bindings: Bindings, name: str) -> None:
    wanted = hints.resolve(hint.of, bindings)
    if wanted and wanted.alone is dtype.alone:
        return
    if expected := hints.mismatch(hint.of, dtype, bindings):
        raise CompileError(f"'{name}' holds {dtype}, but must hold {expected}")


def _element_dtype(hint: Hint, dtype: DType, bindings: Bindings, name: str) -> DType:
    """The type that the hint gives to elements. A weak float takes the one that is asked for, if that is not narrow."""
    if dtype.is_weak:
        wanted = hints.resolve(hint.of, bindings)
        if wanted and (wanted in (F32, F64) or wanted.is_weak):
            return wanted
        candidates = [WEAK32 if dtype is WEAK else dtype, dtype.alone, F32]
        dtype = next((candidate for candidate in candidates if hints.allows(hint.of, candidate, bindings)), dtype)
    _require_match(hint, dtype, bindings, name)
    return dtype


def scalar_dtype(hint: Hint, values: Sequence[object], bindings: Bindings, name: str) -> DType:
    """The type that a scalar hint gives to all of `values`."""
    if wanted := hints.resolve(hint.of, bindings):
        return wanted
    dtype = common_dtype(*values)
    if all(map(is_literal, values)) and not hints.allows(hint.of, dtype, bindings):
        # An integer literal will do for a float.
        dtype = WEAK
    return _element_dtype(hint, dtype, bindings, name)


def _conform_comptime(value: object, hint: Hint, bindings: Bindings, name: str) -> object:
    value = to_python(value, f"'{name}'")
    if hint.of is float and is_literal(value):
        return float(value)
    if isinstance(hint.of, type) and not isinstance(value, hint.of):
        raise _refusal(name, f"of type {hint.of.__name__}", value)
    return value


def _conform_tensor(value: object, hint: Hint, bindings: Bindings, name: str) -> TensorView:
    value = lift_array(value)
    if not isinstance(value, TensorView):
        raise _refusal(name, "a tensor", value)
    tensor = replace(value, buffer=retype(value.buffer, _element_dtype(hint, value.dtype, bindings, name)))
    if hint.mutable and not tensor.mutable:
        raise CompileError(f"'{name}' is Mut, but '{tensor.name}' is read-only", f"declare '{tensor.name}' as Mut[...]")
    return replace(tensors.flatten(tensor) if hint.flat else tensor, mutable=hint.mutable)


def _conform_tile(value: object, hint: Hint, bindings: Bindings, name: str) -> Value:
    if not is_tile(value):
        raise _refusal(name, "a tile", value)
    return convert(value, _element_dtype(hint, value.dtype, bindings, name))


def _conform_scalar(value: object, hint: Hint, bindings: Bindings, name: str) -> Value:
    """A tile passes for a scalar, so that a function of numbers applies to each element."""
    # A tensor gets a better error from the conversion.
    if not is_number(value) and not isinstance(value, TensorView):
        raise _refusal(name, "a number", value)
    return coerce(value, scalar_dtype(hint, [value], bindings, name), f"'{name}'")


def _conform_tuple(value: object, hint: Hint, bindings: Bindings, name: str) -> tuple[object, ...]:
    if not isinstance(value, tuple) or (parts := hint.items(len(value))) is None:
        raise _refusal(name, hint.wanted_tuple, value)
    items = [conform(item, parts[index], bindings, f"{name}[{index}]") for index, item in enumerate(value)]
    if hint.of is list:
        return List(items)
    return rebuild(value, items) if hint.repeats else tuple(items)


def _conform_instance(value: object, hint: Hint, bindings: Bindings, name: str) -> object:
    wanted = hint.of
    assert isinstance(wanted, type)
    cls = value.cls if isinstance(value, StructValue) else type(value)
    if hints.is_protocol(wanted):
        for method, member in vars(wanted).items():
            if callable(member) and not method.startswith("_") and not hasattr(cls, method):
                raise _refusal(name, f"a {wanted.__name__}, with a method '{method}'", value)
    elif not issubclass(cls, wanted):
        raise _refusal(name, f"a {wanted.__name__}", value)
    elif isinstance(value, StructValue):
        for variable, argument in zip(getattr(wanted, "__parameters__", ()), hint.type_arguments, strict=False):
            if variable in value.bindings and (part := hints.parse(argument, {})).kind == "scalar":
                _require_match(part, value.bindings[variable], bindings, name)
    return value


def _conform_union(value: object, hint: Hint, bindings: Bindings, name: str) -> object:
    return conform(value, hint.option(isinstance(value, StructValue)), bindings, name)


_CONFORMERS: dict[str, Callable[[object, Hint, Bindings, str], object]] = {
    "comptime": _conform_comptime,
    "tensor": _conform_tensor,
    "tile": _conform_tile,
    "scalar": _conform_scalar,
    "tuple": _conform_tuple,
    "class": _conform_instance,
    "union": _conform_union,
}


def conform(value: object, hint: Hint, bindings: Bindings, name: str) -> object:
    """The value as a parameter or a field with this hint holds it. Type variables are bound on the way."""
    if hint.kind == "any" or (value is None and hint.optional):
        return value
    return _CONFORMERS[hint.kind](value, hint, bindings, name)


def conform_result(value: object, hint: Hint, bindings: Bindings) -> object:
    """A returned value, with its numbers in the annotated types, so that all of a function's returns agree."""
    if hint.kind == "tuple" and not hint.repeats and type(value) is tuple and len(value) == len(hint.parts):
        return tuple(conform_result(item, part, bindings) for item, part in zip(value, hint.parts, strict=True))
    if hint.kind == "scalar" and is_number(value):
        return conform(value, hint, bindings, "the result")
    return value


def _is_weak(value: object) -> bool:
    return isinstance(value, Value | TensorView) and value.dtype.is_weak


def conform_all(
    values: Mapping[str, object], wanted: Mapping[str, Hint], bindings: Bindings, prefix: str = ""
) -> dict[str, object]:
    """Conform a call's arguments, or a struct's fields, whose names in errors start with `prefix`.

    Tensors and tiles bind type variables first, the weak ones last. Then the scalars that share one promote together.
    """
    scalars = {name: value for name, value in values.items() if wanted[name].kind == "scalar"}
    others = sorted((name for name in values if name not in scalars), key=lambda name: _is_weak(values[name]))
    result = {name: conform(values[name], wanted[name], bindings, prefix + name) for name in others}
    for name, value in scalars.items():
        variable = wanted[name].of
        if isinstance(variable, TypeVar) and is_number(value):
            peers = [peer for other, peer in scalars.items() if wanted[other].of is variable and is_number(peer)]
            scalar_dtype(wanted[name], peers, bindings, prefix + name)  # This binds the variable.
        result[name] = conform(value, wanted[name], bindings, prefix + name)
    return result
