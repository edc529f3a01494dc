"""Attention's options, backward pass and streaming. The interpreter takes most combinations, as it compiles nothing."""

import math
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import ops
from rudac.ops._attention import config, problem
from tests.fuzz.random_attention import (
    OPTIONS,
    bent,
    check,
    check_seed,
    in_blocks,
    in_one_call,
    multipliers,
    philox,
    plain,
)
from tests.support.watching import watching

SIZE, FAR = 16, 2**63 - 1
SMALL = {"dtype": np.float32, "sizes": (SIZE, SIZE), "layout": "bshd", "align": "bottom_right", "sides": (True, True)}


@pytest.fixture(params=["as written", "compiled"])
def run(request, op_device):
    """Both passes, with scale 1. For a device, the options take one form, so that one variant serves all cases."""

    def both(q, k, v, grad=None, causal=False, align="bottom_right", window=(None, None), **options):
        arrays = np.ones_like(q) if grad is None else grad, q, k, v
        if request.param == "as written":
            return in_one_call(
                *arrays, scale=1, causal=causal, align=align, window=window, **options, device="interpret"
            )
        shift = (k.shape[1] - q.shape[1]) * (align == "bottom_right")
        usual = {"window": (FAR if window[0] is None else window[0], 0 if causal else FAR), "softcap": 1e9}
        for side, x, first in ("q", q, shift), ("k", k, 0):
            usual[f"{side}_documents"] = np.zeros(x.shape[:2], np.int64)
            usual[f"{side}_positions"] = usual[f"{side}_documents"] + np.arange(x.shape[1]) + first
        return in_one_call(*arrays, scale=1, **usual | options, device=op_device)

    return both


def tokens(*values):
    """One head, whose first feature holds the token's value."""
    return np.pad(np.float32(values).reshape(1, -1, 1, 1), [(0, 0)] * 3 + [(0, SIZE - 1)])


def firsts(x):
    return x[0, :, 0, 0].tolist()


def normal(*shapes, dtype=np.float32):
    return [np.random.default_rng(at).normal(size=shape).astype(dtype) for at, shape in enumerate(shapes)]


def test_no_visible_key(run):
    out, lse, dq, _, dv = run(tokens(0, 0, 0), tokens(1), tokens(5), causal=True)
    assert (firsts(out), lse.ravel().tolist()) == ([0, 0, 5], [-math.inf, -math.inf, 0])
    assert not dq.any() and (dv == 1).all()


def test_alignment_and_window(run):
    v = tokens(1, 2, 3, 4)
    assert firsts(run(tokens(0, 0), v, v, causal=True)[0]) == pytest.approx([2, 2.5])
    assert firsts(run(tokens(0, 0), v, v, causal=True, align="top_left")[0]) == pytest.approx([1, 1.5])
    assert firsts(run(0 * v, v, v, causal=True, window=(1, None))[0]) == pytest.approx([1, 1.5, 2.5, 3.5])


@pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad"])
@pytest.mark.parametrize(("copies", "other"), [(1, 1), (1, -1), (70, 1)])
def test_nan_in_another_document(run, poisoned, copies, other):
    arrays = {"q": tokens(0, 0, 0, 0), "k": tokens(1, 2, 3, 4), "v": tokens(1, 3, 5, 7), "grad": tokens(1, 1, 1, 1)}
    arrays = {name: x.repeat(copies, axis=1) for name, x in arrays.items()}
    labels = dict.fromkeys(("q_documents", "k_documents"), np.repeat([[0, 0, other, other]], copies, axis=1))
    clean = run(**arrays, **labels)
    arrays[poisoned][:, 2 * copies :] = tokens(math.nan, math.inf).repeat(copies, axis=1)
    found, kept = run(**arrays, **labels), slice(None if other < 0 else 2 * copies)
    assert firsts(found[0])[: 2 * copies] == pytest.approx([2] * 2 * copies)
    for at in 0, 2, 3, 4:
        assert_allclose(found[at][:, kept], clean[at][:, kept], atol=1e-5, equal_nan=False)
    assert other < 0 or not np.isfinite(found[2][:, 2 * copies :]).all()


def test_empty_packed_sequences(run):
    labels = {"q_documents": np.array([[1, 1, 2]]), "k_documents": np.array([[0, 0, 2]])}
    out, *_, dv = run(tokens(0, 0, 0), tokens(1, 1, 1), tokens(1, 2, 7), **labels)
    assert (firsts(out), firsts(dv)) == ([0, 0, 7], [0, 0, 1])


def test_softcap(run):
    out, _, *gradients = run(tokens(100), tokens(50, -50), tokens(1, 0), softcap=50)
    assert firsts(out) == [1] and np.isfinite(np.concatenate(gradients, axis=1)).all()


def test_positions_at_the_ends_of_their_range(run):
    places, v = np.array([[-FAR - 1, -1, 0, FAR]]), tokens(1, 2, 3, 4)
    out = run(0 * v, v, v, causal=True, window=(FAR, None), q_positions=places, k_positions=places)[0]
    assert firsts(out) == pytest.approx([1, 1.5, 2.5, 3.5])


def test_unsigned_documents_are_never_padding():
    v, labels = tokens(1, 3, 5), dict.fromkeys(("q_documents", "k_documents"), np.uint64([[2**63, 2**63, 0]]))
    assert firsts(ops.attention(0 * v, v, v, **labels, device="interpret")) == [2, 2, 5]


@pytest.mark.parametrize("shape", [(0, 3, 2, SIZE), (1, 0, 2, SIZE), (1, 3, 0, SIZE)])
def test_no_queries(run, shape):
    q, k = normal(shape, (shape[0], 5, 2, SIZE))
    *_, dq, dk, dv = run(q, k, k)
    assert (dq.shape, dk.shape) == (q.shape, k.shape) and not np.any([dk, dv])


def test_odd_sizes():
    q, k = np.zeros((1, 20, 6, 72), np.float32), np.ones((1, 9, 2, 72), np.float32)
    v = np.broadcast_to(np.float32([[10], [20]]), (1, 9, 2, 40))
    assert_allclose(ops.attention(q, k, v, device="interpret")[0, 19, :, 39], [10, 10, 10, 20, 20, 20], rtol=1e-6)


def test_the_same_backward_gives_the_same_bits(run, request):
    q, k, v = normal((1, 400, 8, SIZE), *[(1, 400, 1, SIZE)] * 2)
    repeats = 20 if "compiled" in request.node.name else 2
    assert len({b"".join(x.tobytes() for x in run(q, k, v, causal=True)) for _ in range(repeats)}) == 1


def test_the_reference_generator_gives_the_published_words():
    assert philox(0, np.uint64([0])).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]
    assert philox(0x0123456789ABCDEF, np.uint64([2**32])).tolist() == [[0xD9412D6A, 0x59DD3F68, 0x9D46A012, 0x5D27DDD9]]


@pytest.mark.parametrize("offset", [2**32 - 4, 2**64 - 4])
@pytest.mark.parametrize("length", [15, 37])
def test_dropout_follows_the_indexed_addressing(op_device, offset, length):
    """With identities for v and the gradient, the result is the mask, and dv is its transpose."""
    eye = np.broadcast_to(np.eye(length, 40, dtype=np.float32)[:, None], (2, length, 3, 40))
    options = {"dropout": 0.3, "seed": 0x0123456789ABCDEF, "offset": offset}
    wanted = multipliers((2, 3, length, length), **options) / length
    for device in op_device, "interpret":
        out, *_, dv = in_one_call(eye, 0 * eye[..., :8], eye[..., :8], eye, **options, device=device)
        assert_allclose(out.swapaxes(1, 2)[..., :length], wanted, rtol=1e-5)
        assert_allclose(dv.swapaxes(1, 2)[..., :length], wanted.swapaxes(2, 3), rtol=1e-5)


def test_dropping_everything():
    out, lse, *gradients = in_one_call(*normal(*[(1, 3, 1, SIZE)] * 4), dropout=1, device="interpret")
    assert np.isfinite(lse).all() and not np.any([out, *gradients])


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


def test_every_option_at_once(op_device):
    check_seed(1, op_device, shapes=16, streams=False, uses=OPTIONS, **SMALL, placed="qk", rank=4)


def test_a_window_in_bf16(op_device):
    check_seed(2, op_device, shapes=15, streams=False, uses=["window"], **SMALL | {"dtype": ml_dtypes.bfloat16})


def test_streaming_equals_one_call(op_device):
    random = np.random.default_rng(3)
    for lengths in (230, 301), (5, 100), (120, 1):
        arrays = normal(*[(2, lengths[0], 4, SIZE)] * 2, *[(2, lengths[1], 2, SIZE)] * 2)
        options = {"causal": True, "align": "bottom_right", "dropout": 0.2, "seed": 7, "offset": 2**32 - 4}
        cuts = [[slice(0, 1), slice(1, 2)]]
        for side, length in zip("qk", lengths, strict=True):
            options[f"{side}_documents"] = np.cumsum(random.random((2, length)) < 0.01, axis=1)
            cuts.append([slice(length // 3, length), slice(0, 0), slice(0, length // 3)])
        check(arrays, options, op_device, partial(in_blocks, cuts))


def test_a_stream_of_one_key_at_a_time_that_is_rounded_at_the_end():
    q, k, v = normal(*[(1, 9, 1, SIZE)] * 3, dtype=np.float16)
    state = ops.attention_start(q, v, device="interpret")
    for at in range(9):
        ops.attention_step(state, q, k[:, at, None], v[:, at, None], k_start=at, k_total=9, device="interpret")
    out, _ = ops.attention_finish(state, dtype=rd.f16, device="interpret")
    assert_allclose(out, ops.attention(q, k, v, device="interpret"), rtol=1e-3, strict=True)


def test_other_tilings_and_a_second_kernel_for_dq(monkeypatch):
    tilings = {"forward": config.Tiling(40, 35, 21), "decode": config.Tiling(7, 50), "by_keys": config.Tiling(45, 70)}
    changes = tilings | {
        "by_queries": config.Tiling(64, 33),
        "is_fused": False,
        "cubes": 9,
        "least_keys": 1,
        "scan": 50,
    }

    def changed(chosen):
        return replace(chosen, **changes)

    @rd.func
    def configure(*arguments):
        return changed(config.configure(*arguments))

    monkeypatch.setattr(problem, "configure", configure)
    check_seed(4, "interpret", shapes=1, uses=["causal", "documents", "dropout", "bias"], **SMALL)


@pytest.mark.parametrize("kind", ["window", "documents", "positions", "mask"])
def test_hidden_blocks_are_skipped(kind, monkeypatch):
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
        return replace(chosen, scan=16, cubes=1)

    @rd.func
    def configure(*arguments):
        return narrowed(config.configure(*arguments))

    def cost(count):
        names = np.arange(count) if numbering == "rising" else np.random.default_rng(0).permutation(count) * 2**40
        labels = dict.fromkeys(("q_documents", "k_documents"), names.repeat(32)[None])
        loads.clear()
        v = names.repeat(32).astype(np.float32).reshape(1, -1, 1, 1)
        assert_allclose(in_one_call(v, 0 * v, v, v, **labels, device="interpret")[0], v, rtol=1e-6)
        return sum(loads)

    monkeypatch.setattr(problem, "configure", configure)
    with watching("load", counting):
        assert 0 < cost(32) <= 4.2 * cost(8)


def test_documents_without_keys_or_queries(run):
    """Whole blocks on each side have nothing to meet."""
    labels = {"q_documents": np.repeat([[5, -1, 7]], 70, axis=1), "k_documents": np.repeat([[7, 3, -1]], 70, axis=1)}
    v = tokens(1, 2, 3).repeat(70, axis=1)
    out, *_, dv = run(0 * v, v, v, **labels)
    assert firsts(out) == pytest.approx([0] * 140 + [1] * 70) and firsts(dv) == pytest.approx([1] * 70 + [0] * 140)


@pytest.mark.parametrize("queries", [1, 3, 16])
def test_decoding_from_a_slice_of_a_cache(op_device, queries):
    q, cache = normal((2, queries, 6, SIZE), (2, 2, 2, 3000, SIZE))
    cache[..., 2500:, :] = math.nan
    k, v = cache[..., :2500, :].swapaxes(2, 3)
    options = {"causal": True, "align": "bottom_right"}
    out, lse = ops.attention(q, k, v, **options, return_lse=True, device=op_device)
    for found, wanted in zip((out, lse), plain(q, q, k, v, float, **options), strict=False):
        assert_allclose(found, wanted, rtol=1e-6, atol=1e-6)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    x, lse = rd.Spec((1, "n", 1, SIZE), rd.f32), rd.Spec((1, 1, "m"), rd.f32)
    path = tmp_path_factory.mktemp("attention") / "backward.vmfb"
    rd.compile(ops.attention_backward, *[x] * 5, lse, causal=True).save(path)
    return rd.load(path)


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


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


Q, K, LSE = zeros(2, 3, 4, SIZE), zeros(2, 5, 2, SIZE), zeros(2, 4, 3)
LABELS = {"q_documents": zeros(2, 3, dtype=int), "k_documents": zeros(2, 5, dtype=int)}


@pytest.mark.parametrize(
    "changes",
    [
        *({"window": window, "align": "top_left"} for window in (3, (1,), (-1, 0), (None, -2), (1.5, 0))),
        {"window": (1, 1)},
        *({"softcap": cap} for cap in (0, -1, math.nan, math.inf)),
        {"scale": math.nan},
        *({"dropout": rate} for rate in (-0.1, 1.1, math.nan, None)),
        *({name: number} for name in ("seed", "offset") for number in (-1, 2**64, 0.5)),
        *({"mask": x} for x in (zeros(3, 5), zeros(5, 3, dtype=bool), zeros(1, 1, 1, 3, 5, dtype=bool))),
        *({"bias": x} for x in (zeros(3, 5, dtype=bool), zeros(2, 3, 5), 1.0)),
        {"k_documents": LABELS["k_documents"]},
        *({"q_documents": x, "k_documents": LABELS["k_documents"]} for x in (zeros(2, 3), zeros(3, dtype=int))),
        {"k_positions": zeros(2, 3, dtype=int)},
        {"score_mod": lambda score, b, h, i, j: score},
        {"bias_grad": True},
        {"alibi_grad": True},
        *({"alibi_slopes": zeros(*shape), "align": "top_left"} for shape in ((), (2,), (1, 4), (2, 4, 5))),
        {"alibi_slopes": zeros(4)},
        *({name: x} for name in ("grad", "out") for x in (K, Q[0], Q.astype(np.float16))),
        *({"lse": x} for x in (LSE.swapaxes(1, 2), LSE[0], LSE.astype(np.float16))),
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_refusal_names_the_parameter(changes):
    name = next(iter(changes))
    with pytest.raises(rd.ArgumentError, match=f"'{name}" if name != "grad" else "'grad'|'q'"):
        ops.attention_backward(
            **{"grad": Q, "q": Q, "k": K, "v": K, "out": Q, "lse": LSE} | changes, device="interpret"
        )


@pytest.mark.parametrize(
    "changes",
    [{"k_start": -1}, {"k_start": 5}, {"k_total": 2**61}, {"q_start": 1}, {"head_total": 3}, {"state": Q.copy()}],
    ids=lambda changes: next(iter(changes)),
)
def test_a_refused_step_changes_nothing(changes):
    state = np.ones((2, 4, 3, SIZE + 2), np.float32)
    arguments = {"state": state, "q": Q, "k": K, "v": K, "k_start": 0, "k_total": 9} | changes
    with pytest.raises(rd.ArgumentError, match=f"'{next(iter(changes))}'"):
        ops.attention_step(**arguments, device="interpret")
    assert_array_equal(state, 1)
