"""Causal attention with grouped heads, checked against NumPy."""

import time

import numpy as np

import rudac as rd

tokens, heads, key_heads, size = 2000, 8, 2, 64
random = np.random.default_rng(0)
q = random.standard_normal((1, tokens, heads, size), np.float32)
k, v = random.standard_normal((2, 1, tokens, key_heads, size), np.float32)

for call in ("first call, which compiles or reads the cache", "second call"):
    start = time.perf_counter()
    out = rd.ops.attention(q, k, v, causal=True)
    print(f"{call}: {(time.perf_counter() - start) * 1000:.0f} ms")

scores = q[0, :, 0].astype(float) @ k[0, :, 0].T / np.sqrt(size)
weights = np.tril(np.exp(scores))
error = abs(out[0, :, 0] - weights @ v[0, :, 0] / weights.sum(axis=1, keepdims=True)).max()
print(f"result {out.shape}; largest error of head 0 against f64: {error:.1e}")
assert error < 1e-5
