"""The log of what a trace has read from Python. With it, the disk cache recognises a call without tracing."""

import enum
from collections.abc import Callable, Hashable
from typing import NamedTuple


class Place(enum.StrEnum):
    """Where a value is looked up. Each comment names the owner."""

    #: A module's dict.
    GLOBAL = enum.auto()
    #: A class, without its bases.
    MEMBER = enum.auto()
    #: A frozen dataclass.
    FIELD = enum.auto()
    #: A `Definition`, whose source, options and parameters are read.
    DEFINITION = enum.auto()


class Lookup(NamedTuple):
    place: Place
    owner: object
    name: str


class Computation(NamedTuple):
    """Python that ran while tracing, and may have read anything."""

    compute: Callable[..., object]
    operands: tuple[object, ...]


class Log:
    """It has each event once, in order. Unlike the guards, it keeps the user's objects alive."""

    def __init__(self) -> None:
        self._events: dict[Hashable, Lookup | Computation] = {}
        #: False once the trace has done what a later process would have to do for itself, such as giving a warning.
        self.is_repeatable = True

    @property
    def events(self) -> list[Lookup | Computation]:
        return list(self._events.values())

    def add_lookup(self, place: Place, owner: object, name: str = "") -> None:
        key = place, id(owner), name
        if key not in self._events:
            self._events[key] = Lookup(place, owner, name)

    def add_computation(self, compute: Callable[..., object], operands: tuple[object, ...]) -> None:
        self._events.setdefault((id(compute), *map(id, operands)), Computation(compute, operands))
