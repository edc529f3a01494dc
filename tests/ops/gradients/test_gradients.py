"""`rd.vjp` of each op, against differences of the op."""

import numpy as np
import pytest

import rudac as rd
from rudac import Tensor, f32, f64, ops
from tests.support.gradients import assert_matches_differences, sample

QKV = {"q": (1, 5, 2, 4), "k": (1, 5, 1, 4), "v": (1, 5, 1, 4)}
DELTA = {"q": (1, 5, 1, 4), "k": (1, 5, 1, 4), "v": (1, 5, 1, 4), "g": (1, 5, 1), "beta": (1, 5, 1)}
long = pytest.mark.long

CASES = [
    pytest.param(ops.attention, QKV, {"causal": True}, marks=long),
    pytest.param(ops.attention, QKV | {"bias": (5, 5), "alibi_slopes": (2,)}, {"return_lse": True}, marks=long),
    pytest.param(ops.attention, QKV, {"return_lse": True, "dropout": 0.3, "seed": 1}, marks=long),
    pytest.param(ops.gated_delta_rule, DELTA | {"initial_state": (1, 1, 4, 4)}, {}, marks=long),
    pytest.param(ops.chunk_gated_delta_rule, DELTA, {"normalize_qk": True}, marks=long),
    pytest.param(
        ops.causal_conv1d,
        {"x": (1, 4, 3), "weight": (3, 3), "bias": (3,), "initial_state": (1, 2, 3)},
        {"activation": "silu"},
    ),
    pytest.param(ops.gated_rms_norm, {"x": (2, 4), "gate": (2, 4), "weight": (4,)}, {"eps": 0.1}),
    pytest.param(ops.sigmoid_gate, {"x": (2, 4), "gate": (2, 4)}, {}),
    pytest.param(ops.softplus_gate, {"x": (2, 4), "gate": (2,)}, {}),
    pytest.param(ops.split_q_gate, {"packed": (2, 8)}, {"q_dim": 4, "group_dim": 2}),
    pytest.param(ops.rms_norm, {"x": (2, 3, 4), "weight": (4,)}, {"eps": 0.1}),
    pytest.param(ops.rms_norm, {"x": (4,), "weight": (4,)}, {}),
    pytest.param(ops.rms_norm, {"x": (2, 4)}, {}),
    pytest.param(ops.linear, {"x": (2, 3, 4), "w": (5, 4), "bias": (5,)}, {}),
    pytest.param(ops.linear, {"x": (4,), "w": (5, 4), "bias": (5,)}, {}),
    pytest.param(ops.rope, {"x": (1, 3, 2, 6)}, {"positions": np.array([4, 0, 9]), "rotary_dim": 4, "start": 2}),
]


@pytest.mark.parametrize(("op", "shapes", "options"), CASES, ids=lambda value: getattr(value, "__name__", ""))
def test_an_op_has_its_gradients(op, shapes, options):
    arrays = {name: sample(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}
    if "g" in arrays:
        arrays |= {"g": arrays["g"] - 1.1, "beta": (arrays["beta"] + 1) / 2}
    assert_matches_differences(op, tuple(shapes), **arrays, **options)


@rd.program
def stacked(x: Tensor[f64], weights: Tensor[f64]):
    """The ops are specialised on a size that the loop carries."""
    for layer in range(len(weights)):
        x = x + ops.rope(ops.gated_rms_norm(x, x, weights[layer]))
    return x


def test_ops_in_a_loop():
    assert_matches_differences(stacked, ("x", "weights"), x=sample(1, 2, 1, 4), weights=sample(3, 4))


@rd.program
def quantised_layer(x: Tensor[f32], w: ops.Quantized):
    return ops.linear(x, w).sum()


@rd.program
def quantising(x: Tensor[f32], w: Tensor[f32]):
    return ops.linear(x, ops.quantize(w, "q8_0")).sum()


def test_a_gradient_passes_through_quantised_weights_but_not_to_them():
    x, matrix = sample(1, 32).astype(np.float32), sample(2, 32).astype(np.float32)
    w = ops.quantize(matrix, "q8_0", device="interpret")
    found = rd.grad(quantised_layer, "x")(x, w, device="interpret")
    np.testing.assert_allclose(found[0], matrix.sum(axis=0), atol=0.01)
    with pytest.raises(rd.CompileError, match="'linear' has no gradient by 'w'"):
        rd.grad(quantising, "w")(x, matrix, device="interpret")


def test_what_the_delta_rule_has_no_gradient_for_is_refused():
    q, g = sample(1, 2, 1, 4), -abs(sample(1, 2, 1))
    with pytest.raises(rd.CompileError, match="no gradient with 'gv'"):
        rd.vjp(ops.gated_delta_rule, "q")(q, None, q, q, q, g, -g, gv=-abs(q), device="interpret")
    with pytest.raises(rd.CompileError, match="has no gradient"):
        rd.vjp(ops.gated_delta_rule_update, "q")(q, q, q, q, g, -g, sample(1, 1, 4, 4), device="interpret")
