"""Records in the disk cache.

A call's key leads to a few plans, since other values may make a trace read other things. The digest of a plan's reads
is then the key of an entry, which names the code.
"""

import contextlib
from collections.abc import Mapping
from typing import NamedTuple

from rudac.dsl.declare.definitions import Decorated
from rudac.dsl.entry import Pin, Traced
from rudac.dsl.state.guards import Guards
from rudac.ir.signature import JsonObject
from rudac.jit import toolchain
from rudac.jit.records import planning, reads
from rudac.jit.records.anatomy import Unprovable
from rudac.jit.records.digests import Digest
from rudac.jit.records.reads import Kind, Read
from rudac.runtime.artifacts import cache
from rudac.targets.machine import Machine

#: The most plans that are kept for one call. A miss tries them all.
MAX_PLANS = 8


class Call(NamedTuple):
    """All that a trace starts from."""

    function: Decorated
    arguments: Mapping[str, object]
    units: object
    machine: Machine

    def digest(self) -> Digest:
        digest = Digest()
        digest.add((toolchain.whole(self.machine), self.function, tuple(self.arguments.items()), self.units))
        return digest


class _Plan(NamedTuple):
    reads: list[Read]
    pins: list[Pin]

    @classmethod
    def from_json(cls, saved: JsonObject) -> "_Plan":
        listed = [Read(Kind(kind), owner, name) for kind, owner, name in saved["reads"]]
        return cls(listed, [Pin(*pin) for pin in saved["pins"]])


class Proof(NamedTuple):
    """The plan that covers a trace, and the key that it leads to."""

    plan: _Plan
    key: str


class Recalled(NamedTuple):
    """What tracing would have given."""

    guards: Guards
    pins: dict[Pin, float]
    entry: cache.Entry


def _pinned_values(pins: list[Pin], digest: Digest) -> dict[Pin, float]:
    values = {}
    for pin in pins:
        example = digest.inputs[pin.position].example
        assert example is not None
        values[pin] = example[pin.axis or 0] if isinstance(example, tuple) else example
    return values


def _entry_key(digest: Digest, pins: dict[Pin, float]) -> str:
    digest.add(tuple((*pin, value) for pin, value in pins.items()))
    return cache.key_of("entry", digest.hex())


def _repeat(plan: _Plan, digest: Digest, guards: Guards | None) -> tuple[str, dict[Pin, float]]:
    """The key of the entry that the plan leads to now, and the values of its pins."""
    for read in plan.reads:
        reads.perform(read, digest, guards)
    pins = _pinned_values(plan.pins, digest)
    return _entry_key(digest, pins), pins


def _as_a_miss() -> contextlib.suppress:
    """Reads meet any of the user's objects, and a plan may not fit them. Whatever goes wrong, tracing can go on."""
    return contextlib.suppress(Exception)


class Records:
    """Those of one call."""

    def __init__(self, call: Call) -> None:
        self._call = call
        #: None if an argument has no digest.
        self._key: str | None = None
        with _as_a_miss():
            self._key = cache.key_of("plans", call.digest().hex())

    def _plans(self) -> list[_Plan]:
        with _as_a_miss():
            assert self._key
            return [_Plan.from_json(saved) for saved in cache.read_record(self._key)["plans"]]
        return []

    def recall(self) -> Recalled | None:
        for plan in self._plans():
            with _as_a_miss():
                guards = Guards()
                key, pins = _repeat(plan, self._call.digest(), guards)
                guards.take_log()
                return Recalled(guards, pins, cache.Entry.from_json(cache.read_record(key)))
        return None

    def prove(self, traced: Traced) -> Proof | None:
        """Call this straight after the trace, while Python's state is still what it read."""
        with _as_a_miss():
            return self._prove(traced)
        return None

    def _prove(self, traced: Traced) -> Proof:
        if toolchain.is_edited():
            raise Unprovable("rudac's source may not be what Python loaded")
        digest = self._call.digest()
        if cache.key_of("plans", digest.hex()) != self._key:
            raise Unprovable("the trace has changed an argument")
        plan = _Plan(planning.plan(digest, traced.log), list(traced.pins))
        if [given.parameter for given in digest.inputs] != list(traced.signature.parameters):
            raise Unprovable("the pins would be looked for in other places")
        key = _entry_key(digest, traced.pins)
        # The digest is of the state after the trace, and plain Python may have changed that. The guards run it again.
        if not traced.guards.hold() or _repeat(plan, self._call.digest(), guards=None)[0] != key:
            raise Unprovable("what the trace read has changed")
        return Proof(plan, key)

    def save(self, proof: Proof, entry: cache.Entry) -> None:
        """If two processes add a plan at once, one is lost, and that only costs a trace."""
        assert self._key
        known = self._plans()
        plans = [proof.plan, *(plan for plan in known if plan != proof.plan)][:MAX_PLANS]
        records = {proof.key: entry.to_json()}
        if plans != known:
            records[self._key] = {"plans": [plan._asdict() for plan in plans]}
        cache.write_records(records)
