"""Each element-wise op on each type in vector code, against the interpreter, and the maths against long double."""

import math

import ml_dtypes
import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor
from tests.support.devices import present

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
TILE = 43


@rd.launch
def apply(x: Array, y: Array, out: Mut[Tensor], function: Comptime):
    start = rd.CUBE_POS * TILE
    for row, result in enumerate(function(x.load(start, TILE), y.load(start, TILE))):
        out[row].store(start, result.astype(out.dtype))


@rd.launch
def apply_in_units(x: Array, y: Array, out: Mut[Tensor], function: Comptime):
    if rd.ABSOLUTE_POS >= len(x):
        return
    for row, result in enumerate(function(x[rd.ABSOLUTE_POS], y[rd.ABSOLUTE_POS])):
        out[row, rd.ABSOLUTE_POS] = rd.cast(result, out.dtype)


@pytest.fixture(params=["cpu", "vulkan", "cuda"])
def compiled(request):
    return present(request.param)


def run(function, count, x, y, device, dtype=None):
    out = np.zeros((count, len(x)), dtype or x.dtype)
    if device.machine.is_gpu:
        apply_in_units(x, y, out, function, elements=len(x), device=device)
    else:
        apply(x, y, out, function, cubes=rd.cdiv(len(x), TILE), device=device)
    return out


def awkward(dtype):
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, info.min, info.min + 1, info.max, info.max // 3]
        return np.array([number for number in numbers if info.min <= number <= info.max], dtype)
    top = float(ml_dtypes.finfo(dtype).max)
    numbers = [0, 0.1, 0.5, 1, 1.5, 2, 3, 7.3, 127.9, 128, 255.5, 256, 1 + 2**-11 + 2**-40, 2.0**31, 2.0**63, 2.0**64]
    with np.errstate(over="ignore"):
        positive = np.array([*numbers, top, math.inf, math.nan]).astype(dtype)
    return np.concatenate([positive, -positive])


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]


def may_flush(device):
    """A Vulkan driver chooses whether it keeps denormal numbers."""
    return device.name == "vulkan"


def assert_same_as_interpreter(function, count, x, y, device, dtype=None):
    found, wanted = (run(function, count, x, y, on, dtype) for on in (device, rd.device("interpret", strict=False)))
    if found.dtype.kind not in "iu":
        tiny = np.finfo(np.float64 if x.itemsize == 8 else np.float32).tiny if may_flush(device) else 0
        found, wanted = (np.where(abs(wide) < tiny, 0, wide) for wide in (found.astype(float), wanted.astype(float)))
    np.testing.assert_array_equal(found, wanted)


@rd.func
def common(x, y):
    comparisons = x < y, x <= y, x == y, x != y, rd.minimum(x, y), rd.maximum(x, y)
    divisor = y if y.dtype.is_float else rd.where(y == 0, 1, y)
    return x + y, x - y, x * y, x // divisor, x % divisor, -x, abs(x), *comparisons


@rd.func
def of_integers(x, y):
    return *common(x, y), x & y, x | y, x ^ y, ~x, x << y, x >> y, rd.mul_hi(x, y), rd.where(x > y, x, 5)


@rd.func
def of_floats(x, y):
    return *common(x, y), x / y, rd.sqrt(x), rd.floor(x), rd.ceil(x), rd.fma(x, y, x), rd.where(x > y, x, 5)


@rd.func
def of_flags(x, y):
    return x & y, x | y, x ^ y, ~x, x < y, x <= y, x == y, rd.minimum(x, y), rd.maximum(x, y)


@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS])
def test_ops_agree_with_the_interpreter(dtype, compiled):
    function, count = (of_floats, 19) if dtype in FLOATS else (of_integers, 21) if dtype in INTEGERS else (of_flags, 9)
    assert_same_as_interpreter(function, count, *pairs(dtype), compiled)


@rd.func
def casts(x, y):
    narrow = x.astype(bool), x.astype(rd.i8), x.astype(rd.u8), x.astype(rd.i16), x.astype(rd.u16), x.astype(rd.i32)
    wide = x.astype(rd.u32), x.astype(rd.i64) >> 32, x.astype(rd.u64) >> 32, x.astype(rd.i64) & 0xFFFFFFFF
    return *narrow, *wide, x.astype(rd.f16), x.astype(rd.bf16), x.astype(rd.f32), x.astype(rd.f64)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64, *FLOATS])
def test_casts_agree_with_the_interpreter(dtype, compiled):
    assert_same_as_interpreter(casts, 14, awkward(dtype), awkward(dtype), compiled, np.float64)


@rd.func
def through_halves(x, y):
    return rd.bitcast(rd.bitcast(x, rd.f16), rd.u16), rd.bitcast(rd.bitcast(x, rd.bf16), rd.u16)


def test_bitcasts_keep_every_half_that_is_not_a_signalling_nan(compiled):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = bits[(bits & 0x7E00 != 0x7C00) | (bits & 0x3FF == 0)]
    np.testing.assert_array_equal(run(through_halves, 2, bits, bits, compiled), [bits, bits])


@rd.func
def maths(x, y):
    logarithms = rd.log(x), rd.log2(x), rd.log1p(x)
    return rd.exp(x), rd.exp2(x), *logarithms, rd.tanh(x), rd.erf(x), rd.sin(x), rd.cos(x), x**y


def erf(x):
    return np.vectorize(math.erf)(x.astype(float))


REFERENCES = [np.exp, np.exp2, np.log, np.log2, np.log1p, np.tanh, erf, np.sin, np.cos]


def ulps(found, wanted, dtype, flushes=False):
    """What is not finite has to match exactly, but the largest float may overflow."""
    info, rounded = np.finfo(dtype), wanted.astype(dtype)
    found = np.where(abs(rounded) == info.max, np.clip(found, -info.max, info.max), found)
    error = abs(found - wanted) / np.spacing(np.minimum(abs(rounded), np.nextafter(info.max, dtype(0))))
    same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    same |= flushes & (abs(wanted) < 2 * info.tiny) & (found == 0)
    return np.where(same, 0, np.nan_to_num(error, nan=math.inf))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_maths_is_within_a_few_ulp(dtype, compiled):
    random, info, count = np.random.default_rng(0), np.finfo(dtype), 20_000
    anywhere = np.exp2(random.uniform(info.minexp, info.maxexp - 1, count)) * random.choice([-1, 1], count)
    ranges = [random.uniform(-limit, limit, count) for limit in (0.01, 1.5, 7, info.maxexp, 1e6)]
    x = np.concatenate([anywhere, *ranges, np.arange(count) * (math.pi / 2)]).astype(dtype)
    y = np.where(random.random(len(x)) < 0.5, random.integers(-20, 20, len(x)), random.normal(0, 9, len(x)))
    x, y = (np.concatenate(parts).astype(dtype) for parts in zip((x, y), pairs(dtype), strict=True))
    with np.errstate(all="ignore"):
        exact = x.astype(np.longdouble)
        wanted = [*(f(exact) for f in REFERENCES), np.where(np.isfinite(x), exact**y, np.float_power(x, y))]
        found = run(maths, 10, x, y, compiled)
        worst = [ulps(*results, dtype, may_flush(compiled)).max() for results in zip(found, wanted, strict=True)]
    assert max(worst) <= 3, np.float32(worst)


def denormals(dtype):
    """Denormal numbers and their neighbours, each paired with the others and with some ordinary ones."""
    info = ml_dtypes.finfo(dtype)
    least, tiny = float(info.smallest_subnormal), float(info.tiny)
    numbers = np.array([least, 3 * least, -7 * least, tiny / 2, tiny - least, tiny, -1.5 * tiny, 0.25, 1, 3]).astype(
        dtype
    )
    return [grid.ravel() for grid in np.meshgrid(numbers, numbers)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_cpu_keeps_denormals(dtype):
    assert_same_as_interpreter(of_floats, 19, *denormals(dtype), rd.device("cpu"))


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


@pytest.mark.parametrize("count", [1, 1 << 20], ids=["on_the_caller", "on_workers"])
def test_a_kernel_flushes_denormals_only_if_it_asks_to(count):
    def halve(x: Mut[Array]):
        x.store(rd.CUBE_POS * 64, x.load(rd.CUBE_POS * 64, 64) / 2)

    tiny = np.finfo(np.float32).tiny
    for flush, wanted in (False, tiny / 2), (True, 0), (False, tiny / 2):
        rd.launch(flush_denormals=flush)(halve)(x := np.full(count, tiny), cubes=rd.cdiv(count, 64))
        assert (x == wanted).all() and tiny / 2 > 0


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_maths_on_halves_rounds_once(dtype, compiled):
    x = np.linspace(0.1, 5, 500).astype(dtype)
    wanted = [*(f(x.astype(float)) for f in REFERENCES), x.astype(float) ** x.astype(float)]
    tolerance = 0.501 * float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(run(maths, 10, x, x, compiled).astype(float), wanted, rtol=tolerance)
