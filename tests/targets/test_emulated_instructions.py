"""What stands in for 64-bit integers, f16 conversions and multiply-adds, on the targets that may lack them."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Mut, Tensor, f32, u32, u64
from rudac.check import kernels, language
from rudac.check.comparison import as_list
from rudac.runtime.drivers.cpu import runnable_targets
from tests.support.devices import present
from tests.support.passes import stages_of


@pytest.fixture
def oldest_x86():
    if "x86-64-v2" not in runnable_targets():
        pytest.skip("this is no x86 machine")
    return "cpu:x86-64-v2"


@pytest.fixture
def named_vulkan():
    return str(present("vulkan").machine)


def through_artifacts(target):
    def call(function, *arrays, **grid):
        artifact = rd.compile(function, *arrays, units=64 if grid else None, target=target)
        return as_list(artifact(*arrays, **grid))

    return call


@pytest.mark.parametrize("fixture", ["oldest_x86", "named_vulkan"])
def test_every_f16_is_converted_exactly(fixture, request):
    language.narrow_floats(through_artifacts(request.getfixturevalue(fixture)))


def test_signed_integers_in_pairs_of_words(named_vulkan):
    words = rd.Spec(["rows", "n"], u32), rd.Spec(["results", "n"], u32), rd.Spec("n", f32)
    artifact = rd.compile(kernels.indices, *words, units=64, target=named_vulkan)
    assert "i64" not in artifact.mlir.partition("hal.executable private")[2]
    language.indices(lambda _, *arrays, **grid: as_list(artifact(*arrays, **grid)))


@rd.launch
def unsigned(words: Tensor[u32], out: Mut[Tensor[u32]]):
    at = rd.ABSOLUTE_POS
    x, y = u64(words[0, at]) | u64(words[1, at]) << 32, u64(words[2, at]) | u64(words[3, at]) << 32
    for row, result in enumerate((x // y, x >> (y & 63), max(x, y), u64(f32(x) * 0.75))):
        out[2 * row, at], out[2 * row + 1, at] = u32(result), u32(result >> 32)


def test_unsigned_integers_in_pairs_of_words(named_vulkan):
    random = np.random.default_rng(0)
    x, y = random.integers(0, 2**64, (2, 4096), np.uint64) >> random.integers(0, 64, (2, 4096), np.uint64) | 1
    out = np.zeros((8, len(x)), np.uint32)
    through_artifacts(named_vulkan)(unsigned, language.as_words(x, y), out, elements=len(x))
    wanted = x // y, x >> (y & 63), np.maximum(x, y), (x.astype(np.float32) * np.float32(0.75)).astype(np.uint64)
    assert_array_equal(out, language.as_words(*wanted))


@rd.launch
def fused(a: Array, b: Array, c: Mut[Array]):
    c[rd.ABSOLUTE_POS] = rd.fma(a[rd.ABSOLUTE_POS], b[rd.ABSOLUTE_POS], c[rd.ABSOLUTE_POS])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_multiply_add_rounds_once_without_the_instruction(dtype, oldest_x86):
    a, b, c = np.random.default_rng(0).standard_normal((3, 1024)).astype(dtype)
    c[:300] = -(a * b)[:300]
    # The product is a little less than half of the last place of c, which is odd. A second rounding would go up.
    eps = np.finfo(dtype).eps
    a[300], b[300], c[300] = 1 + eps, (1 - eps) * eps / 2, 1 + eps
    exact = [Fraction(float(x)) * Fraction(float(y)) + Fraction(float(z)) for x, y, z in zip(a, b, c, strict=True)]
    a[-4:], b[-4:], c[-4:] = [np.inf, np.inf, -0.0, 1], [1, 0, 1, 1], [1, 1, -0.0, -np.inf]
    through_artifacts(oldest_x86)(fused, a, b, c, elements=len(a))
    for found, value in zip(c[:-4], exact, strict=False):
        error = abs(Fraction(float(found)) - value)
        assert all(
            error <= abs(Fraction(float(np.nextafter(found, dtype(side)))) - value) for side in (-np.inf, np.inf)
        )
    assert str(c[-4:].tolist()) == "[inf, nan, -0.0, -inf]"


def test_riscv_code_has_its_own_multiply_adds_and_calls_no_conversion():
    spec = rd.Spec("n", rd.f16)
    assembly = stages_of(fused, spec, spec, spec, units=8, target="cpu:riscv64").assembly
    assert "fmadd.s" in assembly and "call\t__extendhfsf2" not in assembly
