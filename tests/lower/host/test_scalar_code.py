"""A program's own scalar code, as native code and in IREE's virtual machine, against the interpreter."""

from typing import TypeVar
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, f32
from rudac.runtime.artifacts.loaded import Loaded
from rudac.runtime.artifacts.loading import open_module
from rudac.runtime.drivers import native
from tests.support.arithmetic import awkward, of_flags

T = TypeVar("T")
INTEGERS, FLOATS = [np.int32, np.uint32, np.int64, np.uint64], [np.float32, np.float64]


@rd.launch
def put(out: Mut[Array], at: int, value: T):
    out[at] = rd.cast(value, out.dtype)


@rd.program
def on_host(like: Array[T], x: T, y: T, out: Mut[Array], trips: int, function: Comptime):
    """Plain arithmetic would move into the kernel. What a loop carries stays on the host."""
    values = function(y, x)
    for _ in range(trips):
        values = function(x, y)
    for at, value in enumerate(values):
        put(out, at, value, cubes=1)


def compare(function, count, x, y, out_dtype=float, rtol=0):
    wanted = np.zeros((len(x), count), out_dtype)
    for at in range(len(x)):
        on_host(x, x[at], y[at], wanted[at], 1, function, device=rd.device("interpret", strict=False))
    artifact = rd.compile(on_host, x, x.dtype.type, x.dtype.type, wanted[0], int, function)
    for is_native in {native.runs_host_code(), False}:
        found = np.zeros_like(wanted)
        with mock.patch.object(native, "runs_host_code", return_value=is_native):
            loaded = Loaded(open_module(artifact._data, "the artifact", "cpu"))
            for at in range(len(x)):
                loaded(x, x[at], y[at], found[at], 1)
        if out_dtype is float:
            assert_allclose(found, wanted, rtol=rtol)
        else:
            assert_array_equal(found, wanted)


def some_pairs(dtype):
    """The interpreter is slow, so each awkward value meets itself and only some of the others."""
    values = awkward(dtype)
    first, second = np.indices((len(values),) * 2)
    chosen = (first - second) % (1 + len(values) // 8) == 0
    return values[first[chosen]], values[second[chosen]]


@rd.func
def common(x, y):
    comparisons = x < y, x <= y, x == y, x != y, x == x, x <= x, x >= 3, min(x, y), max(x, y)
    return x + y, x - y, x * y, -x, abs(x), x - x, x * 0, rd.where(x > y, x, 5), *comparisons


@rd.func
def of_integers(x, y):
    divisor = rd.where(y == 0, 1, y)
    quotients = x // divisor, x % divisor, x // 3, x * 7 % 7, x // 8, x % 8, x * 8 // 8, x % 1
    return *common(x, y), *quotients, x & y, x | y, x ^ y, ~x, x << y, x >> y, x >> 3


@rd.func
def of_floats(x, y):
    return *common(x, y), x / y, 0 / x, rd.sqrt(x), rd.floor(x), rd.ceil(x), rd.isnan(x), rd.fma(f32(x), f32(y), 3)


@rd.func
def maths(x, y):
    logarithms = rd.log(x), rd.log2(x), rd.log1p(x)
    return rd.exp(x), rd.exp2(x), *logarithms, rd.tanh(x), rd.erf(x), rd.sin(x), rd.cos(x), x**y


@rd.func
def casts(x, y):
    halves = rd.i64(x) >> 32, rd.u64(x) >> 32, rd.i64(x) & 0xFFFFFFFF, rd.u64(x) & 0xFFFFFFFF
    bits = rd.bitcast(f32(x) if x == x else 0.0, rd.u32), rd.bitcast(rd.u64(x) >> 2 | 1 << 60, rd.f64)
    return bool(x), rd.i32(x), rd.u32(x), *halves, f32(x), rd.f64(x), *bits


@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS])
def test_ops_agree_with_the_interpreter(dtype):
    if dtype in FLOATS:
        compare(of_floats, 24, *some_pairs(dtype))
    elif dtype in INTEGERS:
        compare(of_integers, 32, *some_pairs(dtype), np.int64)
    else:
        compare(of_flags, 9, *some_pairs(dtype), np.int64)


@pytest.mark.parametrize("dtype", FLOATS)
def test_maths_agrees_with_the_interpreter(dtype):
    compare(maths, 10, *some_pairs(dtype), rtol=2 * np.finfo(dtype).eps)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS])
def test_casts_agree_with_the_interpreter(dtype):
    compare(casts, 11, awkward(dtype), awkward(dtype))


@pytest.mark.parametrize("seed", range(2))
def test_loops_and_branches_shuffle_values_of_every_width(seed, either_host):
    random = np.random.default_rng(seed)
    types = (rd.f64, rd.i32, rd.i64, f32) * 4
    order = tuple(random.permuted(np.arange(16).reshape(4, 4), axis=0).ravel().tolist() for _ in range(2))

    @rd.func
    def permuted(values, places: Comptime):
        return (values[places[0]], *permuted(values, places[1:])) if places else ()

    @rd.func
    def ramp(start, dtypes: Comptime):
        return (rd.cast(start, dtypes[0]), *ramp(start + 1, dtypes[1:])) if dtypes else ()

    @rd.program
    def shuffle(out: Mut[Array], start: int, trips: int):
        values = ramp(start, types)
        for trip in range(trips):
            if trip % 3:
                values = permuted(values, order[0])
            elif trip:
                put(out, 0, trip, cubes=1)
                values = permuted(values, order[1])
        for at, value in enumerate(values):
            put(out, at, value, cubes=1)

    wanted = np.arange(16) - 100
    for trips in range(8):
        shuffle(out := np.zeros(16), -100, trips)
        assert_array_equal(out, wanted)
        wanted = wanted[order[trips % 3 == 0]] if trips else wanted


@pytest.mark.parametrize(
    ("kind", "problem"), [(0, "mul_hi on i64"), (1, "// or % on floats"), (2, "fma on f64"), (3, "f16"), (4, "u8")]
)
def test_what_the_host_cannot_compute_is_a_compile_error(kind, problem):
    @rd.program
    def check(n: int, x: rd.f64):
        rd.require((rd.mul_hi(n, n), x % 3, rd.fma(x, x, x), rd.f16(x), rd.u8(n))[kind] > 0, "too small")

    with pytest.raises(rd.CompileError, match=f"(?s)cannot use {problem}.*test_scalar_code.py"):
        check(1, 1)
