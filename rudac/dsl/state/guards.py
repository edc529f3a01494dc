"""Guards: what a trace read from the Python world, and the check at each launch that none of it has changed."""

import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from rudac.dsl.state.fingerprints import (
    Survey,
    can_be_forced_to_change,
    can_change,
    fingerprint,
    is_compared_by_identity,
    is_frozen_dataclass,
    own_attributes,
)
from rudac.dsl.state.log import Log, Place

#: What is read from a name that is not defined.
MISSING = object()

#: A fingerprint of more bytes is shared between the traces that took it.
_SNAPSHOT_BYTES = 4096

Namespace = Mapping[str, object]
#: A weak reference, or a function that stands in for one.
Reference = Callable[[], object]


@dataclass(eq=False)
class Snapshot:
    """A large fingerprint, such as the copy of an array."""

    key: Hashable
    size: int


_snapshots: weakref.WeakValueDictionary[Hashable, Snapshot] = weakref.WeakValueDictionary()


class _IdentityGuard(NamedTuple):
    """A name still refers to the same object."""

    namespace: Namespace
    name: str
    reference: Reference


class _ValueGuard(NamedTuple):
    """A name still refers to the same immutable value, or to an equal one."""

    namespace: Namespace
    name: str
    value: object
    key: Hashable


class _PartsGuard(NamedTuple):
    """A look-up in an object still gives the same immutable parts, or equal ones."""

    look_up: Callable[[Any, str], tuple[object, ...]]
    owner: Reference
    name: str
    ids: list[int]
    key: Hashable


class _ResultGuard(NamedTuple):
    """A computation still gives an equal result."""

    compute: Callable[[], object]
    key: Hashable


def _is_held_weakly(value: object) -> bool:
    return is_compared_by_identity(value) and type(value).__weakrefoffset__ != 0


class Guards:
    """The guards of one trace.

    They keep alive no function, or other object that is compared by identity. Once one is freed, they never hold again.
    """

    def __init__(self) -> None:
        self.log = Log()
        self.snapshots: set[Snapshot] = set()
        #: Gets an item when an object that they depend on is freed. A flag would need a callback that holds `self`.
        self.lost: list[object] = []
        self._identities: list[_IdentityGuard] = []
        self._values: list[_ValueGuard] = []
        self._parts: list[_PartsGuard] = []
        self._results: list[_ResultGuard] = []
        #: Each name that has a guard, with the `id` of its owner.
        self._guarded_names: set[tuple[int, str]] = set()
        #: The latest guard of each computation, by the `id`s of its function and its operands.
        self._computations: dict[tuple[int, ...], _ResultGuard] = {}
        self._references: dict[int, Reference] = {}
        #: The `id` of each frozen dataclass that is checked by identity alone.
        self._frozen: set[int] = set()

    def take_log(self) -> Log:
        """Guards that are kept must let go of their log, which holds the user's objects."""
        log, self.log = self.log, Log()
        return log

    def _refer(self, value: object) -> Reference:
        reference = weakref.ref(value, self.lost.append) if _is_held_weakly(value) else lambda: value
        return self._references.setdefault(id(value), reference)

    def record(self, value: object) -> Hashable:
        """The fingerprint of something that the trace depends on."""
        survey = Survey()
        key = fingerprint(value, survey)
        for part in survey.by_identity:
            self._refer(part)
        if survey.size < _SNAPSHOT_BYTES:
            return key
        snapshot = _snapshots.setdefault(key, Snapshot(key, survey.size))
        self.snapshots.add(snapshot)
        return snapshot.key

    def read_name(self, namespace: Namespace, name: str, owner: type | None = None) -> object:
        """A global or a member of a class, or `MISSING`. A class gives a new `namespace` each time, so pass `owner`."""
        value = namespace.get(name, MISSING)
        place = id(namespace if owner is None else owner), name
        if place in self._guarded_names:
            return value
        self._guarded_names.add(place)
        if can_change(value):
            self._results.append(_ResultGuard(partial(namespace.get, name, MISSING), self.record(value)))
        elif _is_held_weakly(value):
            self._identities.append(_IdentityGuard(namespace, name, self._refer(value)))
        else:
            self._values.append(_ValueGuard(namespace, name, value, self.record(value)))
            if is_frozen_dataclass(value):
                self._frozen.add(id(value))
        return value

    def read_field(self, owner: object, name: str) -> object:
        """An attribute that a frozen dataclass holds. `object.__setattr__` can still change that of a global one."""
        if id(owner) not in self._frozen:
            return own_attributes(owner)[name]
        self.log.add_lookup(Place.FIELD, owner, name)
        if name in getattr(owner, "__dict__", ()):
            return self.read_name(vars(owner), name)
        return self._guard_result(getattr, owner, name)

    def read_code(self, function: FunctionType) -> None:
        self._guard_result(getattr, function, "__code__")

    def observe(self, compute: Callable[..., object], *operands: object) -> object:
        """Run `compute(*operands)` now, and again before each launch to see that its result stands."""
        self.log.add_computation(compute, operands)
        return self._guard_result(compute, *operands)

    def _guard_result(self, compute: Callable[..., object], *operands: object) -> object:
        value = compute(*operands)
        key = self.record(value)
        ids = id(compute), *map(id, operands)
        if ids in self._computations and self._computations[ids].key == key:
            # Each trip of an unrolled loop reads the same again.
            return value
        references = [self._refer(operand) for operand in operands]
        weak = [position for position, reference in enumerate(references) if isinstance(reference, weakref.ref)]
        # The first two cases are the last one made quicker.
        if not weak:
            again = partial(compute, *operands)
        elif weak == [0]:
            again = partial(_call_on_first, compute, references[0], *operands[1:])
        else:
            again = partial(_call_on_all, compute, references)
        self._computations[ids] = _ResultGuard(again, key)
        self._results.append(self._computations[ids])
        return value

    def read_parts(self, look_up: Callable[[Any, str], tuple[object, ...]], owner: object, name: str) -> object:
        """Like `observe`, but quicker to check, for a tuple whose items are stored and not computed."""
        parts = look_up(owner, name)
        if can_be_forced_to_change(parts):
            return self._guard_result(look_up, owner, name)
        for part in parts:
            # While it has this reference, no other object can take the part's `id` unnoticed.
            self._refer(part)
        self._parts.append(_PartsGuard(look_up, self._refer(owner), name, [*map(id, parts)], self.record(parts)))
        return parts

    def watch(self, value: object) -> None:
        """The trace may read inside this object, which it did not reach by a name."""
        if can_change(value):
            self._results.append(_ResultGuard(lambda: value, self.record(value)))

    def expire(self) -> None:
        """The trace depends on something that cannot be checked, so it serves only the call that made it."""
        self.lost.append(None)

    def hold(self) -> bool:
        """Whether tracing again would read the same."""
        for namespace, name, reference in self._identities:
            if namespace.get(name) is not reference():
                return False
        for namespace, name, value, key in self._values:
            present = namespace.get(name, MISSING)
            if present is not value and fingerprint(present) != key:
                return False
        try:
            for look_up, owner, name, ids, key in self._parts:
                parts = look_up(owner(), name)
                if [*map(id, parts)] != ids and fingerprint(parts) != key:
                    return False
            for compute, key in self._results:
                if self.lost or fingerprint(compute()) != key:
                    return False
        except Exception:
            # Tracing again runs the same code, and reports the failure with its location.
            return False
        # This comes last, since a new object may have taken the address of one that has just been freed.
        return not self.lost


def _call_on_first(compute: Callable[..., object], reference: Reference, *others: object) -> object:
    return compute(reference(), *others)


def _call_on_all(compute: Callable[..., object], references: list[Reference]) -> object:
    return compute(*[reference() for reference in references])
