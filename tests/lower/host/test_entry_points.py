"""A program's checks, allocations and results, as its caller sees them."""

from typing import TypeVar

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Mut, Tensor, f32

T = TypeVar("T")


@rd.launch
def put(out: Mut[Array], value: T):
    out[0] = rd.cast(value, out.dtype)


def test_a_late_refusal_leaves_arguments_unwritten(device):
    @rd.program
    def größe(ausgabe: Mut[Array], grenze: f32):
        for at in range(len(ausgabe)):
            put(ausgabe[at:], grenze, cubes=1)
            grenze *= 2
            rd.require(grenze < 10, 'zu groß: 大 "%s" \\ {}\nsecond line')

    with pytest.raises(rd.ArgumentError) as refusal:
        größe(out := np.zeros(3), 1.5, device=device)
    assert refusal.value.message == 'zu groß: 大 "%s" \\ {}\nsecond line'
    assert not out.any()
    größe(out, 1, device=device)
    assert out.tolist() == [1, 2, 4]


def test_results_without_axes_or_elements(device):
    @rd.program
    def make(x: Tensor):
        single = rd.empty((), x.dtype)
        put(single, len(x), cubes=1)
        return single, rd.empty((len(x), 0), bool), rd.empty(0, f32)

    results = make(np.zeros(3, np.int16), device=device)
    for found, wanted in zip(results, (np.int16(3), np.zeros((3, 0), bool), np.zeros(0, np.float32)), strict=True):
        assert_array_equal(found, wanted, strict=True)


def test_programs_without_a_launch(device):
    @rd.program
    def nothing():
        pass

    @rd.program
    def room(n: int, share: rd.f64):
        rd.require(n != 13, "unlucky")
        return rd.empty(int(n * share), f32)

    assert nothing(device=device) is None
    assert room(10, 0.99, device=device).shape == (9,)
    with pytest.raises(rd.ArgumentError, match="unlucky"):
        room(13, 1, device=device)


@pytest.mark.parametrize("returned", [False, True])
@pytest.mark.parametrize("shape", [(2**29, 2**29), (2**31, 2**31), (2**32, 2**32)])
def test_an_impossible_allocation_is_an_error(shape, returned):
    @rd.program
    def hoard(rows: int, columns: int):
        x = rd.empty((rows, columns), f32)
        put(x[rows - 1], 1, cubes=1)
        return x if returned else None

    with pytest.raises((rd.ArgumentError, rd.DeviceError), match=r"memory|rd\.empty"):
        hoard(*shape)
