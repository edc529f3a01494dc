"""Flash attention: a cube holds a block of queries, and streams keys and values past it with an online softmax."""

import math
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile, f32, f64

F = TypeVar("F", bound=rd.Float)

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Config:
    """All that the kernel is specialised on. A block has `queries` rows, and takes `keys` or `edge_keys` at a time."""

    queries: int
    keys: int
    edge_keys: int
    key_size: int
    value_size: int
    wide: Any
    causal: bool


@rd.func
def configure(key_size: Comptime[int], value_size: Comptime[int], dtype: Any, causal: Comptime[bool]) -> Config:
    """Blocks are multiples of 48, which fills the register blocks of every CPU, and fit a 512 KiB cache if they can."""
    wide = f64 if dtype == f64 else f32
    row_bytes = (key_size + value_size) * (8 if wide == f64 else 4)
    if row_bytes > 4096:
        return Config(16 if row_bytes > 16384 else 48, 48, 24, key_size, value_size, wide, causal)
    # More queries read the keys less often, but waste more of the work along a causal diagonal.
    queries = 96 if causal or not 512 < row_bytes <= 2048 else 192 if row_bytes <= 1024 else 144
    return Config(queries, 96, 24, key_size, value_size, wide, causal)


@rd.struct
class Reader(Generic[F]):
    """One head's rows, a block at a time, in the type of the arithmetic."""

    rows: Tensor[F]
    width: Comptime[int]
    wide: Comptime[Any]

    def read(self, start: int, count: Comptime[int]) -> Tile[Any]:
        return self.rows.load((start, 0), (count, self.width)).astype(self.wide)


@rd.struct
class Stage:
    """The softmax so far of a block of queries: each row's highest score, sum of weights and weighted values.

    Scores are in units of log 2.
    """

    queries: Tile[Any]
    peak: Tile[Any]
    total: Tile[Any]
    values: Tile[Any]

    def weigh(self, scores: Tile[Any]) -> Tile[Any]:
        """Rescale the state to the new peaks, and return the weights of these scores."""
        peak = rd.maximum(self.peak, scores.max(axis=1))
        # A row that has seen no key would compute exp2(-inf + inf).
        base = rd.where(peak == -math.inf, 0.0, peak)
        weights, decay = rd.exp2(scores - base[:, None]), rd.exp2(self.peak - base)
        self.peak, self.total = peak, self.total * decay + weights.sum(axis=1)
        self.values *= decay[:, None]
        return weights

    def attend(self, keys: Tile[Any], values: Tile[Any]) -> None:
        weights = self.weigh(self.queries @ keys.T)
        self.values += weights @ values

    def attend_masked(self, keys: Tile[Any], values: Tile[Any], visible: Tile[bool]) -> None:
        weights = self.weigh(rd.where(visible, self.queries @ keys.T, -math.inf))
        if rd.isfinite(values.sum()):
            self.values += weights @ values
        else:
            # A weight of zero does not hide a NaN, so each value goes only to the rows that see it.
            for key in range(values.shape[0]):
                self.values += rd.where(visible[:, key, None], weights[:, key, None] * values[key], 0.0)


@rd.struct
class Writer(Generic[F]):
    """One head's results."""

    out: Mut[Tensor[F]]
    lse: Mut[Tensor[Any]] | None

    def write(self, start: int, stage: Stage) -> None:
        self.out.store((start, 0), stage.values * rd.where(stage.total == 0, 0.0, 1 / stage.total)[:, None])
        if self.lse is not None:
            self.lse.store(start, (stage.peak + rd.log2(stage.total)) / LOG2_E)


@rd.launch
def forward(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    out: Mut[Tensor[F]],
    lse: Mut[Tensor[Any]] | None,
    scale: f64,
    diagonal: int,
    config: Comptime[Config],
) -> None:
    """Tensors are [batch, head, token, feature]. Under `causal`, query i sees the keys up to i + diagonal."""
    count, wide = config.queries, config.wide
    # Under a causal mask the last blocks take longest, so they start first.
    start = (rd.CUBE_COUNT_X - 1 - rd.CUBE_POS_X) * count
    batch, head = rd.CUBE_POS_Z, rd.CUBE_POS_Y
    shared_head = head // (q.shape[1] // k.shape[1])
    keys = Reader(k[batch, shared_head], config.key_size, wide)
    values = Reader(v[batch, shared_head], config.value_size, wide)
    stage = Stage(
        Reader(q[batch, head], config.key_size, wide).read(start, count) * rd.cast(scale * LOG2_E, wide),
        rd.full(count, -math.inf, wide),
        rd.zeros(count, wide),
        rd.zeros((count, config.value_size), wide),
    )

    # Every query of the block sees the keys before `common`, and none sees those from `end` on.
    common = end = k.shape[2]
    if config.causal:
        common = min(max(start + diagonal + 1, 0), end)
        end = min(min(start + count, q.shape[2]) + diagonal, end)
    common -= common % config.keys
    for first in range(0, common, config.keys):
        stage.attend(keys.read(first, config.keys), values.read(first, config.keys))
    for first in range(common, end, config.edge_keys):
        last = rd.full(count, end - 1)
        if config.causal:
            last = rd.minimum(last, start + diagonal + rd.arange(count))
        last_here = rd.minimum(rd.maximum(last - first, -1), config.edge_keys).astype(rd.i32)
        visible = rd.arange(config.edge_keys, dtype=rd.i32) <= last_here[:, None]
        stage.attend_masked(keys.read(first, config.edge_keys), values.read(first, config.edge_keys), visible)
    Writer(out[batch, head], None if lse is None else lse[batch, head]).write(start, stage)


@rd.func
def heads_first(x: Any, name: Comptime[str], layout: Comptime[str]) -> Any:
    rd.require(x.ndim == 4, f"'{name}' must have 4 axes, in the order '{layout}', but it has {x.ndim}")
    return x.transpose(0, 2, 1, 3) if layout == "bshd" else x


@rd.program
def attention(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    causal: Comptime[bool] = False,
    align: Comptime[str | None] = None,
    return_lse: Comptime[bool] = False,
) -> Any:
    """softmax(scale * q k^T) v for each head, without ever holding the matrix of scores.

    `layout` is "bshd" or "bhsd": batch, sequence, head and feature. `k` and `v` may have fewer heads than `q`, and `v`
    another feature size. `scale` defaults to 1 / sqrt(features). With `causal` and unequal lengths, `align` says
    whether the diagonal runs from the "top_left" or to the "bottom_right". A query that sees no key gives 0.
    With `return_lse`, the result is `(out, lse)`, where `lse[batch, head, query]` is the log of the softmax's sum.
    """
    rd.require(layout in ("bshd", "bhsd"), f"'layout' must be 'bshd' or 'bhsd', not {layout!r}")
    rd.require(
        align in (None, "top_left", "bottom_right"), f"'align' must be 'top_left' or 'bottom_right', not {align!r}"
    )
    q, k, v = heads_first(q, "q", layout), heads_first(k, "k", layout), heads_first(v, "v", layout)
    batch, heads, length, _ = q.shape
    key_size, value_size = rd.static(q.shape[3]), rd.static(v.shape[3])
    rd.require(0 < key_size <= 4096, "'q' must have between 1 and 4096 features")
    rd.require(0 < value_size <= 4096, "'v' must have between 1 and 4096 features")
    rd.require(rd.static(k.shape[3]) == key_size, "'k' must have as many features as 'q'")
    rd.require(k.shape[0] == batch, "'k' must have the batch size of 'q'")
    rd.require(v.shape[:3] == k.shape[:3], "'v' must have the batch size, heads and length of 'k'")
    divides = heads % max(k.shape[1], 1) == 0 and (k.shape[1] > 0 or heads == 0)
    rd.require(divides, "the heads of 'k' must divide the heads of 'q'")
    if causal and align is None:
        rd.require(
            k.shape[2] == length,
            "'q' and 'k' differ in length, so 'causal' needs align='top_left' or align='bottom_right'",
        )

    config = configure(key_size, value_size, q.dtype, causal)
    out = rd.empty(
        (batch, length, heads, value_size) if layout == "bshd" else (batch, heads, length, value_size), q.dtype
    )
    lse = rd.empty((batch, heads, length), config.wide) if return_lse else None
    forward(
        q,
        k,
        v,
        heads_first(out, "out", layout),
        lse,
        1 / math.sqrt(key_size) if scale is None else scale,
        k.shape[2] - length if align == "bottom_right" else 0,
        config,
        cubes=(rd.cdiv(length, config.queries), heads, batch),
    )
    return (out, lse) if return_lse else out
