"""`gamma` and `lgamma`, against Python's in f64 and against mpmath."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Tensor, f64
from tests.support.arithmetic import may_flush, run, ulps
from tests.support.devices import present

LONG, SLOW = pytest.mark.long, pytest.mark.slow


@rd.func
def both(x, y):
    return rd.gamma(x), rd.lgamma(x)


def samples(dtype, count):
    """Small numbers, the whole range of gamma, the sides of its poles and of lgamma's zeros, and any magnitude."""
    random, info = np.random.default_rng(0), ml_dtypes.finfo(dtype)
    top, signs = 186 if dtype is np.float64 else 43, random.choice([-1, 1], count)
    beside = signs * np.exp2(random.uniform(-info.nmant, 0, count))
    parts = [random.uniform(-limit, limit, count) for limit in (3, 12, top)]
    parts += [random.integers(-top, 0, count) + beside, random.integers(1, 3, count) + beside]
    x = np.concatenate([*parts, signs * np.exp2(random.uniform(info.minexp, info.maxexp - 1, count))]).astype(dtype)
    return x[(x > 0) | (x != np.floor(x))]


def from_python(x):
    return math.gamma(x) if x < 171 else math.inf, math.lgamma(x)


def from_mpmath(x):
    mpmath = pytest.importorskip("mpmath")
    with mpmath.workprec(80):
        return float(mpmath.gamma(x)), float(mpmath.loggamma(x).real)


def assert_special_values(dtype, device):
    inf, nan, least = math.inf, math.nan, float(np.finfo(dtype).smallest_subnormal)
    cases = [(0.0, inf, inf), (-0.0, -inf, inf), (inf, inf, inf), (-inf, nan, inf), (nan, nan, nan), (1, 1, 0)]
    cases += [(2, 1, 0), (-1, nan, inf), (-2, nan, inf), (-7, nan, inf), (np.finfo(dtype).min, nan, inf)]
    x, *wanted = np.array(cases, dtype).T.copy()
    assert_array_equal(run(both, 2, x, x, device), wanted)

    whole = range(1, 24 if dtype is np.float64 else 15)
    x = np.array([*whole, -300.5, -301.5, least, -least], dtype)
    gamma, lgamma = run(both, 2, x, x, device)
    assert gamma.tolist() == [*(math.factorial(n - 1) for n in whole), 0, 0, inf, -inf]
    assert np.signbit(gamma[-4:-2]).tolist() == [True, False]
    assert may_flush(device) or lgamma[-2:] == pytest.approx(-math.log(least))


@pytest.mark.parametrize(
    ("name", "dtype", "count"),
    [
        ("interpret", np.float32, 20),
        ("interpret", np.float64, 30),
        ("cpu", np.float32, 2000),
        pytest.param("cpu", np.float64, 200, marks=LONG),
        *(pytest.param(name, np.float32, 2000, marks=LONG) for name in ("vulkan", "cuda")),
        *(pytest.param(name, np.float64, 2000, marks=SLOW) for name in ("cpu", "vulkan", "cuda")),
    ],
)
def test_they_are_within_a_few_ulp(name, dtype, count):
    device, x = present(name), samples(dtype, count)
    assert_special_values(dtype, device)
    gamma, lgamma = np.array(list(map(from_mpmath if dtype is np.float64 else from_python, x.tolist()))).T
    found, is_negative = run(both, 2, x, x, device), x < 0
    with np.errstate(all="ignore"):
        assert ulps(found[0], gamma, dtype, may_flush(device)).max() <= 5
        assert ulps(found[1], lgamma, dtype)[~is_negative].max() <= 4
    mirrored = [max(math.lgamma(-number), 1) for number in x[is_negative].tolist()]
    scale = np.maximum(abs(lgamma[is_negative]), mirrored).astype(dtype)
    assert (abs(found[1, is_negative] - lgamma[is_negative]) / np.spacing(scale)).max() <= 4


@pytest.mark.parametrize("name", ["interpret", *(pytest.param(x, marks=SLOW) for x in ("cpu", "vulkan", "cuda"))])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_halves_are_rounded_once(name, dtype):
    x = np.linspace(-4, 9, 200).astype(dtype)
    x = x[(x > 0) | (x != np.floor(x))]
    wanted = np.array(list(map(from_python, x.astype(float)))).T
    tolerance = 0.501 * float(ml_dtypes.finfo(dtype).eps)
    assert_allclose(run(both, 2, x, x, present(name)).astype(float), wanted, rtol=tolerance, atol=1e-6)


@rd.func
def applied(x, function):
    return function(x)


@rd.func
def slopes(x, y):
    return rd.differentiate(applied, x, rd.gamma)[1], rd.differentiate(applied, x, rd.lgamma)[1]


@pytest.mark.parametrize("name", ["interpret", *(pytest.param(x, marks=SLOW) for x in ("cpu", "vulkan", "cuda"))])
def test_the_slopes_come_from_digamma(name):
    """The references are digamma's closed forms at integers, halves and quarters."""
    one, half = -np.euler_gamma, -np.euler_gamma - math.log(4)
    quarter = half - math.log(2) - math.pi / 2
    points = {1: one, 2: one + 1, 30: one + sum(1 / n for n in range(1, 30)), 0.5: half, -0.5: half + 2}
    points |= {0.25: quarter, -0.75: quarter + 4 / 3, -0.25: quarter + math.pi + 4, -3: math.nan}
    x, digamma = np.array(list(points)), np.array(list(points.values()))
    gamma = [*map(math.gamma, x[:-1]), math.nan]
    assert_allclose(run(slopes, 2, x, x, present(name)), [gamma * digamma, digamma], rtol=2e-15, atol=2e-15)


@rd.program
def total(x: Tensor[f64]):
    return rd.lgamma(x).sum()


def test_a_second_derivative_is_refused():
    with pytest.raises(rd.CompileError, match="'digamma' has no derivative"):
        rd.vjp(rd.grad(total, "x"), "x")(np.ones(2), np.ones(2), device="interpret")
