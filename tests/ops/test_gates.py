"""The gates, the split that feeds them, and the gated norm."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import ops
from tests.support import references
from tests.support.gates import check_norm, check_sigmoid, check_softplus, normal
from tests.support.references import scattered

BF16 = rd.bf16.numpy


@pytest.mark.parametrize("shape", [(2, 3, 128), (1, 2, 20011), (70, 31, 5), (900, 1, 1), (0, 3, 4), (2, 3, 0)], ids=str)
def test_sigmoid_gate(shape, op_device):
    check_sigmoid(*normal(shape, shape, shape), op_device)


@pytest.mark.parametrize("rows", [(2, 3), (1, 1), (9, 77), (0, 3)], ids=str)
def test_softplus_gate_and_norm(rows, op_device):
    grad, x, gate, z, weight = normal(*[(*rows, 72)] * 3, rows, 72)
    check_softplus(grad, x, z, op_device)
    check_norm(grad, x, gate, weight, op_device)
    check_norm(grad, x, gate, weight, op_device, eps=0)


@pytest.mark.long
def test_strided_views_in_bf16(op_device):
    grad, x, gate, z = map(scattered, normal(*[(3, 2, 530)] * 3, (3, 2), dtype=BF16))
    check_sigmoid(grad, x, gate, op_device)
    check_softplus(grad, x, z, op_device)
    check_norm(grad, x, gate, scattered(*normal(530)), op_device, eps=0.5)


@pytest.mark.parametrize("dtype", [np.float16, BF16, np.float64])
@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 1, 2, 3, 4)], ids=str)
def test_types_and_ranks(shape, dtype):
    grad, x, gate, z, weight = normal(shape, shape, shape, shape[:-1], shape[-1], dtype=dtype)
    check_sigmoid(grad, x, gate, "interpret")
    check_softplus(grad, x, z, "interpret")
    check_norm(grad, x, gate, weight, "interpret", eps=1.0)


def test_no_axes_no_features_and_mixed_types():
    check_sigmoid(*normal((), (), ()), "interpret")
    check_softplus(*normal((2, 0), (2, 0), 2), "interpret")
    check_sigmoid(*normal(4, 4, dtype=BF16), *normal(4), "interpret")
    check_softplus(*normal((4, 2), (4, 2), dtype=BF16), *normal(4), "interpret")


def test_gates_do_not_overflow(op_device):
    z = np.float32([[-100, -20, 100, 20, -3e38, 3e38, -np.inf]])
    x, tiny = np.ones((*z.shape, 72), np.float32), 2.0611536e-9
    wide = z[..., None] * x
    close = {"rtol": 1e-6, "atol": 1e-37}
    assert_allclose(ops.softplus_gate(x, z, device=op_device)[0, :, 0], [0, tiny, 100, 20, 0, 3e38, 0], **close)
    assert_allclose(ops.sigmoid_gate(x, wide, device=op_device)[0, :, 0], [0, tiny, 1, 1, 0, 1, 0], **close)
    assert_allclose(ops.softplus_gate_backward(x, x, z, device=op_device)[1][0] / 72, [0, tiny, 1, 1, 0, 1, 0], **close)
    assert_allclose(
        ops.sigmoid_gate_backward(x, x, wide, device=op_device)[1][0, :, 0], [0, tiny, 0, tiny, 0, 0, 0], **close
    )
    z[:] = np.nan
    assert np.isnan(ops.softplus_gate(x, z, device=op_device)).all()
    assert np.isnan(ops.sigmoid_gate(x, z[..., None] * x, device=op_device)).all()


def test_rounding_to_bf16_is_that_of_a_bf16_model(op_device):
    every = np.arange(1 << 16, dtype=np.uint16).view(BF16).astype(np.float32)
    gate = np.concatenate([every[~(every < -80)], *normal(9999)])
    x = np.concatenate([[np.nan, np.inf, 1 + 2**-8, 1 + 3 * 2**-8], *normal(len(gate) - 4)], dtype=np.float32)

    def rounded(values):
        return values.astype(BF16).astype(np.float64)

    with np.errstate(invalid="ignore"):
        wanted = rounded(rounded(x) * rounded(references.sigmoid(rounded(gate)))).astype(np.float32)
    assert_array_equal(ops.sigmoid_gate(x, gate, round_bf16=True, device=op_device), wanted, strict=True)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("into", range(3))
def test_the_sigmoid_gate_in_place(into, library, op_device):
    kind = pytest.importorskip(library).asarray
    (whole,) = normal((4, 3, 3, 50))
    wanted = whole.copy()
    wanted[:, :, into] = ops.sigmoid_gate(whole[:, :, 0], whole[:, :, 1], device=op_device)
    out = kind(whole)[:, :, into]
    assert ops.sigmoid_gate(kind(whole)[:, :, 0], gate=kind(whole)[:, :, 1], out=out, device=op_device) is out
    assert_array_equal(whole, wanted)


def test_an_output_that_overlaps_in_part_is_refused():
    (x,) = normal(9)
    for out in x[1:], x[7::-1]:
        with pytest.raises(rd.ArgumentError, match="overlaps"):
            ops.sigmoid_gate(x[:8], np.ones(8, np.float32), out=out, device="interpret")
    assert_array_equal(x, *normal(9))


def test_the_split_is_per_head(op_device):
    q, gate = ops.split_q_gate(np.arange(8, dtype=np.float32).reshape(1, 1, 8), 4, 2, device=op_device)
    assert (q.ravel().tolist(), gate.ravel().tolist()) == ([0, 1, 4, 5], [2, 3, 6, 7])


@pytest.mark.parametrize("rows", [(3, 50), (0, 2)], ids=str)
@pytest.mark.parametrize(("groups", "q_size", "gate_size"), [(4, 64, 64), (3, 20, 1), (1, 9001, 7)])
def test_the_split_and_its_inverse(rows, groups, q_size, gate_size, op_device):
    q, gate = normal((*rows, groups, q_size), (*rows, groups, gate_size))
    packed, q, gate = (x.reshape(*rows, groups * x.shape[3]) for x in (np.concatenate([q, gate], axis=3), q, gate))
    for found, wanted in zip(ops.split_q_gate(packed, q.shape[2], q_size, device=op_device), (q, gate), strict=True):
        assert_array_equal(found, wanted, strict=True)
    assert_array_equal(ops.split_q_gate_backward(q, gate, q_size, device=op_device), packed, strict=True)


def test_without_groups_all_queries_come_first():
    packed = scattered(np.arange(7).astype(BF16))
    q, gate = ops.split_q_gate(packed, 5, device="interpret")
    assert (q.tolist(), gate.tolist(), q.dtype) == ([0, 1, 2, 3, 4], [5, 6], BF16)
    assert_array_equal(ops.split_q_gate_backward(q, gate, device="interpret"), packed)


def test_a_program_of_gates_exports(tmp_path):
    @rd.program
    def layer(packed: rd.Tensor[rd.f32], weight: rd.Tensor[rd.f32]) -> rd.Tensor[rd.f32]:
        q, gate = ops.split_q_gate(packed, 4, 2)
        return ops.gated_rms_norm(ops.sigmoid_gate(q, gate), gate, weight)

    artifact, arrays = rd.compile(layer, rd.Spec(("n", 8), rd.f32), rd.Spec((4,), rd.f32)), normal((5, 8), 4)
    q, gate = np.float64(arrays[0]).reshape(5, 2, 2, 2).transpose(2, 0, 1, 3).reshape(2, 5, 4)
    (wanted,), _ = references.gated_rms_norm(q * references.sigmoid(gate), gate, arrays[1])
    artifact.save(tmp_path / "layer.vmfb")
    assert_allclose(rd.load(tmp_path / "layer.vmfb")(*arrays), wanted, rtol=1e-5)


@pytest.mark.parametrize(
    ("op", "shapes", "options", "message"),
    [
        (ops.split_q_gate, [(2, 20)], {"q_dim": 10, "group_dim": 4}, "divide the queries"),
        (ops.split_q_gate, [(2, 20)], {"q_dim": 10, "group_dim": 0}, "must be positive"),
        (ops.split_q_gate, [(2, 11)], {"q_dim": 8, "group_dim": 4}, "gates must divide"),
        (ops.split_q_gate, [(2, 8)], {"q_dim": 8}, "'q_dim'"),
        (ops.split_q_gate, [(2, 8)], {"q_dim": -1}, "'q_dim'"),
        (ops.split_q_gate, [()], {"q_dim": 1}, "1 axis"),
        (ops.split_q_gate_backward, [(2, 10), (2, 10)], {"group_dim": 4}, "divide the queries"),
        (ops.split_q_gate_backward, [(2, 4), (3, 4)], {}, "'dgate'"),
        (ops.sigmoid_gate, [(2, 4), (2, 1)], {}, "'gate' must have the shape"),
        (ops.sigmoid_gate, [(2, 4), (8,)], {}, "'gate' must have the shape"),
        (ops.sigmoid_gate, [(2, 4), (2, 4)], {"out": np.zeros((4, 2), np.float32)}, "'out' must have the shape"),
        (ops.sigmoid_gate, [(4,), (4,)], {"out": np.zeros(4, np.float16)}, "'out' holds f16"),
        (ops.sigmoid_gate, [(4,), (4,)], {"out": [0] * 4}, "'out' must be an array"),
        (ops.sigmoid_gate_backward, [(3,), (4,), (4,)], {}, "'grad' must have the shape"),
        (ops.softplus_gate, [(2, 3, 4), (3, 2)], {}, "'gate' must have the shape"),
        (ops.softplus_gate, [(2, 3), (2, 3)], {}, "'gate' must have the shape"),
        (ops.softplus_gate, [(), ()], {}, "'gate' must have the shape"),
        (ops.softplus_gate_backward, [(2, 4), (2, 3), (2,)], {}, "'grad' must have the shape"),
        (ops.gated_rms_norm, [(2, 4), (2, 4), (3,)], {}, "'weight'"),
        (ops.gated_rms_norm, [(2, 4), (4, 2), (4,)], {}, "'gate' must have the shape"),
        (ops.gated_rms_norm, [(2, 0), (2, 0), (0,)], {}, "between 1 and"),
        (ops.gated_rms_norm, [(2, 4), (2, 4), (4,)], {"eps": -1}, "'eps'"),
        (ops.gated_rms_norm_backward, [(1, 4), (2, 4), (2, 4), (4,)], {}, "'grad' must have the shape"),
    ],
)
def test_refusals(op, shapes, options, message):
    with pytest.raises(rd.ArgumentError, match=message):
        op(*normal(*shapes), **options, device="interpret")
