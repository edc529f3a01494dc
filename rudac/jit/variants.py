"""The compiled variants of one kernel or program: finding the one for a call, and keeping their number bounded."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from threading import Lock, RLock
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from rudac.dsl.state.fingerprints import fingerprint
from rudac.dsl.state.guards import Guards, Snapshot
from rudac.ir.signature import Parameter
from rudac.runtime import sections
from rudac.runtime.calls.direct import Run
from rudac.runtime.calls.source import Source
from rudac.runtime.launcher import Launcher
from rudac.runtime.scalars import scalar

MAX_VARIANTS = 256
#: The copies of large globals that the variants hold may take this many bytes, or twice what the newest needs.
MAX_SNAPSHOT_BYTES = 4 << 20


class Pin(NamedTuple):
    """A scalar argument, or a size of a tensor, that `rd.static` has specialised a variant on."""

    position: int
    #: None for a scalar.
    axis: int | None
    fingerprint: Hashable
    #: The argument itself, if that was a plain number. A default is the same object in every call.
    number: int | float | None = None


#: Whether a call's operands have the pinned values.
PinTest: TypeAlias = Callable[[list[object]], bool]


def pin_test(pins: list[Pin], parameters: Sequence[Parameter]) -> PinTest | None:
    if not pins:
        return None
    source = Source(fingerprint=fingerprint, scalar=scalar)
    constant = source.constant
    for position, axis, pinned, number in pins:
        parameter, given = parameters[position], f"operands[{position}]"
        if axis is None:
            value = f"fingerprint(scalar({given}, {constant(parameter.dtype)}, {constant(parameter.name)}))"
            if number is not None:
                value = f"{given} is not {constant(number)} and {value}"
        else:
            value = f"{given}.layout.count" if parameter.flat else f"{given}.layout.shape[{axis}]"
        source.add(f"if {value} != {constant(pinned)}: return False")
    source.add("return True")
    return source.function("(operands)")


@dataclass(slots=True, eq=False)
class Variant:
    """It serves the calls with its key, while its guards hold, if they have the values that it is pinned to."""

    guards: Guards
    pins: list[Pin]
    launcher: Launcher
    #: How many variants had been made when this one was last used.
    last_used: int = 0
    run: Run = field(init=False)
    has_pinned_values: PinTest | None = field(init=False)

    def __post_init__(self) -> None:
        self.run = self.launcher.bind({})
        self.has_pinned_values = pin_test(self.pins, self.launcher.signature.parameters)


class Variants:
    """They are filed by a key of the call's types and comptime values. Finding one takes no lock."""

    def __init__(self) -> None:
        #: It is replaced and never changed, so that other threads can read it at any time.
        self._by_key: dict[Hashable, tuple[Variant, ...]] = {}
        self._made = 0
        self._lock = Lock()
        #: A lock for each key that is being compiled.
        self._key_locks: WeakValueDictionary[Hashable, RLock] = WeakValueDictionary()

    def __len__(self) -> int:
        return sum(map(len, self._by_key.values()))

    def find(self, key: Hashable, operands: list[object]) -> Variant | None:
        for variant in self._by_key.get(key, ()):
            has_pinned_values = variant.has_pinned_values
            if (not has_pinned_values or has_pinned_values(operands)) and variant.guards.hold():
                variant.last_used = self._made
                return variant
        return None

    def make(self, key: Hashable, operands: list[object], specialise: Callable[[], Variant]) -> Variant:
        with sections.compiling.entered():
            with self._lock:
                key_lock = self._key_locks.setdefault(key, RLock())
            with key_lock:
                # Another thread may have compiled it while this one waited.
                variant = self.find(key, operands)
                if variant is None:
                    variant = specialise()
                    self._add(key, variant)
                return variant

    def _add(self, key: Hashable, newest: Variant) -> None:
        with self._lock:
            self._made += 1
            newest.last_used = self._made
            # This holds the old variants until the lock is released, since freeing them may run the user's finalisers.
            candidates = self._by_key | {key: (newest, *self._by_key.get(key, ()))}
            kept = _worth_keeping(newest, [variant for variants in candidates.values() for variant in variants])
            by_key = {}
            for candidate_key, variants in candidates.items():
                if remaining := tuple(variant for variant in variants if variant in kept):
                    by_key[candidate_key] = remaining
            self._by_key = by_key


def _worth_keeping(newest: Variant, variants: list[Variant]) -> set[Variant]:
    """Those that could still fit a call. Within the bounds, the ones that were used last are kept."""
    kept: set[Variant] = set()
    snapshots: set[Snapshot] = set()
    room = max(MAX_SNAPSHOT_BYTES, 2 * sum(snapshot.size for snapshot in newest.guards.snapshots))
    for variant in sorted(variants, key=lambda variant: (variant is newest, variant.last_used), reverse=True):
        size = sum(snapshot.size for snapshot in variant.guards.snapshots - snapshots)
        if not variant.guards.lost and size <= room and len(kept) < MAX_VARIANTS:
            kept.add(variant)
            snapshots |= variant.guards.snapshots
            room -= size
    return kept
