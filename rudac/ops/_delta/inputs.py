"""The delta rule's arguments: their checks, and each head's view of them."""

import math
from typing import Any

import rudac as rd
from rudac import Comptime, Tensor, Tile
from rudac.ops._delta.config import MAX_KEY_SIZE, Config, configure
from rudac.ops._rows import check_layout, wide_type
from rudac.ops._sequences import Sequence, Sequences, sequences_of

#: It goes under the root, so a key far shorter than 1e-3 is not stretched to unit length.
EPSILON = 1e-6


@rd.func
def inverse_lengths(rows: Tile[Any], config: Comptime[Config]) -> Any:
    """What each row is multiplied by to normalise it."""
    if not config.normalize:
        return rd.full(rows.shape[0], 1, config.wide)
    wide = rows.astype(config.wide)
    return rd.rsqrt((wide * wide).sum(axis=1) + EPSILON)


@rd.struct
class Head:
    """One value head of one sequence. Tokens past the end read as zeros, which leave the state alone."""

    q: Tensor[Any]
    k: Tensor[Any]
    v: Tensor[Any]
    g: Tensor[Any]
    beta: Tensor[Any]
    scale: Any
    gk: Tensor[Any] | None
    gv: Tensor[Any] | None


@rd.struct
class Inputs:
    """Tensors are [batch, token, head, feature]."""

    q: Tensor[Any]
    k: Tensor[Any]
    v: Tensor[Any]
    g: Tensor[Any]
    beta: Tensor[Any]
    scale: Any
    sequences: Sequences
    gk: Tensor[Any] | None = None
    gv: Tensor[Any] | None = None

    def rows(self, x: Any, sequence: Sequence, head: int) -> Any:
        return sequence.rows(x)[:, head]

    def head(self, sequence: Sequence, head: int) -> Head:
        shared = head // (self.v.shape[2] // self.k.shape[2])
        q, k = [self.rows(x, sequence, shared) for x in (self.q, self.k)]
        v, g, beta = [self.rows(x, sequence, head) for x in (self.v, self.g, self.beta)]
        gk, gv = [None if x is None else self.rows(x, sequence, head) for x in (self.gk, self.gv)]
        return Head(q, k, v, g, beta, self.scale, gk, gv)

    def configure(self, kernel: Comptime[str], normalize: Comptime[bool], chunk: Any = None) -> Config:
        if chunk is not None:
            is_count = isinstance(chunk, int) and not isinstance(chunk, bool) and chunk > 0
            rd.require(is_count, f"'chunk_size' must be a positive integer or None, not {chunk!r}")
        sizes = rd.static(self.k.shape[3]), rd.static(self.v.shape[3])
        return configure(kernel, *sizes, self.v.dtype, normalize, chunk)

    def grid(self, config: Comptime[Config]) -> tuple[int, int, int]:
        """A scan has a cube for each block of value features, head and sequence."""
        return rd.cdiv(self.v.shape[3], config.values), self.v.shape[2], self.sequences.count

    def state_shape(self) -> tuple[int, int, int, int]:
        return self.sequences.count, self.v.shape[2], self.k.shape[3], self.v.shape[3]

    def check_state(self, state: Any, name: Comptime[str]) -> None:
        if state is not None:
            wide = wide_type(self.v.dtype)
            rd.require(state.dtype == wide, f"'{name}' holds {state.dtype}, but must hold {wide}")
            fits = state.ndim == 4 and state.shape == self.state_shape()
            rd.require(fits, f"'{name}' must have the shape [sequences, value heads, key features, value features]")


@rd.func
def load_state(states: Any, config: Comptime[Config]) -> Tile[Any]:
    """A scan's cube's block of a state, as [key, value]."""
    shape = config.key_size, config.values
    if states is None:
        return rd.zeros(shape, config.wide)
    return states[rd.CUBE_POS_Z, rd.CUBE_POS_Y].load((0, rd.CUBE_POS_X * config.values), shape)


@rd.func
def store_state(states: Any, state: Tile[Any]) -> None:
    states[rd.CUBE_POS_Z, rd.CUBE_POS_Y].store((0, rd.CUBE_POS_X * state.shape[1]), state)


@rd.func
def tokens_first(x: Any, layout: Comptime[str]) -> Any:
    return x if layout == "bshd" else x.transpose(0, 2, 1, *range(3, x.ndim))


@rd.func
def checked(q: Any, k: Any, v: Any, g: Any, beta: Any, layout: Comptime[str], scale: Any, cu_seqlens: Any) -> Inputs:
    check_layout(layout)
    for name, x in (("q", q), ("k", k), ("v", v)):
        rd.require(x.ndim == 4, f"'{name}' must have 4 axes, in the order '{layout}', but it has {x.ndim}")
    for name, x in (("g", g), ("beta", beta)):
        rd.require(x.ndim == 3 and x.shape == v.shape[:3], f"'{name}' must have the shape of 'v', less its last axis")
    q, k, v, g, beta = [tokens_first(x, layout) for x in (q, k, v, g, beta)]
    key_size = rd.static(q.shape[3])
    rd.require(0 < key_size <= MAX_KEY_SIZE, f"'q' must have between 1 and {MAX_KEY_SIZE} features")
    rd.require(rd.static(k.shape[3]) == key_size and k.shape == q.shape, "'k' must have the shape of 'q'")
    rd.require(rd.static(v.shape[3]) > 0, "'v' must have at least 1 feature")
    rd.require(v.shape[:2] == q.shape[:2], "'v' must have the batch size and length of 'q'")
    divides = v.shape[2] % max(k.shape[2], 1) == 0 and (k.shape[2] > 0 or v.shape[2] == 0)
    rd.require(divides, "the heads of 'q' and 'k' must divide the heads of 'v'")
    factor = rd.cast(1 / math.sqrt(key_size) if scale is None else scale, wide_type(q.dtype))
    rd.require(rd.isfinite(factor), "'scale' must be finite")
    return Inputs(q, k, v, g, beta, factor, sequences_of(q, cu_seqlens))


@rd.func
def with_feature_gates(inputs: Inputs, beta: Any, gk: Any, gv: Any, layout: Comptime[str]) -> Inputs:
    """Only the recurrence takes a gate for each feature. Each of these that is None changes nothing."""
    q, k, v = inputs.q, inputs.k, inputs.v
    gates: Any = ()
    for name, x, owner in ("beta", beta, v), ("gk", gk, k), ("gv", gv, v):
        if x is not None:
            fits = x.ndim == 4 and tokens_first(x, layout).shape == (*v.shape[:3], owner.shape[3])
            rd.require(fits, f"'{name}' must have the shape of 'v'" + ", but the features of 'k'" * (name == "gk"))
        gates += (None if x is None else tokens_first(x, layout),)
    beta, gk, gv = gates
    return Inputs(q, k, v, inputs.g, inputs.beta if beta is None else beta, inputs.scale, inputs.sequences, gk, gv)
