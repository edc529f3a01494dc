"""Writing unit-level IR: scopes, indices whose ranges are known, and sharing a tile's elements out among the units."""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, NamedTuple

from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Value, constant
from rudac.ir.dtypes import BOOL, I64, U32, DType
from rudac.lower import budget
from rudac.lower.gpu.distribute.layouts import Axis, Cube, Layout

TRUE = constant(True, BOOL)


@dataclass(frozen=True)
class Index:
    """`base + offset`, where the base is a multiple of `multiple` from `low` to `high`.

    With an `axis`, the base is a unit's first element along it, and so the offset names one of the unit's slots.
    """

    writer: "Writer" = field(compare=False)
    offset: int = 0
    base: Value | None = None
    low: int = 0
    high: int = 0
    multiple: int = 0
    axis: Axis | None = None

    @property
    def value(self) -> Value:
        return self.writer.apply("add", self.base or constant(0), self.offset)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int) or other.base is None:
            return replace(self, offset=self.offset + (other if isinstance(other, int) else other.offset))
        base = self.writer.apply("add", self.base or constant(0), other.base)
        spans = self.low + other.low, self.high + other.high, math.gcd(self.multiple, other.multiple)
        return Index(self.writer, self.offset + other.offset, base, *spans)

    def __mul__(self, factor: int) -> "Index":
        base = self.writer.apply("mul", self.base, factor) if self.base and factor else None
        low, high = sorted((self.low * factor, self.high * factor))
        return Index(self.writer, self.offset * factor, base, low, high, self.multiple * abs(factor))

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        """The index must not be negative."""
        writer, (whole, rest) = self.writer, divmod(self.offset, divisor)
        if self.base is None or (self.low >= 0 and self.high + rest < divisor):
            return Index(writer, whole), replace(self, offset=rest)
        if self.low < 0:
            return divmod(writer.index(self.value, self.high + self.offset), divisor)
        is_exact = self.multiple % divisor == 0
        part = self.base if is_exact else replace(self, offset=rest).value
        if divisor & divisor - 1:
            narrow = writer.apply("cast", part, dtype=U32)
            parts = [writer.apply("cast", writer.apply(op, narrow, divisor), dtype=I64) for op in ("floordiv", "mod")]
        else:
            parts = [writer.apply("shr", part, divisor.bit_length() - 1), writer.apply("and", part, divisor - 1)]
        quotient = writer.index(parts[0], (self.high + rest) // divisor, self.multiple // divisor if is_exact else 1)
        common = math.gcd(self.multiple, rest, divisor)
        return quotient + whole, Index(writer, rest) if is_exact else writer.index(parts[1], divisor - common, common)

    def below(self, size: int) -> Value:
        if self.high + self.offset < size or self.low + self.offset >= size:
            return constant(self.high + self.offset < size, BOOL)
        return self.writer.apply("lt", self.base, size - self.offset)

    def clamped(self, size: int) -> "Index":
        """The nearest index that is in range."""
        if self.low + self.offset >= 0 and self.high + self.offset < size:
            return self
        return self.writer.clamp(self.value, size)


Indices = tuple[Index, ...]


class Place(NamedTuple):
    """An element that a unit deals with, if the guard holds."""

    indices: Indices
    guard: Value


class Scope(NamedTuple):
    """`known` holds what has been computed here or further out. `is_once` marks a branch that the whole cube takes."""

    builder: Builder
    known: ChainMap[Any, Any]
    is_once: bool


class Writer:
    def __init__(self, cube: Cube) -> None:
        self._applied, self._limit = 0, budget.scaled(budget.FUNCTION_SIZE)
        self.cube, self.scopes = cube, [Scope(Builder(Block()), ChainMap(), True)]
        self.unit = self.index(self.builder.value("unit_pos", [], INDEX), cube.units - 1)

    @property
    def builder(self) -> Builder:
        return self.scopes[-1].builder

    @property
    def known(self) -> ChainMap[Any, Any]:
        return self.scopes[-1].known

    def apply(self, name: str, *args: Any, dtype: DType | None = None) -> Value:
        """Python numbers take the type of the last value."""
        self._applied += 1
        if self._applied > budget.APPLIED_FOR_EACH_KEPT * self._limit:
            raise budget.TooLarge(self._limit)
        like = next(arg.dtype for arg in reversed(args) if isinstance(arg, Value))
        return self.builder.apply(name, *(x if isinstance(x, Value) else constant(x, like) for x in args), dtype=dtype)

    def all(self, *flags: Value) -> Value:
        return reduce(partial(self.apply, "and"), flags, TRUE)

    # Indices

    def index(self, value: Value | int, high: int = 0, multiple: int = 1) -> Index:
        number = value if isinstance(value, int) else value.const
        return Index(self, 0, value, 0, high, multiple) if number is None else Index(self, number)  # type: ignore[arg-type]

    def pinned_unit(self) -> Index:
        """The unit's position, such that nothing computed from it is moved to an earlier place."""
        return self.index(self.builder.value("unit_pos", [], INDEX, pinned=True), self.cube.units - 1)

    def clamp(self, value: Value, size: int) -> Index:
        return (
            self.index(self.apply("min", self.apply("max", value, 0), size - 1), size - 1) if size > 1 else Index(self)
        )

    def field(self, bits: Sequence[int]) -> Index:
        """The number that these bits of the unit's position make."""
        total = Index(self)
        for shift, group in itertools.groupby(enumerate(bits), lambda pair: pair[1] - pair[0]):
            places = [place for place, _ in group]
            part = self.apply("and", self.apply("shr", self.unit.value, shift + places[0]), (1 << len(places)) - 1)
            total += self.index(part, (1 << len(places)) - 1) * (1 << places[0])
        return total

    def first(self, axis: Axis) -> Index:
        return replace(self.field(axis.bits) * axis.run, axis=axis)

    def slots(self, layout: Layout, shape: Sequence[int], paired: int | None = None) -> list[Indices]:
        """The elements that a unit holds; along the axis `paired`, every other one."""
        axes = [
            [first + slot for slot in axis.slots(size, 1 + (at == paired))] if axis else [first]
            for at, (axis, size) in enumerate(zip(layout, shape, strict=True))
            for first in [self.first(axis) if axis else Index(self)]
        ]
        return list(itertools.product(*axes))

    def owned(
        self, layout: Layout, shape: Sequence[int], paired: int | None = None, ignored: Sequence[int] = ()
    ) -> list[Place]:
        """Each element goes to one of the units that hold it, or to one for each setting of the `ignored` bits."""
        used = {*ignored, *(bit for axis in layout if axis for bit in axis.bits)}
        spare = sum(1 << bit for bit in self.cube.bits if bit not in used)
        is_owner = self.apply("eq", self.apply("and", self.unit.value, spare), 0)
        return [
            Place(indices, self.all(is_owner, *map(Index.below, indices, shape)))
            for indices in self.slots(layout, shape, paired)
        ]

    @contextmanager
    def sweep(self, shape: Sequence[int], inner: int, run: int = 1, batch: int = 8) -> Iterator[list[Place]]:
        """Neighbouring units take neighbouring runs along `inner`, up to `batch` each in a trip of a loop."""
        units, count = self.cube.units, math.prod(shape) // run
        trips = -(-count // (units * batch))
        step = units * -(-count // (units * trips))

        def place(number: Index) -> Place:
            indices, guard = [Index(self)] * len(shape), number.below(count)
            *fast, slowest = sorted(range(len(shape)), key=lambda at: (at != inner, -at))
            for at in fast:
                number, indices[at] = divmod(number, shape[at] // (run if at == inner else 1))
            indices[slowest] = number
            indices[inner] *= run
            return Place(tuple(indices), guard)

        unit = self.pinned_unit()
        if trips == 1:
            yield [place(unit + at) for at in range(0, step, units)]
            return
        with self.loop(unit.value, count, step) as number:
            first = self.index(number, min((trips - 1) * step + units, count) - 1)
            yield [place(first + at) for at in range(0, step, units)]

    # Regions. Each op joins its block after its regions are written, so code can still be put in front of it.

    @contextmanager
    def region(self, block: Block, is_once: bool = False) -> Iterator[None]:
        self.scopes.append(Scope(self.builder.nested(block), self.known.new_child(), is_once))
        yield
        self.scopes.pop()

    @contextmanager
    def hoisted(self, depth: int) -> Iterator[None]:
        """Write in front of the loops, and the branches of only some units, that were opened beyond that depth."""
        scopes = self.scopes
        self.scopes = [*scopes[:depth], *itertools.takewhile(lambda scope: scope.is_once, scopes[depth:])]
        yield
        self.scopes = scopes

    @contextmanager
    def loop(self, start: Value, stop: int, step: int, state: list[Value] | None = None) -> Iterator[Value]:
        """The items of `state` are replaced on the way in and out."""
        state = [] if state is None else state
        first, body = list(state), Block([Value(INDEX), *(Value(value.type) for value in state)])
        state[:] = body.params[1:]
        with self.region(body):
            yield body.params[0]
            self.builder.emit("yield", [TRUE, *state])
        bounds = start, constant(stop), constant(step)
        types = [value.type for value in first]
        state[:] = self.builder.emit("for", [*bounds, *first], types, [body], rolled=True).results

    def branch(self, condition: Value, then: Callable[[], Any], otherwise: Callable[[], Any] = lambda: None) -> None:
        if condition.const is not None:
            (then if condition.const else otherwise)()
            return
        for arm, block in zip((then, otherwise), blocks := [Block(), Block()], strict=True):
            with self.region(block):
                arm()
                self.builder.emit("yield", [])
        self.builder.emit("if", [condition], [], blocks)

    def guarded(self, steps: Sequence[tuple[Value, Callable[[], Any]]]) -> None:
        """Take each step where its guard holds. Steps under one guard share a branch."""
        groups: dict[Any, list[Callable[[], Any]]] = {}
        guards = {guard.key: guard for guard, _ in steps}
        for guard, step in steps:
            groups.setdefault(guard.key, []).append(step)
        for key, group in groups.items():
            self.branch(guards[key], lambda group=group: [step() for step in group])  # type: ignore[misc]
