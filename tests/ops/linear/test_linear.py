"""`ops.linear` against NumPy in f64, in each of its schedules."""

from dataclasses import replace

import numpy as np
import pytest

import rudac as rd
from rudac import Float, Spec, Tensor, ops
from tests.support.devices import present
from tests.support.quantization import FORMATS, assert_is_product, check_linear, normal, rounded

BF16 = rd.bf16.numpy


def test_every_schedule(op_device):
    """The longest depth takes more than one pass of each kernel, and the most rows more than one cube."""
    for features, depth in (70, 96), (3, 2144), (0, 32), (33, 0):
        w, bias = normal(features, depth), normal(features)
        quantized = ops.quantize(w, "q4_0", device="interpret")
        for rows in 0, 1, 2, 3, 5, 9, 203:
            x = normal(rows, depth)
            assert_is_product(ops.linear(x, quantized, bias, device=op_device), x, rounded(w, "q4_0"), bias)


def test_an_export_for_each_cpu(target, tmp_path):
    words, scales = Spec(["panels", "words", 32], rd.i32), Spec(["panels", "blocks", 32], rd.f16)
    specs = Spec(["batch", "rows", 96], rd.bf16), ops.Quantized(words, scales, (40, 96), "q8_0")
    rd.compile(ops.linear, *specs, target=target).save(tmp_path / "linear.vmfb")
    linear, w = rd.load(tmp_path / "linear.vmfb"), normal(40, 96)
    for shape in (1, 1), (3, 1), (2, 7):
        x = normal(*shape, 96, dtype=BF16)
        assert_is_product(linear(x, ops.quantize(w, "q8_0", device="interpret")), x, rounded(w, "q8_0"))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("x", [normal(64, dtype=np.float16), normal(64, 2, dtype=np.float64).T])
def test_other_types_and_layouts(x, format):
    check_linear(x, 5, format, "interpret", has_bias=False)


@pytest.mark.parametrize("width", [2, 4, 16, 64])
@pytest.mark.parametrize("rows", [1, 5])
def test_other_vector_widths(width, rows):
    check_linear(normal(rows, 32), 3, "q4_0", rd.device("interpret", plane_dim=width))


@pytest.mark.parametrize(("name", "format"), [("cuda:sm_80", "q8_0"), ("vulkan:plane32", "q4_0")])
@pytest.mark.parametrize("rows", [2, 9])
def test_as_lowered_for_gpus(name, format, rows):
    check_linear(normal(rows, 64, dtype=BF16), 40, format, present(name))


@pytest.mark.parametrize("dtypes", [(np.float32, BF16), (np.float16, np.float16), (BF16, np.float32)])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3)])
def test_float_weights(dtypes, leading):
    x, w, bias = normal(*leading, 21, dtype=dtypes[0]), normal(5, 21, dtype=dtypes[1]), normal(5)
    assert_is_product(ops.linear(x, w, bias, device="interpret"), x, w, bias)


def test_a_field_takes_either_kind_of_weights():
    @rd.struct
    class Layer:
        w: Tensor[Float] | ops.Quantized

    @rd.program
    def apply(x: Tensor[Float], layer: Layer) -> Tensor[Float]:
        return ops.linear(x, layer.w)

    x, w = normal(2, 32), normal(3, 32)
    layer = Layer(w)
    bound = apply.bind(layer=layer, device="interpret")
    assert_is_product(bound(x), x, w)
    layer.w = ops.quantize(w, "q4_0", device="interpret")
    assert_is_product(bound(x), x, rounded(w, "q4_0"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {"x": normal(2, 32)}, "as long as a row of 'w'"),
        (lambda w: {"x": np.array(1, np.float32)}, "at least 1 axis"),
        (lambda w: {"bias": normal(4)}, "one element for each row"),
        (lambda w: {"w": normal(64)}, "'w' must have 2 axes"),
        (lambda w: {"w": np.ones((5, 64), np.int8)}, "must hold a float type"),
        (lambda w: {"w": replace(w, format="q8_0")}, "'w.words' does not fit"),
        (lambda w: {"w": replace(w, shape=(33, 64))}, "'w.words' does not fit"),
        (lambda w: {"w": replace(w, scales=w.scales[:, :1])}, "'w.scales' does not fit"),
    ],
)
def test_refusals(change, message):
    w = ops.quantize(normal(5, 64), "q4_0", device="interpret")
    with pytest.raises(rd.ArgumentError, match=message):
        ops.linear(**{"x": normal(2, 64), "w": w} | change(w), device="interpret")
