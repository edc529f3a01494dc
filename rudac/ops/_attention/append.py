"""Appending keys and values to a cache, in place."""

from typing import TypeVar

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor, i32, i64
from rudac.ops._attention.cache import Pages, packed_span, pages_of, require_one_for_each
from rudac.ops._attention.checks import MAX_FEATURES, heads_first
from rudac.ops._common.sequences import Sequences, sequences_of

F = TypeVar("F", bound=rd.Float)

#: The heads of a token that are copied at a time.
_COPIED_HEADS = 4


@rd.launch
def check_room(
    sequences: Sequences, k_lengths: Tensor[Integer], pages: Pages | None, capacity: int, refused: Mut[Tensor[i32]]
) -> None:
    """Check where one sequence's new tokens go. A device goes on after a fault, so this also sets `refused`."""
    sequence = rd.CUBE_POS
    count, is_valid = sequences.tokens, True
    if sequences.offsets is not None:
        begin, end, is_valid = packed_span(sequences.offsets, sequence, sequences.tokens)
        count = end - begin
    length = i64(k_lengths[sequence])
    if is_valid:
        is_valid = 0 <= length <= capacity - count
        assert is_valid, "'k_lengths' must not be negative, and must leave room in the cache for the new tokens"
    if pages is not None and is_valid:
        is_valid = pages.exist(sequence, length, length + count)
        assert is_valid, "'block_table' names a page that the caches do not have"
    if not is_valid:
        rd.atomic_max(refused, 0, i32(1))


@rd.func
def _copy_heads(source: Tensor[Float], destination: Mut[Tensor[Float]], size: Comptime[int]) -> None:
    for head in range(0, len(source), _COPIED_HEADS):
        destination.store((head, 0), source.load((head, 0), (_COPIED_HEADS, size)))


@rd.launch
def append_token(
    k_cache: Mut[Tensor[Float]],
    v_cache: Mut[Tensor[Float]],
    k: Tensor[Float],
    v: Tensor[Float],
    sequences: Sequences,
    k_lengths: Tensor[Integer],
    pages: Pages | None,
    refused: Tensor[i32],
    sizes: Comptime[tuple[int, int]],
) -> None:
    """Copy one token. All four tensors are [batch or page, token, head, feature]."""
    sequence, token = sequences.locate(rd.CUBE_POS, block=1)
    if refused[0] == 0 and token < sequence.stop - sequence.start:
        row, place = sequence.index, i64(k_lengths[sequence.index]) + token
        if pages is not None:
            row, place = i64(pages.table[row, place // pages.size]), place % pages.size
        for new, cache, size in zip((k, v), (k_cache, v_cache), sizes, strict=True):
            _copy_heads(sequence.rows(new)[token], cache[row, place], size)


@rd.program
def append_to_cache(
    k_cache: Mut[Tensor[F]],
    v_cache: Mut[Tensor[F]],
    k: Tensor[F],
    v: Tensor[F],
    k_lengths: Tensor[rd.Integer],
    *,
    block_table: Tensor[rd.Integer] | None = None,
    cu_seqlens: Tensor[rd.Integer] | None = None,
    layout: Comptime[str] = "bshd",
) -> None:
    """Write token i of sequence b in `k` and `v` to token `k_lengths[b] + i` of that sequence in the caches.

    `k_lengths` are the lengths before the call, and are not changed. With `block_table` the caches are pages, as in
    `attention`. With `cu_seqlens`, the new tokens of all the sequences lie end to end in a batch of 1.

    If a sequence has no room, or would write to a page that does not exist, the call faults and writes nothing.
    """
    k_cache, v_cache = heads_first(k_cache, "k_cache", layout), heads_first(v_cache, "v_cache", layout)
    k, v = heads_first(k, "k", layout), heads_first(v, "v", layout)
    rd.require(v.shape[:3] == k.shape[:3], "'v' must have the batch size, heads and length of 'k'")
    rd.require(v_cache.shape[:3] == k_cache.shape[:3], "'v_cache' must have the shape of 'k_cache', but for features")
    for name, new, cache in ("k", k, k_cache), ("v", v, v_cache):
        fits = new.shape[1] == cache.shape[1] and new.shape[3] == cache.shape[3]
        rd.require(fits, f"'{name}' must have the heads and the features of '{name}_cache'")
        has_features = 0 < rd.static(new.shape[3]) <= MAX_FEATURES
        rd.require(has_features, f"'{name}' must have between 1 and {MAX_FEATURES} features")
    sizes = rd.static(k.shape[3]), rd.static(v.shape[3])
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    sequences = sequences_of(k, cu_seqlens)
    require_one_for_each(k_lengths, "k_lengths", sequences.count)
    pages, capacity = None, k_cache.shape[2]
    if block_table is None:
        rd.require(
            len(k_cache) == sequences.count, "without 'block_table', 'k_cache' must have a row for each sequence"
        )
    else:
        pages, capacity = pages_of(block_table, sequences.count, k_cache)

    refused = rd.zeros(1, i32)
    check_room(sequences, k_lengths, pages, capacity, refused, cubes=sequences.count)
    caches = k_cache.swapaxes(1, 2), v_cache.swapaxes(1, 2)
    append_token(*caches, k, v, sequences, k_lengths, pages, refused, sizes, cubes=sequences.slots(1))
