"""Writing scalar IR in nested scopes.

A loop or a branch joins its block only after its regions are written, so code can still be hoisted in front of it.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Value, constant
from rudac.ir.dtypes import BOOL, DType
from rudac.lower import budget

TRUE = constant(True, BOOL)

#: Writes some IR when it is called.
Action = Callable[[], object]


class GuardedAction(NamedTuple):
    guard: Value
    action: Action


@dataclass(frozen=True, eq=False)
class _Scope:
    builder: Builder
    #: Whether it is a branch that the whole cube takes together. Nothing is gained by hoisting out of one.
    is_uniform_branch: bool = False


class ScopedBuilder:
    def __init__(self) -> None:
        self.scopes = [_Scope(Builder(Block()))]
        self._ops_applied = 0
        self._size_limit = budget.scaled(budget.FUNCTION_SIZE)

    @property
    def ir(self) -> Builder:
        """The builder of the innermost scope."""
        return self.scopes[-1].builder

    @property
    def depth(self) -> int:
        return len(self.scopes)

    def apply(self, name: str, *args: Value | int, dtype: DType | None = None) -> Value:
        """An element-wise op. Python numbers take the type of the last value among the operands."""
        self._ops_applied += 1
        if self._ops_applied > budget.APPLIED_FOR_EACH_KEPT * self._size_limit:
            raise budget.TooLarge(self._size_limit)
        like = next(arg.dtype for arg in reversed(args) if isinstance(arg, Value))
        values = (arg if isinstance(arg, Value) else constant(arg, like) for arg in args)
        return self.ir.apply(name, *values, dtype=dtype)

    def all(self, *flags: Value) -> Value:
        result = TRUE
        for flag in flags:
            result = self.apply("and", result, flag)
        return result

    def in_bounds(self, position: Sequence[Value], sizes: Sequence[Value]) -> Value:
        tests = []
        for index, size in zip(position, sizes, strict=True):
            tests += [self.apply("le", 0, index), self.apply("lt", index, size)]
        return self.all(*tests)

    @contextmanager
    def region(self, block: Block, is_uniform_branch: bool = False) -> Iterator[None]:
        self.scopes.append(_Scope(self.ir.nested(block), is_uniform_branch))
        yield
        self.scopes.pop()

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Write in front of the loops, and the branches of only some units, that were opened beyond that depth."""
        scopes = self.scopes
        self.scopes = [*scopes[:depth], *itertools.takewhile(lambda scope: scope.is_uniform_branch, scopes[depth:])]
        yield
        self.scopes = scopes

    @contextmanager
    def loop(self, start: Value, stop: int, step: int, state: list[Value] | None = None) -> Iterator[Value]:
        """A `no_unroll` loop. It gives its index, and replaces the items of `state` on the way in and out."""
        state = [] if state is None else state
        inits = list(state)
        types = [init.type for init in inits]
        index = Value(INDEX)
        state[:] = [Value(type) for type in types]
        body = Block([index, *state])
        with self.region(body):
            yield index
            self.ir.emit("yield", [TRUE, *state])
        loop = self.ir.emit("for", [start, constant(stop), constant(step), *inits], types, [body], no_unroll=True)
        state[:] = loop.results

    def branch(self, condition: Value, then: Action, otherwise: Action = lambda: None) -> None:
        """A branch with no results. If the condition is a constant, there is only the arm that it picks."""
        if condition.const is None:
            self.ir.emit("if", [condition], [], [self._arm(then), self._arm(otherwise)])
        elif condition.const:
            then()
        else:
            otherwise()

    def _arm(self, action: Action) -> Block:
        block = Block()
        with self.region(block):
            action()
            self.ir.emit("yield", [])
        return block

    def guarded(self, actions: Sequence[GuardedAction]) -> None:
        """Take each action where its guard holds. Those under one guard share a branch."""
        groups: defaultdict[Hashable, list[GuardedAction]] = defaultdict(list)
        for item in actions:
            groups[item.guard.key].append(item)
        for group in groups.values():
            self._guarded_group(group)

    def _guarded_group(self, group: list[GuardedAction]) -> None:
        def take_all() -> None:
            for item in group:
                item.action()

        self.branch(group[0].guard, take_all)


Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")


class ScopedCache(Generic[Key, Item]):
    """Remembers what has been computed, for as long as the scope that computed it is open."""

    def __init__(self, builder: ScopedBuilder) -> None:
        self._builder = builder
        self._items: defaultdict[_Scope, dict[Key, Item]] = defaultdict(dict)

    def get(self, key: Key) -> Item | None:
        for scope in reversed(self._builder.scopes):
            if (item := self._items[scope].get(key)) is not None:
                return item
        return None

    def __setitem__(self, key: Key, item: Item) -> None:
        self._items[self._builder.scopes[-1]][key] = item
