"""Faults that random kernels have found, each made small."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, f32
from rudac.targets.cpus import CPUS


@rd.launch
def alike_arms(x: Array[int], out: Mut[Array[int]], n: int):
    me = rd.UNIT_POS
    a, b = x[me], x[me + 1]
    out[me] = a * n if a % 2 else b * me


def test_arms_that_differ_only_in_operands_stay_apart(unit_device):
    x, out = np.arange(3, 12), np.zeros(8, int)
    alike_arms(x, out, 100, cubes=1, units=8, device=unit_device)
    assert out.tolist() == [300, 5 * 1, 500, 7 * 3, 700, 9 * 5, 900, 11 * 7]


@rd.launch
def beyond_every_number(x: Array[f32], out: Mut[Array[f32]]):
    out[0], out[1], out[2] = abs(x[0] - np.inf), rd.isfinite(x[1] - np.inf), abs(x[2] * np.inf) < 1


def test_abs_of_arithmetic_on_an_infinite_constant(unit_device):
    out = np.zeros(3, np.float32)
    beyond_every_number(np.float32([-1, -2, -3]), out, cubes=1, units=1, device=unit_device)
    assert out.tolist() == [np.inf, 0, 0]


@rd.launch
def undefined(x: Array, out: Mut[Array], flag: bool):
    out[0], out[1], out[2] = x[0] * flag, x[0] * 0, x[0] - x[0]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_an_infinity_does_not_cancel(unit_device, dtype):
    undefined(np.array([np.inf], dtype), out := np.zeros(3, dtype), False, cubes=1, units=1, device=unit_device)
    assert np.isnan(out).all()


@rd.launch
def wrapping(x: Mut[Array]):
    x[0] = x[0] * 7 % 7


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.int32, np.uint64])
def test_a_multiple_that_wraps_has_a_remainder(unit_device, dtype):
    x = np.array([np.iinfo(dtype).max // 2 - 4], dtype)
    wanted = x * 7 % 7
    wrapping(x, cubes=1, units=1, device=unit_device)
    assert x == wanted != 0


@rd.launch
def square(x: Tensor[f32], out: Mut[Tensor[f32]]):
    tile = x.load((0, 0), (32, 32))
    out.store((0, 0), tile @ tile)


def test_a_product_of_sixteen_lanes_on_each_target(target, tmp_path):
    name, x, out = target.removeprefix("cpu:"), np.ones((32, 32), np.float32), np.zeros((32, 32), np.float32)
    with mock.patch.dict(CPUS, {name: replace(CPUS[name], lanes=16)}):
        artifact = rd.compile(square, x, out, target=target)
    artifact.save(tmp_path / "square.vmfb")
    rd.load(tmp_path / "square.vmfb")(x, out, cubes=1)
    assert (out == 32).all()


@rd.launch
def put(out: Mut[Array[int]], a: int, b: int):
    out[0], out[1] = a, b


@rd.program
def used_once_after_a_branch(out: Mut[Array[int]], n: int):
    kept = chosen = n * n
    if n > 3:
        chosen = n % 7
    other = 2
    for _ in range(2):
        kept, other = other, kept
    put(out, chosen, kept, cubes=1)


def test_a_value_outlives_the_branch_that_replaces_its_copy():
    for n, wanted in (3, [9, 9]), (12, [5, 144]):
        used_once_after_a_branch(out := np.zeros(2, int), n, device="cpu")
        assert out.tolist() == wanted
