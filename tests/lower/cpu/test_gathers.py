"""Gathered rows that are read in place, copied a row at a time, found a trip ahead, or asked for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Mut, Tensor, f32, i32

ROWS, WIDTH, FILL = 12, 27, 7


def integers(*shape, low=-3, high=4, dtype=np.float32):
    return np.random.default_rng(len(shape)).integers(low, high, shape).astype(dtype)


def gathered(x, rows):
    return np.where(((rows >= 0) & (rows < len(x)))[:, None], x[rows % len(x)], FILL)


@rd.launch
def rearrange(x: Tensor[f32], rows: Tensor[i32], out: Mut[Tensor[f32]]) -> None:
    tile = x.gather(rows.load(0, ROWS), fill=FILL)
    out[0].store((0, 0), tile + tile[:, 5, None])
    out[1].store((0, 0), tile.ravel()[::-1].reshape(ROWS, WIDTH))
    squares = tile * tile
    out[2].store((0, 0), squares - squares.sum(axis=0))


def test_borrowed_rows_are_read_along_either_axis_and_never_overwritten():
    x, rows = integers(20, 40)[::-1, 3 : 3 + WIDTH], integers(ROWS, low=-4, high=25, dtype=np.int32)
    rearrange(x, rows, out := np.zeros((3, ROWS, WIDTH), np.float32), cubes=1)
    tile = gathered(x, rows)
    assert_array_equal(out, [tile + tile[:, 5, None], tile[::-1, ::-1], tile**2 - (tile**2).sum(axis=0)])


@rd.launch
def project(x: Tensor[f32], table: Tensor[i32], q: Mut[Tensor[f32]], trips: int) -> None:
    queries, total = q.load((0, 0), (2, WIDTH)), rd.zeros((2, WIDTH), f32)
    for trip in range(trips):
        if trip != 1:
            rows = table[trip].load(0, ROWS)
            total += queries @ x.gather(rows, fill=FILL).T @ x.gather(rows + 1, fill=FILL)
    q.store((0, 0), total)


def test_each_trip_gets_its_own_rows():
    x, q, table = integers(20, WIDTH), integers(2, WIDTH), integers(4, ROWS, low=-4, high=25, dtype=np.int32)
    for trips in 0, 1, 4:
        project(x, table[:trips], out := q.copy(), trips, cubes=1)
        terms = [q @ gathered(x, table[at]).T @ gathered(x, table[at] + 1) for at in range(trips) if at != 1]
        assert_array_equal(out, sum(terms, 0 * q))


@pytest.mark.slow
def test_the_rows_are_prefetched():
    specs = rd.Spec(["n", WIDTH], f32), rd.Spec(["t", ROWS], i32), rd.Spec([2, WIDTH], f32)
    assert "llvm.intr.prefetch" in rd.compile(project, *specs, int, target="cpu:x86-64-v3").mlir


@rd.launch
def weigh_heads(x: Tensor[f32], rows: Tensor[i32], w: Tensor[f32], out: Mut[Tensor[f32]], far: int) -> None:
    """The rows are the same on each trip, and the product is shallow enough to read them in place."""
    own = rows.load(0, 8)
    rd.prefetch(x[far, 0], own)
    for head in range(x.shape[1]):
        rd.prefetch(x, (own * far, head))
        rd.prefetch(x[:, head, ::2], rd.arange(6).reshape(2, 3))
        if head != 1:
            rd.prefetch(x[:, head], own)
            out[head].store((0, 0), w.load((0, 0), (3, 8)) @ x[:, head].gather(own * 2 - 1, fill=FILL))


def test_prefetching_rows_changes_nothing_wherever_it_points(device):
    x, w, rows = integers(20, 3, WIDTH), integers(3, 8), integers(8, low=-1, high=13, dtype=np.int32)
    weigh_heads(x, rows, w, out := np.zeros((3, 3, WIDTH), np.float32), 1 << 30, cubes=1, device=device)
    assert_array_equal(out, [(head != 1) * w @ gathered(x[:, head], rows * 2 - 1) for head in range(3)])


def test_prefetching_takes_rows_or_elements():
    @rd.launch
    def matrices(x: Tensor[f32]) -> None:
        rd.prefetch(x, rd.arange(4))

    with pytest.raises(rd.CompileError, match="rows or elements"):
        matrices(integers(2, 2, 2), cubes=1)
