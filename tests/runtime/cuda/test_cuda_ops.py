"""The ops that `tests/ops/test_ops_on_gpus.py` leaves out."""

import numpy as np
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from tests.support.gates import normal


def test_rms_norm_and_rope(device):
    x, weight = normal((1, 5, 2, 16), 16)
    wide = x.astype(np.float64)
    normed = ops.rms_norm(rd.to_device(x, device), weight)
    assert_allclose(normed.numpy(), wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-6) * weight, rtol=1e-5)
    angles = np.arange(3, 8)[:, None, None] * 500.0 ** (-np.arange(8) / 8)
    turned = (wide[..., :8] + 1j * wide[..., 8:]) * np.exp(1j * angles)
    found = ops.rope(x, start=3, base=500, device=device)
    assert_allclose(found, np.concatenate([turned.real, turned.imag], -1), atol=1e-5)
