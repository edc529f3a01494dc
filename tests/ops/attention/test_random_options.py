"""Random combinations of the options, in both passes, against a plain reference."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.fuzz.random_attention import (
    OPTIONS,
    bent,
    check_seed,
    multipliers,
    plain,
)
from tests.support.attention import SMALL, normal


def test_the_reference_agrees_with_autograd():
    torch = pytest.importorskip("torch")
    grad, *arrays = normal((2, 4, 5, 3), (2, 4, 5, 6), (2, 2, 7, 6), (2, 2, 7, 3), (4, 1, 7), dtype=float)
    q, k, v, bias = leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    b, h, i, j = map(torch.tensor, np.indices((2, 4, 5, 7)))
    s = 2 * torch.tanh(q @ k.repeat_interleave(2, 1).mT * 0.6 / 2) + bias
    s = torch.where(i > j, s * (1 + h / 4), s.tanh() - abs(i - j) / 64).masked_fill(
        (i + 2 * j + b) % 11 == 3, -math.inf
    )
    out = s.softmax(3) * torch.tensor(multipliers(s.shape, 0.25)) @ v.repeat_interleave(2, 1)
    wanted = out, s.logsumexp(3), *torch.autograd.grad(out, leaves, torch.tensor(grad))
    found = plain(grad, *arrays[:3], float, "bhsd", 0.6, 2, arrays[3], bent, dropout=0.25)
    for mine, theirs in zip(found, wanted, strict=True):
        assert_allclose(mine, theirs.detach(), atol=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_random_options(seed):
    check_seed(seed, "interpret", shapes=1, streams=seed % 3 == 2)


@pytest.mark.long
def test_every_option_at_once(op_device):
    check_seed(1, op_device, shapes=16, streams=False, uses=OPTIONS, **SMALL, placed="qk", rank=4)


@pytest.mark.long
def test_a_window_in_bf16(op_device):
    check_seed(2, op_device, shapes=15, streams=False, uses=["window"], **SMALL | {"dtype": ml_dtypes.bfloat16})
