"""The RMS norm and rotary embeddings, against NumPy in f64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from rudac.check import references
from tests.support.devices import present
from tests.support.gates import normal
from tests.support.references import scattered

BF16 = rd.bf16.numpy


def geometric(base, size):
    return base ** (-np.arange(0, size, 2) / size)


@pytest.mark.parametrize("name", ["interpret", "cpu", "vulkan"])
def test_rms_norm(name):
    for shape in (2, 3, 577), (1, 1, 5), (0, 2, 8):
        x, weight = normal(shape, shape[-1])
        assert_allclose(ops.rms_norm(x, weight, device=present(name)), references.rms_norm(x, weight, 1e-6), rtol=1e-5)


def test_rms_norm_of_f16_squares_in_f32():
    x = scattered(300 * normal((3, 40), dtype=np.float16)[0])
    out = ops.rms_norm(x, eps=0.5, device="interpret")
    assert out.dtype == np.float16
    assert_allclose(out, references.rms_norm(x, 1, 0.5), rtol=1e-3)


@pytest.mark.parametrize("name", ["interpret", "cpu", "vulkan"])
def test_rope_is_as_accurate_at_any_position(name):
    (x,) = normal((2, 3, 2, 44))
    for start in 0, -7, 131_071, 10**8:
        out = ops.rope(x, start=start, rotary_dim=22, device=present(name))
        assert_allclose(out, references.rope(x, start + np.arange(3), geometric(1e4, 22)), atol=3e-6)


@pytest.mark.parametrize("positions", [[4, 0, 9], [[4, 0, 9]], [[4, 0, 9], [1, 1, 2]]], ids=str)
def test_rope_options(positions):
    (x,), positions = normal((2, 3, 2, 6), dtype=np.float64), np.int32(positions)
    options = {"frequencies": np.array([7.5, 0.01]), "interleaved": True}
    out = ops.rope(x.swapaxes(1, 2), positions, start=2, layout="bhsd", **options, device="interpret")
    assert_allclose(out.swapaxes(1, 2), references.rope(x, positions + 2, **options), atol=1e-13)


def test_rope_keeps_the_type():
    (x,) = normal((1, 4, 1, 8), dtype=BF16)
    out = ops.rope(x, base=500, device="interpret")
    assert out.dtype == BF16
    assert_allclose(out.astype(float), references.rope(x, np.arange(4), geometric(500, 8)), rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize(
    ("op", "shape", "options", "message"),
    [
        (ops.rope, (1, 2, 4), {}, "4 axes"),
        (ops.rope, (1, 2, 1, 5), {}, "even"),
        (ops.rope, (1, 2, 1, 4), {"rotary_dim": 6}, "at most"),
        (ops.rope, (1, 2, 1, 4), {"base": 0.0}, "'base'"),
        (ops.rope, (1, 2, 1, 4), {"frequencies": (1.0, np.nan)}, "finite"),
        (ops.rope, (1, 2, 1, 4), {"frequencies": (1.0, 0.5, 0.1)}, "two features"),
        (ops.rope, (1, 2, 1, 4), {"positions": np.int32([0])}, "'positions'"),
        (ops.rms_norm, (2, 4), {"weight": np.ones(1, np.float32)}, "'weight'"),
        (ops.rms_norm, (2, 4), {"eps": -1.0}, "'eps'"),
    ],
)
def test_refusals(op, shape, options, message):
    with pytest.raises(rd.ArgumentError, match=message):
        op(np.ones(shape, np.float32), **options, device="interpret")
