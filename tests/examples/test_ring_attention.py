"""The ring attention example against whole matrices in f64."""

import runpy
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import ROOT

ring = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "ring_attention.py")))
BATCH, QUERIES, KEYS, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE = 2, 5, 9, 4, 2, 40, 24
DROPOUT = {"p": 0.3, "seed": 0x0123456789ABCDEF, "base": 2**32 - 20}
CASES = {
    "plain dropout": (np.float32, {"causal": True, "dropout": True}, {"left": 3, **DROPOUT}),
    "indexed dropout": (np.float32, {"capped": True, "dropout": True, "indexed": True}, {"softcap": 1.5, **DROPOUT}),
    "halves": (np.float16, {}, {"left": 2, "right": 1}),
}


def philox(seed, counter):
    x, key = [counter % 2**32, counter >> 32, 0, 0], [seed % 2**32, seed >> 32]
    for _ in range(10):
        p, q = divmod(0xD2511F53 * x[0], 2**32), divmod(0xCD9E8D57 * x[2], 2**32)
        x = [q[0] ^ x[1] ^ key[0], q[1], p[0] ^ x[3] ^ key[1], p[1]]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return x


def test_the_reference_generator_gives_the_published_words():
    assert philox(0, 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


def multipliers(indexed, p, seed, base):
    b, h, i, j = np.indices((BATCH, HEADS, QUERIES, KEYS))
    starts = ((b * HEADS + h) * QUERIES + i) * KEYS if indexed else ((b * QUERIES + i) * HEADS + h) * -(-KEYS // 4) * 4
    words = np.reshape([philox(seed, base + n // 4)[n % 4] for n in (starts + j).ravel().tolist()], b.shape)
    return (words // 256 / 2**24 >= np.float32(p)) / (1 - p)


def reference(arrays, visible, kept, scale, cap):
    q, k, v, grad = (np.nan_to_num(x.astype(float)).swapaxes(1, 2) for x in arrays)
    k, v = (x.repeat(HEADS // KEY_HEADS, axis=1) for x in (k, v))
    scores, slope = q @ k.swapaxes(2, 3) * scale, scale
    if cap:
        scores, slope = cap * np.tanh(scores / cap), scale / np.cosh(scores / cap) ** 2
    weights = np.exp(scores) * visible[:, None]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    out = weights * kept @ v
    dscores = weights * (kept * (grad @ v.swapaxes(2, 3)) - (grad * out).sum(-1, keepdims=True)) * slope
    dk, dv = dscores.swapaxes(2, 3) @ q, (weights * kept).swapaxes(2, 3) @ grad
    dk, dv = (x.reshape(BATCH, KEY_HEADS, -1, *x.shape[2:]).sum(2) for x in (dk, dv))
    return [x.swapaxes(1, 2) for x in (out, dscores @ k, dk, dv)]


@pytest.mark.long
@pytest.mark.parametrize(
    "case", ["indexed dropout", *(pytest.param(case, marks=pytest.mark.slow) for case in ("plain dropout", "halves"))]
)
def test_blocks_of_keys_add_up_to_attention_and_its_gradients(unit_device, case):
    if unit_device.strict == "assembled" and case != "indexed dropout":
        pytest.skip("assembling is slow, so only the richest case does it")
    (dtype, flags, numbers), random = CASES[case], np.random.default_rng(0)
    config, scale = ring.Config(KEY_SIZE, VALUE_SIZE, **flags), KEY_SIZE**-0.5
    q, grad = (random.standard_normal((BATCH, QUERIES, HEADS, n)).astype(dtype) for n in (KEY_SIZE, VALUE_SIZE))
    k, v = (random.standard_normal((BATCH, KEYS, KEY_HEADS, n)).astype(dtype) for n in (KEY_SIZE, VALUE_SIZE))
    # Document 3 has no keys, and document 4 no queries.
    ours, theirs = np.array([[0, 0, 1, 1, -1], [2, 2, 2, 2, 3]]), np.array([[0] * 4 + [1] * 4 + [-1], [4] + [2] * 8])
    k[0, 8] = v[0, 8] = k[1, 0] = v[1, 0] = np.nan
    (b, i), j = np.indices(ours.shape), np.indices(theirs.shape)[1]
    rows = [(b * HEADS * QUERIES + i) * KEYS, 0 * i + QUERIES * KEYS] if config.indexed else [b * QUERIES + i]
    query_table, key_table = np.dstack([ours, i + 3, *rows]).reshape(ours.size, -1), np.dstack([theirs, j, j])

    def block(keys):
        table = key_table[:, keys].reshape(-1, 3)
        return ring.Block(query_table, table, HEADS, KEY_HEADS, QUERIES, len(table) // BATCH, KEYS, scale, **numbers)

    shards = [slice(*ends) for ends in pairwise((0, 1, 6, KEYS))][::-1]
    grid = {"cubes": BATCH * QUERIES * HEADS, "units": unit_device.plane_dim, "device": unit_device}
    sums, dq, dk, dv, stats = (np.zeros(x.shape, np.float32) for x in (grad, q, k, v, q[..., :2]))
    for keys in shards:
        ring.forward(q, k[:, keys], v[:, keys], sums, stats, block(keys), config, **grid)
    ring.normalize(sums, stats, out := np.empty_like(grad), VALUE_SIZE, elements=out.size, device=unit_device)
    for keys in shards:
        gradients = dq, dk[:, keys], dv[:, keys]
        ring.backward(q, k[:, keys], v[:, keys], grad, sums, stats, *gradients, block(keys), config, **grid)

    distance = j[:, None] - (i + 3)[..., None]
    visible = (ours[..., None] == theirs[:, None]) & (ours[..., None] >= 0) & (distance >= -numbers.get("left", KEYS))
    visible &= distance <= (0 if config.causal else numbers.get("right", KEYS))
    kept = multipliers(config.indexed, **DROPOUT) if config.dropout else 1
    wanted = reference((q, k, v, grad), visible, kept, scale, numbers.get("softcap"))
    for found, expected in zip((sums, dq, dk, dv), wanted, strict=True):
        assert_allclose(found, expected, atol=1e-5)
    assert_allclose(out, sums, rtol=np.finfo(dtype).eps, atol=1e-7)
