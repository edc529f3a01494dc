"""The options that change scores, and scores so large that rounding matters."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from tests.fuzz.random_attention import (
    in_one_call,
    plain,
)
from tests.support.attention import SIZE, firsts, normal, tokens


@pytest.mark.long
def test_softcap(run):
    out, _, *gradients = run(tokens(100), tokens(50, -50), tokens(1, 0), softcap=50)
    assert firsts(out) == [1] and np.isfinite(np.concatenate(gradients, axis=1)).all()


def test_a_bias_that_hides_keys_or_is_the_lowest_float():
    lowest, v = np.finfo(np.float32).min, tokens(1, 2, 6)
    bias = np.float32([[0, 0, -math.inf], [-math.inf] * 3, [lowest] * 3])
    out, lse, *gradients = in_one_call(v, 0 * v, v, v, bias=bias, device="interpret")
    assert firsts(out) == pytest.approx([1.5, 0, 3]) and lse[0, 0, 1] == -math.inf
    assert all(np.isfinite(x).all() for x in gradients)


def softmax_gradients(grad, q, k, v, bias):
    """dq, dk, dv and dbias for one head, from scores that are rounded as the op's are."""
    grad, q, k, v = (x[0, :, 0].astype(float) for x in (grad, q, k, v))
    wide = np.promote_types(bias.dtype, np.float32)
    scores = ((q @ k.T).astype(wide) + bias.astype(wide)).astype(float)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    weights /= weights.sum(axis=1, keepdims=True)
    pulls = grad @ v.T
    dbias = weights * (pulls - (weights * pulls).sum(axis=1, keepdims=True))
    return [x[None, :, None] for x in (dbias @ k, dbias.T @ q, weights.T @ grad)] + [dbias]


def with_hidden_rows(low, dtype=np.float32):
    """Products are whole numbers, so that adding the bias rounds them alike in any order of summation."""
    arrays = [x.round() for x in normal(*[(1, 70, 1, SIZE)] * 4)]
    bias = np.zeros((70, 70), dtype)
    bias[:3] = bias[66:] = bias[5, 9:] = low
    return arrays, bias


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_rows_of_the_lowest_float_get_the_plain_gradients(dtype):
    arrays, bias = with_hidden_rows(ml_dtypes.finfo(dtype).min, dtype)
    *found, dbias = in_one_call(*arrays, scale=1, bias=bias, device="interpret")[2:]
    *wanted, wanted_dbias = softmax_gradients(*arrays, bias)
    assert_allclose(found, wanted, atol=1e-4)
    assert_allclose(dbias.astype(float), wanted_dbias, rtol=float(ml_dtypes.finfo(dtype).eps), atol=1e-4)


@pytest.mark.long
def test_rows_of_any_huge_bias_get_the_plain_gradients(op_device):
    for low in -1e4, -1e7, -1e9, 1e20, np.finfo(np.float32).min:
        arrays, bias = with_hidden_rows(low)
        found = in_one_call(*arrays, scale=1, bias=bias, device=op_device)[2:]
        for ours, wanted in zip(found, softmax_gradients(*arrays, bias), strict=True):
            assert_allclose(ours, wanted, atol=1e-4)


def test_streamed_rows_of_a_huge_bias_need_the_state():
    (grad, q, k, v), bias = with_hidden_rows(np.finfo(np.float32).min)
    state, blocks = ops.attention_start(q, v, device="interpret"), (slice(0, 20), slice(20, 70))

    def options(block):
        return {"k_start": block.start, "k_total": 70, "scale": 1, "bias": bias[:, block], "device": "interpret"}

    def gradients(sums):
        dq, dk, dv = found = np.zeros((3, *q.shape), np.float32)
        for block in blocks:
            keys = k[:, block], v[:, block]
            ops.attention_backward_step(dq, dk[:, block], dv[:, block], grad, q, *keys, out, sums, **options(block))
        return found

    for block in blocks:
        ops.attention_step(state, q, k[:, block], v[:, block], **options(block))
    out, lse = ops.attention_finish(state, device="interpret")
    assert_allclose(gradients(state), softmax_gradients(grad, q, k, v, bias)[:3], atol=1e-4)
    with pytest.raises(rd.ArgumentError, match="'lse' is so large"):
        gradients(lse)
    grad[:, :3] = grad[:, 66:] = 0
    assert_allclose(gradients(lse), softmax_gradients(grad, q, k, v, bias)[:3], atol=1e-4)


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("device", ["interpret", pytest.param("cpu", marks=pytest.mark.slow)])
def test_slopes_equal_their_bias(device, queries):
    arrays = normal(*[(2, queries, 4, SIZE)] * 2, *[(2, 130, 2, SIZE)] * 2)
    slopes, options = np.float32([[0.5, 0.1, 0, 0.02], [0.01, 1, 0.2, 0.3]]), {"align": "bottom_right"}
    distances = abs(np.arange(queries)[:, None] + 130 - queries - np.arange(130))
    *wanted, dbias = plain(*arrays, float, bias=-slopes[..., None, None] * distances, **options)
    options |= {"alibi_slopes": slopes, "device": device}
    saved = ops.attention(*arrays[1:], **options, return_lse=True)
    *found, dslopes = *saved, *ops.attention_backward(*arrays, *saved, **options, alibi_grad=True)
    for ours, theirs in zip(found, wanted, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)
    assert_allclose(dslopes, -(dbias * distances).sum(axis=(2, 3)), rtol=1e-4, atol=1e-3)


@rd.func
def only_for_causal_pairs(score, b, h, i, j):
    return score + 4 // (9 - j) + 7 // (i - j + 1) + 5 // (70 - i) + 3 // (3 - h)


@pytest.mark.parametrize("queries", [2, 70])
@pytest.mark.parametrize("device", ["interpret", pytest.param("cpu", marks=pytest.mark.slow)])
def test_a_score_mod_meets_no_padding_and_no_hidden_pair(device, queries):
    arrays = normal(*[(1, queries, 3, SIZE)] * 2, *[(1, 9, 1, SIZE)] * 2)
    h, i, j = np.indices((3, queries, 9))
    options = {"causal": True, "align": "top_left"}
    bias = 4 // (9 - j) + 7 // np.maximum(i - j + 1, 1) + 5 // (70 - i) + 3 // (3 - h)
    found = in_one_call(*arrays, **options, score_mod=only_for_causal_pairs, device=device)
    for ours, wanted in zip(found, plain(*arrays, float, bias=bias, **options), strict=False):
        assert_allclose(ours, wanted, atol=2e-5)
