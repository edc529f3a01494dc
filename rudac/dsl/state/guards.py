"""What a trace read from the Python world, and the check at each launch that none of it has changed."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

from rudac.dsl.state.fingerprints import Survey, can_change, fingerprint, is_frozen, is_identified, own_attributes

MISSING = object()

#: A fingerprint of more bytes is shared between the traces that took it.
_LARGE = 4096


class Snapshot:
    """A large fingerprint, such as the copy of an array."""

    def __init__(self, key: Hashable, size: int) -> None:
        self.key, self.size = key, size


_snapshots: weakref.WeakValueDictionary[Hashable, Snapshot] = weakref.WeakValueDictionary()


class Guards:
    """They keep no function or other object with an identity alive. Once one is freed, they never hold again."""

    def __init__(self) -> None:
        self.snapshots: set[Snapshot] = set()
        #: Gets an item when an object that the guards depend on is freed.
        self.lost: list[Any] = []
        self._read: set[tuple[int, str]] = set()
        self._values: list[tuple[Mapping[str, Any], str, Any, Hashable]] = []
        self._objects: list[tuple[Mapping[str, Any], str, Callable[[], Any]]] = []
        self._calls: list[tuple[Callable[[], Any], Hashable]] = []
        self._references: dict[int, Callable[[], Any]] = {}
        #: The `id` of each frozen dataclass that is checked by identity alone.
        self._frozen: set[int] = set()

    def _refer(self, value: Any) -> Callable[[], Any]:
        """A weak reference, if the object is compared by identity and allows one."""
        if not (is_identified(value) and type(value).__weakrefoffset__):
            return self._references.setdefault(id(value), lambda: value)
        return self._references.setdefault(id(value), weakref.ref(value, self.lost.append))

    def record(self, value: Any) -> Hashable:
        """The fingerprint of something that the trace depends on."""
        key = fingerprint(value, survey := Survey())
        for identified in survey.identified:
            self._refer(identified)
        if survey.size < _LARGE:
            return key
        self.snapshots.add(snapshot := _snapshots.setdefault(key, Snapshot(key, survey.size)))
        return snapshot.key

    def read_name(self, namespace: Mapping[str, Any], name: str, owner: Any = None) -> Any:
        """A global or a member of a class, or `MISSING`. A class gives a new `namespace` each time, and is `owner`."""
        value = namespace.get(name, MISSING)
        if (place := (id(namespace if owner is None else owner), name)) in self._read:
            return value
        self._read.add(place)
        if can_change(value):
            self._calls.append((partial(namespace.get, name, MISSING), self.record(value)))
        elif is_identified(value) and type(value).__weakrefoffset__:
            self._objects.append((namespace, name, self._refer(value)))
        else:
            self._values.append((namespace, name, value, self.record(value)))
            if is_frozen(value):
                self._frozen.add(id(value))
        return value

    def read_field(self, owner: Any, name: str) -> Any:
        """An attribute that a frozen dataclass holds. `object.__setattr__` can still change that of a global one."""
        if id(owner) in self._frozen and name in getattr(owner, "__dict__", ()):
            return self.read_name(vars(owner), name)
        return self.observe(getattr, owner, name) if id(owner) in self._frozen else own_attributes(owner)[name]

    def observe(self, compute: Callable[..., Any], *operands: Any) -> Any:
        """Run `compute(*operands)` now, and again before each launch to see that its result stands."""
        value = compute(*operands)
        references = [*map(self._refer, operands)]
        is_weak = [isinstance(reference, weakref.ref) for reference in references]
        again: Callable[[], Any]
        if any(is_weak[1:]):
            again = partial(_call_on_all, compute, references)
        elif any(is_weak):
            again = partial(_call_on_first, compute, references[0], *operands[1:])
        else:
            again = partial(compute, *operands)
        self._calls.append((again, self.record(value)))
        return value

    def watch(self, value: Any) -> None:
        """The trace may read inside this object, which it did not reach by a name."""
        if can_change(value):
            self._calls.append((lambda: value, self.record(value)))

    def expire(self) -> None:
        """The trace depends on something that cannot be checked, so it serves only the call that made it."""
        self.lost.append(None)

    def hold(self) -> bool:
        for namespace, name, reference in self._objects:
            if namespace.get(name) is not reference():
                return False
        for namespace, name, value, seen in self._values:
            current = namespace.get(name, MISSING)
            if current is not value and fingerprint(current) != seen:
                return False
        try:
            for compute, seen in self._calls:
                if self.lost or fingerprint(compute()) != seen:
                    return False
        except Exception:
            # Tracing again runs the same code, and reports the failure with its location.
            return False
        # This comes last, since a new object may have taken the address of one that has just been freed.
        return not self.lost


def _call_on_first(compute: Callable[..., Any], reference: Callable[[], Any], *others: Any) -> Any:
    return compute(reference(), *others)


def _call_on_all(compute: Callable[..., Any], references: list[Callable[[], Any]]) -> Any:
    return compute(*[reference() for reference in references])
