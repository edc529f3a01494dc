"""Structs are Python objects: passed by reference, changed by their methods, and free at run time."""

from dataclasses import field
from typing import Generic, Protocol, TypeVar

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, Tile, f16, f32, f64

F = TypeVar("F", bound=rd.Float)
ROWS = [[3, -1, 4, 1, -5, 9], [-2, -6, 5, 3, 5, 8], [0, 7, 7, 0, 2, 1], [9, 8, 7, -6, 5, 4]]


@rd.struct
class Tally:
    total: int = 0
    count: int = 0

    def add(self, value: int) -> bool:
        if value < 0:
            return False
        self.total += value
        self.count += 1
        return True

    @property
    def doubled(self):
        return 2 * self.total

    @doubled.setter
    def doubled(self, value):
        self.total = value // 2

    @classmethod
    def starting_at(cls, value):
        if value < 0:
            return cls()
        return cls(value, count=1)


@rd.struct
class Split:
    limit: Comptime[int]
    low: Tally = field(default_factory=Tally)
    high: Tally = field(default_factory=Tally)

    def __post_init__(self):
        self.high.total = self.limit

    def __call__(self, value):
        return self.low.add(value) if value < self.limit else self.high.add(value)


class Scalable:
    def scaled(self, factor=1):
        return self.x * factor


@rd.struct
class Point(Scalable):
    x: int
    y: int

    def __add__(self, other):
        return Point(self.x + other.x, self.y + other.y)

    def __isub__(self, other):
        self.x -= other.x
        return self

    def __rmul__(self, factor):
        return Point(factor * self.x, factor * self.y)

    def __eq__(self, other):
        return self.x == other.x

    def __getitem__(self, axis):
        return self.y if axis else self.x


@rd.func
def methods_in_loops(x):
    tally = Tally()
    alias, skipped = tally, 0
    for i in range(len(x)):
        if not alias.add(x[i]):
            skipped += 1
            continue
        if tally.total > 15:
            break
    tally.doubled += 6
    return tally.total, alias.count, skipped


@rd.func
def nested_structs(x):
    split = Split(5)
    low, i = split.low, 0
    while i < len(x) and (split(x[i]) or i < 2):
        i += 1
    return low.total, split.high.total, i


@rd.func
def made_in_a_branch(x):
    first = Tally.starting_at(x[0])
    second = Tally(1) if x[1] > 0 else Tally(x[1])
    first.add(x[2])
    second.add(x[3])
    return first.total, first.count, second.total


@rd.func
def replaced_in_a_loop(x):
    start = position = Point(0, 0)
    for i in range(len(x)):
        if x[i] > 0:
            position = position + i * Point(x[i], 1)
    return position.x, position[x[0] > 0], start.x


@rd.func
def special_methods(x):
    point = alias = Point(x[0], x[1])
    point -= Point(x[2], 0)
    return alias.x, point != Point(-7, 0), point.scaled(3)


@pytest.mark.parametrize(
    "function",
    [methods_in_loops, nested_structs, made_in_a_branch, replaced_in_a_loop, special_methods],
    ids=lambda function: function.__name__,
)
def test_agrees_with_cpython(function, device):
    @rd.launch
    def kernel(rows: Tensor[int], out: Mut[Tensor[int]]):
        i = rd.CUBE_POS
        out[i, 0], out[i, 1], out[i, 2] = function(rows[i])

    out = np.zeros((len(ROWS), 3), np.int64)
    kernel(np.array(ROWS), out, cubes=len(ROWS), device=device)
    assert out.tolist() == [list(function(row)) for row in ROWS]


@rd.struct
class Sum(Generic[F]):
    total: F

    def add(self, value: F):
        self.total += value


def test_each_instance_binds_its_own_type(device):
    @rd.func
    def unrelated(sum_: Sum, value: F):
        return value

    @rd.launch
    def kernel(x: Array[f64], out: Mut[Array[f64]]):
        narrow, wide = Sum[f16](0), Sum(x[0] * 0)
        for i in range(len(x)):
            narrow.add(x[i])
            wide.add(x[i])
        out[0], out[1], out[2] = narrow.total, wide.total, unrelated(narrow, wide.total)

    out = np.zeros(3)
    kernel(np.array([2048.0, 1.0]), out, cubes=1, device=device)
    assert out.tolist() == [2048, 2049, 2049]


def test_a_tile_field_keeps_what_a_method_wrote_meanwhile(device):
    @rd.struct
    class Histogram:
        bins: Tile[int]

        def count(self, at):
            self.bins[at] += 1
            return at

    @rd.launch
    def kernel(x: Array[int], out: Mut[Array[int]]):
        histogram = Histogram(rd.zeros(4, int))
        for i in range(len(x)):
            histogram.bins[3] += histogram.count(x[i])
        out.store(0, histogram.bins)

    out = np.zeros(4, np.int64)
    kernel(np.array([2, 0, 2, 1]), out, cubes=1, device=device)
    assert out.tolist() == [1, 1, 2, 5]


class Activation(Protocol):
    def apply(self, x: f32) -> f32: ...


@rd.struct
class Leaky:
    slope: f32

    def apply(self, x: f32) -> f32:
        return x if x > 0 else self.slope * x


@rd.struct
class Power:
    exponent: Comptime[int]

    def apply(self, x: f32) -> f32:
        return x**self.exponent


@rd.struct
class Buffers:
    source: Array[f32]
    target: Mut[Array[f32]]
    bias: Array[f32] | None = None


@rd.launch
def activate(buffers: Buffers, activation: Activation):
    i = rd.CUBE_POS
    buffers.target[i] = activation.apply(buffers.source[i]) + (0 if buffers.bias is None else buffers.bias[i])


def test_structs_and_protocols_passed_from_python(device):
    x, out = np.array([-2, 3], np.float32), np.zeros(2, np.float32)
    for buffers, activation, expected in [
        (Buffers(x, out), Leaky(0.5), [-1, 3]),
        (Buffers(x, out), Leaky(0.25), [-0.5, 3]),
        (Buffers(x, out, bias=x), Power(2), [2, 12]),
    ]:
        activate(buffers, activation, cubes=2, device=device)
        assert out.tolist() == expected


def test_a_struct_of_the_wrong_kind_is_refused():
    x, out = np.ones(2, np.float32), np.zeros(2, np.float32)
    with pytest.raises(rd.ArgumentError, match="with a method 'apply'"):
        activate(Buffers(x, out), Tally(), cubes=2, device="interpret")
    with pytest.raises(rd.ArgumentError, match="holds f64, but must hold f32"):
        activate(Buffers(np.ones(2), out), Power(2), cubes=2, device="interpret")


def test_each_cube_changes_its_own_copy(device):
    @rd.launch
    def kernel(tally: Tally, out: Mut[Array[int]]):
        tally.add(rd.CUBE_POS)
        out[rd.CUBE_POS] = tally.total

    tally, out = Tally(10), np.zeros(3, np.int64)
    kernel(tally, out, cubes=3, device=device)
    assert (out.tolist(), tally.total) == ([10, 11, 12], 10)


def test_a_change_that_cannot_reach_the_caller_is_refused():
    @rd.launch
    def kernel(tally: Mut[Tally]):
        tally.add(1)

    with pytest.raises(rd.CompileError, match="cannot reach the caller"):
        kernel(Tally(), cubes=1, device="interpret")
