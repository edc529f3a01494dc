"""The compiled variants of one kernel or program: finding the one for a call, and keeping their number bounded."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from threading import Lock, RLock
from typing import Any
from weakref import WeakValueDictionary

from rudac.dsl.fingerprints import fingerprint
from rudac.dsl.guards import Guards, Snapshot
from rudac.runtime import sections
from rudac.runtime.launcher import Launcher
from rudac.runtime.scalars import scalar

MAX_VARIANTS = 256
#: The copies of large globals that the variants hold may take this many bytes, or twice what the newest needs.
MAX_SNAPSHOT_BYTES = 4 << 20


@dataclass(slots=True, eq=False)
class Variant:
    guards: Guards
    pins: list[tuple[int, int | None, Hashable]]
    launcher: Launcher
    #: How many variants had been made when this one was last used.
    used: int = 0

    def has_pins_of(self, operands: list[Any]) -> bool:
        for at, axis, pinned in self.pins:
            parameter = self.launcher.signature.parameters[at]
            if axis is None:
                value = fingerprint(scalar(operands[at], parameter.dtype, parameter.name))
            else:
                value = operands[at][0].count if parameter.flat else operands[at][0].shape[axis]
            if value != pinned:
                return False
        return True


class Variants:
    """They are filed by a key of the call's types and comptime values. Finding one takes no lock."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, tuple[Variant, ...]] = {}
        self._made = 0
        self._lock = Lock()
        self._turns: WeakValueDictionary[Hashable, RLock] = WeakValueDictionary()

    def __len__(self) -> int:
        return sum(map(len, self._by_key.values()))

    def find(self, key: Hashable, operands: list[Any]) -> Variant | None:
        for variant in self._by_key.get(key, ()):
            if (not variant.pins or variant.has_pins_of(operands)) and variant.guards.hold():
                variant.used = self._made
                return variant
        return None

    def make(self, key: Hashable, operands: list[Any], specialise: Callable[[], Variant]) -> Variant:
        with sections.compiling.entered():
            with self._lock:
                turn = self._turns.setdefault(key, RLock())
            with turn:
                # Another thread may have compiled it while this one waited for its turn.
                if (variant := self.find(key, operands)) is None:
                    self._add(key, variant := specialise())
                return variant

    def _add(self, key: Hashable, newest: Variant) -> None:
        with self._lock:
            self._made = newest.used = self._made + 1
            by_key = self._by_key | {key: (newest, *self._by_key.get(key, ()))}
            kept = _worth_keeping(newest, [variant for variants in by_key.values() for variant in variants])
            remaining = {key: tuple(filter(kept.__contains__, variants)) for key, variants in by_key.items()}
            # The old table is freed outside the lock, since that may run the user's finalisers.
            _old, self._by_key = self._by_key, {key: variants for key, variants in remaining.items() if variants}


def _worth_keeping(newest: Variant, variants: list[Variant]) -> set[Variant]:
    """Those that could still fit a call. Within the bounds, the ones that were used last go first."""
    kept, snapshots = set[Variant](), set[Snapshot]()
    room = max(MAX_SNAPSHOT_BYTES, 2 * sum(snapshot.size for snapshot in newest.guards.snapshots))
    for variant in sorted(variants, key=lambda variant: (variant is newest, variant.used), reverse=True):
        size = sum(snapshot.size for snapshot in variant.guards.snapshots - snapshots)
        if not variant.guards.lost and size <= room and len(kept) < MAX_VARIANTS:
            kept.add(variant)
            snapshots |= variant.guards.snapshots
            room -= size
    return kept
