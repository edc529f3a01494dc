"""The kernels of maps, reductions and scans, at sizes and layouts that reach each of their schedules."""

import ml_dtypes
import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f32, i32
from rudac.lower.tensor.kernels import reductions, row_schedules
from tests.support.devices import present


@pytest.fixture(params=["cpu", pytest.param("vulkan", marks=pytest.mark.slow)])
def device(request):
    return present(request.param)


def random(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def whole(*shape):
    """Small integers, whose sums are exact in any order."""
    return np.round(random(*shape) * 4)


@rd.program
def combine(x: Tensor[f32], y: Tensor[f32], out: Mut[Tensor[f32]]) -> Tensor[f32]:
    difference = x - y
    out += difference * 2
    return difference * rd.arange(difference.shape[-1]).astype(f32)


@pytest.mark.parametrize("width", [0, 1, 2, 3, 5, 12, 33, 70, 2100])
def test_maps_broadcast_and_stride_at_any_width(device, width):
    rows = 4300 // max(width, 3)
    x = random(2, rows, width)
    gappy = random(2, rows + 1, width + 2)[:, 1:, 1:-1]
    others = [x + 1, x[:1, :1], x[:, :, :1], x[:1, :, :1], x[:, :1], x[:1, :1, :1], gappy]
    for first, second in [*((x, y) for y in others), (x[:1, :1], x), (gappy, x[:, :, :1])]:
        for out in np.ones_like(x), np.ones((2, rows + 1, width + 1), np.float32)[:, :-1, :-1]:
            result = combine(first, second, out, device=device)
            np.testing.assert_array_equal(result, (first - second) * np.arange(width, dtype=np.float32))
            np.testing.assert_array_equal(out, 1 + (first - second) * 2)


@rd.program
def rearranged(x: Tensor[f32], y: Tensor[f32], out: Mut[Tensor[f32]]) -> tuple[Tensor[f32], Tensor[f32]]:
    out.T[::2] = x[::-2] + 1
    return x + y.T, x[:, ::3] * 2


@pytest.mark.parametrize("shape", [(1, 1), (1, 70), (70, 1), (3, 900), (900, 3), (67, 131)])
def test_maps_of_transposed_and_stepped_views(device, shape):
    x, y, out = random(*shape), random(*shape[::-1]) * 3, np.zeros(shape[::-1], np.float32)
    total, stepped = rearranged(x, y, out, device=device)
    np.testing.assert_array_equal(total, x + y.T)
    np.testing.assert_array_equal(stepped, x[:, ::3] * 2)
    np.testing.assert_array_equal(out.T[::2], x[::-2] + 1)
    assert not out.T[1::2].any()


@rd.program
def narrow(x: Tensor[rd.bf16], mask: Tensor[bool], table: Tensor[rd.u8]) -> tuple[Tensor[rd.bf16], Tensor[rd.u8]]:
    kept = rd.where(mask, x, 0.0)
    return kept - kept.max(axis=1, keepdims=True), table[rd.arange(len(table))[::-1]] + 1


@pytest.mark.parametrize("width", [5, 31, 63, 95, 100])
def test_the_last_vector_of_a_row_of_narrow_elements(device, width):
    x, table = whole(9, width).astype(ml_dtypes.bfloat16), abs(whole(4, width)).astype(np.uint8)
    mask = whole(9, width + 1)[:, 1:] > 0
    centred, rows = narrow(x, mask, table, device=device)
    kept = np.where(mask, x.astype(np.float32), 0)
    np.testing.assert_array_equal(centred.astype(np.float32), kept - kept.max(axis=1, keepdims=True))
    np.testing.assert_array_equal(rows, table[::-1] + 1)


@rd.program
def normalised(x: Tensor[f32], scale: Tensor[f32], axis: rd.Comptime[int]) -> tuple[Tensor[f32], Tensor[f32]]:
    weights = rd.exp(x - x.max(axis=axis, keepdims=True))
    total = weights.sum(axis=axis, keepdims=True)
    return rd.log(total), weights / total * scale


#: Short rows, rows with a remainder, and rows that are cut into pieces, with as many and as few of them.
SHAPES = [(1, 1), (0, 5), (70, 1), (300, 3), (37, 10), (9, 45), (3, 1100), (2, 70001), (2100, 35)]


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_with_their_producers_and_consumers(device, axis):
    for shape in SHAPES:
        x = random(*shape) if axis else random(*shape[::-1])
        for scale in random(x.shape[1]), random(1):
            logarithm, result = normalised(x, scale, axis, device=device)
            weights = np.exp(x.astype(float) - x.max(axis, keepdims=True, initial=-np.inf))
            total = weights.sum(axis, keepdims=True)
            np.testing.assert_allclose(logarithm, np.log(total), atol=3e-6)
            np.testing.assert_allclose(result, weights / total * scale, rtol=3e-6)


@rd.program
def centred(x: Tensor[f32], y: Tensor[f32]) -> Tensor[f32]:
    weights = rd.exp2(x)
    return weights / weights.max(axis=1, keepdims=True) + y


@pytest.mark.parametrize("width", [1, 40, reductions._KEPT_ELEMENTS + 1])
def test_passes_of_different_lengths_and_rows_too_long_to_keep(width):
    rows = row_schedules._FEW_ROWS
    x, y = whole(rows, width), whole(1, 40 if width == 1 else 1)[0]
    np.testing.assert_array_equal(centred(x, y), np.exp2(x - x.max(1, keepdims=True)) + y)


@rd.program
def totals(x: Tensor[f32], y: Tensor[f32]) -> tuple[Tensor[f32], Tensor[f32], Tensor[f32]]:
    return (x * y).sum(), x.sum(axis=(0, 2)), x.min(axis=1)


@pytest.mark.parametrize("shape", [(0, 1, 3), (1, 1, 1), (5, 7, 3), (3, 2, 50), (40, 50, 41)])
def test_reductions_over_several_axes(device, shape):
    for x in whole(*shape), whole(*(size + 1 for size in shape))[1:, 1:, 1:]:
        y = whole(1, 1, shape[2])
        expected = (x * y).sum(), x.sum(axis=(0, 2)), x.min(axis=1)
        for result, wanted in zip(totals(x, y, device=device), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


@rd.program
def row_sums(x: Tensor[f32]) -> Tensor[f32]:
    return x.sum(axis=1)


def test_long_sums_stay_accurate_and_keep_infinities():
    x = np.full((row_schedules._FEW_ROWS, 1 << 19), 0.1, np.float32)
    x[0, 5], x[1, 5], x[1, -5], x[2, :9000] = np.inf, np.inf, -np.inf, 3e38
    with np.errstate(all="ignore"):
        expected = x.sum(axis=1, dtype=float).astype(np.float32)
    np.testing.assert_allclose(row_sums(x), expected, rtol=1.5e-6)


@rd.program
def places(x: Tensor[f32]) -> tuple[Tensor[rd.i64], Tensor[rd.i64]]:
    return x.argmax(axis=1), x.argmin(axis=0)


@pytest.mark.parametrize("shape", [(1, 1), (50, 3), (4, 300), (2, 70001), (2100, 35)])
def test_the_first_extreme_or_the_first_nan_is_found(device, shape):
    x = whole(*shape).clip(-3, 3)
    x[-1] = -np.inf
    x[0, shape[1] // 2 :: 7] = np.nan
    greatest, least = places(x, device=device)
    np.testing.assert_array_equal(greatest, x.argmax(axis=1))
    np.testing.assert_array_equal(least, x.argmin(axis=0))


@rd.program
def running(x: Tensor[i32]) -> tuple[Tensor[rd.i64], Tensor[rd.i64]]:
    return rd.cumsum(x * 3, axis=1), rd.cumsum(x, axis=0)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (1, 1), (50, 3), (3, 50), (2, 2500), (700, 9)])
def test_scans(device, shape):
    x = whole(*shape).astype(np.int32)
    along, down = running(x, device=device)
    np.testing.assert_array_equal(along, np.cumsum(x * 3, axis=1))
    np.testing.assert_array_equal(down, np.cumsum(x, axis=0))
