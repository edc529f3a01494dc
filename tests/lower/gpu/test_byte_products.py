"""Products of bytes on CUDA, with `dp4a` and with `mma`. The interpreter runs that code, and finds its races."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Mut, Tensor
from tests.lower.gpu.inspection import assemble_ptx
from tests.support.devices import present
from tests.support.passes import stages_of


@rd.launch
def byte_products(a: Tensor, b: Tensor, out: Mut[Tensor]):
    """`a @ b`, `b.T @ a.T`, and a product whose left operand is in registers."""
    total, swapped = rd.zeros((20, 24), rd.i32), rd.zeros((24, 20), rd.i32)
    for start in range(0, a.shape[1], 23):
        left, right = a.load((0, start), (20, 23)), b.load((start, 0), (23, 24))
        total += left @ right
        swapped += right.T @ left.T
    out[0].store((0, 0), total)
    out[1].store((0, 0), swapped.T)
    out[2].store((0, 0), total.astype(a.dtype) @ b.load((0, 0), (24, 24)))


@pytest.mark.parametrize("name", ["cuda:sm_75", "cuda:sm_80", "cuda"])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_values(dtype, name):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = (np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype) for shape in ((19, 51), (51, 24)))
    a[0], a[1], b[:, 0], b[:, 1] = low, high, low, high
    byte_products(a, b, out := np.zeros((3, 19, 24), np.int32), cubes=1, device=present(name))
    product = a.astype(np.int64) @ b
    assert_array_equal(out, [product, product, product.astype(dtype).astype(np.int64) @ b[:24]])


@pytest.mark.parametrize(
    ("dtype", "architecture", "instruction"),
    [
        (rd.i8, "sm_75", "dp4a.s32.s32"),
        (rd.u8, "sm_75", "dp4a.u32.u32"),
        pytest.param(rd.i8, "sm_80", "m16n8k32.row.col.s32.s8.s8.s32", marks=pytest.mark.long),
    ],
)
def test_ptxas_accepts_the_instruction(dtype, architecture, instruction, tmp_path):
    specs = rd.Spec(["m", "k"], dtype), rd.Spec(["k", "n"], dtype), rd.Spec([3, "m", "n"], rd.i32)
    ptx = stages_of(byte_products, *specs, target=f"cuda:{architecture}").assembly
    assert instruction in ptx
    assemble_ptx(ptx, architecture, tmp_path)
