"""The conformance suite of unit kernels: each test runs on every device."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32

RANDOM = np.random.default_rng(0)


def lenient(device):
    """The interpreter, as a device behaves. A false flag of its own keeps the variants of "assembled" apart."""
    return rd.device(device, strict=False if device.strict is True else "") if device.name == "interpret" else device


@rd.func
def squash(x: f32, cap: f32) -> f32:
    return cap * rd.tanh(x / cap)


@rd.launch
def row_sum(x: Array[rd.Float], out: Mut[Array[f32]], width: int, cap: f32, capped: Comptime[bool]) -> None:
    total = f32(0)
    for i in range(rd.UNIT_POS, width, rd.PLANE_DIM):
        total += f32(x[rd.CUBE_POS_X * width + i])
    total = rd.plane_sum(total)
    if capped:
        total = squash(total, cap)
    if rd.UNIT_POS == 0:
        out[rd.CUBE_POS_X] = total


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_plane_sums_a_row(unit_device, dtype):
    for width in (0, 3, 64, 101):
        x, out = RANDOM.standard_normal((5, width)).astype(dtype), np.empty(5, np.float32)
        row_sum(x, out, width, 30.0, capped=True, cubes=5, units=unit_device.plane_dim, device=unit_device)
        assert_allclose(out, 30 * np.tanh(x.astype(float).sum(axis=1) / 30), atol=1e-5)


@rd.launch
def positions(out: Mut[Tensor[int]]):
    unit, cube = (rd.UNIT_POS_X, rd.UNIT_POS_Y, rd.UNIT_POS_Z), (rd.CUBE_POS_X, rd.CUBE_POS_Y, rd.CUBE_POS_Z)
    sizes = rd.CUBE_DIM, rd.CUBE_DIM_X, rd.CUBE_DIM_Y, rd.CUBE_DIM_Z, rd.CUBE_COUNT, rd.CUBE_COUNT_Y
    flat = rd.UNIT_POS, rd.CUBE_POS, rd.ABSOLUTE_POS, rd.PLANE_POS, rd.UNIT_POS_PLANE
    for at, value in enumerate((*unit, *cube, *sizes, *flat)):
        out[at, rd.ABSOLUTE_POS_Z, rd.ABSOLUTE_POS_Y, rd.ABSOLUTE_POS_X] = value


def test_positions(unit_device):
    out = np.zeros((17, 4, 9, 14), int)
    positions(out, cubes=(2, 3, 2), units=(7, 3, 2), device=unit_device)
    z, y, x = np.indices(out.shape[1:])
    unit, cube = x % 7 + y % 3 * 7 + z % 2 * 21, x // 7 + y // 3 * 2 + z // 2 * 6
    wanted = x % 7, y % 3, z % 2, x // 7, y // 3, z // 2, 42, 7, 3, 2, 12, 3, unit, cube, cube * 42 + unit
    assert_array_equal(out, np.broadcast_arrays(*wanted, *divmod(unit, unit_device.plane_dim)))


@rd.launch
def axpy(a: f32, x: Array[f32], y: Mut[Array[f32]]):
    if rd.ABSOLUTE_POS >= len(y):
        return
    y[rd.ABSOLUTE_POS] += a * x[rd.ABSOLUTE_POS]


def test_elements_cover_every_length(unit_device):
    for count in (0, 1, 255, 1025, 3000):
        x, y = np.arange(count, dtype=np.float32), np.ones(count, np.float32)
        axpy(2.0, x, y, elements=count, device=unit_device)
        assert_array_equal(y, 2 * x + 1)


def test_awkward_arrays(unit_device):
    misaligned = np.zeros(25, np.uint8)[1:].view(np.float32)
    misaligned[:] = [0, 3, 1, 4, 2, 5]
    frozen = np.broadcast_to(misaligned.copy(), 6)
    for x in (np.arange(6, dtype=np.float32).reshape(2, 3).T, misaligned, frozen, frozen.astype(">f4")):
        y = np.ones(12, np.float32)
        axpy(1.0, x, y[::-2], elements=6, device=unit_device)
        assert y.tolist() == [1, 6, 1, 3, 1, 5, 1, 2, 1, 4, 1, 1]
    axpy(1.0, y[:2:2], y[1:2], elements=1, device=unit_device)
    axpy(1.0, np.array(2, np.float32), single := np.array(1, np.float32), elements=1, device=unit_device)
    assert (y[1], single) == (7, 3)
    with pytest.raises(rd.ArgumentError, match="overlaps"):
        axpy(1.0, y, y, elements=12, device=unit_device)


@rd.launch
def swap_up(a: Mut[Array[int]], b: Mut[Array[int]]):
    a[rd.UNIT_POS], b[rd.UNIT_POS] = b[rd.UNIT_POS] + 10, a[rd.UNIT_POS] + 10


def test_interleaved_outputs_keep_each_other(unit_device):
    both = np.arange(6)
    swap_up(both[::2], both[1::2], cubes=1, units=3, device=unit_device)
    assert both.tolist() == [11, 10, 13, 12, 15, 14]


@rd.launch
def mark_last(out: Mut[Array[int]]):
    if rd.CUBE_POS_Y >= rd.CUBE_COUNT_Y - 2:
        out[rd.CUBE_COUNT_Y - 1 - rd.CUBE_POS_Y] = rd.CUBE_POS_Y * 40000


def test_grid_limits(unit_device):
    out, count = np.zeros(2, int), 500 if unit_device.name == "interpret" else 70001
    mark_last(out, cubes=0, units=1, device=unit_device)
    assert not out.any()
    mark_last(out, cubes=(1, count, 1), units=1, device=unit_device)
    assert out.tolist() == [(count - 1) * 40000, (count - 2) * 40000]
    for grid in (
        {"cubes": 1, "units": -1},
        {"cubes": 1, "units": (64, 64)},
        {"elements": -1},
        {"cubes": 1, "elements": 1},
    ):
        with pytest.raises(rd.ArgumentError, match=r"units|elements"):
            mark_last(out, **grid, device=unit_device)


@rd.launch
def shifted(x: Array[int], out: Mut[Array[int]], by: int):
    out[rd.UNIT_POS + by] = x[rd.UNIT_POS - by] + x[rd.UNIT_POS * by * by] + x[by] + 100 // (by - 3)


def test_a_slip_is_raised_and_touches_no_other_memory(unit_device):
    x = np.arange(1, 21)
    for by in (-30, -5, 0, 3, 11, 2**32, -(2**63)):
        out, at = np.zeros(30, int), lambda i: int(x[i]) if 0 <= i < 20 else 0
        with pytest.raises(rd.KernelFault):
            shifted(x, out[5:25], by, cubes=1, units=24, device=lenient(unit_device))
        wanted = [at(u - by) + at(u * by * by) + at(by) + (by != 3 and 100 // (by - 3)) for u in range(-by, 20 - by)]
        assert out.tolist() == [0] * 5 + [w * (0 <= u < 24) for u, w in enumerate(wanted, -by)] + [0] * 5


@rd.func
def first_negative(x):
    for i in range(len(x)):
        if x[i] < 0:
            return i
    return -1


@rd.func
def wander(n, x):
    """Loops and exits that differ from unit to unit."""
    steps, left = 0, n + 1
    while left != 1:
        left, steps = left // 2 if left % 2 == 0 else 3 * left + 1, steps + 1
    a, b, total = 0, 1, 0
    for i in range(n % 11):
        a, b = b, a + b
        if i == 2:
            continue
        for j in range(i, 40, n % 3 + 1):
            if j * i > 50:
                break
            total += j - 7 // (i + 1)
    return steps, a, total, first_negative(x[n % 4 :]), (n - 7) // 2, (n - 7) % -2, rd.cdiv(-n, 2)


@rd.launch
def each_unit(function: Comptime, x: Array[int], out: Mut[Tensor[int]]):
    for at, value in enumerate(function(rd.ABSOLUTE_POS, x)):
        out[rd.ABSOLUTE_POS, at] = value


def test_divergent_control_flow_means_what_python_does(unit_device):
    x, out = np.array([3, -1, -2, 5]), np.zeros((90, 7), int)
    each_unit(wander, x, out, cubes=2, units=45, device=unit_device)
    assert_array_equal(out, [wander(n, x) for n in range(90)])


@rd.func
def bump(counts):
    rd.atomic_add(counts, 0, 1)
    return True


@rd.launch
def promotions(counts: Mut[Array[rd.i32]], big: rd.u64, small: rd.u16, byte: rd.u8, x: f32, out: Mut[Array[f32]]):
    i = rd.UNIT_POS
    if i < 5 and bump(counts) and i == 0:
        flag = big + 1 > big
        for at, value in enumerate((flag, small - byte, flag + flag + flag + flag, rd.tanh(x), (x / -50) ** 2.0)):
            out[at] = f32(value)


def test_promotion_short_circuits_and_maths(unit_device):
    counts, out = np.zeros(1, np.int32), np.zeros(5, np.float32)
    promotions(counts, 2**53, 500, 200, 100.0, out, cubes=1, units=8, device=unit_device)
    assert [*counts, *out] == [5, 1, 300, 4, 1, 4]


@rd.launch
def plane_operations(x: Array, out: Mut[Tensor]):
    value, lane = x[rd.ABSOLUTE_POS], rd.UNIT_POS_PLANE
    totals = rd.plane_sum(value), rd.plane_min(value), rd.plane_max(value), rd.plane_prod(value % 2 * 2 - 1)
    votes = rd.plane_all(value > 0), rd.plane_any(value > 5), rd.plane_sum(value > 2)
    moves = rd.plane_broadcast(value, 1), rd.plane_shuffle(value, int(value) % 4), rd.plane_shuffle_xor(value, 3)
    scans = rd.plane_inclusive_sum(value), rd.plane_exclusive_sum(value), rd.plane_shuffle(lane % 2 == 0, 3 - lane % 4)
    for at, result in enumerate((*totals, *votes, *moves, *scans)):
        out[at, rd.ABSOLUTE_POS] = rd.cast(result, out.dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int64, np.int8])
def test_plane_operations(unit_device, dtype):
    width, lanes = unit_device.plane_dim, np.arange(unit_device.plane_dim)
    x = RANDOM.integers(0, 7, (6, width))
    x[0], x[1] = 1, x[1] % 5
    out = np.zeros((13, x.size), dtype)
    plane_operations(x.astype(dtype), out, cubes=2, units=3 * width, device=unit_device)
    totals = [
        f(axis=1, keepdims=True)
        for f in (x.sum, x.min, x.max, (x % 2 * 2 - 1).prod, (x > 0).all, (x > 5).any, (x > 2).sum)
    ]
    moves = x[:, 1:2], np.take_along_axis(x, x % 4, 1), x[:, lanes ^ 3], x.cumsum(1), x.cumsum(1) - x, lanes % 2
    assert_array_equal(out, np.reshape(np.broadcast_arrays(*totals, *moves), out.shape).astype(dtype))


@rd.launch
def plane_per_row(x: Tensor[f32], out: Mut[Array[f32]]):
    row = rd.ABSOLUTE_POS // rd.PLANE_DIM
    if row < len(x):
        peak = -np.inf
        for column in range(rd.UNIT_POS_PLANE, x.shape[1], rd.PLANE_DIM):
            peak = rd.maximum(peak, x[row, column])
        peak = rd.plane_max(peak)
        if rd.UNIT_POS_PLANE == 0:
            out[row] = peak


def test_planes_of_one_cube_may_diverge(unit_device):
    x, out = -RANDOM.random((7, 45), np.float32), np.zeros(7, np.float32)
    x[2, 11] = np.nan
    plane_per_row(x, out, cubes=2, units=4 * unit_device.plane_dim, device=unit_device)
    assert_array_equal(out, x.max(axis=1))


@rd.launch
def first_plane_only(out: Mut[Array[int]]):
    staged, total = rd.shared(rd.CUBE_DIM, int), 0
    for i in range(rd.UNIT_POS, len(out) + 3, rd.CUBE_DIM):
        total += i
    staged[rd.UNIT_POS] = total
    rd.sync_cube()
    if rd.PLANE_POS == 0:
        total = rd.plane_sum(staged[rd.UNIT_POS])
    if rd.UNIT_POS < rd.PLANE_DIM:
        total = rd.plane_sum(total)
    out[rd.UNIT_POS] = total


def test_a_plane_operation_in_one_plane_of_several(unit_device):
    width, out, wanted = unit_device.plane_dim, np.zeros(128, int), np.arange(128)
    first_plane_only(out, cubes=1, units=128, device=unit_device)
    wanted[:3] += wanted[:3] + 128
    wanted[:width] = wanted[:width].sum() * width
    assert_array_equal(out, wanted)


@rd.launch
def prefix_sums(x: Mut[Tensor[rd.i32]], rounds: int):
    staged, me = rd.shared(rd.CUBE_DIM, rd.i32), rd.UNIT_POS
    value, history = x[rd.CUBE_POS, me], rd.local(2, rd.i32)
    history[0], history[1] = value, 0
    for _ in range(rounds):
        distance = 1
        while distance < rd.CUBE_DIM:
            staged[me] = value
            rd.sync_cube()
            if me >= distance:
                value += staged[me - distance]
            rd.sync_cube()
            distance *= 2
        history[me % 2] += 1
    if rd.CUBE_POS == 1:
        x[1, me] = value
        rd.sync_cube()
        value = x[1, rd.CUBE_DIM - 1 - me]
        rd.sync_cube()
    x[rd.CUBE_POS, me] = value + history[0] - history[1]


@pytest.mark.parametrize("units", [3, 70])
def test_barriers_in_loops_and_branches(unit_device, units):
    x = RANDOM.integers(0, 9, (3, units), np.int32)
    wanted = x.cumsum(1).cumsum(1)
    wanted[1] = wanted[1, ::-1]
    wanted += x + np.where(np.arange(units) % 2, -2, 2)
    prefix_sums(x, 2, cubes=3, units=units, device=unit_device)
    assert_array_equal(x, wanted)


@rd.launch
def tiled_matmul(a: Tensor[rd.f16], b: Tensor[f32], c: Mut[Tensor[f32]]):
    left, right = rd.shared((8, 8), rd.f16), rd.shared((8, 8), f32)
    x, y, row, column = rd.UNIT_POS_X, rd.UNIT_POS_Y, rd.ABSOLUTE_POS_Y, rd.ABSOLUTE_POS_X
    total = 0.0
    for start in range(0, len(b), 8):
        left[y, x] = a[row, start + x] if row < len(a) and start + x < len(b) else 0
        right[y, x] = b[start + y, column] if start + y < len(b) and column < b.shape[1] else 0
        rd.sync_cube()
        for k in range(8):
            total += left[y, k] * right[k, x]
        rd.sync_cube()
    if row < len(c) and column < c.shape[1]:
        c[row, column] = total


def test_shared_arrays_of_two_axes(unit_device):
    a, b = RANDOM.integers(-4, 5, (13, 21)).astype(np.float16), RANDOM.integers(-4, 5, (10, 21)).astype(np.float32).T
    tiled_matmul(a, b, c := np.zeros((13, 10), np.float32), cubes=(2, 2), units=(8, 8), device=unit_device)
    assert_array_equal(c, a.astype(float) @ b)


@rd.launch
def sort_rows(x: Mut[Tensor[rd.u8]], signs: Mut[Array[bool]], width: Comptime[int]):
    row, mine = x[rd.ABSOLUTE_POS], rd.local(width, rd.u8)
    for count in range(width):
        at = count
        while at > 0 and mine[at - 1] > row[count]:
            mine[at], at = mine[at - 1], at - 1
        mine[at] = row[count]
    for at in range(width):
        row[at] = mine[at]
    signs[rd.ABSOLUTE_POS] ^= mine[0] > 20


def test_local_arrays_with_divergent_indices(unit_device):
    x, signs = RANDOM.integers(0, 256, (21, 9), np.uint8), np.arange(21) % 2 == 0
    wanted, flipped = np.sort(x), signs ^ (x.min(axis=1) > 20)
    sort_rows(x, signs, 9, cubes=1, units=21, device=unit_device)
    assert_array_equal(x, wanted)
    assert_array_equal(signs, flipped)


@rd.launch
def atomics(x: Array, totals: Mut[Tensor], olds: Mut[Tensor]):
    me, inner = rd.ABSOLUTE_POS, rd.shared(1, x.dtype)
    if rd.UNIT_POS == 0:
        inner[0] = 0
    rd.sync_cube()
    value = x[me]
    rd.atomic_add(totals, (0, me % 3), value)
    rd.atomic_min(totals[1], me % 3, value)
    rd.atomic_max(totals[2], me % 3, value)
    olds[0, me] = rd.atomic_exchange(totals[3], 0, value)
    olds[1, me] = rd.atomic_cas(totals[3], 1, 5, rd.cast(me + 6, x.dtype))
    olds[2, me] = rd.atomic_add(inner, 0, 1)
    rd.sync_cube()
    if rd.UNIT_POS == 0:
        rd.atomic_add(totals[3], 2, inner[0])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.float32, np.float64])
def test_atomics(unit_device, dtype):
    x, totals, olds = RANDOM.integers(-50, 50, 300).astype(dtype), np.full((4, 3), 5, dtype), np.zeros((3, 300), dtype)
    if unit_device.name == "vulkan" and x.itemsize == 8:
        with pytest.raises(rd.DeviceError, match="32-bit"):
            atomics(x, totals, olds, cubes=6, units=50, device=unit_device)
        return
    atomics(x, totals, olds, cubes=6, units=50, device=unit_device)
    bins = np.append(x, [5] * 3).astype(dtype).reshape(-1, 3)
    assert_array_equal(totals[:3], [bins.sum(0, dtype), bins.min(0), bins.max(0)])
    assert sorted([*olds[0], totals[3, 0]]) == sorted([*x, 5])
    assert [*np.flatnonzero(olds[1] == 5)] == [totals[3, 1] - 6]
    assert_array_equal(np.sort(olds[2].reshape(6, 50)), [range(50)] * 6)
    assert totals[3, 2] == 305


@rd.launch
def divergent_barrier(x: Mut[Array[int]]):
    if rd.UNIT_POS < 48:
        rd.sync_cube()
    x[rd.UNIT_POS] = 1


@rd.launch
def divergent_sum(x: Mut[Array[int]]):
    if x[rd.UNIT_POS] > 0:
        x[rd.UNIT_POS] = rd.plane_sum(1)


def test_divergence_at_a_barrier_is_an_error_with_its_line(unit_device):
    if unit_device.strict is not True:
        pytest.skip("there is nothing to assemble")
    error = rd.KernelFault if unit_device.name == "interpret" else rd.CompileError
    with pytest.raises(error, match=r"(?s)divergent barrier.*rd\.sync_cube\(\)"):
        divergent_barrier(np.zeros(128, int), cubes=1, units=128, device=unit_device)
    with pytest.raises(error, match=r"(?s)divergent plane.*rd\.plane_sum\(1\)"):
        divergent_sum(np.arange(128), cubes=1, units=128, device=unit_device)
    with pytest.raises(rd.CompileError, match="whole planes"):
        divergent_sum(np.arange(128), cubes=1, units=unit_device.plane_dim + 1, device=unit_device)


@rd.launch
def weigh(x: Array[int], weights: tuple[(int,) * 40], out: Mut[Array[int]]):
    out[rd.UNIT_POS] = sum([x[rd.UNIT_POS] ** 2 * weight + at for at, weight in enumerate(weights)])


def test_more_scalars_than_a_device_has_constants(unit_device):
    weights, out = tuple(range(2**33, 2**33 + 40)), np.zeros(3, int)
    weigh(np.arange(3), weights, out, cubes=1, units=3, device=unit_device)
    assert out.tolist() == [n * n * sum(weights) + 780 for n in range(3)]


@rd.program
def row_sums(x: Tensor[f32], doublings: int) -> Tensor[f32]:
    rd.require(doublings >= 0, "'doublings' must not be negative")
    sums, out = rd.empty(len(x), f32), rd.empty(len(x), f32)
    for target in (sums, out):
        row_sum(x, target, x.shape[1], 0.0, capped=False, cubes=len(x), units=rd.PLANE_DIM)
    for _ in range(doublings):
        axpy(1.0, sums, out, elements=len(x))
    return out


def test_programs_and_arrays_that_stay_on_the_device(unit_device):
    x = RANDOM.integers(0, 9, (5, 37)).astype(np.float32)
    assert_array_equal(row_sums(x, 2, device=unit_device), 3 * x.sum(1))
    assert row_sums(x[:0], 2, device=unit_device).shape == (0,)
    there = row_sums(rd.to_device(x, unit_device), 0)
    assert (there.device, there.shape, there.dtype) == (unit_device, (5,), np.float32)
    axpy(-1.0, np.ones(5, np.float32), there, elements=5)
    assert_array_equal(there.numpy(), x.sum(1) - 1)
    with pytest.raises(rd.ArgumentError, match="overlaps"):
        axpy(1.0, there, there, elements=5)
    with pytest.raises(rd.ArgumentError, match="doublings"):
        row_sums(x, -1, device=unit_device)


@rd.launch
def doubled_with_prefetching(x: Tensor[f32], order: Array[int], out: Mut[Array[f32]], far: int) -> None:
    at = rd.ABSOLUTE_POS
    rd.prefetch(x, (far, at))
    rd.prefetch(x[-far], far)
    if at < len(out):
        rd.prefetch(x, (order[at] * far, 0))
        out[at] = 2 * x[1, at]


def test_prefetching_changes_nothing_wherever_it_points(device):
    x, out = RANDOM.standard_normal((2, 50), np.float32), np.zeros(50, np.float32)
    doubled_with_prefetching(x, RANDOM.permutation(50), out, 1 << 50, elements=50, device=device)
    assert_array_equal(out, 2 * x[1])
