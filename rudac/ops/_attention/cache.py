"""Sequences of unequal lengths: where the keys and the queries of each begin and end, and the pages that hold the keys.

Lengths and page numbers are elements of tensors, which the host never reads. So a kernel checks them, and one that is
bad makes the call fault.
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor, Tile, i32, i64
from rudac.ops._attention.tokens import MAX_TOKENS, Places

#: The columns of `Extents.bounds`.
KEY_BEGIN, KEY_END, QUERY_BEGIN, QUERY_END = range(4)
#: An index into a page fits an i32.
_MAX_PAGE_SIZE = 1 << 30
#: The entries of a table that are checked at a time.
_CHECKED_PAGES = 256
#: The bits of the fraction that `_divide` multiplies by.
_RECIPROCAL_BITS = 20


@rd.func
def _divide(x: Tile[i32], divisor: int) -> Tile[i32]:
    """x // divisor, where both are under 1024. Vectors have no instruction for division."""
    return x * i32(rd.cdiv(1 << _RECIPROCAL_BITS, divisor)) >> _RECIPROCAL_BITS


@rd.struct
class Pages:
    """Token j of sequence b is token j % size of page table[b, j // size]."""

    table: Tensor[Integer]
    #: The tokens in a page, and at least 1.
    size: int
    #: How many pages the cache has.
    count: int

    def exist(self, sequence: int, begin: int, end: int) -> bool:
        """Whether the table names a page of the cache for each token from `begin` to `end`."""
        used = self.table[sequence, begin // self.size : rd.cdiv(end, self.size) if begin < end else 0]
        is_valid = True
        for first in range(0, len(used), _CHECKED_PAGES):
            pages = used.load(first, _CHECKED_PAGES).astype(i64)
            is_valid &= ((pages >= 0) & (pages < self.count)).all()
        return is_valid

    def locate(self, sequence: int, first: int, count: Comptime[int], end: int) -> Places:
        """Where `count` tokens lie, from `first` on. Those from `end` on lie nowhere, and so read as zeros."""
        first_page, first_token = divmod(first, self.size)
        # So few tokens cross into the next page at the same places if a page is cut to their number.
        size = min(self.size, count)
        skipped = size - min(self.size - first_token, count)
        index = rd.arange(count, dtype=i32)
        crossings = _divide(index + i32(skipped), size)
        pages = self.table[sequence, first_page:].gather(crossings)
        tokens = i32(first_token) + index - crossings * i32(self.size)
        return Places(pages, rd.where(index < i32(min(max(end - first, 0), count)), tokens, -1))


@rd.func
def pages_of(table: Tensor[Integer], sequences: int, cache: Tensor[Float]) -> tuple[Pages, int]:
    """The pages of cache[page, head, token in page, feature], and how many tokens a row of the table has room for."""
    rd.require(table.ndim == 2 and len(table) == sequences, "'block_table' must have the shape [sequences, pages]")
    size = max(cache.shape[2], 1)
    rd.require(size <= _MAX_PAGE_SIZE, "a page must hold at most 2**30 tokens")
    rd.require(table.shape[1] <= MAX_TOKENS // size, "a row of 'block_table' must span at most 2**60 tokens")
    return Pages(table, size, len(cache)), table.shape[1] * cache.shape[2]


@rd.func
def require_one_for_each(x: Tensor[Integer] | None, name: Comptime[str], sequences: int) -> None:
    if x is not None:
        rd.require(x.ndim == 1 and len(x) == sequences, f"'{name}' must have the shape [sequences]")


@rd.func
def packed_span(cu_seqlens: Tensor[Integer], sequence: int, tokens: int) -> tuple[int, int, bool]:
    """Where a sequence begins and ends among so many packed `tokens`, and whether that is valid."""
    begin, end = i64(cu_seqlens[sequence]), i64(cu_seqlens[sequence + 1])
    leaves_gap = (sequence == 0 and begin != 0) or (sequence == len(cu_seqlens) - 2 and end != tokens)
    is_valid = 0 <= begin <= end <= tokens and not leaves_gap
    assert is_valid, "'cu_seqlens' must start at 0, never fall, and end at the number of packed tokens"
    return begin, end, is_valid


@rd.struct
class Extents:
    """Where each sequence's keys and queries begin and end."""

    #: [sequence, column]. A sequence whose arguments are bad has no keys.
    bounds: Tensor[i64]
    has_key_starts: Comptime[bool]
    #: Whether the queries of all the sequences lie in one row, end to end.
    is_packed: Comptime[bool]

    def queries(self, sequence: int) -> tuple[int, int]:
        return self.bounds[sequence, QUERY_BEGIN], self.bounds[sequence, QUERY_END]


@rd.launch
def measure(
    k_starts: Tensor[Integer] | None,
    k_lengths: Tensor[Integer] | None,
    cu_seqlens: Tensor[Integer] | None,
    pages: Pages | None,
    queries: int,
    capacity: int,
    bounds: Mut[Tensor[i64]],
) -> None:
    """Check one sequence, and write its row of `Extents.bounds`."""
    sequence = rd.CUBE_POS
    begin = 0 if k_starts is None else i64(k_starts[sequence])
    end = capacity if k_lengths is None else i64(k_lengths[sequence])
    assert 0 <= end <= capacity, "'k_lengths' must be between 0 and the keys that a sequence has room for"
    assert 0 <= begin <= end or not 0 <= end <= capacity, "'k_starts' must be between 0 and the sequence's length"
    is_valid = 0 <= begin <= end <= capacity
    if pages is not None and is_valid:
        is_valid = pages.exist(sequence, begin, end)
        assert is_valid, "'block_table' names a page that 'k' and 'v' do not have"
    query_begin, query_end = 0, queries
    if cu_seqlens is not None:
        query_begin, query_end, has_queries = packed_span(cu_seqlens, sequence, queries)
        if not has_queries:
            query_begin = query_end = 0
    if not is_valid:
        begin = end = 0
    for column, bound in enumerate((begin, end, query_begin, query_end)):
        bounds[sequence, column] = bound
