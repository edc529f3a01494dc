"""Converted and dequantised operands stay narrow in shared memory, and reach the instructions for their type."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor, bf16, f16, f32, i8, i16, i32, u8
from tests.lower.gpu.inspection import lowered
from tests.support.devices import present


def whole_numbers(shape, dtype, seed=0):
    low, high = (dtype.min, dtype.max) if dtype.bits == 8 else (-20, 20)
    return np.random.default_rng(seed).integers(low, high + 1, shape).astype(dtype.numpy)


@rd.launch
def converted(a: Tensor, b: Tensor, out: Mut[Tensor], wide: Comptime, tile: Comptime):
    rows, depth, columns = tile
    total = rd.zeros((rows, columns), out.dtype)
    for start in range(0, a.shape[1], depth):
        left, right = a.load((0, start), (rows, depth)), b.load((start, 0), (depth, columns))
        total += left @ right if wide is None else left.astype(wide) @ right.astype(wide)
    out.store((0, 0), total)


@rd.launch
def dequantised(x: Tensor, w: Tensor, scales: Tensor, out: Mut[Tensor], precision: Comptime = None):
    """Each byte has two weights, and each block of 32 weights a scale."""
    total = rd.zeros((8, 32), f32)
    for block in range(0, scales.shape[1], 2):
        codes = w.load((0, 16 * block), (32, 32))[:, :, None] >> (4 * rd.arange(2, dtype=u8))
        levels = ((codes & 15).astype(f32) - 8).reshape(32, 2, 32)
        weights = levels * scales.load((0, block), (32, 2)).astype(f32)[:, :, None]
        total += rd.dot(x.load((0, 32 * block), (8, 64)), weights.reshape(32, 64).T, precision)
    out.store((0, 0), total)


#: The types of the operands, the one that the kernel converts both to, and that of the `mma` on sm_80.
PAIRS = [
    (f32, i8, None, None),
    (f32, bf16, None, None),
    (f16, bf16, None, None),
    (i16, i16, i32, None),
    (bf16, i8, None, "bf16"),
    (f16, f16, f32, "f16"),
    (i8, i8, i32, "i8"),
    (u8, i8, i32, "u8"),
    (i8, u8, i16, "i8"),
]


def specs(left, right):
    return rd.Spec(["m", "k"], left), rd.Spec(["k", "n"], right), rd.Spec(["m", "n"], f32 if left.is_float else i32)


@pytest.mark.parametrize("name", ["cuda:sm_80", pytest.param("vulkan:plane32", marks=pytest.mark.long), "cuda"])
@pytest.mark.parametrize(("left", "right", "wide", "_"), PAIRS)
def test_values(left, right, wide, _, name):
    a, b = whole_numbers((16, 80), left), whole_numbers((80, 16), right, seed=1)
    # The first are copied whole and clipped, the second by elements, and the third lie along the depth.
    for x, y in (a, b), (a[:13, 1:40], b[2:41, 3:]), (a, np.asfortranarray(b)):
        out = np.zeros((len(x), y.shape[1]), np.float32 if left.is_float else np.int32)
        converted(x, y, out, wide, (16, 32, 16), cubes=1, device=present(name))
        assert_array_equal(out, x.astype(float) @ y.astype(float))


@pytest.mark.parametrize(("left", "right", "wide", "instruction"), PAIRS)
def test_the_narrowest_instruction_that_is_exact_is_used(left, right, wide, instruction):
    ir = lowered(converted, *specs(left, right), wide, (16, 32, 16), target="cuda:sm_80").ir
    assert set(re.findall(r'mma .*<dtype = "(\w+)"', ir)) == {instruction} - {None}


@pytest.mark.parametrize("target", ["vulkan:plane32", "cuda:sm_75", "hip:gfx942"])
@pytest.mark.parametrize(("left", "right", "wide"), [(f32, i8, None), (f16, bf16, None), (u8, i8, f32)])
def test_shared_memory_holds_the_loads_and_not_the_wide_tiles(left, right, wide, target):
    *operands, _ = specs(left, right)
    found = lowered(converted, *operands, rd.Spec(["m", "n"], f32), wide, (16, 64, 64), target=target)
    loads = 64 * (16 * left.itemsize + 64 * right.itemsize)
    assert loads <= found.shared_bytes <= 1.1 * loads


def quantised_arguments():
    x, w = whole_numbers((8, 128), f32), whole_numbers((32, 64), u8)
    scales = np.float16(2.0) ** np.random.default_rng(0).integers(-2, 3, (32, 4)).astype(np.float16)
    return x, w, scales, np.zeros((8, 32), np.float32)


@pytest.mark.parametrize(
    ("name", "precision"), [("cuda:sm_80", None), ("cuda:sm_80", "tf32"), ("vulkan:plane32", None), ("vulkan", None)]
)
def test_dequantised_weights(name, precision):
    x, w, scales, out = quantised_arguments()
    dequantised(x, w, scales, out, precision, cubes=1, device=present(name))
    levels = np.stack([w & 15, w >> 4], axis=2).reshape(32, 128) - 8.0
    assert_array_equal(out, x @ (levels * scales.repeat(32, axis=1)).T)


def test_dequantised_weights_are_staged_as_their_bytes():
    inputs, levels, scales = 8 * 64 * 4, 32 * 64, 32 * 2 * 4
    found = lowered(dequantised, *quantised_arguments(), target="vulkan:plane32")
    assert levels < found.shared_bytes < 1.2 * (inputs + levels + scales)
