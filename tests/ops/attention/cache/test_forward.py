"""Lengths, starts, pages, packed queries and sinks. All that lies outside the sequences is NaN."""

import math

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from tests.fuzz.random_attention import multipliers
from tests.ops.attention.cache.cases import DECODING, check_forward, dense_caches, expected, paged
from tests.support.attention import SIZE, firsts, normal, tokens
from tests.support.watching import watching

SINKS, SLOPES = np.float32([0.5, -1, 3, -math.inf]), np.float32([0.1, 0.2, 0.01, 0])
SCORES = {"sinks": SINKS, "alibi_slopes": SLOPES, **DECODING}
#: The first sequence is long enough to be split.
LENGTHS, STARTS = [600, 0, 130, 5], [3, 0, 70, 0]


def test_each_sequence_has_its_own_diagonal():
    v = np.concatenate([tokens(1, 2, 3, 4, 5), tokens(10, 20, 30, 40, 50)])
    q, lengths = np.zeros((2, 2, 1, SIZE), np.float32), np.int32([4, 2])
    out = ops.attention(q, 0 * v, v, k_lengths=lengths, **DECODING, device="interpret")
    assert out[..., 0, 0].tolist() == [[2, 2.5], [10, 15]]


@pytest.mark.parametrize("queries", [1, 20])
def test_a_sink_takes_weight_and_gives_nothing(queries):
    q, v, sinks = tokens(*[0] * queries), tokens(4, 12), np.log(np.float32([2]))
    out, lse = ops.attention(q, 0 * v, v, sinks=sinks, return_lse=True, device="interpret")
    assert_allclose(firsts(out), 4, rtol=1e-6)
    assert_allclose(lse, math.log(4), rtol=1e-6)
    out, lse = ops.attention(q, v[:, :0], v[:, :0], sinks=sinks, return_lse=True, device="interpret")
    assert not out.any() and (lse == sinks).all()


@pytest.mark.parametrize("page_size", [pytest.param(None, marks=pytest.mark.slow), 7])
@pytest.mark.parametrize("queries", [1, 20, [1, 0, 70, 5]], ids=str)
def test_each_kernel(queries, page_size):
    check_forward("interpret", queries, LENGTHS, STARTS, page_size, **SCORES)


def test_one_trace_serves_every_page_size(traces):
    for page_size in 1, 16, 64, 65, 256, 2000:
        check_forward("interpret", 1, [300, 0, 130, 5], STARTS, page_size, **SCORES)
    check_forward("interpret", 5, [9], [0], 3, **SCORES)
    assert len(traces) <= 1


@pytest.mark.long
def test_more_sequences_than_are_planned_at_a_time():
    counts = [at % 3 if at % 17 else 9 for at in range(35)]
    check_forward("interpret", counts, [at % 11 + 9 for at in range(35)], page_size=4, heads=(1, 1), **DECODING)


@pytest.mark.parametrize("queries", [pytest.param(2, marks=pytest.mark.slow), [9, 2]], ids=str)
@pytest.mark.long
def test_the_other_options_count_keys_through_the_pages(queries):
    (bias,), mask = normal((2, 4, 1, 42)), np.random.default_rng(0).random((2, 1, 1, 42)) < 0.7
    options = {"bias": bias, "mask": mask, "softcap": 2.0, "window": (20, 6), "align": "top_left"}
    check_forward("interpret", queries, [40, 13], [2, 0], 7, capacity=42, alibi_slopes=normal((2, 4))[0], **options)


@pytest.mark.long
def test_packed_queries_have_positions_dropout_and_their_own_indices():
    @rd.func
    def own_key(score, b, h, i, j):
        return 0.0 if j == i + b else -math.inf

    v, q = np.concatenate([tokens(1, 2, 3, 4), tokens(10, 20, 30, 40)]), tokens(0, 0, 0, 0, 0)
    options = {"cu_seqlens": np.int32([0, 3, 5]), "device": "interpret"}
    out = ops.attention(q, 0 * v, v, q_positions=np.int32([[3, 0, 1, 2, 2]]), window=(0, 0), **options)
    assert firsts(out) == [4, 1, 2, 30, 30]
    out = ops.attention(q, 0 * v, v, score_mod=own_key, dropout=0.5, seed=2, **options)
    kept = multipliers((2, 1, 5, 4), dropout=0.5, seed=2)[[0, 0, 0, 1, 1], 0, range(5), [0, 1, 2, 1, 2]]
    assert firsts(out) == (kept * [1, 2, 3, 20, 30]).tolist() and kept.any()


@pytest.mark.long
def test_heads_first_shared_pages_and_a_table_alone():
    q, k, v = normal((2, 4, 1, SIZE), (3, 2, 5, SIZE), (3, 2, 5, 24))
    table = np.uint8([[2, 2], [0, 1]]).T
    out = ops.attention(q, k, v, block_table=table, layout="bhsd", device="interpret")
    dense = [x.swapaxes(1, 2)[table].reshape(2, 10, 2, -1) for x in (k, v)]
    assert_allclose(out.swapaxes(1, 2), expected(q.swapaxes(1, 2), *dense, [10, 10])[0], atol=1e-6)


@pytest.mark.parametrize(("sequences", "pages", "page_size"), [(0, 2, 4), (2, 0, 4), (2, 2, 0)])
def test_nothing_to_attend_to(sequences, pages, page_size):
    q, k = normal((sequences, 1, 2, SIZE), (pages, page_size, 2, SIZE))
    out = ops.attention(q, k, k, block_table=np.zeros((sequences, pages), int), device="interpret")
    assert out.shape == q.shape and not out.any()


@pytest.mark.long
def test_the_work_follows_the_lengths_and_not_the_capacity():
    def products(pages):
        table, found = np.zeros((3, pages), np.int32), []
        q, k = normal((3, 1, 1, SIZE), (1, 64, 1, SIZE))
        with watching("dot", lambda *_: found.append(1)):
            ops.attention(q, k, k, block_table=table, k_lengths=np.int32([1100, 1, 64]), device="interpret")
        return len(found)

    assert products(18) == products(100_000) > 0


@pytest.mark.long
def test_a_long_sequence_among_short_ones_is_split():
    q, k = normal((33, 1, 1, SIZE), (1, 64, 1, SIZE))
    options = {"block_table": np.zeros((33, 32), np.int32), "k_lengths": np.int32([0] * 32 + [2048])}
    states = []
    with watching("store", lambda op, *_: states.append(op.args[-2].shape == (4, SIZE))):
        ops.attention(*(x.swapaxes(1, 2) for x in (q, k, k)), **options, layout="bhsd", device="interpret")
    assert sum(states) == 32 + 4


@pytest.mark.long
def test_one_variant_serves_all_sizes(op_device):
    for page_size in 1, 7, 16, 256:
        check_forward(op_device, [1, 0, 70, 5], LENGTHS, STARTS, page_size, **SCORES)
    check_forward(op_device, [3, 1], [33, 1500], [0, 1], 48, **SCORES)


@pytest.mark.long
@pytest.mark.parametrize("heads", [(11, 11), (18, 9), (8, 1), (34, 17)], ids=str)
def test_heads_that_share_a_cube(heads):
    """It has the variant of the test above. The counts of queries give each tiling some of the sequences."""
    scores = {"sinks": np.resize(SINKS, heads[0]), "alibi_slopes": np.resize(SLOPES, heads[0]), **DECODING}
    check_forward("cpu", [1, 2, 4, 3, 8, 1], [700, 2, 64, 65, 137, 8], [3, 0, 0, 1, 70, 0], 7, heads, **scores)


def test_a_nan_reaches_only_the_queries_that_see_it():
    lengths, starts = [70, 12], [0, 0]
    k, v = dense_caches(lengths)
    (q,) = normal((2, 2, 4, SIZE))
    wanted = expected(q, k, v, lengths, **SCORES)[0]
    v[0, 69, 1] = wanted[0, 1, 2:] = math.nan
    k, v, table = paged(k, v, lengths, starts, 7)
    options = {"k_lengths": np.int32(lengths), "k_starts": np.int32(starts), "block_table": table}
    out, _ = ops.attention(q, k, v, **options, **SCORES, return_lse=True, device="interpret")
    assert_allclose(out, wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("page_size", [None, 16])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_each_kernel_on_a_device(op_device, dtype, page_size):
    for queries in 1, 3, 16, 150:
        check_forward(op_device, queries, LENGTHS, STARTS, page_size, dtype=dtype, **SCORES)


def call_with(device="interpret", **changes):
    lengths, starts = [9, 20], [0, 8]
    k, v, table = paged(*dense_caches(lengths, starts, capacity=24), lengths, starts, 4)
    options = {"k_lengths": np.int32(lengths), "k_starts": np.int32(starts), "block_table": table}
    options["cu_seqlens"] = np.int64([0, 1, 3])
    for name, (index, value) in changes.items():
        options[name][index] = value
    return ops.attention(*normal((1, 3, 4, SIZE)), k, v, **options, **SCORES, return_lse=True, device=device)


BAD_ELEMENTS = [
    *[("k_lengths", 1, length) for length in (-1, 25, 2**31 - 1)],
    *[("k_starts", 0, start) for start in (-1, 10)],
    *[("block_table", at, page) for at in ((0, 2), (1, 2)) for page in (-1, 12, -(2**31))],
    *[("cu_seqlens", at, offset) for at, offset in ((0, 1), (1, -1), (1, 4), (2, 2), (2, 2**62), (1, -(2**63)))],
]


def check_bad_elements(device):
    for name, index, value in BAD_ELEMENTS:
        with pytest.raises(rd.KernelFault, match=f"'{name}' (must|names)"):
            call_with(device, **{name: (index, value)})
    assert np.isfinite(call_with(device)[0]).all()


def test_bad_elements_are_faults():
    check_bad_elements("interpret")


@pytest.mark.long
def test_bad_elements_are_faults_on_a_device(op_device):
    check_bad_elements(op_device)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k_lengths": np.int32([1])}, "'k_lengths' must have the shape"),
        ({"k_starts": np.int32([[1, 1]])}, "'k_starts' must have the shape"),
        ({"block_table": np.int32([0, 1])}, "'block_table' must have the shape"),
        ({"block_table": np.int32([[0]])}, "'block_table' must have the shape"),
        ({"sinks": np.float32([0])}, "'sinks' must have the shape"),
        ({"cu_seqlens": np.int32([0, 1, 3])}, "batch size must be 1"),
        ({"k_lengths": np.int32([1, 1]), "causal": True}, "own length, so 'causal' needs align"),
    ],
)
def test_bad_shapes_are_refused(options, message):
    with pytest.raises(rd.ArgumentError, match=message):
        ops.attention(*normal(*[(2, 3, 2, SIZE)] * 3), **options, device="interpret")
