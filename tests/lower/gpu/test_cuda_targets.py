"""What the code for CUDA and HIP may contain, and which cards take it."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, bf16, f16, f32, f64
from rudac.targets.named import NAMED
from tests.lower.gpu.inspection import assemble_ptx, lowered
from tests.support.devices import present
from tests.support.passes import stages_of


@rd.launch
def exact(x: Array, out: Mut[Tensor]):
    a = x[rd.ABSOLUTE_POS]
    for row, result in enumerate((rd.sqrt(a), 1 / rd.sqrt(a + a), rd.rsqrt(a * a), 1 / a, a / 3, a * a + a)):
        out[row, rd.ABSOLUTE_POS] = result


@rd.launch
def every_function(x: Array, out: Mut[Array]):
    a, b = x[0], x[1]
    functions = rd.exp, rd.exp2, rd.log, rd.log2, rd.log1p, rd.sqrt, rd.rsqrt, rd.tanh, rd.sigmoid, rd.erf, rd.sin
    for row, result in enumerate((*[function(a) for function in functions], a / b, a % b, a**b, a * b + b)):
        out[row] = result


@pytest.mark.parametrize("dtype", [f32, *(pytest.param(dtype, marks=pytest.mark.long) for dtype in (f16, bf16, f64))])
def test_the_only_approximate_instruction_is_that_of_exp2(dtype):
    spec = rd.Spec("n", dtype)
    ptx = stages_of(every_function, spec, spec, units=32, target="cuda:sm_80").assembly
    instructions = set(re.findall(r"(?m)^\s+([a-z][\w.]+)", ptx))
    assert {name for name in instructions if re.search("approx|full|ftz", name)} <= {"ex2.approx.f32"}
    # Without a rounding mode, `ptxas` may join a multiplication and an addition.
    assert not [name for name in instructions if re.fullmatch(r"(add|sub|mul)\.b?f\d+", name)]
    assert f"sqrt.rn.f{max(32, dtype.bits)}" in instructions


def test_hip_has_no_approximate_instruction_on_f16():
    specs = rd.Spec("n", f16), rd.Spec([6, "n"], f16)
    assembly = stages_of(exact, *specs, units=64, target="hip:gfx942").assembly
    assert "v_div_fixup_f32" in assembly
    assert not re.search(r"v_(rcp|rsq|sqrt)_f16", assembly)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_roots_and_quotients_are_rounded_correctly(dtype):
    x = np.random.default_rng(0).uniform(0.1, 100, 1024).astype(dtype)
    exact(x, out := np.zeros((6, len(x)), dtype), cubes=4, units=256, device=present("cuda"))
    assert_array_equal(out, [np.sqrt(x), 1 / np.sqrt(x + x), 1 / np.sqrt(x * x), 1 / x, x / 3, x * x + x])


@rd.launch
def every_mma(a: Tensor, b: Tensor, out: Mut[Tensor], size: Comptime[int]):
    left, right = a.load((0, 0), (size, 32)), b.load((0, 0), (size, 32)).T
    total = rd.dot(rd.sqrt(left.astype(f32)), right.astype(f32), precision="tf32")
    total += left.astype(bf16) @ right.astype(bf16)
    out.store((0, 0), total + left.astype(rd.i32) @ right.astype(rd.i32))


@pytest.mark.parametrize(
    ("target", "version", "cards"),
    [
        ("sm_80", "8.0", ["sm_86", "sm_120"]),
        pytest.param("sm_90a", "8.0", ["sm_90a"], marks=pytest.mark.long),
        pytest.param("sm_100", "8.6", ["sm_100", "sm_120"], marks=pytest.mark.long),
        pytest.param("sm_120", "8.7", ["sm_120"], marks=pytest.mark.long),
    ],
)
def test_later_cards_assemble_a_named_targets_code(target, version, cards, tmp_path):
    specs = [rd.Spec(["m", "n"], dtype) for dtype in (rd.u8, rd.i8, f32)]
    ptx = stages_of(every_mma, *specs, 16, target=f"cuda:{target}").assembly
    assert f".version {version}\n.target {target}\n" in ptx
    assert all(name in ptx for name in ("cvt.rna.tf32.f32", ".f32.tf32.tf32.f32", ".s32.u8.s8.s32", ".bf16.bf16.f32"))
    for card in cards:
        assemble_ptx(ptx, card, tmp_path)


@rd.launch
def wide_product(x: Tensor, out: Mut[Tensor]):
    """Its operands take 128 KiB."""
    out.store((0, 0), x.load((0, 0), (32, 512)) @ x.load((32, 0), (32, 512)).T)


def test_tiles_are_placed_for_the_later_card_with_the_least_shared_memory():
    specs = [rd.Spec(["m", "n"], f32)] * 2
    assert lowered(wide_product, *specs, target="cuda:sm_90a").shared_bytes > 128 << 10
    for name in "cuda:sm_80", "cuda:sm_90", "cuda:sm_100":
        assert lowered(wide_product, *specs, target=name).shared_bytes <= NAMED["cuda:sm_120"].shared_bytes


@rd.launch
def multiply_then_add(x: Mut[Array]):
    x[rd.UNIT_POS] = x[rd.UNIT_POS + 64] * x[rd.UNIT_POS + 128] + x[rd.UNIT_POS]


@pytest.mark.parametrize("dtype", [f32, *(pytest.param(dtype, marks=pytest.mark.long) for dtype in (f16, f64))])
def test_hip_rounds_a_product_before_it_adds(dtype):
    assembly = stages_of(multiply_then_add, rd.Spec("n", dtype), units=64, target="hip:gfx942").assembly
    assert re.search(r"v_mul_f\d+", assembly)
    assert not re.search(r"v_(fma|mac|mad)\w*_f\d+", assembly)
