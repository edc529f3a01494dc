"""What compiles a kernel again, and what does not."""

import collections
import itertools
import math
import types
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeVar

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f64

SCALE = 2


@rd.func
def scaled(x):
    return SCALE * x


def test_a_global_that_a_helper_reads(run, monkeypatch):
    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = scaled(10)

    assert [run(kernel), run(kernel)] == [(20, True), (20, False)]
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert run(kernel) == (30, True)
    monkeypatch.setitem(globals(), "SCALE", 2)
    assert run(kernel) == (20, False)


def test_a_closure_value_compares_by_bits(run):
    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = math.copysign(1, value)

    results = []
    for value in (0.0, -0.0, math.nan, float("nan"), 1, True):  # noqa: B007 - the kernel reads it
        results.append(run(kernel))
    assert results == [(1, True), (-1, True), (1, True), (1, False), (1, True), (1, True)]


def test_a_helper_reached_through_a_list(run):
    @rd.func
    def negated(x):
        return -x

    steps = [scaled]

    @rd.launch
    def kernel(out: Mut[Array[f64]], x: f64):
        for step in steps:
            x = step(x)
        out[0] = x

    assert [run(kernel, 1), run(kernel, 5)] == [(2, True), (10, False)]
    steps.append(negated)
    assert run(kernel, 5) == (-10, True)
    steps[0] = negated
    assert run(kernel, 5) == (5, True)


OPAQUE = [pytest.param(make, marks=pytest.mark.unprovable) for make in (bytearray, collections.deque)]


@pytest.mark.parametrize("make", [list, np.array, lambda items: dict(enumerate(items)), *OPAQUE])
def test_an_item_of_a_container(make, run):
    table = make([1, 2])

    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = table[1]

    assert [run(kernel), run(kernel)] == [(2, True), (2, False)]
    table[1] = 7
    assert run(kernel) == (7, True)


def test_attributes_and_plain_python_calls(run):
    settings, module, hidden = types.SimpleNamespace(digit=1), types.ModuleType("options"), [3]
    module.digit = 2

    def plain():
        return hidden[0]

    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = 100 * settings.digit + 10 * module.digit + plain()

    assert [run(kernel), run(kernel)] == [(123, True), (123, False)]
    settings.digit = 4
    assert run(kernel) == (423, True)
    module.digit = 5
    assert run(kernel) == (453, True)
    hidden[0] = 6
    assert run(kernel) == (456, True)


def test_objects_that_python_makes_afresh_do_not_recompile(run):
    weights = {"a": 1, "b": 2}

    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        for (_, weight), divisor in itertools.product(weights.items(), (2, 4)):
            out[0] += float(Fraction(weight, divisor))

    assert [run(kernel), run(kernel)] == [(2.25, True), (2.25, False)]


def test_sizes_and_scalars_are_run_time_but_types_and_ranks_are_not(run):
    @rd.launch
    def kernel(out: Mut[Array[f64]], x: Tensor | None, n: int):
        out[0] = n if x is None else x.size * n

    assert run(kernel, np.ones((2, 3)), 1) == (6, True)
    assert run(kernel, np.ones((50, 7)), 2) == (700, False)
    assert run(kernel, np.ones((4, 9))[1:, 2:5], 1) == (9, False)
    assert run(kernel, np.ones((2, 3), np.int8), 1) == (6, True)
    assert run(kernel, np.ones(4), 1) == (4, True)
    assert run(kernel, None, 5) == (5, True)


def test_static_specialises_on_just_what_it_is_given(run):
    @rd.launch
    def kernel(out: Mut[Array[f64]], x: Tensor[f64], extra: int):
        out[0] = len(x) * rd.full(rd.static(x.shape[-1] + extra), 1).sum()

    assert run(kernel, np.ones((2, 3)), 0) == (6, True)
    assert run(kernel, np.ones((5, 3)), 0) == (15, False)
    assert run(kernel, np.ones((2, 4)), 0) == (8, True)
    assert run(kernel, np.ones((2, 3)), 2) == (10, True)
    assert run(kernel, np.ones((7, 3)), 0) == (21, False)


def test_comptime_arguments_compare_by_value(run):
    @dataclass(frozen=True)
    class Options:
        sizes: tuple

    @rd.launch
    def kernel(out: Mut[Array[f64]], options: Comptime[Options]):
        out[0] = sum(options.sizes)

    calls = [run(kernel, Options(sizes)) for sizes in [(1, 2), (1, 2), (1, 2.0), (1, 3)]]
    assert calls == [(3, True), (3, False), (3, True), (4, True)]


def test_a_generic_scalar_keeps_its_numpy_type():
    T = TypeVar("T")

    @rd.launch
    def widen(x: T, out: rd.Mut[rd.Array[rd.f64]]):
        out[0] = x

    for given, wanted in ((np.float64(0.1), 0.1), (0.1, float(np.float32(0.1)))):
        widen(given, out := np.zeros(1), cubes=1, device="interpret")
        assert out[0] == wanted
