"""The maths functions, against long double."""

import math

import ml_dtypes
import numpy as np
import pytest

import rudac as rd
from tests.support.arithmetic import denormals, may_flush, pairs, run, ulps


@rd.func
def maths(x, y):
    logarithms = rd.log(x), rd.log2(x), rd.log1p(x)
    return rd.exp(x), rd.exp2(x), *logarithms, rd.tanh(x), rd.erf(x), rd.sin(x), rd.cos(x), x**y


def erf(x):
    return np.vectorize(math.erf)(x.astype(float))


REFERENCES = [np.exp, np.exp2, np.log, np.log2, np.log1p, np.tanh, erf, np.sin, np.cos]


def samples(dtype):
    random, info, count = np.random.default_rng(0), np.finfo(dtype), 20_000
    anywhere = np.exp2(random.uniform(info.minexp, info.maxexp - 1, count)) * random.choice([-1, 1], count)
    ranges = [random.uniform(-limit, limit, count) for limit in (0.01, 1.5, 7, info.maxexp, 1e6)]
    x = np.concatenate([anywhere, *ranges, np.arange(count) * (math.pi / 2)]).astype(dtype)
    y = np.where(random.random(len(x)) < 0.5, random.integers(-20, 20, len(x)), random.normal(0, 9, len(x)))
    return [np.concatenate(parts).astype(dtype) for parts in zip((x, y), pairs(dtype), strict=True)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maths_is_within_a_few_ulp(dtype, compiled):
    x, y = samples(dtype)
    with np.errstate(all="ignore"):
        exact = x.astype(np.longdouble)
        wanted = [*(f(exact) for f in REFERENCES), np.where(np.isfinite(x), exact**y, np.float_power(x, y))]
        found = run(maths, 10, x, y, compiled)
        worst = [ulps(*results, dtype, may_flush(compiled)).max() for results in zip(found, wanted, strict=True)]
    assert max(worst) <= 3, np.float32(worst)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maths_takes_and_gives_denormals(dtype):
    x, y = denormals(dtype)
    exponents = np.linspace(np.finfo(dtype).minexp - np.finfo(dtype).nmant - 2, np.finfo(dtype).minexp + 2, 200)
    x = np.concatenate([x, exponents, exponents * math.log(2), np.full(200, 2)]).astype(dtype)
    y = np.concatenate([y, np.ones(400), exponents]).astype(dtype)
    with np.errstate(all="ignore"):
        wanted = [*(f(x.astype(np.longdouble)) for f in REFERENCES), x.astype(np.longdouble) ** y]
        found = run(maths, 10, x, y, rd.device("cpu"))
        worst = [ulps(*results, dtype).max() for results in zip(found, wanted, strict=True)]
    assert max(worst) <= 3, np.float32(worst)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_maths_on_halves_rounds_once(dtype, compiled):
    x = np.linspace(0.1, 5, 500).astype(dtype)
    wanted = [*(f(x.astype(float)) for f in REFERENCES), x.astype(float) ** x.astype(float)]
    tolerance = 0.501 * float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(run(maths, 10, x, x, compiled).astype(float), wanted, rtol=tolerance)


@rd.func
def more_maths(x, y):
    circular = rd.tan(x), rd.asin(x), rd.acos(x), rd.atan(x)
    hyperbolic = rd.sinh(x), rd.cosh(x), rd.asinh(x), rd.acosh(x), rd.atanh(x)
    return rd.expm1(x), rd.log10(x), rd.cbrt(x), *circular, *hyperbolic, rd.atan2(x, y), rd.hypot(x, y), rd.erfc(x)


def more_references(x, y):
    """NumPy has no erfc, so that is the C library's, in f64."""
    unary = np.expm1, np.log10, np.cbrt, np.tan, np.arcsin, np.arccos, np.arctan
    unary += np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh
    x, y = x.astype(np.longdouble), y.astype(np.longdouble)
    return [*(f(x) for f in unary), np.arctan2(x, y), np.hypot(x, y), np.vectorize(math.erfc)(x.astype(float))]


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.long)])
def test_the_other_functions_are_within_a_few_ulp(dtype, compiled):
    x, y = samples(dtype)
    extra = [np.linspace(0.4, 28, 5000), np.linspace(0.9, 1.1, 5000), 10.0 ** np.arange(11), x[:5000]]
    y = np.concatenate([y, np.ones(10_011), x[:5000] * np.linspace(0.01, 1, 5000)]).astype(dtype)
    x = np.concatenate([x, *extra]).astype(dtype)
    if may_flush(compiled):
        y[abs(y) < np.finfo(dtype).tiny] = 0
    else:
        x, y = map(np.concatenate, zip((x, y), denormals(dtype), strict=True))
    with np.errstate(all="ignore"):
        found, wanted = run(more_maths, 15, x, y, compiled), more_references(x, y)
        *worst, erfc = [ulps(*pair, dtype, may_flush(compiled)).max() for pair in zip(found, wanted, strict=True)]
    assert max(worst) <= 4 and erfc <= 5, np.float32([*worst, erfc])
    is_zero = (found == 0) & (np.array(wanted) == 0)
    assert (np.signbit(found) == np.signbit(wanted))[is_zero].all()
    assert found[1, np.isin(x, extra[2])].tolist() == np.log10(x[np.isin(x, extra[2])].astype(float)).round().tolist()


@pytest.mark.long
def test_the_other_functions_round_halves_once():
    x = np.linspace(-3, 3, 500).astype(np.float16)
    with np.errstate(all="ignore"):
        found, wanted = run(more_maths, 15, x, x[::-1] + 1, rd.device("cpu")), more_references(x, x[::-1] + 1)
    np.testing.assert_allclose(found.astype(float), np.array(wanted, float), rtol=0.501 * 2**-10, atol=2**-25)
