"""Quantised weights have exactly GGUF's numbers."""

import numpy as np
import pytest

import rudac as rd
from rudac import ops
from tests.support.quantization import FORMATS, normal, rounded


def awkward_weights():
    """They have ties in rounding and among the largest, zeros, and scales that are denormal in f16."""
    w = normal(70, 96)
    w[0] = 0
    w[1] = np.arange(96) - 47.5
    w[1, ::32] = 127
    w[2, :32] = [-8, 8, *np.arange(-7.5, 7.5, 0.5)]
    w[3] = -w[2]
    w[4] *= 1e-5
    w[5] *= 1e4
    # These lie within a rounding of a tie, where a fused multiply-add would give another code.
    w[6:38] = np.tile(w[2, :32], 3) * w[6:38, :1]
    return w


@pytest.mark.parametrize("format", FORMATS)
def test_the_reference_is_gguf(format):
    gguf = pytest.importorskip("gguf")
    w, kind = awkward_weights(), gguf.GGMLQuantizationType[format.upper()]
    np.testing.assert_array_equal(rounded(w, format), gguf.quants.dequantize(gguf.quants.quantize(w, kind), kind))


@pytest.mark.parametrize("format", FORMATS)
def test_the_numbers(format, device):
    w = awkward_weights()
    quantized = ops.quantize(w, format, device=device)
    assert (quantized.shape, quantized.format) == (w.shape, format)
    np.testing.assert_array_equal(ops.dequantize(quantized, device="interpret"), rounded(w, format))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("w", [normal(64, 3, dtype=rd.bf16.numpy).T, normal(0, 32), normal(3, 0)])
def test_other_types_layouts_and_empty_matrices(w, format):
    quantized = ops.quantize(w, format, device="interpret")
    np.testing.assert_array_equal(ops.dequantize(quantized, device="interpret"), rounded(w, format))


@pytest.mark.parametrize("format", FORMATS)
def test_a_nan_spoils_only_its_block(format):
    w = normal(2, 64)
    w[1, 40] = np.nan
    weights = ops.dequantize(ops.quantize(w, format, device="interpret"), device="interpret")
    assert np.isnan(weights).sum(axis=1).tolist() == [0, 32] and np.isnan(weights[1, 32:]).all()


def test_rows(device):
    w, rows = normal(40, 64), np.int32([[39, 0, -1], [-40, 33, 0]])
    quantized = ops.quantize(w, "q4_0", device="interpret")
    np.testing.assert_array_equal(ops.dequantize(quantized, rows, device=device), rounded(w, "q4_0")[rows])
    for row in 40, -41:
        with pytest.raises(rd.KernelFault, match=f"index {row} is out of range for size 40"):
            ops.dequantize(quantized, np.full_like(rows, row), device=device)


def test_inside_a_program():
    @rd.program
    def round_trip(w: rd.Tensor[rd.f32]) -> rd.Tensor[rd.f32]:
        return ops.dequantize(ops.quantize(w, "q8_0"))

    w = normal(5, 32)
    np.testing.assert_array_equal(round_trip(w, device="interpret"), rounded(w, "q8_0"))


@pytest.mark.parametrize(
    ("shape", "format", "message"),
    [((2, 32), "q5_0", "must be 'q8_0' or 'q4_0'"), ((2, 33), "q4_0", "multiple of 32"), ((32,), "q4_0", "2 axes")],
)
def test_refusals(shape, format, message):
    with pytest.raises(rd.ArgumentError, match=message):
        ops.quantize(normal(*shape), format, device="interpret")
