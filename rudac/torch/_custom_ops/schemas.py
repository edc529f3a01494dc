"""A custom op's schema, derived from the signature of the function that it runs.

A saved `torch.export` program relies on a schema, and so does a call by position. So a schema may gain parameters only
at its end, and the tests hold each one to its text.
"""

import inspect
import string
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

import rudac as rd

#: The default of a parameter that has none.
REQUIRED = inspect.Parameter.empty

_MUTABLE_TENSOR = "Tensor(a!)"
_MUT_MARKER = typing.get_args(rd.Mut)[1]
_TYPES: dict[object, str] = {
    torch.Tensor: "Tensor",
    rd.Tensor: "Tensor",
    bool: "bool",
    str: "str",
    int: "SymInt",
    rd.u64: "SymInt",
    rd.f64: "float",
}


class Parameter(NamedTuple):
    name: str
    #: As a schema spells it, such as "Tensor?".
    type: str
    default: object = REQUIRED

    @property
    def is_mutated(self) -> bool:
        return self.type == _MUTABLE_TENSOR

    def __str__(self) -> str:
        declaration = f"{self.type} {self.name}"
        return declaration if self.default is REQUIRED else f"{declaration}={self.default!r}"


def _schema_type(annotation: object) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        inner, marker = arguments
        # The other marker is `Comptime`, whose integers cannot be symbolic.
        return _MUTABLE_TENSOR if marker == _MUT_MARKER else _schema_type(inner).replace("SymInt", "int")
    if origin in (typing.Union, types.UnionType):
        (inner,) = [member for member in arguments if member is not types.NoneType]
        return _schema_type(inner) + "?"
    return _TYPES[origin or annotation]


def parameters_of(
    function: Callable[..., object], carried_as: Mapping[str, Sequence[Parameter]], last: Sequence[str]
) -> list[Parameter]:
    """The function's positional parameters, then its keyword-only tensors, then the rest, and then those in `last`.

    A schema has no type for some parameters. `carried_as` gives those that take the place of each, if any do.
    """
    positional: list[Parameter] = []
    tensors: list[Parameter] = []
    others: list[Parameter] = []
    for name, declared in inspect.signature(function).parameters.items():
        if name in carried_as:
            others += carried_as[name]
            continue
        parameter = Parameter(name, _schema_type(declared.annotation), declared.default)
        if declared.kind is not declared.KEYWORD_ONLY:
            positional.append(parameter)
        elif parameter.type.startswith("Tensor"):
            tensors.append(parameter)
        else:
            others.append(parameter)
    by_name = {parameter.name: parameter for parameter in positional + tensors + others}
    order = [name for name in by_name if name not in last] + list(last)
    return [by_name[name] for name in order]


def schema_text(parameters: Sequence[Parameter], results: int) -> str:
    """Every result is a tensor."""
    returned = "Tensor" if results == 1 else f"({', '.join(['Tensor'] * results)})"
    # Tensors with one letter would be declared to share memory.
    letters = iter(string.ascii_lowercase)
    declared = [p._replace(type=f"Tensor({next(letters)}!)") if p.is_mutated else p for p in parameters]
    return f"({', '.join(map(str, declared))}) -> {returned}"
