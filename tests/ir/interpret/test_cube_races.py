"""The interpreter finds races between the cubes of a tile kernel, and only those."""

import numpy as np
import pytest

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32


@rd.launch
def racy(x: Mut[Tensor[f32]], how: Comptime[str]):
    row, ones = rd.CUBE_POS, rd.full((1, 4), 1.0, f32)
    if how == "accumulate":
        x.store((0, 0), x.load((0, 0), (1, 4)) + ones)
    elif how == "overlap":
        x[0].store(3 * row, ones[0])
    elif how == "read the last":
        x.store((row, 0), x.load((row - 1, 0), (1, 4)))
    elif how == "read the next":
        x.store((row, 0), x.load((row + 1, 0), (1, 4)))
    elif how == "element":
        x[1, 2] += 1
    elif how == "transposed":
        (x if row else x.T).store((row, 0), ones)
    elif how == "reversed":
        x[::-1][2 * row if row < 2 else 0, 5] = 1
    elif how == "gather":
        x.store((row, 0), x.gather(rd.arange(1) + 1)[:, :4])


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("accumulate", r"cube \(1, 0, 0\) reads index \(0, 0\), which cube \(0, 0, 0\) writes"),
        ("overlap", r"cube \(1, 0, 0\) writes index \(3,\), which cube \(0, 0, 0\) writes"),
        ("read the last", r"reads index \(0, 0\), which cube \(0, 0, 0\) writes"),
        ("read the next", r"writes index \(1, 0\), which cube \(0, 0, 0\) reads"),
        ("element", r"reads index \(1, 2\)"),
        ("transposed", r"writes index \(1, 0\)"),
        ("reversed", r"cube \(2, 0, 0\) writes index \(0, 5\), which cube \(0, 0, 0\) writes"),
        ("gather", r"writes index \(1, 0\), which cube \(0, 0, 0\) reads"),
    ],
)
def test_a_race_is_found_at_its_line(how, message):
    with pytest.raises(rd.KernelFault, match=message) as caught:
        racy(np.zeros((4, 8), np.float32), how, cubes=3, device="interpret")
    assert caught.value.location.function == "racy" and "x" in caught.value.location.text
    racy(np.zeros((4, 8), np.float32), how, cubes=1, device="interpret")
    racy(np.zeros((4, 8), np.float32), how, cubes=3, device=rd.device("interpret", strict=False))


@rd.launch
def interleaved(x: Mut[Tensor[f32]]):
    """All read row 0. Each writes row 1 under a mask, and row 2 through a stride, twice and past the edge."""
    base, mine = x[0].load(0, 16), rd.arange(16) % 3 == rd.CUBE_POS
    x[1].store(0, base + rd.CUBE_POS, mask=mine)
    for _ in range(2):
        own = x[2, rd.CUBE_POS :: 3]
        own.store(-2, own.load(-2, 16) + 1)


def test_cubes_may_share_reads_and_write_between_each_other():
    interleaved(x := np.ones((3, 7), np.float32), cubes=3, device="interpret")
    assert x.tolist() == [[1] * 7, [1, 2, 3, 1, 2, 3, 1], [3] * 7]


@rd.launch
def shifted(x: Mut[Tensor[f32]], shift: int):
    x[(rd.CUBE_POS + shift) % 4] += rd.CUBE_POS


@rd.program
def rounds(x: Mut[Tensor[f32]], count: int):
    for shift in range(count):
        shifted(x, shift, cubes=4)


def test_one_launch_is_ordered_after_another():
    rounds(x := np.zeros(4, np.float32), 4, device="interpret")
    assert x.tolist() == [6] * 4


def test_the_records_are_made_once_for_all_launches(monkeypatch):
    sizes, zeros = [], np.zeros
    x = zeros(100_000, np.float32)
    monkeypatch.setattr(np, "zeros", lambda shape, *args: sizes.append(np.prod(shape)) or zeros(shape, *args))
    rounds(x, 40, device="interpret")
    assert x[:4].tolist() == [60] * 4 and sum(sizes) < 4 * x.size
