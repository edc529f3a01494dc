"""Offsets that nothing has checked, as an artifact or a calling program may pass them."""

from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import Comptime, Tensor, f32, i64, ops

TOKENS = 40


@rd.program
def convolution(x: Tensor[f32], offsets: Tensor[i64], op: Comptime[Any]) -> Any:
    rows, weight = x[:, :, 0], x[0, :3, 1, :2]
    if op is ops.causal_conv1d_backward:
        return op(rows, rows, rd.full(weight.shape, 0.5, f32), cu_seqlens=offsets, activation="silu")
    return op(rows, rd.full(weight.shape, 0.5, f32), cu_seqlens=offsets)


@rd.program
def delta_rule(x: Tensor[f32], offsets: Tensor[i64], op: Comptime[Any]) -> Any:
    inputs = x, x, x, -abs(x[..., 0]), abs(x[..., 1])
    if op is ops.gated_delta_rule_backward:
        return op(x, *inputs, cu_seqlens=offsets)
    return op(*inputs, cu_seqlens=offsets)


#: Each caller, its op, and how many of the results have a row for each token.
CALLS = [
    (convolution, ops.causal_conv1d, 1),
    (convolution, ops.causal_conv1d_backward, 1),
    (delta_rule, ops.gated_delta_rule, 1),
    (delta_rule, ops.chunk_gated_delta_rule, 1),
    (delta_rule, ops.gated_delta_rule_backward, 5),
]
X = np.random.default_rng(0).uniform(-0.5, 0.5, (1, TOKENS, 2, 3)).astype(np.float32)
each_call = pytest.mark.parametrize(("caller", "op", "by_token"), CALLS, ids=[op.__name__ for _, op, _ in CALLS])


@each_call
def test_tokens_outside_every_sequence_get_zeros(caller, op, by_token):
    found = caller(X, np.array([34, 35, 38]), op, device="interpret")
    wanted = caller(X[:, 34:38], np.array([0, 1, 4]), op, device="interpret")
    for at, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
        padding = [(34, 2) if axis == 1 and at < by_token else (0, 0) for axis in range(ours.ndim)]
        assert_allclose(ours, np.pad(theirs, padding), atol=1e-6, equal_nan=False)


@each_call
def test_any_offsets_leave_nothing_unwritten(caller, op, by_token):
    """The interpreter fills new memory with NaN, and refuses two cubes that write one element."""
    for offsets in [0, 0], [40, 0], [0, 33, 2, 39, 7], [2**62, -(2**62), 9], [-3, 99, 5, 6]:
        assert all(np.isfinite(x).all() for x in caller(X, np.array(offsets), op, device="interpret")), offsets


def test_an_artifact_with_short_offsets(tmp_path):
    x, weight, offsets = np.ones((1, 70, 3), np.float32), np.ones((3, 2), np.float32), np.array([0, 1, 3])
    rd.compile(ops.causal_conv1d, x, weight, cu_seqlens=offsets).save(tmp_path / "short.vmfb")
    artifact = rd.load(tmp_path / "short.vmfb")
    # The first result is freed with values in every element.
    assert artifact(x, weight, cu_seqlens=np.array([0, 1, 70]))[0].all()
    assert artifact(x, weight, cu_seqlens=offsets)[0][0, :, 0].tolist() == [1, 1, 2] + [0] * 67
