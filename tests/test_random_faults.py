"""Faults that random kernels have found, each made small."""

import numpy as np

import rudac as rd
from rudac import Array, Mut


@rd.launch
def alike_arms(x: Array[int], out: Mut[Array[int]], n: int):
    me = rd.UNIT_POS
    a, b = x[me], x[me + 1]
    out[me] = a * n if a % 2 else b * me


def test_arms_that_differ_only_in_operands_stay_apart(unit_device):
    x, out = np.arange(3, 12), np.zeros(8, int)
    alike_arms(x, out, 100, cubes=1, units=8, device=unit_device)
    assert out.tolist() == [300, 5 * 1, 500, 7 * 3, 700, 9 * 5, 900, 11 * 7]
