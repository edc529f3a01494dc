"""What a trace read from the Python world, and the check at each launch that none of it has changed."""

import dataclasses
import enum
import numbers
import types
from collections.abc import Callable, Hashable, ItemsView, Iterable, KeysView, ValuesView
from typing import Any

import numpy as np

from rudac.ir.dtypes import DType

MISSING = object()


class _Identity:
    """Compares by `is`, and keeps its object alive so that the address is not reused."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def is_frozen(value: Any) -> bool:
    """Whether this is a frozen dataclass, or an instance of one."""
    return getattr(getattr(value, "__dataclass_params__", None), "frozen", False) is True


def _parts(value: Any) -> Iterable[Any] | None:
    """The contents of something that is compared by value."""
    if isinstance(value, tuple | list | set | frozenset | KeysView | ValuesView | ItemsView):
        return value
    if isinstance(value, dict | types.MappingProxyType):
        return value.items()
    if isinstance(value, range | slice):
        return value.start, value.stop, value.step
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, types.ModuleType):
        return value.__name__, value.__self__
    if is_frozen(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None


def fingerprint(value: Any) -> Hashable:
    """A key that is equal only for values that compile alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is int or kind is str or value is None:
        return value
    if kind is bool or kind is bytes or isinstance(value, np.dtype):
        return kind, value
    if kind is float:
        return kind, value.hex()
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, value.tobytes()
    if isinstance(value, numbers.Number) and not isinstance(value, enum.Enum):
        return kind, repr(value)
    parts = _parts(value)
    return _Identity(value) if parts is None else (kind, *map(fingerprint, parts))


def is_opaque(value: Any) -> bool:
    """Whether the object may have state that its fingerprint does not show."""
    if (parts := _parts(value)) is not None:
        return any(map(is_opaque, parts))
    return not isinstance(value, type | DType | enum.Enum) and isinstance(fingerprint(value), _Identity)


def _can_change(value: Any) -> bool:
    """Whether the same object could have another fingerprint later."""
    return isinstance(value, list | dict | set | np.ndarray) or any(map(_can_change, _parts(value) or ()))


class Guards:
    def __init__(self) -> None:
        self._names: dict[tuple[int, str], tuple[dict[str, Any], str, Any]] = {}
        self._calls: list[tuple[Callable[[], Any], Hashable]] = []

    def read_name(self, namespace: dict[str, Any], name: str) -> Any:
        """A global, or `MISSING`."""
        value = namespace.get(name, MISSING)
        if (id(namespace), name) not in self._names:
            self._names[id(namespace), name] = namespace, name, value
            if _can_change(value):
                self.observe(lambda: value)
        return value

    def observe(self, compute: Callable[[], Any]) -> Any:
        """Run Python code now, and again before each launch to see that its result stands."""
        value = compute()
        self._calls.append((compute, fingerprint(value)))
        return value

    def hold(self) -> bool:
        for namespace, name, value in self._names.values():
            current = namespace.get(name, MISSING)
            if current is not value and fingerprint(current) != fingerprint(value):
                return False
        try:
            return not self._calls or all(fingerprint(compute()) == seen for compute, seen in self._calls)
        except Exception:
            # Tracing again runs the same code, and reports the failure with its location.
            return False
