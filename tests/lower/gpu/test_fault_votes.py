"""A `while` loop with barriers ends after a fault in any one of its units."""

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, i32
from tests.support.devices import present


@rd.launch
def count_to(limits: Array[i32], out: Mut[Array[i32]], by_cube: Comptime[bool]):
    """The last unit reads the limit. If that is out of range it gets 0, which the count never meets."""
    limit = rd.shared(1, i32)
    count = i32(0)
    while True:
        count += 1
        mine = limits[1] if rd.UNIT_POS == rd.CUBE_DIM - 1 else i32(0)
        if by_cube:
            if rd.UNIT_POS == rd.CUBE_DIM - 1:
                limit[0] = mine
            rd.sync_cube()
            wanted = limit[0]
            rd.sync_cube()
        else:
            wanted = rd.plane_max(mine)
        if count == wanted:
            break
    out[rd.UNIT_POS] = count


@pytest.mark.parametrize("name", [pytest.param("vulkan:plane8", marks=pytest.mark.long), "vulkan", "cuda"])
@pytest.mark.parametrize("by_cube", [False, True])
def test_it_ends_only_after_a_fault(name, by_cube):
    device = present(name)
    out = np.zeros(device.plane_dim * (3 if by_cube else 1), np.int32)
    count_to(np.int32([0, 1100]), out, by_cube, cubes=1, units=len(out), device=device)
    assert (out == 1100).all()
    with pytest.raises(rd.KernelFault, match="out of range"):
        count_to(np.int32([0]), out, by_cube, cubes=1, units=len(out), device=device)
    assert (out == (1100 if device.is_interpreter else 1025)).all()
