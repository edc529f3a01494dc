"""A scalar argument arrives rounded to its type, or is refused: it never wraps, and never becomes infinite."""

import math
from fractions import Fraction
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Mut, bf16, f16, f32, f64
from rudac.ir import dtypes
from rudac.runtime.scalars import fits

T = TypeVar("T")
INTEGERS = [dtype for dtype in dtypes.ALL.values() if not dtype.is_float]


def putting(dtype):
    @rd.launch
    def put(out: Mut[Array[dtype]], value: dtype):
        out[0] = value

    return put


def assert_refused(call, dtype, name="value"):
    with pytest.raises(rd.ArgumentError, match=f"'{name}' does not fit {dtype}"):
        call(out := np.ones(1, dtype.numpy))
    assert out[0] == 1


def greatest_that_fits(dtype):
    low = float(ml_dtypes.finfo(dtype.numpy).max)
    high = low * 2
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if fits(middle, dtype) else (low, middle)
    return low


@pytest.mark.parametrize(("dtype", "printed"), [(f16, 65519.99), (bf16, 3.39e38), (f32, 3.4028235e38)], ids=str)
def test_a_float_is_rounded_or_refused(dtype, printed, device):
    put, out, largest = putting(dtype), np.zeros(1, dtype.numpy), float(ml_dtypes.finfo(dtype.numpy).max)
    edge = greatest_that_fits(dtype)
    for sign in 1, -1:
        for value, wanted in (printed, largest), (edge, largest), (math.inf, math.inf), (math.nan, math.nan):
            put(out, sign * value, cubes=1, device=device)
            assert_array_equal(out.astype(float), sign * wanted)
        for value in math.nextafter(edge, math.inf), 1e300, 2**128, np.float64(1e39), np.array(1e39):
            assert_refused(lambda out, value=sign * value: put(out, value, cubes=1, device=device), dtype)


def test_numbers_beyond_f64():
    put, out = putting(f64), np.zeros(1)
    put(out, np.longdouble("-inf"), cubes=1, device="interpret")
    assert out[0] == -math.inf
    for value in 10**400, -(10**5000), Fraction(10**400, 3):
        assert_refused(lambda out, value=value: put(out, value, cubes=1, device="interpret"), f64)
    widest = np.finfo(np.longdouble).max
    assert fits(widest, f64) == (widest == np.finfo(float).max)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_an_integer_is_exact_or_refused(dtype):
    put, out = putting(dtype), np.ones(1, dtype.numpy)
    for value in dtype.min, dtype.max:
        put(out, value, cubes=1, device="interpret")
        assert out[0] == value
    for value in dtype.min - 1, dtype.max + 1, 10**5000:
        assert_refused(lambda out, value=value: put(out, value, cubes=1, device="interpret"), dtype)


@rd.struct
class Gain:
    factor: f16


@rd.launch
def amplify(out: Mut[Array[f16]], gain: Gain, bounds: tuple[f16, f16], offset: f16 | None = None):
    out[0] = rd.minimum(rd.maximum(gain.factor, bounds[0]), bounds[1])


@rd.launch
def put_generic(out: Mut[Array[T]], value: T):
    out[0] = rd.static(value)


def test_fields_members_and_generic_scalars():
    grid = {"cubes": 1, "device": "interpret"}
    amplify(out := np.zeros(1, np.float16), Gain(3), (-math.inf, 2), 0, **grid)
    assert out[0] == 2
    assert_refused(lambda out: amplify(out, Gain(1e5), (0, 1), 0, **grid), f16, "gain.factor")
    assert_refused(lambda out: amplify(out, Gain(1), (0, 70000), 0, **grid), f16, r"bounds\[1\]")
    assert_refused(lambda out: amplify(out, Gain(1), (0, 1), -1e5, **grid), f16, "offset")
    put_generic(out, 5.0, **grid)
    assert_refused(lambda out: put_generic(out, 1e5, **grid), f16)


def test_artifacts(tmp_path):
    put = putting(f16)
    assert_refused(lambda out: rd.compile(put, out, 1e5), f16)
    rd.compile(put, rd.Spec((1,), f16), f16).save(tmp_path / "put.vmfb")
    loaded = rd.load(tmp_path / "put.vmfb")
    loaded(out := np.zeros(1, np.float16), -math.inf, cubes=1)
    assert out[0] == -math.inf
    assert_refused(lambda out: loaded(out, 1e5, cubes=1), f16)
