"""Tile sizes, skipped blocks, split keys and the order of sums."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from rudac.ops._attention import checks, tiling
from rudac.ops._attention.tiling import Tiling, Tilings
from tests.fuzz.random_attention import (
    check_seed,
    in_one_call,
    plain,
)
from tests.support.attention import SIZE, SMALL, normal
from tests.support.watching import watching


def test_odd_sizes():
    q, k = np.zeros((1, 20, 6, 72), np.float32), np.ones((1, 9, 2, 72), np.float32)
    v = np.broadcast_to(np.float32([[10], [20]]), (1, 9, 2, 40))
    assert_allclose(ops.attention(q, k, v, device="interpret")[0, 19, :, 39], [10, 10, 10, 20, 20, 20], rtol=1e-6)


@pytest.mark.long
def test_other_tilings_and_a_second_kernel_for_dq(monkeypatch):
    tilings = Tilings(
        forward=Tiling(40, 35, 21), decode=Tiling(7, 50), by_keys=Tiling(45, 70), by_queries=Tiling(64, 33)
    )

    def changed(chosen):
        return replace(chosen, tilings=tilings, fuses_dq=False, target_cubes=9, min_split_keys=1, search_width=50)

    @rd.func
    def configure(*arguments):
        return changed(tiling.configure(*arguments))

    monkeypatch.setattr(checks, "configure", configure)
    check_seed(4, "interpret", shapes=1, uses=["causal", "documents", "dropout", "bias"], **SMALL)


@pytest.mark.parametrize("kind", ["window", "documents", "positions", "mask"])
def test_hidden_blocks_are_skipped(kind):
    at, products = np.arange(960)[None], []
    options = {
        "window": {"window": (20, 20)},
        "documents": {"q_documents": at // 96, "k_documents": at // 96},
        "positions": {"window": (20, 20), "q_positions": at, "k_positions": at[:, ::-1]},
        "mask": {"mask": at // 96 == at.T // 96},
    }[kind]

    def counting(op, left, right):
        products.append(left.size * right.shape[1])

    with watching("dot", counting):
        in_one_call(*normal(*[(1, 960, 1, SIZE)] * 4), **options, device="interpret")
    assert 0 < sum(products) < 7 * 960 * 960 * SIZE / 3


@pytest.mark.parametrize("numbering", ["rising", "shuffled"])
def test_packed_documents_search_only_their_neighbours(numbering, monkeypatch):
    """The interpreter counts the loads of labels, with a search that takes as many tokens at a time as a block."""
    loads = []

    def counting(op, *operands):
        loads.append(op.result.dtype.is_integer)

    def narrowed(chosen):
        return replace(chosen, search_width=16, target_cubes=1)

    @rd.func
    def configure(*arguments):
        return narrowed(tiling.configure(*arguments))

    def cost(count):
        names = np.arange(count) if numbering == "rising" else np.random.default_rng(0).permutation(count) * 2**40
        labels = dict.fromkeys(("q_documents", "k_documents"), names.repeat(32)[None])
        loads.clear()
        v = names.repeat(32).astype(np.float32).reshape(1, -1, 1, 1)
        assert_allclose(in_one_call(v, 0 * v, v, v, **labels, device="interpret")[0], v, rtol=1e-6)
        return sum(loads)

    monkeypatch.setattr(checks, "configure", configure)
    with watching("load", counting):
        assert 0 < cost(32) <= 4.2 * cost(8)


@pytest.mark.parametrize("queries", [1, 3, 16])
def test_decoding_from_a_slice_of_a_cache(op_device, queries):
    q, cache = normal((2, queries, 6, SIZE), (2, 2, 2, 3000, SIZE))
    cache[..., 2500:, :] = math.nan
    k, v = cache[..., :2500, :].swapaxes(2, 3)
    options = {"causal": True, "align": "bottom_right"}
    out, lse = ops.attention(q, k, v, **options, return_lse=True, device=op_device)
    for found, wanted in zip((out, lse), plain(q, q, k, v, float, **options), strict=False):
        assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("queries", "group"), [(1, 1), (4, 1), (5, 1), (2, 2), (1, 4), (1, 5), (17, 1)])
def test_each_kernel_for_few_queries_at_its_bounds(queries, group):
    options = {"causal": True, "align": "bottom_right", "return_lse": True}
    for keys in 17, 1023, 1024:
        q, cache = normal((2, queries, 2 * group, SIZE), (2, 2, 2, keys, SIZE))
        k, v = cache.swapaxes(2, 3)
        wanted = plain(q, q, k, v, float, causal=True, align="bottom_right")
        for found, exact in zip(ops.attention(q, k, v, **options), wanted, strict=False):
            assert_allclose(found, exact, rtol=2e-6, atol=2e-6)


@pytest.mark.long
def test_the_same_backward_gives_the_same_bits(run, request):
    q, k, v = normal((1, 400, 8, SIZE), *[(1, 400, 1, SIZE)] * 2)
    repeats = 20 if "compiled" in request.node.name else 2
    assert len({b"".join(x.tobytes() for x in run(q, k, v, causal=True)) for _ in range(repeats)}) == 1
