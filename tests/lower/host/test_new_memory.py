"""A new tensor never shows what its memory held before, and running out of memory writes nothing."""

import itertools

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32
from tests.support.devices import present
from tests.support.watching import watching


@rd.launch
def copy(x: Array, out: Mut[Array], count: int):
    for at in range(count):
        out[at] = x[at]


@rd.program
def partly_written(x: Tensor, count: int):
    result, temporary, from_temporary = rd.empty_like(x), rd.empty_like(x), rd.empty_like(x)
    copy(x, result, count, cubes=1)
    copy(x, temporary, count, cubes=1)
    copy(temporary, from_temporary, len(x), cubes=1)
    return result, from_temporary, rd.empty(x.shape, x.dtype)


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_what_no_kernel_writes_shows_no_old_memory(name, dtype):
    for size in 3, 1001:
        for _ in range(3):
            partly_written(np.full(size, 70, dtype), size, device=present(name))
        results = partly_written(np.full(size, 5, dtype), 2, device=present(name))
        assert [result.tolist() for result in results] == [[5, 5] + [0] * (size - 2)] * 2 + [[0] * size]


@rd.launch
def in_tiles(out: Mut[Tensor[f32]], case: Comptime[str], n: int):
    x, y, ones = rd.CUBE_POS_X, rd.CUBE_POS_Y, rd.full((2, 4), 1.0)
    if case == "grid":
        out.store((x * 2, y * 4), ones)
    if case == "transposed":
        out.T.store((x * 2, y * 4), ones)
    if case == "rows":
        for start in range(0, n, 4):
            out[x].store(start, ones[0])
    if case == "elements":
        for column in range(n):
            out[x, column] = 1
    if case == "guarded" and x < n:
        out[x].store(y * 4, ones[0])
    if case == "sliced":
        out[:, :n].store((x * 2, y * 4), ones)
    if case == "gaps":
        out.store((x * 3, y * 4), ones)
    if case == "diagonal":
        out.store((x * 2, x * 4), ones)
    if case == "shifted":
        out.store((x * 2 + n, y * 4), ones)
    if case == "strided":
        out[:, ::2].store((x * 2, y * 4), ones)
    if case == "masked":
        out.store((x * 2, y * 4), ones, mask=rd.arange(4) < n)
    if case == "late start":
        for column in range(n // 4, 5):
            out[x, column] = 1
    if case == "broken off":
        for column in range(out.shape[1]):
            if column == n:
                break
            out[x, column] = 1
    if case == "repeated":
        for _ in range(n):
            out.store((x * 2, y * 4), ones)
    if case == "read":
        out.store((x * 2, y * 4), out.load((x * 2, y * 4), (2, 4)) + 1)


@rd.launch
def in_units(out: Mut[Array[f32]], n: int):
    if rd.ABSOLUTE_POS >= len(out) - n:
        return
    out[rd.ABSOLUTE_POS] = 1


@rd.launch
def striding(out: Mut[Tensor[f32]], n: int):
    for column in range(rd.UNIT_POS, n, 2):
        out[rd.CUBE_POS_X, column] = 1


@rd.program
def fresh(case: Comptime[str], rows: int, columns: int, x: int, y: int, n: int):
    out = rd.empty((rows, columns), f32)
    if case == "units":
        in_units(out, n, cubes=(x, y), units=8)
    elif case.endswith("striding"):
        striding(out, n, cubes=(x, y), units=2 if case == "striding" else 1)
    else:
        in_tiles(out, case, n, cubes=(x, y))
    return out


UNDERSTOOD = ["grid", "transposed", "rows", "elements", "guarded", "sliced", "repeated", "units", "striding"]


@pytest.mark.parametrize(
    "case",
    [
        *UNDERSTOOD,
        "gaps",
        "diagonal",
        "shifted",
        "strided",
        "masked",
        "late start",
        "broken off",
        "read",
        "half striding",
    ],
)
def test_a_tensor_is_cleared_unless_a_launch_writes_all_of_it(case):
    """The interpreter fills what is not cleared with NaN."""
    device = rd.device("interpret", target="vulkan:plane8", strict=False)
    cleared = []
    full = 0
    with watching("clear", lambda op, buffer, count: cleared.append(count)):
        for x, y, n in itertools.product((0, 2, 3), (1, 2), (0, 4, 5)):
            out = fresh(case, 3, 5, x, y, n, device=device)
            assert set(out.flat) <= {0, 1}
            full += bool(out.all())
            assert case not in UNDERSTOOD or cleared[-1] == (0 if out.all() else 15)
    assert full or case not in UNDERSTOOD


@rd.launch
def increment(x: Array[f32], out: Mut[Array[f32]]):
    out[0] = x[0] + 1


@rd.program
def hungry(x: Mut[Tensor[f32]], last_size: int, steps: int):
    for step in range(steps):
        temporary = rd.empty(last_size if step == steps - 1 else 1, f32)
        increment(x, temporary, cubes=1)
        increment(temporary, x, cubes=1)


@rd.program
def hungry_in_one_launch(x: Mut[Tensor[f32]], size: int):
    temporary = rd.empty(size, f32)
    temporary[:4] = x + 1
    x += temporary[:4]


def test_fusion_keeps_what_the_program_allocates(device):
    x = np.ones(4, np.float32)
    with pytest.raises(rd.DeviceError, match="memory"):
        hungry_in_one_launch(x, 1 << 43, device=device)
    hungry_in_one_launch(x, 10, device=device)
    assert x.tolist() == [3] * 4


@pytest.mark.parametrize("steps", [2, 100])
def test_running_out_of_memory_writes_nothing(device, steps):
    x = np.zeros(1, np.float32)
    with pytest.raises(rd.DeviceError, match="memory"):
        hungry(x, 1 << 43, steps, device=device)
    assert not x.any()
    hungry(x, 1 << 18, steps, device=device)
    assert x == 2 * steps
