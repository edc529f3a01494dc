"""One step of `flash_attn_with_kvcache`: rotate the queries and the new keys, append to the cache, and attend.

It is one program, so every shape is checked before the cache is written.
"""

from typing import TypeVar

import torch

import rudac as rd
from rudac import Comptime, Float, Integer, Mut, Tensor, f64, i64
from rudac.ops._attention.cache import Pages, pages_of
from rudac.ops._common.numerics import compute_type
from rudac.torch._arguments import wide_type
from rudac.torch._custom_ops.registry import define

F = TypeVar("F", bound=rd.Float)


@rd.launch
def check_sequence(
    cache_seqlens: Tensor[Integer],
    cache_leftpad: Tensor[Integer] | None,
    pages: Pages | None,
    rotary_cos: Tensor[Float] | None,
    new_keys: int,
    rotated: int,
    capacity: int,
    before: Mut[Tensor[i64]],
    after: Mut[Tensor[i64]],
) -> None:
    """Find a sequence's length `before` and `after` the step, which takes so many `rotated` positions.

    A device goes on after a fault. So a bad sequence gets a length of -1, for which nothing at all is appended.
    """
    sequence = rd.CUBE_POS
    length = i64(cache_seqlens[sequence])
    start = 0 if cache_leftpad is None else i64(cache_leftpad[sequence])
    is_valid = 0 <= length <= capacity - new_keys
    assert is_valid, "'cache_seqlens' must not be negative, and must leave room for 'k' in the cache or 'block_table'"
    if is_valid:
        is_valid = 0 <= start <= length + new_keys
        assert is_valid, "'cache_leftpad' must be between 0 and the sequence's length"
    if rotary_cos is not None and is_valid:
        is_valid = length + rotated <= len(rotary_cos)
        assert is_valid, "'rotary_cos' has no row for a new token's position"
    if pages is not None and is_valid:
        is_valid = pages.exist(sequence, min(start, length), length + new_keys)
        assert is_valid, "'block_table' or 'cache_batch_idx' names a page or a row that the cache does not have"
    before[sequence] = length if is_valid else -1
    after[sequence] = length + new_keys if is_valid else 0


@rd.launch
def rotate_token(
    x: Tensor[Float],
    out: Mut[Tensor[Float]],
    cos: Tensor[Float],
    sin: Tensor[Float],
    starts: Tensor[i64],
    step: int,
    interleaved: Comptime[bool],
) -> None:
    """A cube takes one token, and a unit takes one pair of each of its heads."""
    token, batch = rd.CUBE_POS_X, rd.CUBE_POS_Y
    source, target = x[batch, token], out[batch, token]
    compute, pairs = compute_type(x.dtype), cos.shape[1]
    position = starts[batch] + step * token
    for pair in range(rd.UNIT_POS, pairs, rd.CUBE_DIM):
        c, s = rd.cast(cos[position, pair], compute), rd.cast(sin[position, pair], compute)
        first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pairs + pair)
        for head in range(len(source)):
            a, b = rd.cast(source[head, first], compute), rd.cast(source[head, second], compute)
            target[head, first] = a * c - b * s
            target[head, second] = b * c + a * s
    for head in range(len(source)):
        for feature in range(2 * pairs + rd.UNIT_POS, source.shape[1], rd.CUBE_DIM):
            target[head, feature] = source[head, feature]


@rd.func
def _rotated(
    x: Tensor[F],
    cos: Tensor[Float],
    sin: Tensor[Float],
    starts: Tensor[i64],
    step: int,
    interleaved: Comptime[bool],
) -> Tensor[F]:
    """Token i of x[batch, token, head, feature] is at position `starts[batch] + step * i`."""
    rd.require(2 * cos.shape[1] <= x.shape[3], "'rotary_cos' must have at most one column for every two features")
    out = rd.empty(x.shape, x.dtype, clear=False)
    rotate_token(x, out, cos, sin, starts, step, interleaved, cubes=(x.shape[1], len(x)), units=rd.PLANE_DIM)
    return out


@rd.program
def _append_and_attend(
    q: Tensor[F],
    k_cache: Mut[Tensor[F]],
    v_cache: Mut[Tensor[F]],
    k: Tensor[F],
    v: Tensor[F],
    cache_seqlens: Tensor[Integer],
    cache_leftpad: Tensor[Integer] | None,
    block_table: Tensor[Integer] | None,
    rotary_cos: Tensor[Float] | None,
    rotary_sin: Tensor[Float] | None,
    alibi_slopes: Tensor[Float] | None,
    scale: f64 | None,
    causal: Comptime[bool],
    window_left: int | None,
    window_right: int | None,
    softcap: f64 | None,
    rotary_interleaved: Comptime[bool],
) -> tuple[Tensor[Float], Tensor[Float]]:
    """`(out, lse)`. The drop-in has checked that there is a length and a start for each sequence."""
    rd.require(len(k) == len(q), "'k' must have the batch size of 'q'")
    pages, capacity = None, k_cache.shape[1]
    if block_table is not None:
        pages, capacity = pages_of(block_table, len(q), k_cache.swapaxes(1, 2))
    # As in the original, all the queries are at the first new position unless the mask depends on where they are.
    has_window = (window_left is not None and window_left < capacity) or (
        window_right is not None and window_right < capacity
    )
    step = 1 if causal or has_window else 0
    rotated = max(k.shape[1], q.shape[1] if step else min(q.shape[1], 1))
    before, after = [rd.empty(len(q), i64, clear=False) for _ in range(2)]
    check_sequence(
        cache_seqlens, cache_leftpad, pages, rotary_cos, k.shape[1], rotated, capacity, before, after, cubes=len(q)
    )
    if rotary_cos is not None and rotary_sin is not None:
        q = _rotated(q, rotary_cos, rotary_sin, before, step, rotary_interleaved)
        k = _rotated(k, rotary_cos, rotary_sin, before, 1, rotary_interleaved)
    rd.ops.append_to_cache(k_cache, v_cache, k, v, before, block_table=block_table)
    return rd.ops.attention(
        q, k_cache, v_cache, scale=scale, causal=causal, align="bottom_right", window=(window_left, window_right),
        softcap=softcap, alibi_slopes=alibi_slopes, k_lengths=after, k_starts=cache_leftpad, block_table=block_table,
        return_lse=True,
    )  # fmt: skip


def _fake(q: torch.Tensor, v: torch.Tensor, **_: object) -> tuple[torch.Tensor, torch.Tensor]:
    batch, queries, heads, _size = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3])), q.new_empty((batch, heads, queries), dtype=wide_type(q))


define(_append_and_attend, results=2, fake=_fake)
