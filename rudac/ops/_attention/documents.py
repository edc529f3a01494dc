"""Where each document's tokens lie, so that a block of tokens need not search the whole other side for them.

Documents are any integers in any order, so they go through a hash table with linear probing, one for each row of the
batch. A slot belongs to the document of the key that it names. Which slot a document gets may vary, and no result does.
"""

from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, i32, i64, u64

#: No token has this index.
NOWHERE = (1 << 31) - 1
_KEYS, _QUERIES = range(2)
_UNITS = 256
#: 2**64 divided by the golden ratio.
_MULTIPLIER = 0x9E3779B97F4A7C15


@rd.func
def _home(document: int, slots: int) -> int:
    bits = u64(document) * _MULTIPLIER
    bits = (bits ^ (bits >> 32)) * _MULTIPLIER
    return i64((bits >> 32) * u64(slots) >> 32)


@rd.func
def _probe(keys: Tensor[Any], begins: Any, document: int, claimant: int | None = None) -> int:
    """The document's slot, or else a free one, which the key `claimant` takes. Half of the slots are always free."""
    slot = _home(document, len(begins))
    while True:
        owner = begins[slot] if claimant is None else rd.atomic_cas(begins, slot, NOWHERE, i32(claimant))
        if owner == NOWHERE or i64(keys[owner]) == document:
            break
        slot = slot + 1 if slot + 1 < len(begins) else 0
    return slot


@rd.func
def _ends_run(documents: Tensor[Any], token: int) -> bool:
    """Only a token at either end of a run can be its document's first or last."""
    if token == 0 or token == len(documents) - 1:
        return True
    return documents[token - 1] != documents[token] or documents[token + 1] != documents[token]


@rd.func
def _extend(begins: Any, ends: Any, slot: int, token: int) -> None:
    rd.atomic_min(begins, slot, i32(token))
    rd.atomic_max(ends, slot, i32(token + 1))


@rd.launch
def enter_keys(keys: Tensor[Any], begins: Mut[Tensor[i32]], ends: Mut[Tensor[i32]]) -> None:
    """`begins` and `ends` are [batch, side, slot], and bound the tokens that each document has on each side."""
    batch, token = rd.CUBE_POS_Y, rd.ABSOLUTE_POS_X
    if token < keys.shape[1] and keys[batch, token] >= 0 and _ends_run(keys[batch], token):
        slot = _probe(keys[batch], begins[batch, _KEYS], i64(keys[batch, token]), token)
        _extend(begins[batch, _KEYS], ends[batch, _KEYS], slot, token)


@rd.launch
def label_tokens(
    documents: Tensor[Any],
    keys: Tensor[Any],
    begins: Mut[Tensor[i32]],
    ends: Mut[Tensor[i32]],
    labels: Mut[Tensor[i32]],
    side: Comptime[int],
) -> None:
    """Queries also enter the table here, so they must be labelled before the keys."""
    batch, token = rd.CUBE_POS_Y, rd.ABSOLUTE_POS_X
    if token < documents.shape[1]:
        name, begin, end = i32(-1), i32(NOWHERE), i32(0)
        slot = _probe(keys[batch], begins[batch, _KEYS], i64(documents[batch, token]))
        if documents[batch, token] >= 0 and begins[batch, _KEYS, slot] != NOWHERE:
            name, begin, end = begins[batch, _KEYS, slot], begins[batch, 1 - side, slot], ends[batch, 1 - side, slot]
            if side == _QUERIES and _ends_run(documents[batch], token):
                _extend(begins[batch, _QUERIES], ends[batch, _QUERIES], slot, token)
        for row, label in enumerate((name, begin, end)):
            labels[batch, row, token] = label


@rd.func
def index_documents(queries: Tensor[Any], keys: Tensor[Any]) -> tuple[Tensor[i32], Tensor[i32]]:
    """For each side, [batch, 3, token]: its document, and where that begins and ends on the other side.

    A document is now named by its first key, so that neighbours have close names. One without keys becomes padding.
    """
    rd.require(max(queries.shape[1], keys.shape[1]) < NOWHERE, "with documents, a row must have under 2**31 - 1 tokens")
    batch, shape = len(keys), (len(keys), 2, 2 * keys.shape[1] + 1)
    begins, ends = rd.full(shape, NOWHERE, i32), rd.zeros(shape, i32)
    enter_keys(keys, begins, ends, cubes=(rd.cdiv(keys.shape[1], _UNITS), batch), units=_UNITS)
    of_queries, of_keys = [rd.empty((batch, 3, x.shape[1]), i32, clear=False) for x in (queries, keys)]
    for documents, labels, side in (queries, of_queries, _QUERIES), (keys, of_keys, _KEYS):
        cubes = rd.cdiv(documents.shape[1], _UNITS), batch
        label_tokens(documents, keys, begins, ends, labels, side, cubes=cubes, units=_UNITS)
    return of_queries, of_keys
