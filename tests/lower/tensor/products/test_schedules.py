"""Each schedule of `@` on whole tensors. The elements are small integers, so that every sum is exact."""

import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Tensor, f32
from tests.support.devices import present
from tests.support.passes import stages_of

RANDOM = np.random.default_rng(0)


def integers(*shape, dtype=np.float32):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def exact(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


@rd.program
def product(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def kernels_of(a, b):
    """Check the product on the CPU, and give the kernels that made it."""
    with rd.profile() as profile:
        found = product(a, b)
    assert_array_equal(found, exact(a, b).astype(found.dtype))
    return " ".join(launch.name.removeprefix("matmul_") for launch in profile.launches)


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "plain", "transposed"),
    [
        (5, 0, 7, "direct", "direct"),
        (13, 3, 4201, "direct", "direct"),
        (11, 19, 21, "direct", "direct"),
        (1, 77, 8301, "rows", "inner"),
        (4, 64, 2130, "rows", "inner"),
        (3, 1001, 523, "rows finish", "inner"),
        (2, 40003, 3, "rows finish", "inner finish"),
        (71, 133, 2, "pack inner", "inner"),
        (70, 145, 8, "pack inner", "inner"),
        (131, 135, 141, "tiles", "tiles"),
        (33, 2101, 20, "tiles finish", "tiles finish"),
    ],
)
def test_the_sizes_choose_the_kernels(rows, depth, columns, plain, transposed):
    a = integers(rows, depth)
    assert kernels_of(a, integers(depth, columns)) == plain
    assert kernels_of(a, integers(columns, depth).T) == transposed


def test_empty_results():
    for rows, columns in (0, 70), (70, 0), (0, 0):
        assert product(integers(rows, 400), integers(400, columns)).shape == (rows, columns)


def test_batches_broadcast_and_choose_kernels_too():
    assert kernels_of(integers(3, 411, 2, 2), integers(3, 411, 2, 3)) == "batch"
    assert kernels_of(integers(5, 1, 2, 5), integers(1, 701, 5, 7)) == "direct"
    assert kernels_of(integers(2, 3, 1, 600), integers(2, 1, 600, 333)) == "rows finish"
    assert kernels_of(integers(1, 3, 40, 150), integers(2, 3, 150, 2)) == "pack inner"
    assert kernels_of(integers(2, 2, 40, 50), integers(2, 1, 50, 60)) == "tiles"


@pytest.mark.slow
def test_a_batch_that_shares_its_right_operand_becomes_rows():
    w = integers(100, 90)
    assert kernels_of(integers(40, 1, 100), w) == "tiles"
    assert kernels_of(integers(20, 2, 100), w) == "tiles"
    assert kernels_of(integers(20, 3, 100)[:, :2], w) == "rows"


@pytest.mark.parametrize("depth", [16, 17, 31, 32, 100])
def test_an_infinity_at_the_end_of_the_depth_is_counted_once(depth):
    w, x = np.ones((50, depth), np.float32), np.ones(depth, np.float32)
    for step in range(depth - 16, depth):
        w[step % 50, step] = np.inf
    assert_array_equal(product(w, x), w.sum(axis=1))


def test_narrow_integers_wrap():
    x, w = (RANDOM.integers(-128, 128, shape, np.int8) for shape in ((301,), (301, 77)))
    assert_array_equal(product(x, w), x @ w)


def test_mixed_types_are_summed_in_the_wider():
    w, x = integers(90, 301, dtype=ml_dtypes.bfloat16), integers(301) + np.float32(1 / 64)
    assert_array_equal(product(w, x), exact(w, x))


@pytest.mark.parametrize(
    ("left", "right", "kernel"),
    [(("n", 3, 3), ("n", 3, 3), "direct"), ((1, 512), (512, 64), "rows"), ((200, 300), (300, 100), "tiles")],
)
def test_static_sizes_compile_one_schedule(left, right, kernel):
    mlir = rd.compile(product, rd.Spec(left, f32), rd.Spec(right, f32)).mlir
    assert re.findall(r"hal.executable private @__kernel\d+_(\w+)", mlir) == [f"matmul{kernel}", "host"]


GPU_SIZES = [(3, 5, 7), (1, 141, 133), (3, 70, 9), (37, 45, 2), (2, 4100, 3), (19, 40, 21)]


def test_every_schedule_on_vulkan(vulkan):
    for rows, depth, columns in [*GPU_SIZES, (17, 1030, 17), (70, 50, 130)]:
        a, b = integers(2, rows, depth), integers(2, depth, columns)
        assert_array_equal(product(a, b, device=vulkan), exact(a, b))


def test_every_schedule_as_lowered_for_cuda():
    for rows, depth, columns in GPU_SIZES:
        a, b = integers(rows, depth, dtype=np.float16), integers(depth, columns, dtype=np.float16)
        assert_array_equal(product(a, b, device=present("cuda:sm_80")), exact(a, b).astype(np.float16))


@pytest.mark.parametrize("dtype", [pytest.param(rd.f16, marks=pytest.mark.slow), rd.bf16])
def test_half_precision_uses_tensor_cores(dtype):
    specs = rd.Spec((300, 500), dtype), rd.Spec((500, 700), dtype)
    assert "mma.sync.aligned.m16n8k16" in stages_of(product, *specs, target="cuda:sm_80").assembly
