"""The chunked gated delta rule: a cube carries a block of one head's state through a sequence.

The state is held as [value, key], and a chunk's values as [value, token]. So whatever depends on the state is the left
side of each product, where a GPU keeps it in registers.
"""

import math
from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._delta.chunk import Chunk, Solution, load_rows
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Inputs, load_state, store_state


@rd.launch(flush_denormals=True)
def solve_all(inputs: Inputs, squares: Mut[Tensor[Any]], factors: Mut[Tensor[Any]], config: Comptime[Config]) -> None:
    """The results are [slot, head, ...], with the fields of a `Solution` in order."""
    slot, number = rd.CUBE_POS_Y, rd.CUBE_POS_X
    sequence, start = inputs.sequences.locate(slot, config.chunk)
    head = inputs.head(sequence, number)
    found = Chunk.read(head, start, load_rows(head.q, start, config), load_rows(head.k, start, config), config).solve()
    squares[slot, number, 0].store((0, 0), found.inverse)
    squares[slot, number, 1].store((0, 0), found.scores)
    decay = rd.full(config.chunk, found.decay, config.wide)
    for at, factor in enumerate((found.beta, found.query_reads, found.key_reads, found.key_writes, decay)):
        factors[slot, number, at].store(0, factor)


@rd.func
def solve_ahead(inputs: Inputs, config: Comptime[Config]) -> tuple[Any, Any]:
    if not config.ahead:
        return None, None
    slots, heads = inputs.sequences.slots(config.chunk), inputs.v.shape[2]
    squares = rd.empty((slots, heads, 2, config.chunk, config.chunk), config.operand, clear=False)
    factors = rd.empty((slots, heads, 5, config.chunk), config.wide, clear=False)
    solve_all(inputs, squares, factors, config, cubes=(heads, slots))
    return squares, factors


@rd.func
def look_up(squares: Any, factors: Any, size: Comptime[int]) -> Solution:
    inverse, scores = [squares[at].load((0, 0), (size, size)) for at in rd.unroll(2)]
    beta, query_reads, key_reads, key_writes = [factors[at].load(0, size) for at in rd.unroll(4)]
    return Solution(inverse, scores, beta, query_reads, key_reads, key_writes, factors[4, 0])


@rd.func
def load_values(x: Any, start: int, config: Comptime[Config]) -> Tile[Any]:
    """A scan's cube's block of a chunk of values, as [value, token]."""
    return x.load((start, rd.CUBE_POS_X * config.values), (config.chunk, config.values)).T


@rd.func
def from_first_nan(block: Tile[Any]) -> Tile[bool]:
    """In each row, the first token that is not finite and all those after it."""
    tokens = rd.arange(block.shape[1], dtype=rd.i32)
    return tokens >= rd.where(rd.isfinite(block), len(tokens), tokens).min(axis=1, keepdims=True)


@rd.launch(flush_denormals=True)
def scan(
    inputs: Inputs,
    squares: Tensor[Any] | None,
    factors: Tensor[Any] | None,
    initial: Tensor[Any] | None,
    out: Mut[Tensor[Any]] | None,
    final: Mut[Tensor[Any]] | None,
    history: Mut[Tensor[Any]] | None,
    config: Comptime[Config],
) -> None:
    """`history[slot, head]` gets the state at the start of each chunk."""
    first, number, sequence = rd.CUBE_POS_X * config.values, rd.CUBE_POS_Y, inputs.sequences.find(rd.CUBE_POS_Z)
    head, first_slot = inputs.head(sequence, number), sequence.first_slot(config.chunk)
    state, operand = load_state(initial, config).T, config.operand
    for step in range(rd.cdiv(len(head.v), config.chunk)):
        start, slot = step * config.chunk, first_slot + step
        queries, keys = load_rows(head.q, start, config), load_rows(head.k, start, config)
        if squares is None or factors is None:
            chunk = Chunk.read(head, start, queries, keys, config).solve()
        else:
            chunk = look_up(squares[slot, number], factors[slot, number], config.chunk)

        before = state.astype(operand)
        errors = load_values(head.v, start, config).astype(config.wide) - (before @ keys.T) * chunk.key_reads
        weighted = errors * chunk.beta
        # The zeros above a diagonal would not hide a NaN from earlier tokens, so it goes around the products.
        spoilt = from_first_nan(weighted)
        corrections = rd.where(spoilt, 0.0, weighted).astype(operand) @ chunk.inverse.T
        if out is not None:
            outputs = (before @ queries.T) * chunk.query_reads
            outputs += rd.where(spoilt, 0.0, corrections).astype(operand) @ chunk.scores.T
            inputs.rows(out, sequence, number).store((start, first), rd.where(spoilt, math.nan, outputs).T)
        if history is not None:
            history[slot, number].store((0, first), before.T)
        state *= chunk.decay
        state += rd.where(spoilt, math.nan, corrections * chunk.key_writes).astype(operand) @ keys
    if final is not None:
        store_state(final, state.T)
