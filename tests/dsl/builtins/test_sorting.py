"""Sorting, on tiles and in programs, against NumPy's stable sort."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32
from tests.support import stock_iree
from tests.support.devices import present
from tests.support.tiles import PLACES, QUICK_PLACES, assert_gives


def with_ties(shape, dtype=np.float32):
    """Few different values, among them the extremes, both zeros and NaN of both signs."""
    random = np.random.default_rng(shape)
    if dtype is np.bool_:
        return random.random(shape) < 0.5
    if np.issubdtype(dtype, np.integer):
        info = np.iinfo(dtype)
        others = random.integers(info.min, info.max, 20, dtype)
        return random.choice(np.array([info.min, info.max, 0, 1, *others, *(others ^ 1)], dtype), shape)
    others = random.standard_normal(20).astype(dtype)
    special = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf], dtype)
    return random.choice(np.concatenate([special, others, np.nextafter(others, dtype(9))]), shape)


def order_of(x, axis=-1, descending=False):
    """Reversing before and after a stable sort keeps ties in their order."""
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


def top_of(x, k, axis=-1, largest=True):
    positions = np.take(order_of(x, axis, largest), range(k), axis).astype(int)
    return np.take_along_axis(x, positions, axis), positions


@rd.func
def orders(x):
    return rd.sort(x), rd.argsort(x, 0, descending=True), *rd.topk(x, 3), *rd.topk(x, 2, axis=0, largest=False)


def expected_orders(x):
    return np.sort(x, kind="stable"), order_of(x, 0, True), *top_of(x, 3), *top_of(x, 2, 0, False)


@pytest.mark.parametrize("place", PLACES)
def test_tiles(place):
    x = with_ties((9, 21))
    assert_gives(orders, [x], expected_orders(x), present(place))


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.uint32, np.int64, np.uint64, np.float16, float])
@pytest.mark.parametrize("place", ["interpret", pytest.param("cpu", marks=pytest.mark.slow)])
def test_tiles_of_each_type(dtype, place):
    x = with_ties((5, 3, 13), np.dtype(dtype).type)
    assert_gives(orders, [x], expected_orders(x), present(place))


@pytest.mark.parametrize("place", QUICK_PLACES)
def test_tiles_of_one_line(place):
    @rd.func
    def lines(x):
        return rd.sort(x), rd.sort(x[:1]), rd.sort(x[:3], descending=True), rd.argsort(x.reshape(10, -1), None)

    x = with_ties(300, np.int32)
    assert_gives(lines, [x], [np.sort(x), x[:1], np.sort(x[:3])[::-1], order_of(x)], present(place))


@rd.func
def taken(x, indices):
    rows = rd.take_along_axis(x, indices % 4, 0)
    return rd.take_along_axis(x * 2, indices), rows[:, 1:], rd.take_along_axis(x[:1], indices[:, :3], axis=1)


@pytest.mark.parametrize("place", QUICK_PLACES)
def test_take_along_axis_broadcasts_and_counts_from_the_end(place):
    x, indices = with_ties((4, 11)), np.random.default_rng(0).integers(-11, 11, (4, 11), np.int8)
    expected = [np.take_along_axis(x * 2, indices, -1), np.take_along_axis(x, indices % 4, 0)[:, 1:]]
    assert_gives(taken, [x, indices], [*expected, np.take_along_axis(x[:1], indices[:, :3], 1)], present(place))
    for wrong in (11, -12):
        indices[2, 5] = wrong
        with pytest.raises(rd.KernelFault, match="an index into a tile is out of range"):
            assert_gives(taken, [x, indices], [*expected, x[:, :3]], present(place))


@rd.program
def sorted_and_top(x: Tensor, k: int, axis: Comptime[int]):
    return rd.sort(x, axis), *rd.topk(x, k, axis)


def check_program(x, k, axis, device):
    expected = np.sort(x, axis, kind="stable"), *top_of(x, k, axis)
    for found, wanted in zip(sorted_and_top(x, k, axis, device=device), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)
        assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("place", [x for x in QUICK_PLACES if x != "cuda:sm_80"])
def test_programs_take_any_length(place):
    for shape, k in ((3, 0), 0), ((0, 9), 2), ((2, 1), 1), ((35, 16), 0), ((3, 17), 17), ((2, 65), 40), ((2, 333), 5):
        check_program(with_ties(shape), k, -1, present(place))


@pytest.mark.long
def test_programs_take_long_rows():
    random = np.random.default_rng(0)
    for length, k in (128, 4), (129, 4), (4096, 1), (5001, 100), (70_001, 50), (70_001, 3000):
        rising = np.arange(length, dtype=np.float32)
        rows = with_ties(length), random.standard_normal(length, np.float32), rising, -rising, rising // 7 % 300
        check_program(np.stack(rows), k, -1, "cpu")


@pytest.mark.parametrize(("dtype", "axis"), [(np.float64, 0), (np.uint8, 1)])
def test_programs_take_any_axis_and_type(dtype, axis):
    check_program(with_ties((70, 5, 2), dtype)[:, ::-1], 4, axis, "interpret")


@pytest.mark.slow
def test_a_program_that_sorts_exports_as_linalg():
    text = stock_iree.linalg_of(sorted_and_top, rd.Spec(("rows", "n"), f32), rd.i64, -1)
    x = with_ties((3, 700))
    found = stock_iree.load(stock_iree.iree_compile(text), "sorted_and_top")(x, 5)
    for pair in zip(found, [np.sort(x), *top_of(x, 5)], strict=True):
        assert_array_equal(*pair)


@rd.program
def picked(x: Tensor[f32], indices: Tensor):
    return rd.take_along_axis(x, indices, axis=1)


def test_take_along_axis_in_a_program(device):
    x, indices = with_ties((4, 6, 3)), np.random.default_rng(0).integers(-6, 6, (4, 9, 3))
    for pair in (x, indices), (x[:1], indices), (x, indices[:, :, :1]), (x, indices[:, :0]):
        assert_array_equal(picked(*pair, device=device), np.take_along_axis(*pair, 1), strict=True)
    with pytest.raises(rd.KernelFault, match="index 6 is out of range for size 6, on axis 1 of 'x'"):
        picked(x, np.full((1, 1, 3), 6), device=device)
    with pytest.raises(rd.ArgumentError, match="do not broadcast"):
        picked(x, indices[:3], device=device)


def test_what_is_refused():
    @rd.launch
    def too_many(x: Mut[Tensor[f32]]):
        x.store(0, rd.topk(x.load(0, 4), 5)[0])

    with pytest.raises(rd.CompileError, match="cannot take 5 of the 4"):
        too_many(with_ties(4), cubes=1, device="interpret")
    for k in (-1, 5):
        with pytest.raises(rd.ArgumentError, match=f"cannot take {k} of the 4"):
            sorted_and_top(with_ties((2, 4)), k, -1, device="interpret")
    for indices in with_ties((1, 1, 1)), np.zeros((1, 1), int):
        with pytest.raises(rd.CompileError, match="needs integers with 3 axes"):
            picked(with_ties((1, 1, 1)), indices, device="interpret")
