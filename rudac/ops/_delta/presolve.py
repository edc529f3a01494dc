"""Solving all chunks in parallel before the scan, as a GPU does. On a CPU the scan solves each as it comes to it."""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._delta.chunk import Solution, load_rows, read_chunk
from rudac.ops._delta.config import Config
from rudac.ops._delta.decays import Scaled
from rudac.ops._delta.inputs import Head, Inputs


@rd.struct
class Solutions:
    """The `Solution` of every chunk, as [slot, head, field, ...]."""

    matrices: Tensor[Float]  # T and P
    factors: Tensor[Float]  # beta, those of the three `Scaled`, and the decay of a head
    #: With a decay for each channel: the rows of the three `Scaled`, and the decay.
    rows: Tensor[Float] | None
    decays: Tensor[Float] | None

    def load(self, slot: int, head_index: int, head: Head, start: int, config: Comptime[Config]) -> Solution:
        size = config.chunk_size
        matrices, factors = self.matrices[slot, head_index], self.factors[slot, head_index]
        if self.rows is None or self.decays is None:
            queries, keys = load_rows(head.q, start, config), load_rows(head.k, start, config)
            rows, decay = [queries, keys, keys], factors[4, 0]
        else:
            rows = [load_rows(self.rows[slot, head_index, field], 0, config) for field in rd.unroll(3)]
            decay = self.decays[slot, head_index].load(0, config.key_size)
        inverse, scores = [matrices[field].load((0, 0), (size, size)) for field in rd.unroll(2)]
        beta = factors[0].load(0, size)
        reading_queries, reading_keys, writing_keys = [
            Scaled(rows[field], factors[field + 1].load(0, size)) for field in rd.unroll(3)
        ]
        return Solution(inverse, scores, beta, reading_queries, reading_keys, writing_keys, decay)


@rd.launch(flush_denormals=True)
def solve_all(
    inputs: Inputs,
    matrices: Mut[Tensor[Float]],
    factors: Mut[Tensor[Float]],
    rows: Mut[Tensor[Float]] | None,
    decays: Mut[Tensor[Float]] | None,
    config: Comptime[Config],
) -> None:
    """A cube solves one chunk of one head."""
    slot, head_index = rd.CUBE_POS_Y, rd.CUBE_POS_X
    sequence, start = inputs.sequences.locate(slot, config.chunk_size)
    solved = read_chunk(inputs.head(sequence, head_index), start, config).solve()
    matrices[slot, head_index, 0].store((0, 0), solved.inverse)
    matrices[slot, head_index, 1].store((0, 0), solved.scores)
    factors[slot, head_index, 0].store(0, solved.beta)
    for field, scaled in enumerate((solved.reading_queries, solved.reading_keys, solved.writing_keys)):
        factors[slot, head_index, field + 1].store(0, scaled.factors)
        if rows is not None:
            rows[slot, head_index, field].store((0, 0), scaled.rows)
    if decays is None:
        factors[slot, head_index, 4].store(0, rd.full(config.chunk_size, solved.decay, config.compute))
    else:
        decays[slot, head_index].store(0, solved.decay)


@rd.func
def presolve(inputs: Inputs, config: Comptime[Config]) -> Solutions | None:
    if not config.presolve:
        return None
    size = config.chunk_size
    slots, heads = inputs.sequences.slots(size), inputs.v.shape[2]
    matrices = rd.empty((slots, heads, 2, size, size), config.operand, clear=False)
    factors = rd.empty((slots, heads, 5, size), config.compute, clear=False)
    rows, decays = None, None
    if inputs.decays_by_channel():
        rows = rd.empty((slots, heads, 3, size, config.key_size), config.operand, clear=False)
        decays = rd.empty((slots, heads, config.key_size), config.compute, clear=False)
    solve_all(inputs, matrices, factors, rows, decays, config, cubes=(heads, slots))
    return Solutions(matrices, factors, rows, decays)
