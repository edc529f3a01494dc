"""Products of bytes and of bf16 with dot instructions: which targets use them, and that the results are right."""

import re
from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor
from rudac.runtime.drivers.cpu import host_target
from rudac.targets.cpus import CPUS
from tests.support.passes import stages_of

i8, u8, i16 = np.int8, np.uint8, np.int16


def multiply(a: Tensor, b: Tensor, out: Mut[Tensor], sizes: Comptime[tuple], is_inner: Comptime[bool]):
    """`a @ b.T` if `is_inner`, and otherwise `a @ b`. The loop leaves old elements in scratch memory."""
    rows, columns, depth = sizes
    total = rd.zeros((rows, columns), out.dtype)
    for start in range(0, a.shape[1], depth):
        left = a.load((0, start), (rows, depth))
        right = b.load((0, start), (columns, depth)) if is_inner else b.load((start, 0), (depth, columns))
        if a.dtype != b.dtype:
            left, right = left.astype(rd.i32), right.astype(rd.i32)
        total += left @ (right.T if is_inner else right)
    out.store((0, 0), total)


def compiled(left, right, sizes, is_inner, target, flush_denormals=True, build=rd.compile):
    dtypes = left, right, np.float32 if left is bfloat16 else np.int32
    specs = [rd.Spec((f"rows{at}", f"columns{at}"), dtype) for at, dtype in enumerate(dtypes)]
    return build(rd.launch(flush_denormals=flush_denormals)(multiply), *specs, sizes, is_inner, target=target)


@pytest.mark.long
@pytest.mark.parametrize("is_inner", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize(
    ("name", "left", "right", "instruction"),
    [
        ("x86-64-v3", i8, i8, r"vpmaddwd.*ymm"),
        ("x86-64-v3-vnni", u8, i8, r"\{vex\}\s+vpdpbusd\s.*ymm"),
        ("x86-64-v4", u8, i8, r"vpmaddwd.*zmm"),
        ("x86-64-v4-vnni", i8, i8, r"vpdpwssd\s.*zmm"),
        ("x86-64-v4-vnni", u8, i8, r"vpdpbusd\s.*zmm"),
        ("x86-64-v4-bf16", bfloat16, bfloat16, r"vdpbf16ps.*zmm"),
        ("aarch64-dotprod", i8, i8, r"\ssdot\s+v\d+\.4s"),
        ("aarch64-dotprod", u8, u8, r"\sudot\s+v\d+\.4s"),
        ("aarch64-bf16", bfloat16, bfloat16, r"\sbfmlal[bt]\s+v\d+\.4s"),
    ],
)
def test_a_target_uses_its_instruction(name, left, right, instruction, is_inner):
    sizes = (2, 32, 128) if is_inner else (12, 64, 64)
    assembly = compiled(left, right, sizes, is_inner, f"cpu:{name}", build=stages_of).assembly
    assert len(re.findall(instruction, assembly)) >= 4
    assert not re.search(r"vpmulld|vfmadd...ps|\smla\s|vpdpbusds|vpdpwssds|vpmaddubsw|bfdot", assembly)


def test_a_kernel_that_keeps_denormals_has_no_bf16_instruction():
    target = "cpu:x86-64-v4-bf16"
    assembly = compiled(bfloat16, bfloat16, (2, 32, 128), True, target, flush_denormals=False, build=stages_of).assembly
    assert re.search("vfmadd...ps", assembly)
    assert "vdpbf16ps" not in assembly


def operand(dtype, shape):
    """Each row has its own extreme, or random numbers. The bf16 are small integers, so that sums are exact."""
    low, high = (-100, 100) if dtype is bfloat16 else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    array = np.random.default_rng(shape).integers(low, high + 1, shape)
    array[0], array[-1] = low, high
    return array.astype(dtype)


def check_values(left, right, sizes, is_inner, target, path):
    compiled(left, right, sizes, is_inner, target).save(path)
    launch = rd.load(path)
    rows, columns, depth = sizes
    for height, width, length in sizes, (rows, columns, depth + 33), (rows - 1, columns - 2, 2 * depth + 3), (2, 3, 1):
        a, b = operand(left, (height, length)), operand(right, (width, length))
        out = np.zeros((height, width), np.float32 if left is bfloat16 else np.int32)
        launch(a, b if is_inner else b.T.copy(), out, cubes=1)
        wide = np.float64 if left is bfloat16 else np.int64
        assert_array_equal(out, (a.astype(wide) @ b.astype(wide).T).astype(out.dtype))


SHAPES = [((3, 18, 141), True), ((9, 21, 39), False)]
RARER_PAIRS = (u8, u8), (i8, u8), (i16, i16)


@pytest.mark.parametrize(("sizes", "is_inner"), SHAPES)
@pytest.mark.parametrize(
    ("left", "right"),
    [(i8, i8), (u8, i8), (bfloat16, bfloat16), *(pytest.param(*pair, marks=pytest.mark.slow) for pair in RARER_PAIRS)],
)
def test_values_on_this_machine(left, right, sizes, is_inner, tmp_path):
    check_values(left, right, sizes, is_inner, "cpu", tmp_path / "product.vmfb")


@pytest.mark.parametrize(("sizes", "is_inner"), SHAPES)
@pytest.mark.parametrize(
    ("name", "left", "right"),
    [("x86-64-v4-bf16", i8, u8), ("x86-64-v4-bf16", bfloat16, bfloat16), ("aarch64-dotprod", i8, i8)],
)
def test_values_with_the_words_of_another_target(name, left, right, sizes, is_inner, tmp_path, monkeypatch):
    """This machine runs that target's loops, with plain arithmetic in place of each intrinsic."""
    other = CPUS[name]
    instructions = tuple(replace(instruction, intrinsic="", lanes=0) for instruction in other.dot_instructions)
    blocks = {"lanes": other.lanes, "rows": other.rows, "columns": other.columns, "unroll": other.unroll}
    monkeypatch.setitem(CPUS, host_target(), replace(CPUS[host_target()], dot_instructions=instructions, **blocks))
    check_values(left, right, sizes, is_inner, "cpu", tmp_path / "product.vmfb")
