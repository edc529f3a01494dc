"""The delta rule's arguments, and the parts of them that a cube reads.

The kernels that carry a state have a cube for each block of value features (X), value head (Y) and sequence (Z).
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._common.sequences import Sequence, Sequences
from rudac.ops._common.types import View
from rudac.ops._delta.config import Algorithm, Config, configure

#: It goes under the square root, so a key far shorter than 1e-3 is not stretched to unit length.
EPSILON = 1e-6


@rd.struct
class Head:
    """One value head of one sequence, as [token, ...]. Tokens past the end read as zeros, which leave a state alone."""

    q: Tensor[Float]
    k: Tensor[Float]
    v: Tensor[Float]
    g: Tensor[Float] | None
    beta: Tensor[Float]
    scale: Float
    gk: Tensor[Float] | None
    gv: Tensor[Float] | None


@rd.struct
class Inputs:
    """The checked arguments of a call. Tensors are [batch, token, head, ...]."""

    q: Tensor[Float]
    k: Tensor[Float]
    v: Tensor[Float]
    g: Tensor[Float] | None
    beta: Tensor[Float]
    scale: Float
    sequences: Sequences
    gk: Tensor[Float] | None = None
    gv: Tensor[Float] | None = None

    def head(self, sequence: Sequence, value_head: int) -> Head:
        key_head = value_head // (self.v.shape[2] // self.k.shape[2])
        q, k = [sequence.head_rows(x, key_head) for x in (self.q, self.k)]
        v, beta = [sequence.head_rows(x, value_head) for x in (self.v, self.beta)]
        g, gk, gv = [None if x is None else sequence.head_rows(x, value_head) for x in (self.g, self.gk, self.gv)]
        return Head(q, k, v, g, beta, self.scale, gk, gv)

    def decays_by_channel(self) -> bool:
        return self.g is not None and self.g.ndim == 4

    def configure(
        self, algorithm: Comptime[Algorithm], normalize_qk: Comptime[bool], max_chunk: Comptime[int | None] = None
    ) -> Config:
        key_size, value_size = rd.static(self.k.shape[3]), rd.static(self.v.shape[3])
        return configure(
            algorithm, key_size, value_size, self.v.dtype, normalize_qk, max_chunk, self.decays_by_channel()
        )

    def grid(self, config: Comptime[Config]) -> tuple[int, int, int]:
        return rd.cdiv(self.v.shape[3], config.value_block), self.v.shape[2], self.sequences.count

    def state_shape(self) -> tuple[int, int, int, int]:
        return self.sequences.count, self.v.shape[2], self.k.shape[3], self.v.shape[3]


@rd.func
def tokens_first(x: View, layout: Comptime[str]) -> View:
    """The view of `x` as [batch, token, head, ...]."""
    return x if layout == "bshd" else x.transpose(0, 2, 1, *range(3, x.ndim))


@rd.func
def inverse_norms(rows: Tile[Float], config: Comptime[Config]) -> Tile[Float]:
    """The factor that normalises each query or key, or 1 without `normalize_qk`."""
    if not config.normalize_qk:
        return rd.full(rows.shape[0], 1, config.compute)
    rows = rows.astype(config.compute)
    return rd.rsqrt((rows * rows).sum(axis=1) + EPSILON)


@rd.func
def load_state(states: Tensor[Float] | None, config: Comptime[Config]) -> Tile[Float]:
    """This cube's block of a state, as [key, value]."""
    shape = config.key_size, config.value_block
    if states is None:
        return rd.zeros(shape, config.compute)
    return states[rd.CUBE_POS_Z, rd.CUBE_POS_Y].load((0, rd.CUBE_POS_X * config.value_block), shape)


@rd.func
def store_state(states: Mut[Tensor[Float]], state: Tile[Float]) -> None:
    states[rd.CUBE_POS_Z, rd.CUBE_POS_Y].store((0, rd.CUBE_POS_X * state.shape[1]), state)
