"""Which of a block's weights dropout keeps. That depends on neither the tiling nor the device."""

import math

import rudac.language as rd
from rudac.language import Float, Tile, u32, u64
from rudac.ops._attention.blocks import Block

#: The top bits of a random word, which are compared with the rate.
_FRACTION_BITS = 24
#: The keys whose decisions are packed into one u32.
_PACKED_KEYS = 32


@rd.func
def dropout_multipliers(block: Block) -> Tile[Float] | None:
    """What each weight is multiplied by: 0, or 1 / (1 - rate). None if the problem has no dropout.

    Weight n of the whole problem, in the order [batch, head, query, key], takes word n % 4 of Philox's counter n // 4.
    """
    problem, count = block.problem, block.keys.count
    dropout = problem.dropout
    if dropout is None:
        return None
    head, query = block.global_indices()
    row = (block.queries.batch * problem.heads.total + head) * problem.queries.shard.total + query
    first_weight = (row * problem.keys.shard.total + problem.keys.shard.start + block.keys.first).astype(u64)

    # Each counter decides four weights, which become four bits.
    counters = (dropout.offset + (first_weight >> 2))[:, None] + rd.arange(rd.cdiv(count + 3, 4), dtype=u64)
    words = rd.philox(dropout.seed, counters)
    threshold = math.ceil(dropout.rate * 2**_FRACTION_BITS)
    decisions = [(word >> (32 - _FRACTION_BITS) >= threshold).astype(u32) << bit for bit, word in enumerate(words)]
    nibbles = rd.cast(sum(decisions), u32)

    # A row may start at any word of a counter. So it joins the nibbles into one integer, and shifts that into place.
    pieces: tuple[Tile[u32], ...] = ()
    for start in rd.unroll(0, count, _PACKED_KEYS):
        own = nibbles[:, start // 4 : (start + _PACKED_KEYS) // 4 + 1].astype(u64)
        bits = (own << rd.arange(0, 4 * own.shape[1], 4, dtype=u64)).sum(axis=1) >> (first_weight & 3)
        packed = block.by_query(bits.astype(u32))
        places = block.by_key(rd.arange(min(_PACKED_KEYS, count - start), dtype=u32))
        pieces += (packed >> places,)
    is_kept = (rd.concatenate(pieces, axis=0 if block.is_transposed else 1) & 1) != 0
    multiplier = 1 / (1 - dropout.rate) if dropout.rate < 1 else 0
    return rd.where(is_kept, rd.cast(multiplier, problem.config.accumulator), 0)
