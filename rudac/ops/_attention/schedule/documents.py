"""Where each document's tokens lie, so that a block of tokens need not search the whole other side for them.

Documents are any integers in any order, so they go through a hash table with linear probing, one for each row of the
batch. The table is two tensors, `begins` and `ends`, of [batch, side, slot]. They bound the tokens that each document
has among the keys and among the queries. A slot is free while its keys begin at `NO_TOKEN`, and otherwise belongs to
the document of the key at which they begin. Which slot a document gets may vary from run to run, but no result does.
"""

from typing import NamedTuple

import rudac.language as rd
from rudac.language import Comptime, Integer, Mut, Tensor, i32, i64, u64

#: No token has this index.
NO_TOKEN = (1 << 31) - 1
_KEYS, _QUERIES = range(2)
_UNITS = 256
#: 2**64 divided by the golden ratio.
_MULTIPLIER = 0x9E3779B97F4A7C15


class DocumentIndex(NamedTuple):
    """One side's `Tokens.documents` and `Tokens.spans`."""

    documents: Tensor[i32]
    spans: Tensor[i32]


@rd.func
def _hash(document: int, slots: int) -> int:
    bits = u64(document) * _MULTIPLIER
    bits = (bits ^ (bits >> 32)) * _MULTIPLIER
    return i64((bits >> 32) * u64(slots) >> 32)


@rd.func
def _probe(keys: Tensor[Integer], begins: Mut[Tensor[i32]], document: int, claimant: int | None = None) -> int:
    """The document's slot, or else a free one, which the key `claimant` takes. Half of the slots are always free."""
    slot = _hash(document, len(begins))
    while True:
        owner = begins[slot] if claimant is None else rd.atomic_cas(begins, slot, NO_TOKEN, i32(claimant))
        if owner == NO_TOKEN or i64(keys[owner]) == document:
            break
        slot = slot + 1 if slot + 1 < len(begins) else 0
    return slot


@rd.func
def _is_boundary(documents: Tensor[Integer], token: int) -> bool:
    """Whether a token is at either end of a run of one document. Only such a token can be its first or last."""
    if token == 0 or token == len(documents) - 1:
        return True
    return documents[token - 1] != documents[token] or documents[token + 1] != documents[token]


@rd.func
def _extend(begins: Mut[Tensor[i32]], ends: Mut[Tensor[i32]], slot: int, token: int) -> None:
    """Widen a document's span to hold this token."""
    rd.atomic_min(begins, slot, i32(token))
    rd.atomic_max(ends, slot, i32(token + 1))


@rd.launch
def enter_keys(keys: Tensor[Integer], begins: Mut[Tensor[i32]], ends: Mut[Tensor[i32]]) -> None:
    """Give each document of the keys a slot, and find where its keys begin and end."""
    batch, token = rd.CUBE_POS_Y, rd.ABSOLUTE_POS_X
    if token < keys.shape[1] and keys[batch, token] >= 0 and _is_boundary(keys[batch], token):
        slot = _probe(keys[batch], begins[batch, _KEYS], i64(keys[batch, token]), token)
        _extend(begins[batch, _KEYS], ends[batch, _KEYS], slot, token)


@rd.launch
def label_tokens(
    documents: Tensor[Integer],
    keys: Tensor[Integer],
    begins: Mut[Tensor[i32]],
    ends: Mut[Tensor[i32]],
    labels: Mut[Tensor[i32]],
    side: Comptime[int],
) -> None:
    """Write each token's document, and where that begins and ends on the other side, to labels[batch, :, token].

    Queries also enter the table here, so they must be labelled before the keys.
    """
    batch, token = rd.CUBE_POS_Y, rd.ABSOLUTE_POS_X
    if token < documents.shape[1]:
        name, begin, end = i32(-1), i32(NO_TOKEN), i32(0)
        slot = _probe(keys[batch], begins[batch, _KEYS], i64(documents[batch, token]))
        if documents[batch, token] >= 0 and begins[batch, _KEYS, slot] != NO_TOKEN:
            other_side = _QUERIES if side == _KEYS else _KEYS
            name = begins[batch, _KEYS, slot]
            begin, end = begins[batch, other_side, slot], ends[batch, other_side, slot]
            if side == _QUERIES and _is_boundary(documents[batch], token):
                _extend(begins[batch, _QUERIES], ends[batch, _QUERIES], slot, token)
        for row, label in enumerate((name, begin, end)):
            labels[batch, row, token] = label


@rd.func
def index_documents(queries: Tensor[Integer], keys: Tensor[Integer]) -> tuple[DocumentIndex, DocumentIndex]:
    """The index of the queries and that of the keys, from the documents of each, which are [batch, token].

    A document is renamed after its first key, so that neighbours have close names. One without keys becomes padding.
    """
    longest = max(queries.shape[1], keys.shape[1])
    rd.require(longest < NO_TOKEN, "with documents, a row must have under 2**31 - 1 tokens")
    batch = len(keys)
    slots = 2 * keys.shape[1] + 1
    begins = rd.full((batch, 2, slots), NO_TOKEN, i32)
    ends = rd.zeros((batch, 2, slots), i32)
    enter_keys(keys, begins, ends, cubes=(rd.cdiv(keys.shape[1], _UNITS), batch), units=_UNITS)
    of_queries, of_keys = [rd.empty((batch, 3, x.shape[1]), i32, clear=False) for x in (queries, keys)]
    for documents, labels, side in (queries, of_queries, _QUERIES), (keys, of_keys, _KEYS):
        cubes = rd.cdiv(documents.shape[1], _UNITS), batch
        label_tokens(documents, keys, begins, ends, labels, side, cubes=cubes, units=_UNITS)
    return DocumentIndex(of_queries[:, 0], of_queries[:, 1:]), DocumentIndex(of_keys[:, 0], of_keys[:, 1:])
