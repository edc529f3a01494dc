"""Reductions and products that stop where a tile's elements become constant, against the interpreter."""

import math
from itertools import pairwise

import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f32, i32
from rudac.ir.accessors import launches
from rudac.lower import pipeline

WIDTH = 160


@rd.launch
def masked(x: Tensor[f32], v: Tensor[f32], out: Mut[Tensor[f32]], first: int, end: int, is_masked: bool):
    rows = x.load((0, 0), (16, WIDTH))
    out[0].store(0, rows.sum(axis=1))
    out[1].store(0, x.T.load((0, 0), (WIDTH, 16), fill=math.inf).min(axis=0))
    # Neither fill is neutral here.
    out[2].store(0, x.load((0, 0), (16, WIDTH), fill=1).sum(axis=1) + x.load((0, 0), (16, WIDTH), fill=5).max(axis=1))
    is_kept = (first + rd.arange(WIDTH) < end)[None, :]
    scores = 2 * x.load((0, 0), (16, WIDTH), fill=3)
    if is_masked:
        scores = rd.where(is_kept, scores, -math.inf)
    out[3].store(0, scores.max(axis=1))
    weights = rd.where((rd.arange(WIDTH, dtype=i32) < i32(x.shape[1] // 2))[None, :], x.load((0, 0), (16, WIDTH)), 0.0)
    out[4:].store((0, 0), weights @ v.load((0, 0), (WIDTH, 16)))
    for column in range(x.shape[1] // 2 + 9):
        out[3].store(0, out[3].load(0, 16) + weights[:, min(column, WIDTH - 1)])


@pytest.mark.parametrize("length", [0, 1, 37, 64, 129, WIDTH - 1])
def test_what_is_skipped_changes_no_bit(length):
    random = np.random.default_rng(length)
    x = random.integers(-9, 0, (16, length)).astype(np.float32)
    x[0] = -0.0
    lowest, highest = -(2**63), 2**63 - 1
    bounds = (0, 21), (30, 95), (50, 0), (lowest, 10), (highest - 9, 0), (-5, highest), (5, lowest)
    for number, (first, end) in enumerate(bounds):
        v = random.integers(-9, 9, (23 * number, 16)).astype(np.float32)
        v[-1:, 0] = np.inf
        found, wanted = np.zeros((2, 20, 16), np.float32)
        masked(x, v, found, first, end, number != 1, cubes=1)
        masked(x, v, wanted, first, end, number != 1, cubes=1, device="interpret")
        np.testing.assert_array_equal(found, wanted)
        np.testing.assert_array_equal(np.signbit(found[0]), np.signbit(wanted[0]))


def test_only_neutral_tails_are_skipped():
    x = np.zeros((16, 50), np.float32)
    traced = masked._trace((x, x, x, 0, 0, True), rd.device("cpu").machine, None, ahead_of_time=False)
    pipeline.transform(traced.program, traced.machine)
    (launch,) = launches(traced.program)
    ops = list(launch.body.walk())
    stops = [
        trim.name == "trim" and trim.args[op.attrs["axis"]].const is None
        for trim, op in pairwise(ops)
        if op.name == "reduce"
    ]
    assert stops == [True, True, False, False, True]
