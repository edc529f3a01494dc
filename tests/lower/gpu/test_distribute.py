"""Tile kernels as they are lowered for GPUs. The interpreter runs that code, and finds its races."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from examples.matmul import matmul
from rudac import Mut, Tensor
from rudac.ir.interpret.unit_interpreter import UnitLaunch
from rudac.lower.gpu.distribute import arena, barriers
from tests.support.devices import present

BF16 = ml_dtypes.bfloat16


def whole_numbers(*shape, dtype, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def check_product(a, b, tile, device, kernel=matmul):
    """The result is a window in a larger array, whose other elements must stay."""
    room = np.full((len(a) + 1, b.shape[1] + 8), 7, a.dtype)
    kernel(a, b, room[1:, 8:], *tile, cubes=(rd.cdiv(len(a), tile[0]), rd.cdiv(b.shape[1], tile[1])), device=device)
    wanted = np.pad(a.astype(float) @ b.astype(float), [(1, 0), (8, 0)], constant_values=7)
    assert_array_equal(room, wanted.astype(a.dtype))


@pytest.mark.parametrize("name", ["cuda:sm_80", "cuda"])
@pytest.mark.parametrize(
    ("dtype", "tile"), [(BF16, (64, 64, 32)), (np.float16, (24, 40, 8)), (np.float32, (16, 32, 8))]
)
def test_products_whole_clipped_and_misaligned(name, dtype, tile):
    a, b = whole_numbers(72, 176, dtype=dtype), whole_numbers(176, 72, dtype=dtype, seed=1)
    rows, depth = (70, 168) if dtype is BF16 else (26, 48)
    check_product(a[:rows, :depth], b[:depth, : rows + 2], tile, device := present(name))
    check_product(a[:19, 1:30], b[3:32, 5:38], tile, device)
    check_product(a[:3, :0], b[:0, :8], tile, device)
    check_product(b.T[:rows, :40], a.T[:40, :24], tile, device)


@pytest.mark.parametrize("name", ["vulkan:plane8", "vulkan:plane32", "vulkan:plane64", "cuda:sm_75", "vulkan"])
def test_products_without_matrix_units(name):
    a, b = whole_numbers(37, 21, dtype=BF16), whole_numbers(40, 21, dtype=BF16, seed=1).T
    check_product(a, b, (32, 24, 9), present(name))


@pytest.mark.parametrize("name", ["vulkan:plane32", "vulkan"])
def test_operands_too_large_for_shared_memory_are_read_where_they_lie(name):
    a, b = whole_numbers(16, 300, dtype=np.float32), whole_numbers(300, 16, dtype=np.float32, seed=1)
    check_product(a, b, (16, 16, 300), present(name))


def fresh_product():
    a = whole_numbers(16, 96, dtype=BF16)
    check_product(a, a.T, (16, 16, 16), present("cuda:sm_80"), rd.launch(matmul.__wrapped__))


def test_a_missing_barrier_would_be_found(monkeypatch):
    """Without those that keep a copy from landing on what is still being read."""
    conflicts = barriers._Footprint.conflicts_with
    monkeypatch.setattr(barriers._Footprint, "conflicts_with", lambda new, old: conflicts(new, old) and not new.writes)
    with pytest.raises(rd.KernelFault, match="a race"):
        fresh_product()


def test_a_missing_wait_would_be_found(monkeypatch):
    monkeypatch.setattr(UnitLaunch, "run_copy_wait", lambda *_: None)
    with pytest.raises(rd.KernelFault, match="uninitialised"):
        fresh_product()


@rd.launch
def shuffle_in_place(x: Mut[Tensor], rounds: int):
    for _ in range(rounds):
        x.store((0, 0), x.load((0, 0), (24, 24)).T[::-1] + x[3, 5])
        x[0, 0] += 1


@pytest.mark.parametrize("name", ["cuda:sm_80", "vulkan:plane8", "vulkan", "cuda"])
def test_a_cube_sees_its_own_stores(name):
    found = whole_numbers(24, 24, dtype=np.int32)
    wanted = found.copy()
    for _ in range(3):
        wanted = wanted.T[::-1] + wanted[3, 5]
        wanted[0, 0] += 1
    shuffle_in_place(found, 3, cubes=1, device=present(name))
    assert_array_equal(found, wanted)


@rd.launch
def running_sums(x: Mut[Tensor], size: rd.Comptime[int]):
    x[rd.CUBE_POS].store((0, 0), rd.cumsum(x[rd.CUBE_POS].load((0, 0), (size, size)), 1))


def test_a_tile_too_large_for_the_registers_is_refused():
    x = np.ones((1, 2, 2), np.float32)
    with pytest.raises(rd.DeviceError, match=r"(?s)registers.*smaller tiles"):
        running_sums(x, 1024, cubes=1, device=present("vulkan:plane32"))
    assert (x == 1).all()


@pytest.mark.parametrize("name", ["vulkan:plane32", "vulkan"])
def test_tiles_too_large_for_shared_memory_go_in_a_tensor(name, monkeypatch):
    monkeypatch.setattr(arena, "_MAX_CUBES", 2)
    x = whole_numbers(5, 100, 112, dtype=np.float32)
    wanted = x.cumsum(axis=2)
    running_sums(x, 112, cubes=5, device=present(name))
    assert_array_equal(x, wanted)


@rd.launch
def describe(out: Mut[Tensor]):
    out[0], out[1], out[2] = rd.ON_GPU, rd.MATRIX_UNITS, rd.SHARED_BYTES >> 10


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("interpret", [0, 0, 4096]),
        ("vulkan:plane8", [1, 0, 32]),
        ("cuda:sm_75", [1, 0, 64]),
        ("cuda:sm_90", [1, 1, 99]),
        ("cuda:sm_90a", [1, 1, 227]),
    ],
)
def test_a_kernel_can_ask_where_it_runs(name, wanted):
    describe(out := np.zeros(3, int), cubes=1, device=present(name))
    assert out.tolist() == wanted


@pytest.mark.parametrize(
    "options", [{"target": "cpu:aarch64"}, {"target": "cuda:sm_80", "plane_dim": 8}, {"target": "x"}]
)
def test_the_interpreter_refuses_a_target_that_is_no_gpu(options):
    with pytest.raises(rd.DeviceError, match="target"):
        rd.device("interpret", **options)
