"""Caches full of NaN wherever no sequence lies, and attention over them as a dense mask and bias."""

import math

import numpy as np
from numpy.testing import assert_allclose

from rudac import ops
from tests.fuzz.random_attention import plain, visible
from tests.support.attention import SIZE, normal

DECODING = {"causal": True, "align": "bottom_right"}


def within(lengths, starts, capacity):
    """[sequence, key]: whether the sequence has that key."""
    keys = np.arange(capacity)
    return (keys < np.array(lengths)[:, None]) & (keys >= np.array(0 if starts is None else starts)[..., None])


def dense_caches(lengths, starts=None, capacity=None, heads=2, size=SIZE, dtype=np.float32):
    capacity = capacity or max(lengths) + 3
    caches = normal(*[(len(lengths), capacity, heads, size)] * 2, dtype=dtype)
    for cache in caches:
        cache[~within(lengths, starts, capacity)] = math.nan
    return caches


def paged(k, v, lengths, starts, page_size):
    """The same keys in shuffled pages, and a table whose unused entries name no page."""
    width = -(-k.shape[1] // page_size)
    table = np.random.default_rng(0).permutation(len(k) * width).reshape(len(k), width).astype(np.int32)
    sequence, key = np.nonzero(within(lengths, starts, k.shape[1]))
    pools = [np.full((table.size, page_size, *x.shape[2:]), math.nan, x.dtype) for x in (k, v)]
    for pool, x in zip(pools, (k, v), strict=True):
        pool[table[sequence, key // page_size], key % page_size] = x[sequence, key]
    is_used = np.zeros(table.shape, bool)
    is_used[sequence, key // page_size] = True
    return *pools, np.where(is_used, table, np.resize(np.int32([-1, 2**31 - 1, table.size]), table.shape))


def expected(
    q, k, v, k_lengths, grad=None, k_starts=None, sinks=None, alibi_slopes=None, bias=0.0, softcap=None, **options
):
    """out, lse, dq, dk, dv and the gradients of the scores, in f64. A sink is a last key and value of zeros."""
    shape = len(q), q.shape[2], q.shape[1], k.shape[1]
    shift = (np.array(k_lengths) - q.shape[1]) * (options.get("align") == "bottom_right")
    options.setdefault("q_positions", np.arange(q.shape[1]) + shift[:, None])
    mask = visible(shape, **options) & within(k_lengths, k_starts, k.shape[1])[:, None, None]
    bias = bias + np.zeros(shape)
    if alibi_slopes is not None:
        bias -= alibi_slopes[..., None, None] * distances(options["q_positions"], k.shape[1])
    one_more = [(0, 0)] * 3 + [(0, 1)]
    mask, bias = np.pad(mask, one_more, constant_values=sinks is not None), np.pad(bias, one_more)
    bias[..., -1] = 0 if sinks is None else sinks[:, None]
    k, v = (np.pad(np.nan_to_num(x.astype(float)), [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in (k, v))
    grad = np.zeros(q.shape[:3] + v.shape[3:]) if grad is None else grad
    out, lse, dq, dk, dv, d_scores = plain(grad, q, k, v, float, mask=mask, bias=bias, softcap=softcap)
    return out, lse, dq, dk[:, :-1], dv[:, :-1], d_scores


def distances(q_positions, keys):
    return abs(q_positions[:, None, :, None] - np.arange(keys))


def check_forward(device, queries, lengths, starts=None, page_size=None, heads=(4, 2), dtype=np.float32, **options):
    """`queries` is how many each sequence has, or a list of those counts, for packed queries."""
    is_packed = isinstance(queries, list)
    counts = queries if is_packed else [queries] * len(lengths)
    offsets = np.cumsum([0, *counts])
    k, v = dense_caches(lengths, starts, options.pop("capacity", None), heads[1], dtype=dtype)
    (q,) = normal((1, offsets[-1], heads[0], SIZE), dtype=dtype)
    wanted = []
    for at in range(len(lengths)):
        own = {name: x[at : at + 1] if np.ndim(x) > 1 else x for name, x in options.items()}
        own_q, own_start = q[:, offsets[at] : offsets[at + 1]], None if starts is None else starts[at]
        wanted.append(expected(own_q, k[at : at + 1], v[at : at + 1], lengths[at : at + 1], None, own_start, **own))
    options |= {"k_lengths": np.int32(lengths), "k_starts": None if starts is None else np.int32(starts)}
    if page_size:
        k, v, options["block_table"] = paged(k, v, lengths, starts, page_size)
    if is_packed:
        options["cu_seqlens"] = offsets
    else:
        q = q.reshape(len(lengths), queries, *q.shape[2:])
    out, lse = ops.attention(q, k, v, **options, return_lse=True, device=device)
    tolerance = 1e-5 if np.dtype(dtype).itemsize > 2 else 2e-2
    for found, at, axis in (out, 0, 1), (lse, 1, 2):
        whole = np.concatenate([results[at] for results in wanted], axis=axis if is_packed else 0)
        assert_allclose(found.astype(float), whole, rtol=tolerance, atol=tolerance, equal_nan=False)
