"""Solving all chunks in parallel before the scan, as a GPU does. On a CPU the scan solves each as it comes to it."""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._delta.chunk import Solution, load_rows, read_chunk
from rudac.ops._delta.config import Config
from rudac.ops._delta.inputs import Inputs


@rd.struct
class Solutions:
    """The `Solution` of every chunk, as [slot, head, field, ...]: its two matrices, and then its five factors."""

    matrices: Tensor[Float]
    factors: Tensor[Float]

    def load(self, slot: int, head: int, size: Comptime[int]) -> Solution:
        matrices, factors = self.matrices[slot, head], self.factors[slot, head]
        inverse, scores = [matrices[field].load((0, 0), (size, size)) for field in rd.unroll(2)]
        beta, query_reads, key_reads, key_writes = [factors[field].load(0, size) for field in rd.unroll(4)]
        return Solution(inverse, scores, beta, query_reads, key_reads, key_writes, decay=factors[4, 0])

    def load_inverse(self, slot: int, head: int, size: Comptime[int]) -> Tile[Float]:
        return self.matrices[slot, head, 0].load((0, 0), (size, size))


@rd.launch(flush_denormals=True)
def solve_all(
    inputs: Inputs, matrices: Mut[Tensor[Float]], factors: Mut[Tensor[Float]], config: Comptime[Config]
) -> None:
    """A cube solves one chunk of one head."""
    slot, head_index = rd.CUBE_POS_Y, rd.CUBE_POS_X
    sequence, start = inputs.sequences.locate(slot, config.chunk_size)
    head = inputs.head(sequence, head_index)
    queries, keys = load_rows(head.q, start, config), load_rows(head.k, start, config)
    solved = read_chunk(head, start, queries, keys, config).solve()
    matrices[slot, head_index, 0].store((0, 0), solved.inverse)
    matrices[slot, head_index, 1].store((0, 0), solved.scores)
    decay = rd.full(config.chunk_size, solved.decay, config.compute)
    for field, factor in enumerate((solved.beta, solved.query_reads, solved.key_reads, solved.key_writes, decay)):
        factors[slot, head_index, field].store(0, factor)


@rd.func
def presolve(inputs: Inputs, config: Comptime[Config]) -> Solutions | None:
    if not config.presolve:
        return None
    size = config.chunk_size
    slots, heads = inputs.sequences.slots(size), inputs.v.shape[2]
    matrices = rd.empty((slots, heads, 2, size, size), config.operand, clear=False)
    factors = rd.empty((slots, heads, 5, size), config.compute, clear=False)
    solve_all(inputs, matrices, factors, config, cubes=(heads, slots))
    return Solutions(matrices, factors)
