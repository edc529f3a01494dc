"""The inner step of ring attention, as unit kernels: queries stay, and blocks of keys and values arrive one at a time.

A plane takes one query of one head, and each lane holds every `PLANE_DIM`-th feature. q, k and v are
[batch, token, head, feature]. A table has a row for each token:

    key      document, position, ordinal
    query    document, position, then its row of the dropout mask; if `indexed`, that row's start and the head's stride

A negative document is padding. `stats` holds each query's highest score and sum of weights, and starts as zeros.
"""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, i64, u64

F = TypeVar("F", bound=rd.Float)


@dataclass(frozen=True)
class Config:
    key_size: int
    value_size: int
    causal: bool = False
    dropout: bool = False
    capped: bool = False
    indexed: bool = False


@rd.struct
class Block:
    """The arguments for one block of keys. A window's side of -1 has no limit."""

    query_table: Tensor[i64]
    key_table: Tensor[i64]
    heads: int
    key_heads: int
    queries: int
    keys: int
    all_keys: int
    scale: f32
    softcap: f32 = 0.0
    left: int = -1
    right: int = -1
    p: f32 = 0.0
    seed: u64 = 0
    base: u64 = 0

    def visible(self, query: int, key: int, config: Config) -> bool:
        document, distance = self.query_table[query, 0], self.key_table[key, 1] - self.query_table[query, 1]
        near = (self.left < 0 or distance >= -self.left) and (self.right < 0 or distance <= self.right)
        return document >= 0 and document == self.key_table[key, 0] and near and (not config.causal or distance <= 0)

    def dropout_factor(self, query: int, key: int, head: int, config: Config) -> f32:
        """What dropout multiplies a weight by."""
        if not config.dropout:
            return 1.0
        if config.indexed:
            start = self.query_table[query, 2] + head * self.query_table[query, 3]
        else:
            start = (self.query_table[query, 2] * self.heads + head) * rd.cdiv(self.all_keys, 4) * 4
        n = u64(start + self.key_table[key, 2])
        a, b, c, d = rd.philox(self.seed, self.base + n // 4)
        word = a if n % 4 == 0 else b if n % 4 == 1 else c if n % 4 == 2 else d
        return 1 / (1 - self.p) if self.p < 1 and f32(word >> 8) / 2**24 >= self.p else 0.0

    def score(self, product: f32, config: Config) -> tuple[f32, f32]:
        """The score, and its derivative by the product."""
        if not config.capped:
            return product * self.scale, self.scale
        squashed = rd.tanh(product * self.scale / self.softcap)
        return self.softcap * squashed, self.scale * (1 - squashed * squashed)

    def position(self) -> tuple[int, int, int, int]:
        """This plane's query token and head, its batch entry's first key token, and its key head."""
        query, head = divmod(rd.CUBE_POS_X, self.heads)
        return query, head, query // self.queries * self.keys, head // (self.heads // self.key_heads)


@rd.func
def features(size: Comptime[int]) -> list[tuple[int, int]]:
    """The features of a row that this lane holds, each with its slot in a local array. The last may be past the end."""
    return [(slot, rd.UNIT_POS + slot * rd.PLANE_DIM) for slot in rd.unroll(rd.cdiv(size, rd.PLANE_DIM))]


@rd.func
def load_row(x: Array, row: int, size: Comptime[int]) -> Array[f32]:
    mine = rd.local(rd.cdiv(size, rd.PLANE_DIM), f32)
    for slot, feature in features(size):
        mine[slot] = f32(x[row * size + feature]) if feature < size else 0.0
    return mine


@rd.func
def store_row(x: Mut[Array[f32]], row: int, size: Comptime[int], mine: Array[f32]) -> None:
    for slot, feature in features(size):
        if feature < size:
            x[row * size + feature] = mine[slot]


@rd.func
def dot(a: Array[f32], b: Array[f32]) -> f32:
    return rd.plane_sum(sum([a[slot] * b[slot] for slot in rd.unroll(len(a))]))


@rd.launch
def forward(
    q: Array[F],
    k: Array[F],
    v: Array[F],
    sums: Mut[Array[f32]],
    stats: Mut[Array[f32]],
    block: Block,
    c: Comptime[Config],
) -> None:
    row = rd.CUBE_POS_X
    query, head, first, key_head = block.position()
    q_row = load_row(q, row, c.key_size)
    total = load_row(sums, row, c.value_size)
    peak, weights = stats[2 * row], stats[2 * row + 1]
    for key in range(first, first + block.keys):
        if block.visible(query, key, c):
            key_row = key * block.key_heads + key_head
            score, _ = block.score(dot(q_row, load_row(k, key_row, c.key_size)), c)
            old_peak = peak
            peak = max(peak, score) if weights != 0 else score
            decay = rd.exp(old_peak - peak) if weights != 0 else 0.0
            weight = rd.exp(score - peak)
            weights = weights * decay + weight
            weight *= block.dropout_factor(query, key, head, c)
            value = load_row(v, key_row, c.value_size)
            for slot in rd.unroll(len(total)):
                total[slot] = total[slot] * decay + weight * value[slot]
    store_row(sums, row, c.value_size, total)
    rd.sync_plane()  # Every lane has read the statistics before one overwrites them.
    if rd.UNIT_POS == 0:
        stats[2 * row], stats[2 * row + 1] = peak, weights


@rd.launch
def normalize(sums: Mut[Array[f32]], stats: Array[f32], out: Mut[Array[F]], width: int) -> None:
    at = rd.ABSOLUTE_POS
    if at < len(out):
        weights = stats[at // width * 2 + 1]
        out[at] = sums[at] = sums[at] / weights if weights != 0 else 0.0


@rd.launch
def backward(
    q: Array[F],
    k: Array[F],
    v: Array[F],
    grad: Array[F],
    out: Array[f32],
    stats: Array[f32],
    dq: Mut[Array[f32]],
    dk: Mut[Array[f32]],
    dv: Mut[Array[f32]],
    block: Block,
    c: Comptime[Config],
) -> None:
    row = rd.CUBE_POS_X
    query, head, first, key_head = block.position()
    q_row = load_row(q, row, c.key_size)
    dq_row = load_row(dq, row, c.key_size)
    dout = load_row(grad, row, c.value_size)
    peak, weights = stats[2 * row], stats[2 * row + 1]
    delta = dot(dout, load_row(out, row, c.value_size))
    for key in range(first, first + block.keys):
        if weights != 0 and block.visible(query, key, c):
            key_row = key * block.key_heads + key_head
            k_row = load_row(k, key_row, c.key_size)
            kept = block.dropout_factor(query, key, head, c)
            score, slope = block.score(dot(q_row, k_row), c)
            weight = rd.exp(score - peak) / weights
            dproduct = weight * (kept * dot(dout, load_row(v, key_row, c.value_size)) - delta) * slope
            for slot, feature in features(c.key_size):
                dq_row[slot] += dproduct * k_row[slot]
                if feature < c.key_size:
                    rd.atomic_add(dk, key_row * c.key_size + feature, dproduct * q_row[slot])
            for slot, feature in features(c.value_size):
                if feature < c.value_size:
                    rd.atomic_add(dv, key_row * c.value_size + feature, weight * kept * dout[slot])
    store_row(dq, row, c.key_size, dq_row)


if __name__ == "__main__":
    tokens, size, step = 96, 40, 32
    q, k, v = np.random.default_rng(0).standard_normal((3, tokens, size), np.float32)
    table = np.stack([np.zeros(tokens, int), np.arange(tokens), np.arange(tokens)], axis=1)
    sums, stats, out = np.zeros_like(q), np.zeros((tokens, 2), np.float32), np.empty_like(q)
    for start in range(0, tokens, step):
        keys = slice(start, start + step)
        block = Block(table, table[keys], 1, 1, tokens, step, tokens, size**-0.5)
        forward(q, k[keys], v[keys], sums, stats, block, Config(size, size, True), cubes=tokens, units=rd.PLANE_DIM)
    normalize(sums, stats, out, size, elements=out.size)
    error = abs(out - rd.ops.attention(*(x[None, :, None] for x in (q, k, v)), causal=True)[0, :, 0]).max()
    print(f"largest difference from rd.ops.attention: {error:.1e}")
    assert error < 1e-5
