"""Taking apart the tuples and structs that a loaded function is given, as those of `rd.compile` were."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from rudac.errors import ArgumentError
from rudac.ir.dtypes import DType
from rudac.ir.signature import Part

_ABSENT = object()


def fixed_text(value: object) -> str | None:
    """Text that is equal for equal values in any process. A function or the like has none."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, tuple | list | np.ndarray):
        items = [fixed_text(item) for item in value]
        return None if None in items else f"({', '.join(map(str, items))})"
    if isinstance(value, numbers.Real):
        return repr(value).removesuffix(".0")
    return repr(value) if isinstance(value, str | DType | None) else None


def has_parts(value: object) -> bool:
    """Whether it could stand for a tuple or a struct. A service need not have the struct's own class."""
    return isinstance(value, tuple | list | Mapping | SimpleNamespace) or dataclasses.is_dataclass(value)


def leaves(parts: Sequence[Part], values: Sequence[object]) -> list[object]:
    """The values of the signature's parameters that these arguments hold, in order."""
    found: list[object] = []
    for part, value in zip(parts, values, strict=True):
        _collect(part, value, found)
    return found


def _collect(part: Part, value: object, found: list[object]) -> None:
    if part.kind == "fixed":
        if value is not _ABSENT and part.text is not None and fixed_text(value) != part.text:
            raise ArgumentError(
                f"'{part.name}' must be {part.text}, which was baked in",
                "compile it again; a scalar that is given as a type stays an argument",
            )
    elif part.kind == "struct":
        for field in part.parts:
            name = field.name.rpartition(".")[2]
            held = value.get(name, _ABSENT) if isinstance(value, Mapping) else getattr(value, name, _ABSENT)
            _collect(field, held, found)
    elif value is _ABSENT:
        raise ArgumentError(f"'{part.name}' is missing", "pass a struct or a dict with all its run-time fields")
    elif part.kind == "parameter":
        found.append(value)
    elif isinstance(value, tuple | list) and len(value) == len(part.parts):
        found += leaves(part.parts, value)
    else:
        raise ArgumentError(f"'{part.name}' must be a tuple or a list of {len(part.parts)}, as rd.compile was given")
