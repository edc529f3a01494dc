"""The maths that is written in the language, and the derived functions wherever they can stand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor, f64
from tests.support import stock_iree
from tests.support.arithmetic import pairs, run
from tests.support.devices import present

#: Each with a point in its domain.
UNARY = dict.fromkeys(("expm1", "cbrt", "erfc", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh"), -0.6)
UNARY |= {"log10": 0.3, "acosh": 1.7, "degrees": 2.0, "radians": 2.0}
BINARY = ("atan2", "hypot", "copysign", "fmod")


@rd.func
def exact(x, y):
    divisor = y if y.dtype.is_float else rd.where(y == 0, 1, y)
    return rd.trunc(x), rd.sign(x), rd.signbit(x), rd.isinf(x), rd.square(x), rd.fmod(x, divisor)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.float16, np.float32, np.float64])
def test_exact_functions_agree_with_numpy(dtype):
    x, y = pairs(dtype)
    with np.errstate(all="ignore"):
        is_float = np.issubdtype(dtype, np.floating)
        wanted = np.trunc(x) if is_float else x, np.sign(x), np.signbit(x), np.isinf(x), x * x
        wanted += (np.fmod(x, y if is_float else np.where(y == 0, dtype(1), y)),)
        assert_array_equal(run(exact, 6, x, y, rd.device("interpret")), np.array(wanted, dtype))


@rd.program
def of_tensors(x: Tensor, y: Tensor):
    return rd.logaddexp(x, y), rd.fmod(x, 2.5), rd.sign(x), rd.hypot(x, 1), rd.atan2(y, x), rd.asinh(x)


def of_arrays(x, y):
    with np.errstate(all="ignore"):
        return np.logaddexp(x, y), np.fmod(x, 2.5), np.sign(x), np.hypot(x, 1), np.arctan2(y, x), np.arcsinh(x)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_they_take_whole_tensors(dtype):
    x, y = pairs(dtype)
    for found, wanted in zip(of_tensors(x, y, device="interpret"), of_arrays(x, y), strict=True):
        assert found.dtype == dtype
        assert_allclose(found, wanted, rtol=2 * np.finfo(dtype).eps, atol=np.finfo(dtype).eps)


@pytest.mark.long
def test_they_export_as_linalg():
    x, y = np.random.default_rng(0).standard_normal((2, 50), np.float32)
    spec = rd.Spec(("n",), rd.f32)
    exported = stock_iree.load(stock_iree.iree_compile(stock_iree.linalg_of(of_tensors, spec, spec)), "of_tensors")
    assert_allclose(exported(x, y), of_arrays(x, y), atol=1e-6)


@rd.func
def each(module, x):
    unary = [getattr(module, name)(x * point) for name, point in UNARY.items()]
    return *unary, *[getattr(module, name)(x * -1.3, x * x * 0.4) for name in BINARY]


@rd.program
def on_the_host(out: Mut[Tensor[f64]], x: f64):
    for at, value in enumerate(each(math, x)):
        out[at] = value


@pytest.mark.parametrize("device", ["interpret", *(pytest.param(x, marks=pytest.mark.long) for x in ("cpu", "vulkan"))])
def test_pythons_math_takes_a_programs_scalars(device):
    on_the_host(out := np.zeros(len(UNARY) + len(BINARY)), 1.1, device=present(device))
    assert_allclose(out, each(math, 1.1), rtol=2e-15)


@rd.func
def one(x, number):
    return each(rd, x)[number]


@rd.launch
def slopes(x: Mut[Tensor[f64]], count: Comptime[int]):
    for number in rd.unroll(count):
        x[number] = rd.differentiate(one, x[number], number)[1]


def test_derivatives_are_the_slopes_of_pythons_functions():
    count, step = len(UNARY) + len(BINARY), 1e-6
    slopes(found := np.full(count, 1.1), count, cubes=1, device="interpret")
    assert_allclose(found, np.subtract(each(math, 1.1 + step), each(math, 1.1 - step)) / (2 * step), rtol=1e-7)
