"""The backward pass as an artifact."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from tests.fuzz.random_attention import plain
from tests.support.attention import SIZE, normal


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    x, lse = rd.Spec((1, "n", 1, SIZE), rd.f32), rd.Spec((1, 1, "m"), rd.f32)
    path = tmp_path_factory.mktemp("attention") / "backward.vmfb"
    rd.compile(ops.attention_backward, *[x] * 5, lse, causal=True).save(path)
    return rd.load(path)


@pytest.mark.long
def test_both_passes_round_huge_scores_alike(exported):
    grad, q, k, v = normal(*[(1, 130, 1, SIZE)] * 4)
    arrays = grad, q * 1e5, k * 1e5, v
    saved = ops.attention(*arrays[1:], causal=True, align="bottom_right", return_lse=True)
    assert_allclose(exported(*arrays, *saved)[2], plain(*arrays, float, causal=True)[4], atol=1e-5)


def test_exported_backward_checks_its_arguments(exported):
    arrays = normal(*[(1, 130, 1, SIZE)] * 4)
    out, lse, *wanted = (x.astype(np.float32) for x in plain(*arrays, float, causal=True))
    assert_allclose(exported(*arrays, out, lse), wanted, atol=1e-5)
    with pytest.raises(rd.ArgumentError, match="'lse'"):
        exported(*arrays, out, lse[..., 1:])
