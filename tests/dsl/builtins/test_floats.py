"""`frexp`, `ldexp`, `nextafter` and `modf` are exact, wherever they stand."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Mut, Tensor, f32, f64
from tests.support import stock_iree
from tests.support.arithmetic import FLOATS, denormals, may_flush, pairs, run
from tests.support.devices import present

SLOW = pytest.mark.slow


def assert_identical(found, wanted):
    found, wanted = np.array(found, float), np.array(wanted, float)
    assert_array_equal(found, wanted)
    assert_array_equal(np.signbit(found[wanted == 0]), np.signbit(wanted[wanted == 0]))


@rd.func
def parts(x, y):
    return *rd.frexp(x), *rd.modf(x), rd.ldexp(x, rd.cast(y, rd.i32)), rd.nextafter(x, y)


def parts_of_arrays(x, y):
    wide, shift = x.astype(float), np.nan_to_num(y.astype(float)).clip(-9999, 9999).astype(np.int32)
    with np.errstate(all="ignore"):
        scaled = np.ldexp(wide, shift).astype(x.dtype)
        return *np.frexp(wide), *np.modf(wide), scaled, np.where(x == y, y, np.nextafter(x, y))


def cases():
    for dtype in FLOATS:
        yield "interpret", dtype
        yield pytest.param("cpu", dtype, marks=() if dtype is np.float32 else SLOW)
        for name in "vulkan", "cuda":
            yield pytest.param(name, dtype, marks=SLOW)


@pytest.mark.parametrize(("name", "dtype"), list(cases()))
def test_they_agree_with_numpy(name, dtype):
    device, info = present(name), ml_dtypes.finfo(dtype)
    keeps_denormals = dtype is np.float16 or not may_flush(device)
    span = info.maxexp - info.minexp + info.nmant
    shifts = np.concatenate([np.arange(-info.nmant - 3, 2) + info.minexp, [info.maxexp, span - 1, span, -span]])
    numbers = [1 + float(info.eps), -1.5, 1.75, float(info.max), *[float(info.smallest_subnormal)] * keeps_denormals]
    groups = [pairs(dtype), [grid.ravel() for grid in np.meshgrid(numbers, shifts)]]
    groups += [denormals(dtype)] * keeps_denormals
    x, y = (np.concatenate([part.astype(dtype) for part in side]) for side in zip(*groups, strict=True))
    found, wanted = run(parts, 6, x, y, device).astype(float), np.array(parts_of_arrays(x, y), float)
    if not keeps_denormals:
        found, wanted = (np.where(abs(rows) <= float(info.tiny), 0, rows) for rows in (found, wanted))
    assert_identical(found, wanted)


@rd.program
def of_tensors(x: Tensor, y: Tensor):
    return parts(x, y)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_they_take_whole_tensors(dtype):
    x, y = (side[::7].copy() for side in pairs(dtype))
    found = of_tensors(x, y, device="interpret")
    assert [part.dtype for part in found] == [dtype, np.int32, dtype, dtype, dtype, dtype]
    assert_identical(found, parts_of_arrays(x, y))


@rd.program
def with_gamma(x: Tensor[f32], y: Tensor[f32]):
    return *parts(x, y), rd.gamma(x), rd.lgamma(x)


@SLOW
def test_they_export_as_linalg():
    x, y = np.random.default_rng(0).standard_normal((2, 50), np.float32) * 4
    spec = rd.Spec(("n",), f32)
    exported = stock_iree.load(stock_iree.iree_compile(stock_iree.linalg_of(with_gamma, spec, spec)), "with_gamma")
    *found, gamma, lgamma = exported(x, y)
    assert_identical(found, parts_of_arrays(x, y))
    assert_allclose(gamma, list(map(math.gamma, x)), rtol=1e-6)
    assert_allclose(lgamma, list(map(math.lgamma, x)), atol=1e-5)


@rd.func
def each(module, x, n):
    exact = *module.frexp(x), *module.modf(x), module.ldexp(x, n), module.nextafter(x, n)
    return *exact, module.gamma(x), module.lgamma(x)


@rd.program
def on_the_host(out: Mut[Tensor[f64]], x: f64, n: int):
    for at, value in enumerate(each(math, x, n)):
        out[at] = value


@pytest.mark.parametrize("name", ["interpret", *(pytest.param(x, marks=SLOW) for x in ("cpu", "vulkan"))])
def test_pythons_math_takes_a_programs_scalars(name):
    for x, n in (0.3, 5), (-7.25, -1075), (1e-300, 1200), (-175.01, 0), (150.7, -3), (6.0, 6):
        on_the_host(out := np.zeros(8), x, n, device=present(name))
        assert_identical(out[:6], each(math, x, n)[:6])
        assert_allclose(out[6:], each(math, x, n)[6:], rtol=2e-15, atol=1e-322)


@rd.launch
def of_literals(out: Mut[Tensor[f64]], n: Tensor[rd.i32]):
    for at, value in enumerate((*each(rd, 2.5, 3), rd.ldexp(1, 10**30), *rd.frexp(n[0] - 1e-9), rd.ldexp(0.1, n[0]))):
        out[at] = value


def test_literals_and_weak_floats_are_pythons():
    of_literals(out := np.zeros(12), np.int32([256]), cubes=1, device="interpret")
    assert_identical(out[:6], each(math, 2.5, 3)[:6])
    assert_allclose(out[6:8], each(math, 2.5, 3)[6:], rtol=2e-15)
    assert_identical(out[8:], [math.inf, *math.frexp(256 - 1e-9), math.ldexp(0.1, 256)])


@rd.program
def weighed(x: Tensor[f32], y: Tensor[f32], number: rd.Comptime[int]):
    return (parts(x, y)[number] * y).sum()


def test_gradients():
    x, y = np.float32([0, 0.3, -5.5, 40]), np.float32([1, 2, -3, 4])
    slopes = [np.ldexp(1.0, -np.frexp(x)[1]), 0, 1, 0, 2**y, 1]
    for number, slope in enumerate(slopes):
        assert_array_equal(rd.grad(weighed, "x")(x, y, number, device="interpret"), slope * y)
