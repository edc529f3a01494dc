"""Attention on random shapes and options, against the plain algorithm in NumPy.

`python -m tests.fuzz.random_attention FIRST LAST [DEVICE]` checks those seeds.
"""

import itertools
import math
import sys
from functools import partial

import ml_dtypes
import numpy as np

import rudac as rd
from rudac import ops

OPTIONS = "causal window softcap mask bias documents positions dropout score_mod scale".split()


@rd.func
def bent(score, b, h, i, j):
    if (i + 2 * j + b) % 11 == 3:
        return -math.inf
    return score * (1 + h / 4) if i > j else rd.tanh(score) - abs(i - j) / 64


def plain_bent(score, b, h, i, j):
    """The same, with its derivative."""
    value = np.where(i > j, score * (1 + h / 4), np.tanh(score) - abs(i - j) / 64)
    return np.where((i + 2 * j + b) % 11 == 3, -np.inf, value), np.where(i > j, 1 + h / 4, 1 - np.tanh(score) ** 2)


def philox(seed, counters):
    """Four words for each counter."""
    low = 0xFFFFFFFF
    x, key = [counters & low, counters >> 32, counters * 0, counters * 0], [seed & low, seed >> 32]
    for _ in range(10):
        p, q = x[0] * 0xD2511F53, x[2] * 0xCD9E8D57
        x = [q >> 32 ^ x[1] ^ key[0], q & low, p >> 32 ^ x[3] ^ key[1], p & low]
        key = [key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low]
    return np.stack(x, axis=-1)


def multipliers(shape, dropout=0.0, seed=0, offset=0, first=0, **_):
    """For the weights from number `first` on."""
    rate, count = float(np.float32(dropout)), math.prod(shape)
    counters = np.arange(count // 4 + 2, dtype=np.uint64) + np.uint64((offset + first // 4) % 2**64)
    words = philox(seed, counters).ravel()[first % 4 :][:count].reshape(shape)
    return ((words >> 8) * 2.0**-24 >= rate) / (1 - rate if rate < 1 else math.inf)


def visible(shape, causal=False, align=None, window=(None, None), mask=True, **labels):
    queries, keys = np.arange(shape[2]) + (shape[3] - shape[2]) * (align == "bottom_right"), np.arange(shape[3])
    queries, keys = labels.get("q_positions", queries[None]), labels.get("k_positions", keys[None])
    distance = keys.astype(np.int64)[:, None, None] - queries.astype(np.int64)[:, None, :, None]
    left, right = (math.inf if side is None else side for side in window)
    seen = mask & (-left <= distance) & (distance <= (0 if causal else right))
    if "q_documents" in labels:
        own = labels["q_documents"][:, None, :, None]
        seen = seen & (own >= 0) & (own == labels["k_documents"][:, None, None])
    return np.broadcast_to(seen, shape)


def plain(grad, q, k, v, dtype, layout="bshd", scale=None, softcap=None, bias=None, score_mod=None, **options):
    """out, lse, dq, dk, dv, and dbias if there is a bias. All arithmetic is rounded to `dtype`, but sums as f32 is."""
    wide = np.dtype(dtype if np.dtype(dtype).itemsize > 2 else np.float32)

    def rounded(x):
        return x.astype(dtype).astype(wide)

    def turned(x):
        return x.swapaxes(1, 2) if layout == "bshd" else x

    grad, q, k, v = (rounded(turned(x)) for x in (grad, q, k, v))
    shared, scale = k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
    k, v = (x.repeat(q.shape[1] // shared, axis=1) for x in (k, v))
    scores, cap_slope, mod_slope = rounded(rounded(q @ k.mT) * scale), 1, 1
    if softcap is not None:
        squashed = rounded(np.tanh(scores / softcap))
        scores, cap_slope = rounded(softcap * squashed), 1 - squashed**2
    if bias is not None:
        scores = rounded(scores + bias.astype(wide))
    if score_mod is not None:
        scores, mod_slope = map(rounded, plain_bent(scores, *np.indices(scores.shape, sparse=True)))
    scores = np.where(visible(scores.shape, **options), scores, -np.inf)
    peak = scores.max(axis=3, keepdims=True, initial=-1e30)
    total = np.exp(scores - peak).sum(axis=3, keepdims=True)
    weights = rounded(np.exp(scores - peak) / np.maximum(total, 1))
    kept = multipliers(scores.shape, **options).astype(wide) if options.get("dropout") else 1
    out, pulls = rounded(rounded(weights * kept) @ v), rounded(grad @ v.mT) * kept
    by_bias = rounded(weights * (pulls - (grad * out).sum(axis=3, keepdims=True)) * mod_slope)
    by_product = rounded(by_bias * cap_slope * scale)
    dk, dv = (
        x.reshape(len(x), shared, x.shape[1] // shared, *x.shape[2:]).sum(axis=2)
        for x in (by_product.mT @ q, rounded(weights * kept).mT @ grad)
    )
    with np.errstate(divide="ignore"):
        results = [turned(out), (peak + np.log(total))[..., 0], *(turned(rounded(x)) for x in (by_product @ k, dk, dv))]
    if bias is not None:
        summed = tuple(axis for axis, size in enumerate((1, 1, 1, 1, *bias.shape)[-4:]) if size == 1)
        results.append(rounded(by_bias.sum(axis=summed)).reshape(bias.shape))
    return results


def in_one_call(grad, q, k, v, **options):
    out, lse = ops.attention(q, k, v, **options, return_lse=True)
    return [out, lse, *ops.attention_backward(grad, q, k, v, out, lse, **options, bias_grad="bias" in options)]


def in_blocks(cuts, grad, q, k, v, layout="bshd", device=None, **options):
    """The same results by streaming. `cuts` has the spans of the heads of keys, the queries and the keys."""
    same, wide = {"layout": layout, "device": device}, np.promote_types(q.dtype, np.float32)
    out, dq, dk, dv = (np.zeros(x.shape, wide) for x in (grad, q, k, v))
    axis = 1 if layout == "bshd" else 2
    group = q.shape[3 - axis] // k.shape[3 - axis]
    totals = {"head_total": q.shape[3 - axis], "q_total": q.shape[axis], "k_total": k.shape[axis]}
    lse = np.zeros((len(q), totals["head_total"], totals["q_total"]), wide)
    dbias = np.zeros(np.shape(options.get("bias")), wide)

    def part(heads, tokens, *arrays):
        return [x[:, tokens, heads] if layout == "bshd" else x[:, heads, tokens] for x in arrays]

    def pairs(x, *spans):
        x = x[(None,) * (4 - x.ndim)]
        return x[:, *(span if size != 1 else slice(None) for span, size in zip(spans, x.shape[1:], strict=True))]

    def cut(heads, rows, columns):
        own = options | same | totals | {"head_start": heads.start, "q_start": rows.start, "k_start": columns.start}
        own |= {name: pairs(x, heads, rows, columns) for name, x in options.items() if name in ("mask", "bias")}
        return own | {n: x[:, rows if n[0] == "q" else columns] for n, x in options.items() if n[:2] in ("q_", "k_")}

    for shared, rows in itertools.product(*cuts[:2]):
        heads = slice(shared.start * group, shared.stop * group)
        own_grad, own_q, own_out, own_dq = part(heads, rows, grad, q, out, dq)
        state = ops.attention_start(own_q, v, **same)
        for columns in cuts[2]:
            ops.attention_step(state, own_q, *part(shared, columns, k, v), **cut(heads, rows, columns))
        own_out[...], lse[:, heads, rows] = ops.attention_finish(state, **same)
        for columns in cuts[2]:
            own_k, own_v, own_dk, own_dv = part(shared, columns, k, v, dk, dv)
            arguments = own_dq, own_dk, own_dv, own_grad, own_q, own_k, own_v, own_out, lse[:, heads, rows]
            found = ops.attention_backward_step(*arguments, **cut(heads, rows, columns), bias_grad="bias" in options)
            if "bias" in options:
                pairs(dbias, heads, rows, columns)[...] += found
    return [out.astype(q.dtype), lse, *(x.astype(q.dtype) for x in (dq, dk, dv, dbias)[: 3 + ("bias" in options)])]


def poisoned(grad, q, k, v, **options):
    """One call, with NaN in all that nothing sees."""
    arrays = [x.copy() for x in (grad, q, k, v)]
    turned = [x.swapaxes(1, 2) if options["layout"] == "bshd" else x for x in arrays]
    (batch, heads, queries, _), (_, shared, keys, _) = turned[1].shape, turned[2].shape
    seen = visible((batch, heads, queries, keys), **options)
    turned[0][~seen.any(axis=3)] = turned[1][~seen.any(axis=3)] = math.nan
    unseen = ~seen.reshape(batch, shared, heads // shared * queries, keys).any(axis=2)
    turned[2][unseen], turned[3][unseen] = math.nan, math.inf
    if "bias" in options and options["bias"].shape == seen.shape:
        options["bias"] = np.where(seen, options["bias"], grad.dtype.type(math.nan))
    return in_one_call(*arrays, **options)


def check(arrays, options, device, run=in_one_call):
    """The error may be twice the plain algorithm's, and a few roundings of the largest value or term."""
    dtype = arrays[0].dtype
    exact = plain(*arrays, np.longdouble if dtype == np.float64 else np.float64, **options)
    results = zip(run(*arrays, **options, device=device), plain(*arrays, dtype, **options), exact, strict=True)
    wide = np.promote_types(dtype, np.float32)
    # A gradient is a sum of differences of such terms, which cancel where a query sees one key.
    term = math.prod(float(abs(x).max(initial=1)) for x in arrays[::3]) * arrays[3].shape[3] ** 0.5
    for name, (found, rough, wanted) in zip(("out", "lse", "dq", "dk", "dv", "dbias"), results, strict=False):
        assert (found.shape, found.dtype) == (wanted.shape, wide if name == "lse" else dtype), name
        finite = np.isfinite(wanted)
        assert (found[~finite] == wanted[~finite]).all(), name
        error, plain_error = (
            abs(x[finite].astype(wanted.dtype) - wanted[finite]).max(initial=0) for x in (found, rough)
        )
        largest, sums = abs(wanted[finite]).max(initial=0), 4 * np.finfo(wide).eps
        floor = (sums + float(ml_dtypes.finfo(found.dtype).eps)) * largest + sums * (term if name[0] == "d" else 1)
        assert error <= 2 * plain_error + floor, f"{name} is off by {error}, and the plain algorithm by {plain_error}"


def spans(random, size):
    """Unequal parts, perhaps empty, in any order."""
    edges = [0, *sorted(random.integers(0, size + 1, random.integers(3)).tolist()), size]
    return [slice(*edges[at : at + 2]) for at in random.permutation(len(edges) - 1)]


def draw_kind(random):
    """All that decides what is compiled."""

    def pick(*choices):
        return choices[random.integers(len(choices))]

    return {
        "uses": [name for name in OPTIONS if random.random() < 0.4],
        "dtype": pick(np.float32, np.float32, np.float16, ml_dtypes.bfloat16, np.float64),
        "sizes": pick((16, 16), (1, 1), (72, 40), (5, 33), (64, 64)),
        "layout": pick("bshd", "bhsd"),
        "align": pick("top_left", "bottom_right"),
        "sides": pick((True, False), (False, True), (True, True)),
        "placed": pick("qk", "qk", "q", "k"),
        "rank": pick(4, 4, 4, 3, 2, 1, 0),
        "rate": pick(0.1, 0.5),
    }


def draw(random, uses, dtype, sizes, layout, align, sides, placed, rank, rate):
    """The gradient, q, k and v, and the options."""
    batch, shared, group = (int(random.choice(choices)) for choices in ([1, 1, 2], [1, 2], [1, 2, 3]))
    lengths = [int(random.choice([0, 1, 2, 7, 16, 17, 96, *random.integers(1, 330, 8)])) for _ in "qk"]
    lengths[1] += 600 * (lengths[0] < 20 and random.random() < 0.5)
    shape = batch, shared * group, *lengths
    shapes = [(*shape[:3], size) for size in sizes[::-1]] + [(batch, shared, lengths[1], size) for size in sizes]
    arrays = [random.normal(size=own).astype(dtype) for own in shapes]
    arrays = [x.swapaxes(1, 2).copy() for x in arrays] if layout == "bshd" else arrays

    def broadcasting():
        return tuple(size if random.random() < 0.7 else 1 for size in shape[4 - rank :])

    def documents(length):
        runs = np.cumsum(random.random((batch, length)) < random.choice([0.003, 0.03, 0.5]), axis=1)
        return random.choice([-1, 0, 0, 1, 2, 2**40], length + 1)[runs] if random.random() < 0.5 else runs

    def positions(length):
        ordered = np.arange(length) + random.integers(-50, 50, (batch, 1))
        return [ordered, ordered % 120, random.permuted(ordered, axis=1)][random.integers(3)]

    mask = random.random(broadcasting()) < random.choice([0.001, 0.5, 0.9999])
    choices = {
        "causal": {"causal": True},
        "window": {"window": tuple(int(random.choice([0, 1, 30, 200, 2**63 - 1])) if on else None for on in sides)},
        "softcap": {"softcap": random.uniform(0.5, 30)},
        "mask": {"mask": np.asarray(mask)},
        "bias": {"bias": random.normal(size=broadcasting()).astype(dtype)},
        "documents": {f"{side}_documents": documents(length) for side, length in zip("qk", lengths, strict=True)},
        "positions": {f"{side}_positions": positions(lengths[side == "k"]) for side in placed},
        "dropout": {
            "dropout": rate,
            "seed": int.from_bytes(random.bytes(8)),
            "offset": 2**64 - len(arrays[0].flat) - 1,
        },
        "score_mod": {"score_mod": bent},
        "scale": {"scale": random.uniform(-1, 1) * sizes[0] ** -0.5},
    }
    return arrays, {"layout": layout, "align": align} | {key: x for name in uses for key, x in choices[name].items()}


def check_seed(seed, device, shapes=2, streams=True, **fixed):
    random = np.random.default_rng(seed)
    kind = draw_kind(random) | fixed
    for trip in range(shapes):
        arrays, options = draw(random, **kind)
        check(arrays, options, device, poisoned if (seed + trip) % 2 else in_one_call)
        if streams:
            q, k = (x.swapaxes(1, 2) if kind["layout"] == "bshd" else x for x in arrays[1:3])
            heads = [span for span in spans(random, k.shape[1]) if span.start < span.stop]
            check(arrays, options, device, partial(in_blocks, [heads, *(spans(random, x.shape[2]) for x in (q, k))]))


if __name__ == "__main__":
    device = (*sys.argv, "cpu")[3]
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(seed, draw_kind(np.random.default_rng(seed)), flush=True)
        check_seed(seed, device, shapes=3 if device == "interpret" else 20)
