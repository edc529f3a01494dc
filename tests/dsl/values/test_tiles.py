"""Tiles and tensor views against NumPy."""

import linecache
import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, f64, i32
from tests.support.devices import present

#: Small integers, so that every sum is exact in whatever order a device adds.
X = np.random.default_rng(0).integers(-9, 10, (3, 5)).astype(np.float32)


@pytest.fixture(params=["interpret", "cpu", "vulkan", "cuda", "cuda:sm_80", "vulkan:plane64"])
def device(request):
    return present(request.param)


@rd.launch
def flatten_results(function: Comptime[object], x: Tensor, n: int, out: Mut[Array[f64]]):
    """Writes the rank, the shape and the elements of each result."""
    at = 0
    for result in function(rd, x.load((0,) * x.ndim, rd.static(x.shape)), n):
        for number in (len(result.shape), *result.shape):
            out[at] = number
            at += 1
        if result.shape:
            out.store(at, result.reshape(-1))
        else:
            out[at] = result
        at += math.prod(result.shape)


def check(function, x, device, n=1):
    """The function takes `rd` and a tile in a kernel, and `np` and an array for the reference."""
    expected = [[np.ndim(result), *np.shape(result), *np.ravel(result)] for result in function(np, x.copy(), n)]
    out = np.zeros(sum(map(len, expected)))
    flatten_results(function, x, n, out, cubes=1, device=device)
    results = np.split(out, np.cumsum([len(numbers) for numbers in expected[:-1]], dtype=int))
    assert [result.tolist() for result in results] == expected


@rd.func
def broadcasting(xp, t, n):
    outer = xp.arange(3)[:, None] * 10 + xp.arange(9, 0, -2)
    return t + t[0], t * t[:, :1], n - t, outer, t[:, None, :] - t[:2], xp.full((2, 5), n) + t[1], t // 2, t % -4


@rd.func
def masks(xp, t, n):
    inside = (t > -4) & ~(t >= 5) | (t == n)
    return inside, xp.where(inside, t, -n), xp.where(inside[0], 1, t), inside * t, xp.maximum(t, t[2]), abs(t) ** 2


@rd.func
def reductions(xp, t, n):
    sums = t.sum(), t.sum(0), t.sum(axis=-1, keepdims=True), (t > 0).sum(1), t[:, None].sum((0, 2))
    extremes = (-abs(t) - 2).max(), (abs(t) + 2).min(1), t.max(0, keepdims=True), t.min(keepdims=True)
    return *sums, *extremes, (t > 6).any(1), (t > -6).all(0), t.any()


@rd.func
def slices(xp, t, n):
    return t[1], t[-1, -2], t[:, 3], t[1:, 1:4], t[::-1, ::2], t[..., None], t[None, :, -2:], t[:9, 4:0:-3]


@rd.func
def reshaping(xp, t, n):
    cube = xp.concatenate([t, -t, t[:2]]).reshape(2, -1, 5)
    joined = xp.concatenate((t[:, :2], t, t[:, 4:]), axis=1)
    return t.T, t.reshape(5, 3), t.T.reshape((15,)), cube.transpose(2, 0, 1), cube.sum(1), joined


@rd.func
def running_sums(xp, t, n):
    return xp.cumsum(t, 0), xp.cumsum(t, axis=-1), xp.cumsum(t), xp.cumsum(t > 0, 1)


@rd.func
def products(xp, t, n):
    return t @ t.T, t.T @ t, t @ t[0], t[:, 1] @ t, t[0] @ t[1], xp.dot(t[:1], t.T)


@rd.func
def assignments(xp, t, n):
    t[0] = t[2] * 2
    t[:, 1] = 7
    t[1:, 2:4] += t[0, :2]
    t[-1][-1] = n
    return (t,)


@rd.func
def loops(xp, t, n):
    total = 0
    for i in range(n + 2):
        total = total + t[i]
        if total.sum() > 0:
            total = -total
    first, _, last = t
    return total, first - last, sum(row * row for row in t)


@pytest.mark.parametrize(
    "function",
    [broadcasting, masks, reductions, slices, reshaping, running_sums, products, assignments, loops],
    ids=lambda function: function.__name__,
)
def test_agrees_with_numpy(function, device):
    check(function, X, device)


@pytest.mark.parametrize("n", [0, 1, 2])
def test_run_time_indices(n, device):
    @rd.func
    def indexed(xp, t, n):
        read = t[n] + 0, t[:, n + 2] + 0, t[2 - n, n]
        t[n] = t[0] + 1
        t[:, 4 - n] = t[:, n] * 2
        t[n, n + 1] -= 50
        return *read, t

    check(indexed, X, device, n)


def test_narrow_integers_wrap_but_their_sums_do_not(device):
    @rd.func
    def narrow(xp, t, n):
        return t + t, t * 3, t >> 2, t // 7, ~t, t.sum(), t.max(1), xp.cumsum(t, 1), t.astype(np.int8)

    check(narrow, np.array([[200, 255, 3], [128, 0, 77]], np.uint8), device)


def test_a_tile_is_a_value(device):
    @rd.launch
    def kernel(out: Mut[Tensor[int]]):
        original = changed = rd.arange(3)
        changed[0] = 9
        changed += 1
        out[0].store(0, original)
        out[1].store(0, changed)

    out = np.zeros((2, 3), np.int64)
    kernel(out, cubes=1, device=device)
    assert out.tolist() == [[0, 1, 2], [10, 2, 3]]


@rd.launch
def matmul(a: Tensor, b: Tensor, c: Mut[Tensor], total: Comptime[type]):
    i, j = rd.CUBE_POS_X * 4, rd.CUBE_POS_Y * 6
    acc = rd.zeros((4, 6), total)
    for k in range(0, a.shape[1], 5):
        acc += a.load((i, k), (4, 5)) @ b.load((k, j), (5, 6))
    c.store((i, j), acc)


@pytest.mark.parametrize(
    ("dtype", "total"), [(np.float16, f32), (ml_dtypes.bfloat16, f32), (np.float64, f64), (np.int8, i32)]
)
def test_ragged_matmul_accumulates_in_the_wide_type(dtype, total, device):
    rng = np.random.default_rng(1)
    a, b, c = rng.integers(-100, 100, (7, 13)), rng.integers(-100, 100, (13, 9)), np.zeros((7, 9), total.numpy)
    matmul(a.astype(dtype), b.astype(dtype), c, total, cubes=(2, 2), device=device)
    assert_array_equal(c, a @ b)


def test_f32_operands_keep_all_their_bits(device):
    c = np.zeros((2, 2), np.float32)
    matmul(np.full((2, 16), 1 + 2**-12, np.float32), np.ones((16, 2), np.float32), c, f32, cubes=1, device=device)
    assert_array_equal(c, 16.00390625)


@pytest.mark.parametrize(("i", "j"), [(0, 0), (2, 3), (-1, -2), (3, 0), (0, 5), (-2, 1), (1, -4), (-4, 8)])
def test_loads_and_stores_clip_to_the_view(i, j, device):
    @rd.launch
    def kernel(x: Tensor[f32], loaded: Mut[Tensor[f32]], stored: Mut[Tensor[f32]], i: int, j: int):
        loaded.store((0, 0), x.load((i, j), (2, 4), fill=-math.inf))
        numbers = rd.arange(1, 9).reshape(2, 4)
        stored[8:11, 8:13].store((i, j), numbers, mask=rd.arange(4) != 1)

    loaded, stored = np.zeros((2, 4), np.float32), np.zeros((19, 21), np.float32)
    kernel(X, loaded, stored, i, j, cubes=1, device=device)
    window, expected = np.s_[8 + i : 10 + i, 8 + j : 12 + j], np.zeros_like(stored)
    assert_array_equal(loaded, np.pad(X, 8, constant_values=-np.inf)[window])
    expected[window] = [[1, 0, 3, 4], [5, 0, 7, 8]]
    assert_array_equal(stored, np.pad(expected[8:11, 8:13], 8))


def test_gather(device):
    @rd.launch
    def kernel(x: Tensor[f32], rows: Array[i32], out: Mut[Tensor[f32]], column: Mut[Tensor[f32]]):
        indices = rows.load(0, 6)
        out.store((0, 0), x.gather(indices, fill=99))
        column.store((0, 0), x[:, 1].gather(indices.reshape(2, 3)))

    out, column = np.zeros((6, 5), np.float32), np.ones((2, 3), np.float32)
    kernel(X, np.array([2, 0, -1, 2, 3, 1], np.int32), out, column, cubes=1, device=device)
    missing = np.full(5, 99)
    assert_array_equal(out, [X[2], X[0], missing, X[2], missing, X[1]])
    assert_array_equal(column, [[X[2, 1], X[0, 1], 0], [X[2, 1], 0, X[1, 1]]])


@pytest.mark.parametrize(("a", "b"), [(1, 4), (-3, -1), (-9, 9), (4, 1), (9, -9), (0, 0)])
def test_views_follow_numpy(a, b, device):
    @rd.func
    def views(x, a, b):
        sliced = x[1, 2, a:b], x[0, a:, 3], x[1, 0, a:b:-2], x[0, :b:2, 0], x[1, 1, ::-1][a:], x[0, 0, :: 2**62]
        return *sliced, x.T[4, 1], x.mT[1, 3], x.transpose(1, 0, 2)[2, 1], x[..., 1][0], x[None][0, 1, 1]

    @rd.launch
    def kernel(x: Tensor[int], a: int, b: int, out: Mut[Tensor[int]]):
        for row, view in enumerate(views(x, a, b)):
            out[row, 0] = len(view)
            out[row].store(1, view.load(0, 5, fill=-1))

    x, out = np.arange(30).reshape(2, 3, 5), np.zeros((11, 6), np.int64)
    kernel(x, a, b, out, cubes=1, device=device)
    assert out.tolist() == [[len(view), *view, *[-1] * (5 - len(view))] for view in views(x, a, b)]


def test_a_view_carried_through_a_loop(device):
    @rd.launch
    def total(x: Array[f32], out: Mut[Tensor[f32]]):
        out[()] = 0
        while len(x) > 0:
            out[()] += x.load(0, 4).sum()
            x = x[4:]

    out = np.ones((), np.float32)
    total(X, out, cubes=1, device=device)
    assert out == X.sum()


@rd.func
def extremes(xp, t, n):
    along = t.argmax(0), t.argmin(axis=-1), t[None].argmax(1, keepdims=True)
    return *along, t.argmax(), t.argmin(keepdims=True), (t > 3).argmax(1), t[:, :1].argmax(1)


def test_argmax_finds_the_first_extreme_or_nan(device):
    awkward = X // 4
    awkward[0], awkward[1, 2:4] = -np.inf, np.nan
    for x in X // 4, awkward, X.astype(np.int8):
        check(extremes, x, device)


@rd.func
def conveniences(xp, t, n):
    means = t[:2].mean(0), t[:2, :4].mean(), t[:, 1:].mean(axis=1, keepdims=True), (t[:2] > 0).mean(0)
    joined = xp.stack((t, t * 2)), xp.stack([t[0], t[1], t[2]], axis=-1), xp.stack((t, -t), 1)
    return *means, *joined, xp.rint(t / 4), xp.rint(t), xp.clip(t, -2, n), xp.zeros_like(t)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_conveniences(dtype, device):
    check(conveniences, X.astype(dtype), device)


@rd.func
def nearest(xp, t, n):
    return (xp.rint(t),)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rint_beside_a_half(dtype, device):
    halves = np.array([0.5, 1.5, 2.5, 2.0 ** np.finfo(dtype).nmant - 0.5], dtype)
    x = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, np.inf), [dtype(np.inf)]])
    check(nearest, np.concatenate([x, -x]), device)


@rd.func
def clear(row, at):
    row[at] = 0


@rd.func
def cleared(row):
    for at in range(2):
        row[at] = 0
    return row


@rd.launch
def second_names(x: Mut[Tensor[f32]]):
    tile = x.load(0, 4)
    clear(tile, 3)
    half = tile[2:]
    half *= 0
    x.store(0, cleared(tile))


def test_a_change_that_only_numpy_would_show_is_warned_of():
    with pytest.warns(SyntaxWarning) as caught:
        second_names(x := np.ones(4, np.float32), cubes=1, device="interpret")
    lines = [linecache.getline(warning.filename, warning.lineno).strip() for warning in caught]
    assert lines == ["row[at] = 0", "half *= 0"] and x.tolist() == [0, 0, 1, 1]


@rd.func
def interleaving(xp, t, n):
    pairs = xp.stack((t[:, 1::2], -t[:, ::2]), axis=-1).reshape(3, -1)
    fours = xp.stack([t[:, at::4] * at for at in (3, 1, 2, 0)], axis=-1).reshape(3, -1)
    moved = pairs.T, pairs[:, 1:], pairs[n], t.reshape(3, -1, 2).reshape(3, -1), t[:, 2::3], (t > 0)[:, ::2]
    return pairs, fours, pairs.sum(1), fours @ t.T, *moved


@pytest.mark.parametrize(("width", "dtype"), [(12, np.int32), (148, np.float32)])
def test_interleaving(width, dtype, device):
    check(interleaving, np.random.default_rng(1).integers(-9, 10, (3, width)).astype(dtype), device)
