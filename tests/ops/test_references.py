"""The references that judge the ops are themselves judged: by finite differences, and by torch's own layers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.fuzz import random_attention
from tests.support import references

OFFSETS = np.array([0, 4, 4, 5, 9])


def attention(q, k, v, bias, **options):
    def run(grad):
        return random_attention.plain(grad, q, k, v, np.float64, bias=bias, **options)

    return run(np.zeros(q.shape[:3] + v.shape[3:]))[:1], lambda grad: run(grad)[2:]


def delta_shapes(batch, sequences, channels=()):
    return [*[(batch, 9, 2, 8)] * 2, (batch, 9, 4, 3), (batch, 9, 4, *channels), (batch, 9, 4), (sequences, 4, 8, 3)]


ATTENTION_SHAPES = [(2, 5, 4, 6), (2, 7, 2, 6), (2, 7, 2, 3), (4, 1, 7)]
CASES = {
    "causal attention": (references.causal_attention, [(2, 4, 2, 3)] * 3, {}),
    "sigmoid gate": (references.sigmoid_gate, [(3, 4), (3, 4)], {}),
    "softplus gate": (references.softplus_gate, [(2, 3, 4), (2, 3)], {}),
    "norm": (references.gated_rms_norm, [(2, 3, 4), (2, 3, 4), (4,)], {"eps": 0.3}),
    "convolution": (references.convolution, [(2, 9, 3), (3, 4), (3,), (2, 3, 3)], {"activation": "silu"}),
    "packed convolution": (references.convolution, [(1, 9, 3), (3, 3), (3,), (4, 2, 3)], {"cu_seqlens": OFFSETS}),
    "one tap": (references.convolution, [(2, 5, 3), (3, 1), (3,), (2, 0, 3)], {}),
    "delta rule": (references.delta_rule, delta_shapes(2, 2), {"normalize_qk": True}),
    "delta rule by channel": (references.delta_rule, delta_shapes(2, 2, [8]), {"normalize_qk": True}),
    "packed delta rule": (references.delta_rule, delta_shapes(1, 4), {"scale": -0.7, "cu_seqlens": OFFSETS}),
    "attention": (attention, ATTENTION_SHAPES, {"causal": True, "align": "bottom_right"}),
    "bent attention": (
        attention,
        ATTENTION_SHAPES,
        {"softcap": 2, "score_mod": random_attention.bent, "dropout": 0.25},
    ),
}


def normal(shapes, seed=0):
    random = np.random.default_rng(seed)
    return [0.5 * random.standard_normal(shape) for shape in shapes]


@pytest.mark.parametrize("case", CASES)
def test_gradients_agree_with_finite_differences(case):
    function, shapes, options = CASES[case]
    arrays, directions, step = normal(shapes), normal(shapes, seed=1), 1e-6
    results, backward = function(*arrays, **options)
    grads = normal([result.shape for result in results], seed=2)

    def loss(at, distance):
        moved = [*arrays[:at], arrays[at] + distance * directions[at], *arrays[at + 1 :]]
        return sum(map(np.vdot, function(*moved, **options)[0], grads))

    slopes = [(loss(at, step) - loss(at, -step)) / (2 * step) for at in range(len(arrays))]
    assert_allclose([*map(np.vdot, backward(*grads), directions)], slopes, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "case", ["sigmoid gate", "softplus gate", "norm", "convolution", "delta rule", "delta rule by channel"]
)
def test_results_and_gradients_agree_with_torch(case):
    torch = pytest.importorskip("torch")
    from tests.support import torch_references

    functional = torch.nn.functional
    layers = {
        "sigmoid gate": lambda x, z: [x * z.sigmoid()],
        "softplus gate": lambda x, z: [x * functional.softplus(z)[..., None]],
        "norm": lambda x, z, weight: [functional.rms_norm(x, weight.shape, weight, 0.3) * functional.silu(z)],
        "convolution": torch_references.convolution,
        "delta rule": torch_references.delta_rule,
        "delta rule by channel": torch_references.delta_rule,
    }
    function, shapes, options = CASES[case]
    leaves = [torch.tensor(x, requires_grad=True) for x in normal(shapes)]
    results = layers[case](*leaves)
    grads = normal([result.shape for result in results], seed=2)
    wanted = *results, *torch.autograd.grad(results, leaves, [*map(torch.tensor, grads)])
    found = references.evaluate(function, normal(shapes), grads, np.float64, **options)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_allclose(ours, theirs.detach().numpy(), atol=1e-12, strict=True)
