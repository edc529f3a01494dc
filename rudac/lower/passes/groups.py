"""Disjoint sets of values."""

from rudac.ir.core import Value


class Groups:
    def __init__(self) -> None:
        self._parents: dict[Value, Value] = {}

    def __getitem__(self, value: Value) -> Value:
        """The value that stands for this one's group."""
        while (parent := self._parents.get(value)) is not None:
            self._parents[value] = self._parents.get(parent, parent)
            value = parent
        return value

    def join(self, first: Value, second: Value) -> None:
        """The group goes on under the name of `first`'s."""
        if self[first] is not self[second]:
            self._parents[self[second]] = self[first]
