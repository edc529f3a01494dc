"""Scalars and control flow mean what they mean in Python."""

import itertools
import math
from dataclasses import dataclass
from typing import TypeVar

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, bf16, f16, f32, f64, i8, i32, i64, u8, u16, u32, u64

F = TypeVar("F", bound=rd.Float)
PAIRS = list(itertools.product(range(-4, 8), repeat=2))


@rd.launch
def each_row(function: Comptime[object], rows: Tensor, out: Mut[Tensor], arity: Comptime[int]):
    row = rd.CUBE_POS_X
    for column, result in enumerate(function(*[rows[row, at] for at in range(arity)])):
        out[row, column] = result


def evaluate(function, rows, count, device, dtype=np.int64):
    """The `count` results of a function for each row of arguments."""
    rows = np.asarray(rows)
    out = np.zeros((len(rows), count), dtype)
    each_row(function, rows, out, rows.shape[1], cubes=len(rows), device=device)
    return out.tolist()


@rd.func
def integer_operators(a, b):
    divisor = b or 9
    return a // divisor, a % divisor, a**3, -a, abs(a), ~a, a & b, a | b, a ^ b, a << (b & 7), a >> (b & 7), min(a, b)


@rd.func
def logic(a, b):
    guarded = b != 0 and a % b == 0
    return guarded, a and b, a or b, not a, 0 <= a < b <= 5, a if a > b else -b, a in (1, b), (a, 2) == (3, b)


@rd.func
def unpacking(a, b):
    a, b = b, a + b
    first, *middle, (left, right) = a, 1, 2, (b, a)
    x = y = first - right + left
    if (gap := a - b) > 0:
        x += gap
    return a, b, sum(middle), x, y, *divmod(a, 3)


@rd.func
def carried_names(n, m):
    a, b = 0, 1
    for _ in range(10):
        a, b = b, a + b
    size, halvings = 64.0, 0
    while size > abs(n) + 0.5:
        size /= 2
        halvings += 1
    oldest = older = newest = 0
    i = -9
    for i in range(m):
        oldest, older, newest = older, newest, i * 0.5
    return a, halvings, int(oldest * 2), i


@rd.func
def ranges(a, b):
    down = stepped = backwards = 0
    for i in range(a, b, -2):
        down = down * 7 + i
    for i in range(a, 3, b or 1):
        stepped = stepped * 7 + i
    for i in reversed(range(a, b, 3)):
        backwards = backwards * 7 + i
        b -= 1
    return down, stepped, backwards


@rd.func
def jumps(a, b):
    total = 0
    for i in range(a):
        if i == b:
            continue
        for j in (0, 1, 2):
            if i + j == b:
                break
            if j == a - 3:
                continue
            total = total * 3 + j
        if total > 500:
            break
    while True:
        last = total % 10
        total //= 10
        if last <= b or total == 0:
            break
    return total, last


@rd.func
def find_product(a, b):
    if a < 0:
        return -1, -1
    for i in range(a):
        j = 0
        while j < i:
            if i * j == b:
                return i, j
            j += 1
    return a, 0


@rd.func
def early_returns(a, b):
    i, j = find_product(a, b)
    return i + 100, j


@rd.func
def lazy_generators(a, b):
    return any(k == 0 or a % k == 1 for k in (b, 3)), all(a // (b - k) > 0 for k in (b - 1, b - 2))


@pytest.mark.parametrize(
    "function",
    [integer_operators, logic, unpacking, carried_names, ranges, jumps, early_returns, lazy_generators],
    ids=lambda function: function.__name__,
)
def test_agrees_with_cpython(function, device):
    expected = [list(function(*pair)) for pair in PAIRS]
    assert evaluate(function, PAIRS, len(expected[0]), device) == expected


def test_float_operators_agree_with_cpython(device):
    @rd.func
    def operators(a, b):
        return a / b, a // b, a % b, a**2, abs(a) ** b, max(a, b), int(a), bool(a)

    rows = list(itertools.product([-7.5, -2.0, 0.25, 6.0], [-2.0, 0.75, 3.0]))
    assert_allclose(evaluate(operators, rows, 8, device, float), [operators(*row) for row in rows], rtol=1e-14)


def test_division_rounds_alike_at_run_time_and_comptime(device):
    @rd.func
    def rounding(a, b):
        return a // b, a % b, rd.cdiv(a, b), a / b, -7 // 2, 7 % -2, rd.cdiv(-7, 2), i32(-7) // 2

    folded = [-4, -1, -3, -4]
    expected = [[-4, 1, -3, -3.5, *folded], [-4, -1, -3, -3.5, *folded]]
    assert evaluate(rounding, [[-7, 2], [7, -2]], 8, device, float) == expected
    assert (rd.cdiv(-7, 2), rd.cdiv(np.uint32(7), 2)) == (-3, 4)


def test_promotion(device):
    @rd.func
    def promoted(n):
        rd.static_assert((i8(n) + i32(n)).dtype == i32 and (n * f16(n)).dtype == f16 and (u8(n) + 1).dtype == u8)
        rd.static_assert((f16(n) + bf16(n)).dtype == f32 and (f64(n) * 0.1).dtype == f64 and (n / n).dtype == f32)
        rd.static_assert(n.dtype in (float, int) and rd.CUBE_POS.dtype == i64)
        big, yes = u64(n) << 53, n > 0
        mixed = i8(-n) < u16(n), max(i8(-n), u16(3)), rd.minimum(u8(n), 300), u8(n) < 300
        return big + 1 > big, u16(500 * n) - u8(200 * n), yes + yes + yes + yes, 70000 * n * 40000, f64(n) * 0.1, *mixed

    assert evaluate(promoted, [[1]], 9, device, float) == [[True, 300, 4, 2_800_000_000, 0.1, True, 3, 1, True]]


def test_integers_wrap_and_floats_saturate(device):
    @rd.func
    def converted(n):
        wrapped = u8(250 * n) + 10, i8(127 * n) + 1, u32(-n), i32(n << 31), -u8(n), u32(n) << 31 >> 31, u8(250) + 10
        truncated = i32(-2.9 * n), u8(300.0 * n), u8(-1.0 * n), i32(math.nan * n)
        return *wrapped, *truncated, rd.bitcast(f32(n), u32), rd.mul_hi(u32(-n), 16)

    expected = [4, -128, 2**32 - 1, -(2**31), 255, 1, 4, -2, 255, 0, 0, 0x3F800000, 15]
    assert evaluate(converted, [[1]], 13, device) == [expected]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_maths(dtype, tolerance, device):
    @rd.func
    def maths(x):
        positive = rd.log(abs(x)), rd.log2(abs(x)), rd.log1p(abs(x)), rd.sqrt(abs(x)), rd.rsqrt(abs(x))
        rest = rd.exp(-abs(x) / 2), rd.exp2(x), rd.tanh(x), rd.sigmoid(x), rd.erf(x), rd.sin(x), rd.cos(x)
        return *positive, *rest, rd.floor(x), rd.ceil(x), rd.fma(x, x, 1), x**2.0

    def reference(x):
        positive = math.log(abs(x)), math.log2(abs(x)), math.log1p(abs(x)), abs(x) ** 0.5, abs(x) ** -0.5
        rest = math.exp(-abs(x) / 2), 2**x, math.tanh(x), 1 / (1 + math.exp(-x)), math.erf(x), math.sin(x), math.cos(x)
        return *positive, *rest, math.floor(x), math.ceil(x), x * x + 1, x * x

    values = [-20.0, -2.0, -0.375, 2.0**-20, 1.5, 100.0]
    results = evaluate(maths, np.array(values, dtype)[:, None], 16, device, float)
    assert_allclose(results, [reference(x) for x in values], rtol=tolerance)


def test_nan_and_infinity(device):
    @rd.func
    def special(x):
        return rd.isnan(x), rd.isfinite(x), x == x, rd.maximum(1.0, x), max(1.0, x), 1 / x, 1 / -0.0

    nan, inf = math.nan, math.inf
    expected = [[1, 0, 0, nan, 1, nan, -inf], [0, 0, 1, inf, inf, 0, -inf], [0, 1, 1, 1, 1, inf, -inf]]
    assert_array_equal(evaluate(special, [[nan], [inf], [0.0]], 7, device, float), expected)


def test_philox_gives_the_published_answer_for_zeros(device):
    assert evaluate(rd.philox, [[0, 0]], 4, device) == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


def test_only_what_python_evaluates_has_effects(device):
    @rd.func
    def bump(counts, column):
        counts[rd.CUBE_POS, column] += 1
        return rd.CUBE_POS

    @rd.launch
    def kernel(counts: Mut[Tensor[int]]):
        i = rd.CUBE_POS
        _ = i < 5 and bump(counts, 0) > 0
        _ = i < 5 or bump(counts, 1) > 0
        _ = 1 < bump(counts, 2) < bump(counts, 3)
        _ = any(bump(counts, 4) > limit for limit in (5, 2, 0))
        counts[bump(counts, 5), 6] += 1

    counts = np.zeros((8, 7), np.int64)
    kernel(counts, cubes=8, device=device)
    assert counts.sum(axis=0).tolist() == [5, 3, 8, 6, 17, 8, 8]


def test_return_leaves_only_its_own_function(device):
    @rd.func
    def first_negative(x: Array[i32]) -> int:
        for i in range(len(x)):
            if x[i] < 0:
                return i
        return -1

    @rd.launch
    def kernel(x: Tensor[i32], out: Mut[Tensor[int]]):
        row = rd.CUBE_POS
        out[row, 0] = first_negative(x[row])
        if out[row, 0] < 0:
            return
        out[row, 1] = 7

    out = np.zeros((2, 2), np.int64)
    kernel(np.array([[3, -1, -2], [1, 2, 3]], np.int32), out, cubes=2, device=device)
    assert out.tolist() == [[1, 7], [-1, 0]]


def test_results_take_their_annotated_types(device):
    @rd.func
    def signed_root(n) -> tuple[int, f64]:
        if n < 0:
            if n == -1:
                return -1, 1
            return -1, 0
        return 1, rd.sqrt(f64(n))

    assert evaluate(signed_root, [[-5], [-1], [2]], 2, device, float) == [[-1, 0], [-1, 1], [1, math.sqrt(2)]]


def test_an_index_may_start_negative_if_the_first_trip_does_not_use_it(device):
    @rd.launch
    def differences(x: Array[int], out: Mut[Array[int]]):
        previous = -1
        for i in range(len(x)):
            if i > 0:
                out[previous] = x[i] - x[previous]
            previous = i

    out = np.zeros(3, np.int64)
    differences(np.array([1, 4, 9, 16]), out, cubes=1, device=device)
    assert out.tolist() == [3, 5, 7]


def test_comptime_values(device):
    @dataclass(frozen=True)
    class Options:
        weights: tuple
        mode: str

    @rd.func
    def power(x, n: Comptime[int]):
        return 1 if n == 0 else x * power(x, n - 1)

    @rd.launch
    def kernel(x: Array[f32], out: Mut[Array[f32]], options: Comptime[Options], narrow: Comptime[type]):
        count = rd.comptime(len(options.weights))
        for j in rd.unroll(count - 1, -1, -1):
            out[0] += options.weights[j] * power(x[0], j)
        if options.mode.startswith("round"):
            out[1] = narrow(x[1])
        else:
            rd.static_assert(False, "the other branch is never compiled")

    out = np.zeros(2, np.float32)
    kernel(np.array([2, 2049], np.float32), out, Options((1, 10, 100), "rounded"), f16, cubes=1, device=device)
    assert out.tolist() == [421, 2048]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_generic_kernel_with_optional_arguments(dtype, device):
    @rd.launch
    def affine(x: Mut[Array[F]], scale: F, bias: Array[F] | None = None):
        i = rd.CUBE_POS
        x[i] *= scale
        if bias is not None:
            x[i] += bias[i] + F(1)

    start = np.array([1, 2, 3], dtype)
    x = start.copy()
    affine(x, 0.1, cubes=3, device=device)
    assert_array_equal(x, start * dtype(0.1))
    affine(x, 0, start, cubes=3, device=device)
    assert x.tolist() == [2, 3, 4]


def test_positions(device):
    @rd.launch
    def kernel(out: Mut[Tensor[int]]):
        counts = rd.CUBE_COUNT * 1000 + rd.CUBE_COUNT_X * 100 + rd.CUBE_COUNT_Y * 10 + rd.CUBE_COUNT_Z
        out[rd.CUBE_POS_Z, rd.CUBE_POS_Y, rd.CUBE_POS_X] = counts * 100 + rd.CUBE_POS

    out = np.zeros((2, 3, 4), np.int64)
    kernel(out, cubes=(4, 0, 2), device=device)
    assert not out.any()
    kernel(out, cubes=(4, 3, 2), device=device)
    assert_array_equal(out.ravel(), 2443200 + np.arange(24))


@rd.launch
def move(x: Tensor[int], out: Mut[Array[int]], row: int, column: int, to: int, divisor: int):
    out[to] = x[row][column] // divisor


#: The arguments of `move`, and what a device leaves in `out`. A quotient by zero has no set value.
SLIPS = [
    ((0, 2, 0, 1), [0, 9]),
    ((1, -1, 0, 1), [0, 9]),
    ((2, 0, 1, 1), [9, 0]),
    ((0, 0, 2, 1), [9, 9]),
    ((0, 0, -1, 1), [9, 9]),
    ((0, 0, 2, 0), [9, 9]),
]


@pytest.mark.parametrize(("arguments", "expected"), SLIPS)
def test_a_slip_is_raised_and_touches_no_other_memory(arguments, expected, device):
    lenient = rd.device(device, strict=False) if device == "interpret" else device
    x, memory = np.arange(1, 7).reshape(3, 2), np.full(4, 9)
    with pytest.raises(rd.KernelFault):
        move(x[:2], memory[1:3], *arguments, cubes=1, device=lenient)
    assert memory.tolist() == [9, *expected, 9]


@pytest.mark.parametrize("arguments", [*(arguments for arguments, _ in SLIPS), (0, 0, 0, 0)])
def test_the_strict_interpreter_points_at_the_slip(arguments):
    with pytest.raises(rd.KernelFault, match=r"out of range|division by zero") as caught:
        move(np.ones((2, 2), np.int64), np.zeros(2, np.int64), *arguments, cubes=1, device="interpret")
    assert "out[to] = x[row][column] // divisor" in str(caught.value)
