"""The convolution's arguments, and the parts of them that a cube reads.

The kernels have a cube for each block of channels (X), and each block of tokens or each sequence (Y).
"""

from collections.abc import Iterable

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile
from rudac.ops._common.sequences import Sequence, Sequences
from rudac.ops._convolution.config import MAX_UNROLLED_TAPS, Config


@rd.struct
class Inputs:
    """The checked arguments of a call. `x` is [batch, token, channel], and `state` is [sequence, token, channel]."""

    x: Tensor[Float]
    weight: Tensor[Float]
    bias: Tensor[Float] | None
    state: Tensor[Float] | None
    sequences: Sequences
    config: Comptime[Config]

    def load(self, rows: Tensor[Float], start: int, count: Comptime[int]) -> Tile[Float]:
        """This cube's channels of `count` rows."""
        channels = self.config.channels
        return rows.load((start, rd.CUBE_POS_X * channels), (count, channels)).astype(self.config.compute)

    def store(self, rows: Mut[Tensor[Float]], start: int, block: Tile[Float]) -> None:
        rows.store((start, rd.CUBE_POS_X * self.config.channels), block)

    def load_x(self, sequence: Sequence, start: int, count: Comptime[int], state: Tensor[Float] | None) -> Tile[Float]:
        """Some tokens of a sequence. Those at negative positions come from the end of `state`, or are zeros."""
        block = self.load(sequence.rows(self.x), start, count)
        return block if state is None else block + self.load(state[sequence.index], state.shape[1] + start, count)

    def window(
        self, tap: int, sequence: Sequence, start: int, count: Comptime[int], state: Tensor[Float] | None
    ) -> Tile[Float]:
        """The inputs that a tap multiplies, for the outputs from `start` on."""
        return self.load_x(sequence, start + tap - (self.config.taps - 1), count, state)

    def tap_weights(self, tap: int) -> Tile[Float]:
        return self.load(self.weight.T, tap, 1)

    def taps(self) -> Iterable[int]:
        return rd.unroll(self.config.taps) if self.config.taps <= MAX_UNROLLED_TAPS else range(self.config.taps)

    def slots(self) -> int:
        return self.sequences.slots(self.config.tokens)

    def grid(self, rows: int) -> tuple[int, int]:
        return rd.cdiv(self.x.shape[2], self.config.channels), rows

    def state_shape(self) -> tuple[int, int, int]:
        return self.sequences.count, self.config.taps - 1, self.x.shape[2]
