"""Disjoint sets."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Groups(Generic[T]):
    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def __getitem__(self, member: T) -> T:
        """The member that stands for this one's group."""
        while (parent := self._parents.get(member)) is not None:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def join(self, first: T, second: T) -> None:
        """The group goes on under the name of `first`'s."""
        if self[first] != self[second]:
            self._parents[self[second]] = self[first]
