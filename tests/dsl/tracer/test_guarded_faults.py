"""What would fault does so where Python would reach it, and nowhere else."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor
from tests.support.devices import present


@pytest.fixture(params=["interpret", "cpu", "vulkan"])
def device(request):
    return present(request.param)


@rd.func
def guarded(i, table, n):
    total = table[1, i] if 0 <= i < table.shape[1] else 0
    total += (i != 0 and 100 // i) + (i == 0 or 100 % i) + (7 // n if n else 1)
    total += 0 <= i < table.shape[1] > table[0, i]
    total += any(table[0, i + d] > 5 if 0 <= i + d < table.shape[1] else False for d in (-1, 1))
    if i > 1000:
        total += table[n + 9][0] + table[0, n + 99] + int(len(table) // n / 2)
    for at in range(max(i, 0), table.shape[1]):
        total += table[0, at]
    while i > 0 and 12 % i:
        i -= 1
    if i == 0:
        return total
    return total + 12 // i


@rd.func
def unguarded(i, table, n):
    return table[n, i] if i > 0 else 0


@rd.func
def with_parts(i, function, parts):
    return function(i, *parts)


@rd.launch
def on_tiles(function: Comptime, at: Tensor[int], table: Tensor[int], n: int, out: Mut[Tensor[int]]):
    out.store(0, rd.elementwise(function, at.load(0, 16), table, n))


@rd.launch
def on_units(function: Comptime, at: Tensor[int], table: Tensor[int], n: int, out: Mut[Tensor[int]]):
    if rd.UNIT_POS < len(at):
        out[rd.UNIT_POS] = function(at[rd.UNIT_POS], table, n)


@rd.program
def on_tensors(function: Comptime, at: Tensor[int], table: Tensor[int], n: int, out: Mut[Tensor[int]]):
    out[:] = rd.elementwise(with_parts, at, function, (table, n))


TABLE = np.arange(10).reshape(2, 5) * 2
WAYS = [(on_tiles, {"cubes": 1}), (on_units, {"cubes": 1, "units": 16}), (on_tensors, {})]


@pytest.mark.parametrize(("way", "grid"), WAYS, ids=["tiles", "units", "tensors"])
def test_what_is_guarded_does_not_fault(way, grid, device):
    at, out = np.arange(-3, 10), np.zeros(13, int)
    way(guarded, at, TABLE, 0, out, **grid, device=device)
    assert out.tolist() == [guarded(i, TABLE, 0) for i in at.tolist()]


@pytest.mark.parametrize(("way", "grid"), WAYS[::2], ids=["tiles", "tensors"])
def test_an_element_function_faults_on_a_read_that_it_reaches(way, grid, device):
    out = np.zeros(3, int)
    way(unguarded, np.array([-7, 4, 1]), TABLE, 1, out, **grid, device=device)
    assert out.tolist() == [0, 18, 12]
    for at, row in (([0, 5, 1], 0), ([0, 1, 1], 2)):
        with pytest.raises(rd.KernelFault, match=r"(?s)out of range.*table\[n, i\]"):
            way(unguarded, np.array(at), TABLE, row, out, **grid, device=device)


def test_whole_tensors_fault_on_a_zero_divisor_and_not_on_padding(device):
    @rd.program
    def divided(x: Tensor[rd.i32], y: Tensor[rd.i32]):
        return x // y + x % y

    x, y = np.arange(111, dtype=np.int32).reshape(3, 37), np.arange(1, 38, dtype=np.int32)
    assert_array_equal(divided(x, y, device=device), x // y + x % y)
    assert divided(x[:0], y * 0, device=device).shape == (0, 37)
    with pytest.raises(rd.KernelFault, match=r"(?s)division by zero.*x // y"):
        divided(x, y - 37, device=device)
