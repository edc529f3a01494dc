"""What the interpreter reports, beyond the values that it computes."""

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor

LENIENT = rd.device("interpret", strict=False)


@rd.launch
def slips(x: Array[int], out: Mut[Array[int]], far: int, zero: int):
    out[0] = x[far]  # read
    out[far] = 1  # write
    out[1] = 7 // zero  # division
    out[2] = 5


@pytest.mark.parametrize("units", [None, 1])
def test_the_lenient_interpreter_faults_when_the_call_has_ended(units):
    out = np.full(3, 9)
    with pytest.raises(rd.KernelFault, match=r"index \(3,\) is out of range") as caught:
        slips(np.arange(3), out, 3, 0, cubes=1, units=units, device=LENIENT)
    assert out[[0, 2]].tolist() == [0, 5] and caught.value.location.text.endswith("# read")
    assert [place.text.split("# ")[1] for place in caught.value.locations] == ["read", "write", "division"]


@rd.launch(flush_denormals=True)
def tile_slips(x: Tensor[int], out: Mut[Array[int]], far: int, indexed: Comptime[bool]):
    tile = x[0].load((far,), (4,), fill=2)
    out.store((1,), tile)
    if indexed:
        out[0] = tile[far]


def test_tiles_clip_without_a_fault_and_their_indices_do_not():
    x, out = np.ones((2, 4), int), np.zeros(3, int)
    tile_slips(x, out, 4, False, cubes=1, device=LENIENT)
    assert out.tolist() == [0, 2, 2]
    with pytest.raises(rd.KernelFault, match=r"(?s)out of range.*tile\[far\]"):
        tile_slips(x, out, 4, True, cubes=1, device=LENIENT)


@rd.program
def aliases(x: Tensor[int], flag: bool):
    y = x + 1
    return y, y, y.T, y[0], y.reshape(-1), y if flag else x, x, x


def test_results_that_were_one_tensor_come_back_apart(device):
    x = np.arange(6).reshape(2, 3)
    found = aliases(x, True, device=device)
    assert [y.tolist() for y in found] == [y.tolist() for y in aliases.__wrapped__(x, True)]
    assert not any(np.shares_memory(y, other) for at, y in enumerate(found) for other in (x, *found[:at]))
