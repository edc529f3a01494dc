"""Which groups use each buffer later in a block, and so how far down an op can move."""

from collections.abc import Iterable, Iterator

from rudac.ir.accessors import carried, host_ops, view_of
from rudac.ir.core import Op, Program, Value
from rudac.ir.transforms.disjoint_sets import DisjointSets
from rudac.lower.tensor.groups import Group

Aliases = DisjointSets[Value]


def find_aliases(program: Program) -> Aliases:
    """Buffers can only be the same memory if a loop or a branch carries one into the other."""
    aliases = Aliases()
    for op in host_ops(program.body):
        for item in carried(op):
            if item.result.type.is_buffer:
                for value in item.values:
                    aliases.union(item.result, value)
    return aliases


def buffers_used(op: Op) -> Iterator[Value]:
    """Those that an op takes, or any op in it, alone or through a view. Making a view is no use."""
    for user in op.walk():
        if user.name != "view":
            for arg in user.args:
                if arg.type.memory:
                    yield view_of(arg).buffer if arg.type.is_view else arg


class LaterUses:
    """Filled in on the way up from the end of a block. An op that is no tensor op counts as a group without members."""

    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._first_user: dict[Value, Group] = {}
        self._first_write: dict[Value, int] = {}
        self._shared: set[Value] = set()

    def note(self, group: Group, reads: Iterable[Value], writes: Iterable[Value]) -> None:
        written = [self._aliases.find(buffer) for buffer in writes]
        for memory in written:
            self._first_write[memory] = min(self._first_write.get(memory, group.position), group.position)
        for memory in (*map(self._aliases.find, reads), *written):
            first = self._first_user.setdefault(memory, group)
            if first is not group:
                self._shared.add(memory)
                if group.position < first.position:
                    self._first_user[memory] = group

    def first_user(self, buffer: Value) -> Group | None:
        return self._first_user.get(self._aliases.find(buffer))

    def has_several_users(self, buffer: Value) -> bool:
        return self._aliases.find(buffer) in self._shared

    def is_written_before(self, buffer: Value, group: Group) -> bool:
        return self._first_write.get(self._aliases.find(buffer), group.position) < group.position

    def may_alias(self, first: Value, second: Value) -> bool:
        return self._aliases.find(first) is self._aliases.find(second)
