"""Gradients with lengths, starts and sinks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from tests.ops.attention.cache.cases import DECODING, dense_caches, distances, expected
from tests.support.attention import SIZE, normal

LENGTHS, STARTS, QUERIES = [150, 0, 40], [67, 0, 0], 70


def check_gradients(device, with_scores, shift=0.0, **options):
    k, v = dense_caches(LENGTHS, STARTS, heads=1)
    grad, q, bias, sinks, slopes = normal(*[(3, QUERIES, 2, SIZE)] * 2, (k.shape[1],), 2, 2)
    options |= {"k_lengths": np.int32(LENGTHS), "k_starts": np.int32(STARTS), "sinks": sinks + shift}
    if with_scores:
        options |= {"bias": bias + shift, "alibi_slopes": abs(slopes) / 50}
    *wanted, d_scores = expected(q, k, v, grad=grad, **options)
    if with_scores:
        positions = np.arange(QUERIES) + np.array(LENGTHS)[:, None] - QUERIES
        d_keys = d_scores[..., :-1]
        wanted += [d_keys.sum(axis=(0, 1, 2)), -(d_keys * distances(positions, k.shape[1])).sum(axis=(0, 2, 3))]
    wanted.append(d_scores[..., -1].sum(axis=(0, 2)))
    saved = ops.attention(q, k, v, **options, return_lse=True, device=device)
    requests = {"bias_grad": with_scores, "alibi_grad": with_scores, "sinks_grad": True}
    gradients = ops.attention_backward(grad, q, k, v, *saved, **options, **requests, device=device)
    for found, exact in zip((*saved, *gradients), wanted, strict=True):
        # A gradient that is summed over the queries may cancel to far less than its terms, which are near 1.
        assert_allclose(found, exact, atol=3e-5 * abs(exact).max(initial=1), equal_nan=False)


def test_padding_alone_hides_nan():
    check_gradients("interpret", with_scores=False)


@pytest.mark.long
def test_all_gradients_with_a_large_log_sum_exp():
    check_gradients("interpret", with_scores=True, shift=40.0, **DECODING)


@pytest.mark.slow
def test_all_gradients_on_a_device(op_device):
    check_gradients(op_device, with_scores=True, shift=40.0, **DECODING)


@pytest.mark.slow
def test_a_program_differentiates_the_sinks_through_both_results():
    @rd.program
    def loss(q: rd.Tensor[rd.f64], sinks: rd.Tensor[rd.f64], lengths: rd.Tensor[int]) -> rd.Tensor[rd.f64]:
        out, lse = ops.attention(q, q, q, sinks=sinks, k_lengths=lengths, return_lse=True)
        return (out * out).sum() + lse.sum()

    (q, sinks), lengths, step = normal((2, 3, 1, 4), 1, dtype=float), np.array([3, 1]), 1e-6
    results = [expected(q, q, q, lengths, sinks=sinks + sign * step)[:2] for sign in (1, -1)]
    above, below = [(out * out).sum() + lse.sum() for out, lse in results]
    assert_allclose(rd.grad(loss, "sinks")(q, sinks, lengths, device="interpret"), (above - below) / 2 / step, 1e-6)


@pytest.mark.parametrize("options", [{"block_table": np.int32([[0]])}, {"cu_seqlens": np.int32([0, 3])}], ids=str)
def test_pages_and_packed_queries_have_no_gradient(options):
    with pytest.raises(rd.ArgumentError, match=f"'{next(iter(options))}' has no gradient"):
        ops.attention_backward(*normal(*[(1, 3, 2, SIZE)] * 5, (1, 2, 3)), **options, device="interpret")
