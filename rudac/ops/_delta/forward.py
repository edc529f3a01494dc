"""The gated delta rule, a chunk of tokens at a time.

With c and D as in `decays.py`, P and T as in `chunk.py`, S as [key, value], and * for the element-wise product:

    E   = V - (c * K) S                      the errors of what the state at the chunk's start predicts
    U   = T diag(beta) E                     the corrections
    out = (c * Q) S + P U
    S'  = diag(c[-1]) S + (D[-1] * K)^T U

The kernel holds the transposes of S, E, U and `out`. So whatever depends on the state is the left side of each product,
which a GPU keeps in registers.
"""

import math

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._delta.chunk import load_values, read_chunk
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Inputs, load_state, store_state
from rudac.ops._delta.presolve import Solutions


@rd.launch(flush_denormals=True)
def scan(
    inputs: Inputs,
    solutions: Solutions | None,
    initial_state: Tensor[Float] | None,
    config: Comptime[Config],
    out: Mut[Tensor[Float]] | None = None,
    final_state: Mut[Tensor[Float]] | None = None,
    chunk_states: Mut[Tensor[Float]] | None = None,
) -> None:
    """A cube carries its block of a state through one sequence. `chunk_states[slot, head]` gets each chunk's S."""
    size, operand = config.chunk_size, config.operand
    first_value, head_index = rd.CUBE_POS_X * config.value_block, rd.CUBE_POS_Y
    sequence = inputs.sequences.find(rd.CUBE_POS_Z)
    head = inputs.head(sequence, head_index)
    first_slot = sequence.first_slot(size)
    state = load_state(initial_state, config).T
    for step in range(rd.cdiv(len(head.v), size)):
        start, slot = step * size, first_slot + step
        if solutions is None:
            solved = read_chunk(head, start, config).solve()
        else:
            solved = solutions.load(slot, head_index, head, start, config)

        old_state = state.astype(operand)
        errors = load_values(head.v, start, config).astype(config.compute) - solved.reading_keys.read(old_state)
        weighted = errors * solved.beta
        # 0 * NaN is NaN, so a triangular product would carry a NaN back to earlier tokens. It is taken out before each
        # product, and put back after.
        poisoned = from_first_non_finite(weighted)
        corrections = rd.where(poisoned, 0.0, weighted).astype(operand) @ solved.inverse.T
        if out is not None:
            outputs = solved.reading_queries.read(old_state)
            outputs += rd.where(poisoned, 0.0, corrections).astype(operand) @ solved.scores.T
            sequence.head_rows(out, head_index).store((start, first_value), rd.where(poisoned, math.nan, outputs).T)
        if chunk_states is not None:
            chunk_states[slot, head_index].store((0, first_value), old_state.T)
        state *= solved.decay
        state += solved.writing_keys.write(rd.where(poisoned, math.nan, corrections))
    if final_state is not None:
        store_state(final_state, state.T)


@rd.func
def from_first_non_finite(block: Tile[Float]) -> Tile[bool]:
    """A mask of each row's first element that is not finite, and of all those after it."""
    tokens = rd.arange(block.shape[1], dtype=rd.i32)
    return tokens >= rd.where(rd.isfinite(block), len(tokens), tokens).min(axis=1, keepdims=True)
