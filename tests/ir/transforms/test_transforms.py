"""`rd.elementwise`, `rd.differentiate`, and gathering by several indices."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor, f64

X = np.linspace(0.113, 2.9, 24)


@rd.launch
def slopes(function: Comptime[object], x: Tensor[f64], out: Mut[Tensor[f64]]):
    value, slope = rd.differentiate(function, x.load(0, 24), rd.arange(24))
    out[0].store(0, value)
    out[1].store(0, slope)


@rd.func
def algebra(x, n):
    return rd.fma(x, x, -x) / (x + n) - x**2.5 + 2.0**x + x**x + x % 0.7 + 5.3 % x + rd.floor(x) * x + x // 0.3


def plain_algebra(x, n):
    return (x * x - x) / (x + n) - x**2.5 + 2.0**x + x**x + x % 0.7 + 5.3 % x + math.floor(x) * x + x // 0.3


@rd.func
def maths(x, n):
    logs = rd.log(x) + 2 * rd.log2(x) + 3 * rd.log1p(x) + rd.sqrt(x) + rd.rsqrt(x)
    return logs + rd.exp(x) * rd.sin(x) + rd.exp2(-x) * rd.cos(x) + rd.tanh(x) * rd.erf(x) + rd.sigmoid(x - 1)


def plain_maths(x, n):
    logs = math.log(x) + 2 * math.log2(x) + 3 * math.log1p(x) + x**0.5 + x**-0.5
    return (
        logs + math.exp(x) * math.sin(x) + math.cos(x) / 2**x + math.tanh(x) * math.erf(x) + 1 / (1 + math.exp(1 - x))
    )


@rd.func
def control(x, n):
    if n % 5 == 0 or x > 2.8:
        return 3.0
    total = max(x, 1.0) * min(x, 2.0) + abs(x - 1.5) + 12 // (n % 5)
    for trip in range(n % 4, 7, 2):
        if total > 30:
            break
        total = total * x + trip
    while total > 4:
        total /= 1 + x
    return total


@pytest.mark.parametrize(("function", "plain"), [(algebra, plain_algebra), (maths, plain_maths), (control, control)])
def test_derivatives_match_differences(function, plain, device):
    out, python = np.zeros((2, 24)), np.vectorize(plain, otypes=[float])
    slopes(function, X, out, cubes=1, device=device)
    assert_allclose(out[0], python(X, range(24)), rtol=1e-12)
    assert_allclose(out[1], (python(X + 1e-6, range(24)) - python(X - 1e-6, range(24))) / 2e-6, rtol=1e-6, atol=1e-7)


@rd.func
def corners(x, n):
    softplus = rd.maximum(x, 0) + rd.log1p(rd.exp(-abs(x)))
    return rd.sigmoid(x) if n == 0 else softplus if n == 1 else rd.sqrt(rd.maximum(x - 1, 0)) if n == 2 else f64(n)


def test_corners():
    out = np.zeros((2, 24))
    slopes(corners, 0 * X, out, cubes=1, device="interpret")
    assert out[1, :4].tolist() == [0.25, 0.5, 0, 0]


def test_whole_tensors():
    @rd.program
    def both(x: Tensor[f64], n: Tensor[int]):
        return rd.elementwise(control, x, n), *rd.differentiate(control, x, n)

    out = np.zeros((2, 24))
    slopes(control, X, out, cubes=1, device="interpret")
    assert_allclose(both(X, np.arange(24), device="interpret"), out[[0, 0, 1]])


def test_reading_tensors_by_element(device):
    @rd.func
    def pick(x, i, j):
        return x[i, j] if i != j else x[0, 0]

    @rd.launch
    def kernel(x: Tensor[int], out: Mut[Tensor[int]]):
        i, j = rd.arange(-1, 6)[:, None], rd.arange(5)
        out[0].store((1, 0), rd.elementwise(pick, x[1], i[1:6], j[:4]))
        out[1].store((0, 0), x.gather((1, i, j), fill=-1))
        out[2].store((0, 0), x.gather((i[:, 0] % 2, i[:, 0]))[:, :1] + 0 * j)

    x, out = np.arange(80).reshape(2, 10, 4)[:, ::-2], np.zeros((3, 7, 5), int)
    kernel(x, out, cubes=1, device=device)
    assert_array_equal(out[0, 1:6, :4], np.where(np.eye(5, 4), x[1, 0, 0], x[1]))
    assert_array_equal(out[1], np.pad(x[1], [(1, 1), (0, 1)], constant_values=-1))
    assert out[2, :, 0].tolist() == [0, *(x[at % 2, at, 0] for at in range(5)), 0]


@rd.func
def bits(x, n):
    return rd.bitcast(rd.bitcast(x, rd.i64) + 1, f64)


@rd.func
def tiled(x, n):
    return x + rd.arange(4).sum()


@rd.func
def nothing(x, n):
    pass


@pytest.mark.parametrize(("function", "problem"), [(bits, "no derivative"), (tiled, "tiles"), (nothing, "a number")])
def test_refusals(function, problem):
    with pytest.raises(rd.CompileError, match=problem):
        slopes(function, X, np.zeros((2, 24)), cubes=1, device="interpret")
