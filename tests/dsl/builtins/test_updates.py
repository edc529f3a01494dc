"""Scatters, atomics and `assert`, in tile kernels and unit kernels."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, i32, u32
from tests.support.devices import present
from tests.support.tiles import PLACES, QUICK_PLACES

RANDOM = np.random.default_rng(0)


@rd.launch
def scatters(x: Tensor[f32], rows: Tensor[i32], placed: Mut[Tensor[f32]], sums: Mut[Tensor[f32]], counts: Mut[Tensor]):
    first = rd.CUBE_POS * 8
    tile, where = x.load((first, 0), (8, 19)), rows.load(first, 8, fill=-1)
    placed.scatter(where, tile, mask=tile != 3)
    sums.scatter_add(where % 5 - 1, tile)
    counts[0].scatter_add(tile.astype(i32), 1, mask=(where >= 0)[:, None])
    counts[1:].scatter_add((where[:, None] & 1, tile.astype(i32)), 2)


@pytest.mark.parametrize("place", PLACES)
def test_scatters_are_clipped_and_masked(place):
    x, rows = RANDOM.integers(0, 9, (24, 19)).astype(np.float32), RANDOM.permutation(24).astype(np.int32) - 2
    placed, sums, counts = np.full((20, 17), -1, np.float32), np.ones((3, 21), np.float32), np.zeros((3, 7), np.int32)
    wanted = [array.copy() for array in (placed, sums, counts)]
    for row, values in zip(rows, x, strict=True):
        if 0 <= row < 20:
            np.copyto(wanted[0][row], values[:17], where=values[:17] != 3)
        if 0 <= row % 5 - 1 < 3:
            wanted[1][row % 5 - 1, :19] += values
        found = np.bincount(values.astype(int), minlength=9)[:7].astype(np.int32)
        wanted[2][0] += found * (row >= 0)
        wanted[2][1 + (row & 1)] += 2 * found
    scatters(x, rows, placed, sums, counts, cubes=3, device=present(place))
    for pair in zip((placed, sums, counts), wanted, strict=True):
        assert_array_equal(*pair)


@rd.launch
def updates(x: Tensor[f32], sums: Mut[Tensor[f32]], extremes: Mut[Tensor], tickets: Mut[Array[i32]]):
    tile = x[rd.CUBE_POS].load((0, 0), (3, 20))
    sums.atomic_add((-1, 2), tile, mask=tile > -5)
    extremes[0].atomic_min(0, tile[0].astype(extremes.dtype))
    extremes[1].atomic_max(0, tile[0].astype(extremes.dtype))
    ticket = rd.atomic_add(tickets, 0, 1)
    tickets[1 + ticket] = 7
    rd.atomic_max(sums, (2, 0), tile.max())


@pytest.mark.parametrize("place", QUICK_PLACES)
def test_atomics_from_tile_kernels(place):
    x = RANDOM.integers(-9, 9, (6, 3, 20)).astype(np.float32)
    sums, extremes, tickets = np.ones((3, 19), np.float32), np.zeros((2, 20), np.int32), np.zeros(8, np.int32)
    updates(x, sums, extremes, tickets, cubes=6, device=present(place))
    assert_array_equal(sums[:2, 2:], 1 + np.where(x > -5, x, 0).sum(0)[1:, :17])
    assert (sums[:2, :2] == 1).all() and sums[2].tolist() == [x.max()] + [1] * 18
    assert_array_equal(extremes, [x[:, 0].min(0, initial=0), x[:, 0].max(0, initial=0)])
    assert tickets.tolist() == [6, 7, 7, 7, 7, 7, 7, 0]
    with pytest.raises(rd.KernelFault, match="out of range"):
        updates(x, sums[:2], extremes, tickets * 0, cubes=6, device=present(place))


def test_the_interpreter_finds_races_with_scatters_and_atomics():
    @rd.launch
    def kernel(x: Mut[Tensor[f32]], case: Comptime[str]):
        if case == "repeated":
            x.scatter(rd.arange(4) // 2 + 2 * rd.CUBE_POS, rd.ones(4))
        elif case == "cubes":
            x.scatter(rd.arange(2) + rd.CUBE_POS, 1.0)
        else:
            x.atomic_add(0, x.load(0, 4))

    for case, message in ("repeated", "several elements"), ("cubes", "cube .0, 0, 0. writes"), ("read", "atomically"):
        with pytest.raises(rd.KernelFault, match=f"a race.*{message}"):
            kernel(np.zeros(4, np.float32), case, cubes=2, device="interpret")


@rd.launch
def counted(x: Array[int], counts: Mut[Array], sums: Mut[Array[f32]], least: Mut[Array[f32]]):
    if rd.ABSOLUTE_POS < len(x):
        value = x[rd.ABSOLUTE_POS]
        rd.atomic_add(counts, value, 1)
        rd.atomic_add(sums, rd.ABSOLUTE_POS % 64, f32(value % 4))
        rd.atomic_min(least, 1, f32(value))


def test_a_cpu_workers_own_table_loses_no_update():
    """Some of the bins lie beyond what a table holds, and the arrays have neighbours that must stay as they are."""
    for bins, count in (3, 5), (200, 100_003), (90_000, 300_001):
        x, floats = RANDOM.integers(0, bins, count), np.full(70, -0.0, np.float32)
        counts, least = np.ones(2 * bins, np.int64), np.full(3, np.inf, np.float32)
        counted(x, counts[:bins], floats[3:67], least, elements=count)
        assert_array_equal(counts, 1 + np.bincount(x, minlength=2 * bins))
        assert_array_equal(floats[3:67], np.bincount(np.arange(count) % 64, x % 4, 64))
        assert np.signbit(floats[:3]).all() and least.tolist() == [np.inf, x.min(), np.inf]
    with pytest.raises(rd.KernelFault, match="updated out of range"):
        counted(np.arange(64), counts[:60], floats[3:67], least, elements=64)
    assert_array_equal(counts[60:70], 1 + np.bincount(x)[60:70])


@rd.launch
def with_bits(x: Array[u32], totals: Mut[Array[u32]], found: Mut[Tensor[rd.u64]]):
    me, flags = rd.ABSOLUTE_POS, rd.shared(1, u32)
    if rd.UNIT_POS == 0:
        flags[0] = 0
    rd.sync_cube()
    rd.atomic_or(flags, 0, x[me])
    rd.atomic_and(totals, 0, ~x[me])
    rd.atomic_xor(totals, 1, x[me])
    rd.sync_cube()
    ballot = rd.plane_ballot(x[me] > 1000)
    for row, value in enumerate(
        (flags[0], ballot, rd.count_ones(ballot), rd.leading_zeros(x[me]), rd.trailing_zeros(x[me]))
    ):
        found[row, me] = value


def test_bitwise_atomics_ballots_and_counts(unit_device):
    width = rd.device(unit_device).plane_dim
    x = (RANDOM.integers(0, 2, 4 * width) << RANDOM.integers(0, 32, 4 * width)).astype(np.uint32)
    totals, found = np.uint32([2**32 - 1, 5]), np.zeros((5, len(x)), np.uint64)
    with_bits(x, totals, found, cubes=2, units=2 * width, device=unit_device)
    assert totals.tolist() == [~np.bitwise_or.reduce(x), np.bitwise_xor.reduce(x) ^ 5]
    assert_array_equal(found[0], np.bitwise_or.reduce(x.reshape(2, -1), 1).repeat(2 * width))
    votes = (x > 1000).reshape(4, width)
    assert found[1, ::width].tolist() == [sum(1 << int(lane) for lane in np.flatnonzero(plane)) for plane in votes]
    assert_array_equal(found[2], votes.sum(1).repeat(width))
    assert found[3].tolist() == [32 - int(value).bit_length() for value in x]
    assert found[4].tolist() == [int(value).bit_length() - 1 if value else 32 for value in x]


@rd.launch
def asserting(x: Tensor[f32], in_units: Comptime[bool]):
    if in_units:
        if rd.ABSOLUTE_POS < len(x):
            assert x[rd.ABSOLUTE_POS] >= 0, 'a "weight" is {negative}'
    else:
        assert (x.load(rd.CUBE_POS * 8, 8) >= 0).all()


@pytest.mark.parametrize("place", QUICK_PLACES)
@pytest.mark.parametrize("in_units", [False, True])
def test_an_assert_faults_at_its_line(in_units, place):
    x, grid = np.ones(13, np.float32), {"elements": 13} if in_units else {"cubes": 2}
    asserting(x, in_units, **grid, device=present(place))
    x[11] = -1
    with pytest.raises(
        rd.KernelFault, match='a "weight" is {negative}' if in_units else r"\.all\(\)' is false"
    ) as caught:
        asserting(x, in_units, **grid, device=present(place))
    assert caught.value.location.line == asserting.__wrapped__.__code__.co_firstlineno + (4 if in_units else 6)
