"""Taking apart the tuples and structs that a loaded function is given, as those of `rd.compile` were."""

import dataclasses
import numbers
from collections.abc import Mapping
from functools import partial
from types import SimpleNamespace

import numpy as np

from rudac.errors import ArgumentError
from rudac.ir.dtypes import DType
from rudac.ir.signature import Part
from rudac.runtime.calls.watch import Watch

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


def leaves(parts: Mapping[str, Part], given: Mapping[str, object], watch: Watch | None = None) -> dict[str, object]:
    """The value of each of the signature's parameters that these arguments hold, by name and in order.

    `parts` describes those that are tuples or structs. The `watch` is told of all that was read in them.
    """
    collector = _Collector(watch)
    for name, value in given.items():
        collector.collect(parts.get(name) or Part("parameter", name), value)
    return collector.found


class _Collector:
    def __init__(self, watch: Watch | None) -> None:
        self.found: dict[str, object] = {}
        self._watch = watch

    def collect(self, part: Part, value: object) -> None:
        if part.kind == "fixed":
            self._check_fixed(part, value)
        elif part.kind == "struct":
            self._collect_fields(part, value)
        elif value is _ABSENT:
            raise ArgumentError(f"'{part.name}' is missing", "pass a struct or a dict with all its run-time fields")
        elif part.kind == "parameter":
            self.found[part.name] = value
        elif isinstance(value, tuple | list) and len(value) == len(part.parts):
            if self._watch and isinstance(value, list):
                self._watch.add_container(value)
            for item_part, item in zip(part.parts, value, strict=True):
                self.collect(item_part, item)
        else:
            raise ArgumentError(
                f"'{part.name}' must be a tuple or a list of {len(part.parts)}, as rd.compile was given"
            )

    def _check_fixed(self, part: Part, value: object) -> None:
        if value is _ABSENT or part.text is None:
            return
        if fixed_text(value) != part.text:
            raise ArgumentError(
                f"'{part.name}' must be {part.text}, which was baked in",
                "compile it again; a scalar that is given as a type stays an argument",
            )
        if self._watch and isinstance(value, list | np.ndarray):
            self._watch.add_result(partial(fixed_text, value))

    def _collect_fields(self, part: Part, struct: object) -> None:
        own = struct if isinstance(struct, Mapping) else getattr(struct, "__dict__", {})
        if self._watch and own:
            self._watch.add_container(own.values())
        for field in part.parts:
            name = field.name.rpartition(".")[2]
            value = struct.get(name, _ABSENT) if isinstance(struct, Mapping) else getattr(struct, name, _ABSENT)
            if self._watch and own is not struct and name not in own:
                self._watch.add_identity(partial(getattr, struct, name, _ABSENT))
            self.collect(field, value)
