"""The rules for numbers: weak floats, 16-bit floats, integer quotients and running totals. Python is the reference."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Array, Mut, Tensor, f16, f32, f64, i32, i64
from rudac.ir.demands import demands
from rudac.lower import pipeline
from tests.support.devices import present

HALVES = [np.float16, ml_dtypes.bfloat16]
LATE = 1_700_000_001


@pytest.fixture(params=["interpret", "cpu", "vulkan"])
def device(request):
    return present(request.param)


@rd.launch
def keep(function: rd.Comptime, x: Array, n: int, out: Mut[Array]):
    for at, result in enumerate(function(x, n)):
        out[at] = result


def results(function, x, n, count, dtype, device="interpret"):
    keep(function, x, n, out := np.zeros(count, dtype), cubes=1, device=device)
    return out


@pytest.fixture
def features(monkeypatch):
    """Calls something as it would be lowered for a GPU that has f64, and gives the features that its kernels need."""
    found, transform = set(), pipeline.transform

    def recording(program, machine):
        transform(program, machine)
        found.update(demands(program, machine).features)

    def run(function, *args, **kwargs):
        found.clear()
        uncompiled = (rd.launch if "cubes" in kwargs else rd.program)(function.__wrapped__)
        uncompiled(*args, **kwargs, device=rd.device("interpret", target="vulkan:plane32"))
        assert "shaderRoundingModeRTEFloat32" in found
        return found

    monkeypatch.setattr(pipeline, "transform", recording)
    return run


@rd.func
def weak_floats(x, n):
    rate = 0.999 if x[0] > 0 else 0.99 if x[1] > 0 else 0.9
    time = 0.0
    for step in range(n):
        time += step / 10
    choices = rate, 1 - rate, (1 if x[0] < 0 else 3) / 7, (x[0] > 0) * 0.1
    sizes = 1 / len(x), n / len(x) * 0.1, float(n) / 3, n**-0.5, min(n / 9, 0.7), max(0.1, time / 11)
    return *choices, *sizes, time, x[0] * (1 / n), x[1] + rate


def test_literals_choices_and_sizes_are_exact_to_f64(device):
    for x in ([1.1, 2.3, 0], [-1.1, 2.3, 0], [-1.1, -2.3, 0]):
        assert_allclose(results(weak_floats, np.array(x), 7, 13, float, device), weak_floats(x, 7), rtol=1e-15)


def test_weak_floats_that_meet_only_f32_need_no_f64(features):
    x, out = np.float32([1.5, 2.5, 0]), np.zeros(13, np.float32)
    assert "shaderFloat64" not in features(keep, weak_floats, x, 7, out, cubes=1)
    assert_allclose(out, weak_floats(x.tolist(), 7), rtol=3e-7)


@rd.func
def cancelling(x, n):
    rate = 0.9999 if x[0] > 0 else 0.999
    return n / 3 - 566666667, 1 - rate, x[0] * (n * 1e-9 - 1.7), int(n / 2) % 10, rate > 0.99989999, n / 7 > 242857142.9


def test_choices_that_f32_cannot_tell_apart():
    @rd.func
    def close(x, n):
        return (((1e-9 if n < 0 else 2e-9 if x[0] > 0 else 3e-9) + 1 - 1) * 1e9,)

    assert results(close, np.float32([1]), 0, 1, np.float32)[0] == np.float32(close([1], 0)[0])


def test_sizes_and_choices_are_exact_even_in_an_f32_kernel(device, features):
    x, wanted = np.float32([1]), np.float32(cancelling([1.0], LATE + 1))
    assert_array_equal(results(cancelling, x, LATE + 1, 6, np.float32, device), wanted)
    assert "shaderFloat64" not in features(keep, cancelling, x, LATE, wanted, cubes=1)


@rd.launch
def ramps(out: Mut[Tensor], n: int):
    at = rd.arange(8)
    out[0].store(0, at / n)
    out[1].store(0, rd.where(at < n / 2, 0.1, 0.7) + rd.full(8, 0.3))
    out[2].store(0, rd.sigmoid(100.0 ** (at / -n)) / rd.sqrt(n))
    out[3].store(0, (at * 0.1)[::-1] - (at / 3).mean())


def test_tiles_of_weak_floats(device, features):
    at, out = np.arange(8), np.zeros((4, 8))
    wanted = at / 7, np.where(at < 3.5, 0.1, 0.7) + 0.3, 1 / (1 + np.exp(-(100.0 ** (at / -7)))) / 7**0.5
    ramps(out, 7, cubes=1, device=device)
    assert_allclose(out, [*wanted, (at * 0.1)[::-1] - (at / 3).mean()], rtol=1e-14)
    narrow = np.zeros((4, 8), np.float32)
    assert "shaderFloat64" not in features(ramps, narrow, 7, cubes=1)
    assert_allclose(narrow, out, rtol=1e-6)


def test_an_integer_compares_with_a_float_by_value():
    @rd.func
    def compared(x, n):
        bounds = 0.5, -0.5, 2.0**53, 1e30, -1e30, math.inf, math.nan, n / 2, -n / 2
        return [flag for bound in bounds for flag in (x[0] < bound, x[0] <= bound, x[0] > bound, x[0] >= bound)]

    for number in (0, 1, -1, 3, 4, -4, 2**53 + 1, 2**63 - 1, -(2**63)):
        assert results(compared, np.array([number]), 7, 36, bool).tolist() == compared([number], 7)


@pytest.mark.parametrize("dtype", HALVES)
def test_nothing_is_rounded_to_16_bits_before_the_operation(dtype, device):
    @rd.func
    def scaled(x, n):
        chosen = 1e-8 if n > 0 else 1e5
        products = x[0] * 1e-8, x[1] * 1e5, x[0] / n, x[0] * (1 / n), x[0] * chosen, x[0] / 100_000, n * x[1]
        return *products, x[0] - 30000.1, x[0] < 30000.1, x[1] ** 0.3, min(x[0], 1e5), 1e5 / x[0]

    x = np.array([29952, 2**-10], dtype)
    wanted = np.array(scaled(x.astype(float).tolist(), 70_000))
    wanted[7] = 29952 - np.float32(30000.1)
    assert_array_equal(results(scaled, x, 70_000, 12, float, device), wanted.astype(dtype).astype(float))


def test_a_program_scales_16_bit_floats_and_keeps_their_type(device):
    @rd.program
    def scaled(x: Tensor[f16], n: int):
        return x.sum() / n, x * (1e-8 if n else 1.0) * 1e5, x * (1 / n), x + rd.where(x > 0, 1e5, 0.0)

    *found, masked = scaled(np.float16([30000, 5000]), 70_000, device=device)
    assert [result.dtype for result in found] == [np.float16] * 3 and masked.tolist() == [130_000, 105_000]
    for result, wanted in zip(found, (0.5, [30, 5], [3 / 7, 0.5 / 7]), strict=True):
        assert_allclose(result, wanted, rtol=2e-3)


def test_arithmetic_with_a_literal_beyond_f32_is_right(device):
    @rd.func
    def extreme(x, n):
        return x[0] * 1e-50, x[1] * 1e50, x[1] / 1e-50, x[0] < 1e300, x[1] * 0 >= 1e-50, n * 1e60 * (x[0] > 0) / 1e55

    x = np.float32([1e30, 1e-30])
    assert_allclose(results(extreme, x, 3, 6, np.float32, device), extreme(x.tolist(), 3), rtol=1e-7)


@pytest.mark.parametrize(
    ("case", "dtype"), [*((case, np.float16) for case in range(6)), (6, np.float32), (7, np.uint8), (8, np.uint8)]
)
def test_a_literal_that_is_kept_in_a_type_must_fit_it(case, dtype):
    @rd.launch
    def store(x: Mut[Array]):
        if case == 0:
            x[0] = 1e5
        elif case == 1:
            x[0] = 70_000
        elif case == 2:
            x[0] = 1e5 if x[0] > 0 else 1.0
        elif case == 3:
            x[0] = x[0] if x[0] > 0 else -1e9
        elif case == 4:
            x[0] = rd.where(x[0] > 0, x[0], -1e9)
        elif case == 5:
            x.store(0, x.load(0, 4, fill=-1e9))
        elif case == 6:
            x[0] = 1e39
        elif case == 7:
            x[0] = 300 if x[0] > 0 else 1
        else:
            x[0] += 300

    with pytest.raises(rd.CompileError, match="does not fit"):
        store(np.ones(1, dtype), cubes=1, device="interpret")


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_long_integers_divide_in_f64(dtype):
    @rd.func
    def divided(x, n):
        return x[0] / x[2], x[1] / n, x[0] * 0.1, x[0] + 0.5, int(x[1] / 1) % 10, x[1] / 2 - x[0] / 2

    x = np.array([LATE, LATE + 2, 3], dtype)
    assert results(divided, x, 7, 6, float).tolist() == list(divided(x.tolist(), 7))
    assert_array_equal(
        results(divided, x, 7, 6, np.float32)[[0, 1, 3, 4, 5]], np.float32(divided(x.tolist(), 7))[[0, 1, 3, 4, 5]]
    )


def test_the_mean_of_long_integers(device):
    @rd.launch
    def centre(x: Tensor, out: Mut[Tensor[f32]]):
        tile = x.load(0, 8)
        out.store(0, tile - tile.mean())

    @rd.program
    def means(x: Tensor[i64], small: Tensor[rd.u8]):
        return x.mean(), (x * 10**9).mean(), x.astype(i32) / 3, (x - x.mean()).astype(f32), small.mean(), small / 2

    x, out = LATE + np.arange(8), np.zeros(8, np.float32)
    centre(x, out, cubes=1, device=device)
    found = means(x, np.uint8([255, 254]), device=device)
    assert [result.dtype for result in found] == [float] * 3 + [np.float32] * 3
    wanted = x.mean(), (x * 10**9).mean(), x / 3, x - x.mean(), 254.5, [127.5, 127], x - x.mean()
    for result, reference in zip((*found, out), wanted, strict=True):
        assert_allclose(result, reference, rtol=1e-15)


@rd.launch
def double(x: Mut[Tensor[f32]]):
    x[rd.CUBE_POS] *= 2


@rd.program
def weak_tensors(x: Tensor, trips: int):
    ramp, gain = rd.arange(len(x)) / len(x), rd.where(x > 0, 0.1, 0.3)
    for _ in range(trips):
        gain = gain * x
    return x * ramp + rd.full(len(x), 0.7), gain, x * rd.cumsum(ramp)


def test_weak_tensors_take_the_type_that_they_meet(device, features):
    x, ramp = np.array([1.5, -2.5, 3]), np.arange(3) / 3
    wanted = x * ramp + 0.7, np.where(x > 0, 0.1, 0.3) * x * x, x * np.cumsum(ramp)
    assert_allclose(weak_tensors(x, 2, device=device), wanted, rtol=1e-15)
    assert "shaderFloat64" not in features(weak_tensors, x.astype(np.float32), 2)


def test_a_weak_tensor_has_the_type_that_a_kernel_asks_for():
    @rd.launch
    def wants_f64(x: Tensor[f64]):
        pass

    @rd.program
    def passed(n: int, also: rd.Comptime[bool]):
        ramp = rd.arange(n) / 4
        double(ramp, cubes=n)
        if also:
            wants_f64(ramp, cubes=1)
        return ramp

    found = passed(3, False, device="interpret")
    assert (found.dtype, found.tolist()) == (np.float32, [0, 0.5, 1])
    with pytest.raises(rd.CompileError, match="as f32 and as f64"):
        passed(3, True, device="interpret")


@rd.struct
class Tally:
    total: object = 0

    def add(self, value):
        self.total = self.total + value


@rd.func
def plus(a, b):
    return a + b


@rd.func
def running_totals(x, n):
    plain, spelled, passed, through, chosen, restarted, mixed, pair = 0, 0.0, 0, 0, 0.0 if n else 1.0, 0, 0, (0, 0)
    negative, tally, unrolled = 0, Tally(), 0
    for i in range(len(x)):
        plain += x[i]
        spelled = x[i] + 1.0 * spelled
        passed = plus(passed, x[i])
        new = through + x[i]
        through = new
        chosen += x[i]
        restarted = x[i] if i == 0 else restarted + x[i]
        if i == n:
            mixed += 1
        mixed += x[i]
        pair = pair[0] + x[i], pair[1] + 1
        negative -= x[i]
        tally.add(x[i])
    for j in rd.unroll(21):
        unrolled += x[j]
    summed = sum(x[j] for j in rd.unroll(21))
    return plain, spelled, passed, through, chosen, restarted, mixed, pair[0], negative, tally.total, unrolled, summed


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, *HALVES])
def test_a_running_total_has_at_least_32_bits(dtype):
    x = np.full(301, 125, dtype)
    assert results(running_totals, x, 7, 12, np.float32).tolist() == list(running_totals([125] * 301, 7))


def test_what_is_no_running_total_keeps_its_type():
    @rd.func
    def kept(x, n):
        last, bits, largest, step, wrapped = 0, 0, 0, 0, 0
        for i in range(len(x)):
            last, largest = x[i], max(largest, x[i])
            bits ^= x[i]
        for _ in rd.unroll(2):
            wrapped = x[0] + step
            step += 100
        rd.static_assert(last.dtype == bits.dtype == largest.dtype == rd.u8 and step == 200)
        return last, bits, largest, wrapped

    assert results(kept, np.uint8([200, 7]), 0, 4, int).tolist() == [7, 207, 200, 44]


def test_a_maximum_may_start_below_the_range_of_its_elements():
    @rd.func
    def largest(x, n):
        best = -1e30
        for i in range(n):
            best = max(best, x[i])
        return (best,)

    found = [results(largest, np.float16([-7, -3]), n, 1, np.float32)[0] for n in (0, 2)]
    assert found == [np.float32(-1e30), -3]
