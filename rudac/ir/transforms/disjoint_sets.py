"""Disjoint sets, also known as union-find."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class DisjointSets(Generic[T]):
    """Each member starts in a set of its own."""

    def __init__(self) -> None:
        self._parents: dict[T, T] = {}

    def find(self, member: T) -> T:
        """The member that represents this one's set."""
        while member in self._parents:
            parent = self._parents[member]
            # Skipping a link shortens the path for later searches.
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def union(self, first: T, second: T) -> None:
        """Merge two members' sets. The representative of the first's represents them both."""
        first, second = self.find(first), self.find(second)
        if first != second:
            self._parents[second] = first
