"""Unit kernels at the edges of what the analyses prove, against the interpreter."""

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut
from tests.support.devices import present

pytestmark = pytest.mark.parametrize("name", ["cpu", "vulkan"])


@rd.launch
def wrapping(out: Mut[Array[int]], n: int):
    me, total = rd.UNIT_POS, rd.UNIT_POS
    for _ in range(n):
        total += 3 * 2**61
    total = total % 3 + ((n + 2**61 - 6) * 4 + me) // 4
    for _ in range(-(2**63) + n - me, 40 - 2**63, 8):
        total += 1
    for _ in range(n + me, 2**63 - 1, 2**62):
        total += 100
    if me > 63:
        total += len(out) % 7 // (me - 63)
    out[me] = total


@rd.launch
def agreeing(out: Mut[Array[int]], n: int):
    """The units of a cube or plane take each of these ways together, although what decides differs among them."""
    me, ours, total = rd.UNIT_POS, rd.shared(64, int), 0
    if n < rd.CUBE_POS:
        return
    for i in range(me, n * rd.CUBE_DIM, rd.CUBE_DIM):
        ours[me] = i
        rd.sync_cube()
        total += ours[63 - me] * i
        rd.sync_cube()
    for i in range(rd.UNIT_POS_PLANE, 128, rd.PLANE_DIM):
        total += rd.plane_max(i)
    at = rd.ABSOLUTE_POS
    for together in at >> 6 < n, at & -64 < n, at < 64 * n, at // rd.PLANE_DIM < 99, n < 9 and me < 64:
        if together:
            total += rd.plane_sum(total)
    out[me] = total


@pytest.mark.parametrize("kernel", [wrapping, agreeing])
def test_edges_of_the_analyses(name, kernel):
    device, found, wanted = present(name), np.zeros(64, int), np.ones(64, int)
    kernel(found, 5, cubes=1, units=64, device=device)
    kernel(wanted, 5, cubes=1, units=64, device=rd.device("interpret", plane_dim=device.plane_dim))
    np.testing.assert_array_equal(found, wanted)
