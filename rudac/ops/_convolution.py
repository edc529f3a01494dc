"""The causal depthwise convolution that comes before the delta rule.

A state holds the inputs that came before a sequence, so the kernels read it as the tokens at negative positions.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile
from rudac.ops._rows import require_like, silu_and_slope, times_sigmoid, widest
from rudac.ops._sequences import Sequence, Sequences, checking_offsets, sequences_of

F = TypeVar("F", bound=rd.Float)

MAX_TAPS = 64


@dataclass(frozen=True)
class Config:
    """A cube takes a block of `tokens` by `channels`."""

    taps: int
    tokens: int
    channels: int
    silu: bool
    wide: Any


@rd.struct
class Filter:
    """The arguments. `x` is [batch, token, channel], and `state` is [sequence, token, channel]."""

    x: Tensor[Any]
    weight: Tensor[Any]
    bias: Tensor[Any] | None
    state: Tensor[Any] | None
    sequences: Sequences
    config: Comptime[Config]

    def load(self, x: Any, start: int, count: Comptime[int]) -> Tile[Any]:
        """This cube's channels of some tokens."""
        channels = self.config.channels
        return x.load((start, rd.CUBE_POS_X * channels), (count, channels)).astype(self.config.wide)

    def store(self, x: Any, start: int, block: Tile[Any]) -> None:
        x.store((start, rd.CUBE_POS_X * self.config.channels), block)

    def tap(self, tap: int) -> Tile[Any]:
        return self.load(self.weight.T, tap, 1)

    def inputs(self, sequence: Sequence, start: int, count: Comptime[int], state: Any) -> Tile[Any]:
        block = self.load(sequence.rows(self.x), start, count)
        return block if state is None else block + self.load(state[sequence.number], state.shape[1] + start, count)

    def taps(self) -> Any:
        """Unrolled, a few taps are one pass over a block. Many would take long to compile."""
        return rd.unroll(self.config.taps) if self.config.taps <= 8 else range(self.config.taps)

    def window(self, tap: int, sequence: Sequence, start: int, count: Comptime[int], state: Any) -> Tile[Any]:
        """What a tap reads for some tokens."""
        return self.inputs(sequence, start + tap - (self.config.taps - 1), count, state)

    def convolve(self, sequence: Sequence, start: int, count: Comptime[int], state: Any) -> Tile[Any]:
        total: Any = rd.zeros((count, self.config.channels), self.config.wide)
        if self.bias is not None:
            total += self.load(self.bias[None], 0, 1)
        for tap in self.taps():
            total += self.window(tap, sequence, start, count, state) * self.tap(tap)
        return total

    def grid(self, count: int) -> tuple[int, int]:
        return rd.cdiv(self.x.shape[2], self.config.channels), count


@rd.func
def convolve_block(conv: Filter, out: Any, sequence: Sequence, start: int, state: Any) -> None:
    total = conv.convolve(sequence, start, conv.config.tokens, state)
    conv.store(sequence.rows(out), start, times_sigmoid(total, total) if conv.config.silu else total)


@rd.launch(flush_denormals=True)
def convolve(conv: Filter, out: Mut[Tensor[Any]]) -> None:
    sequence, start = conv.sequences.locate(rd.CUBE_POS_Y, conv.config.tokens)
    if conv.state is not None and start < conv.config.taps - 1:
        convolve_block(conv, out, sequence, start, conv.state)
    else:
        convolve_block(conv, out, sequence, start, None)


@rd.launch
def keep_last(conv: Filter, final: Mut[Tensor[Any]], length: Comptime[int], in_place: Comptime[bool]) -> None:
    """Fill `final` with each sequence's last inputs. With `in_place`, it holds the earlier ones."""
    sequence = conv.sequences.find(rd.CUBE_POS_Y)
    start = len(sequence.rows(conv.x)) - length
    conv.store(final[sequence.number], 0, conv.inputs(sequence, start, length, final if in_place else conv.state))


@rd.func
def convolve_block_back(
    conv: Filter, grad: Any, grad_state: Any, sequence: Sequence, start: int, count: Comptime[int], state: Any
) -> tuple[Any, Any]:
    """The gradient of some inputs, and that of the same tokens' sums before the activation."""
    taps, grads = conv.config.taps, sequence.rows(grad)
    # An input reaches its own token and the next few.
    reach = count + taps - 1
    d_sums = conv.load(grads, start, reach)
    if conv.config.silu:
        tokens = start + rd.arange(reach)[:, None]
        slopes = silu_and_slope(conv.convolve(sequence, start, reach, state))[1]
        d_sums = rd.where((tokens >= 0) & (tokens < len(grads)), d_sums * slopes, 0.0)
    dx = sum([d_sums[taps - 1 - tap : reach - tap] * conv.tap(tap) for tap in rd.unroll(taps)])
    if grad_state is not None:
        dx += conv.load(grad_state[sequence.number], start - len(grads) + taps - 1, count)
    return dx, d_sums[:count]


@rd.func
def write_block_back(
    conv: Filter, grad: Any, grad_state: Any, dx: Any, shares: Any, sequence: Sequence, start: int, state: Any
) -> None:
    count = conv.config.tokens
    d_inputs, d_sums = convolve_block_back(conv, grad, grad_state, sequence, start, count, state)
    conv.store(sequence.rows(dx), start, d_inputs)
    for tap in conv.taps():
        window = conv.window(tap, sequence, start, count, state)
        conv.store(shares[rd.CUBE_POS_Y], tap, (d_sums * window).sum(axis=0, keepdims=True))
    conv.store(shares[rd.CUBE_POS_Y], conv.config.taps, d_sums.sum(axis=0, keepdims=True))


@rd.launch(flush_denormals=True)
def convolve_back(
    conv: Filter, grad: Tensor[Any], grad_state: Tensor[Any] | None, dx: Mut[Tensor[Any]], shares: Mut[Tensor[Any]]
) -> None:
    """`shares[slot]` gets that block's share of each tap's gradient, and then of the bias's."""
    sequence, start = conv.sequences.locate(rd.CUBE_POS_Y, conv.config.tokens)
    if conv.state is not None and start < conv.config.taps - 1:
        write_block_back(conv, grad, grad_state, dx, shares, sequence, start, conv.state)
    else:
        write_block_back(conv, grad, grad_state, dx, shares, sequence, start, None)


@rd.launch(flush_denormals=True)
def state_back(conv: Filter, grad: Tensor[Any], grad_state: Tensor[Any] | None, dstate: Mut[Tensor[Any]]) -> None:
    sequence, length = conv.sequences.find(rd.CUBE_POS_Y), conv.config.taps - 1
    d_inputs, _ = convolve_block_back(conv, grad, grad_state, sequence, -length, length, conv.state)
    conv.store(dstate[sequence.number], 0, d_inputs)


@rd.func
def checked(x: Any, weight: Any, bias: Any, activation: Any, state: Any, cu_seqlens: Any) -> Filter:
    rd.require(activation in (None, "silu"), f"'activation' must be 'silu' or None, not {activation!r}")
    rd.require(x.ndim == 3, f"'x' must have 3 axes, batch, token and channel, but it has {x.ndim}")
    rd.require(
        weight.ndim == 2 and len(weight) == x.shape[2], "'weight' must be [channel, tap], for the channels of 'x'"
    )
    taps = rd.static(weight.shape[1])
    rd.require(0 < taps <= MAX_TAPS, f"'weight' must have between 1 and {MAX_TAPS} taps")
    if bias is not None:
        rd.require(bias.ndim == 1 and len(bias) == x.shape[2], "'bias' must have 1 axis, as long as the last of 'x'")
    # A CPU skips the rows past the end of a batch, but not those past the end of a packed sequence.
    tokens, channels = 16 if rd.ON_GPU else 128 if cu_seqlens is None else 32, 128 if taps <= 4 else 32
    config = Config(taps, tokens, channels, activation == "silu", widest(x, weight))
    return Filter(x, weight, bias, state, sequences_of(x, cu_seqlens), config)


@rd.func
def state_shape(conv: Filter) -> tuple[int, int, int]:
    return conv.sequences.count, conv.config.taps - 1, conv.x.shape[2]


@rd.func
def check_state(conv: Filter, state: Any, name: Comptime[str]) -> None:
    if state is not None:
        fits = state.ndim == 3 and state.shape == state_shape(conv)
        rd.require(fits, f"'{name}' must have the shape [sequences, taps - 1, channels]")


@rd.func
def outputs(conv: Filter) -> Any:
    out = rd.empty(conv.x.shape, conv.x.dtype, clear=False)
    convolve(conv, out, cubes=conv.grid(conv.sequences.slots(conv.config.tokens)))
    conv.sequences.clear_gaps(out)
    return out


@rd.program(wrapper=checking_offsets("x", 0))
def causal_conv1d(
    x: Tensor[F],
    weight: Tensor[rd.Float],
    bias: Tensor[rd.Float] | None = None,
    *,
    activation: Comptime[str | None] = None,
    initial_state: Tensor[F] | None = None,
    cu_seqlens: Tensor[rd.Integer] | None = None,
) -> Any:
    """`(out, final_state)` of a convolution along the tokens, with a filter for each channel.

    `x` is [batch, token, channel], and `weight` is [channel, tap], with the last tap on the current token. `activation`
    is "silu" or None. A state is [sequence, taps - 1, channel], and holds the latest inputs, oldest first. `cu_seqlens`
    cuts a batch of one row into sequences: it holds each one's start, and then the end.
    """
    conv = checked(x, weight, bias, activation, initial_state, cu_seqlens)
    check_state(conv, initial_state, "initial_state")
    out, final = outputs(conv), rd.empty(state_shape(conv), x.dtype, clear=False)
    if conv.config.taps > 1:
        keep_last(conv, final, conv.config.taps - 1, False, cubes=conv.grid(len(final)))
    return out, final


@rd.program(wrapper=checking_offsets("x", 0))
def causal_conv1d_update(
    x: Tensor[F],
    state: Mut[Tensor[F]],
    weight: Tensor[rd.Float],
    bias: Tensor[rd.Float] | None = None,
    *,
    activation: Comptime[str | None] = None,
    cu_seqlens: Tensor[rd.Integer] | None = None,
) -> Any:
    """`causal_conv1d` for decoding: it advances `state` in place, and returns only `out`.

    The state may hold more than the taps - 1 latest inputs.
    """
    conv = checked(x, weight, bias, activation, state, cu_seqlens)
    fits = state.ndim == 3 and state.shape[0] == conv.sequences.count and state.shape[2] == x.shape[2]
    rd.require(fits, "'state' must have the shape [sequences, tokens, channels]")
    length = rd.static(state.shape[1])
    rd.require(conv.config.taps - 1 <= length <= MAX_TAPS, f"'state' must hold between taps - 1 and {MAX_TAPS} tokens")
    out = outputs(conv)
    if length > 0:
        keep_last(
            Filter(x, weight, bias, None, conv.sequences, conv.config), state, length, True, cubes=conv.grid(len(state))
        )
    return out


@rd.program(wrapper=checking_offsets("x", 1))
def causal_conv1d_backward(
    grad: Tensor[rd.Float],
    x: Tensor[F],
    weight: Tensor[rd.Float],
    bias: Tensor[rd.Float] | None = None,
    *,
    grad_state: Tensor[rd.Float] | None = None,
    activation: Comptime[str | None] = None,
    initial_state: Tensor[F] | None = None,
    cu_seqlens: Tensor[rd.Integer] | None = None,
) -> Any:
    """`(dx, dweight, dbias, dstate)`, from the gradients of `out` and of the final state.

    The other arguments are those of the forward call. A bias or a state that was left out counts as zeros.
    """
    conv = checked(x, weight, bias, activation, initial_state, cu_seqlens)
    require_like(grad, "grad", x, "x")
    check_state(conv, initial_state, "initial_state")
    check_state(conv, grad_state, "grad_state")
    taps, slots = conv.config.taps, conv.sequences.slots(conv.config.tokens)
    dx, dstate = rd.empty(x.shape, x.dtype, clear=False), rd.empty(state_shape(conv), x.dtype, clear=False)
    shares = rd.empty((slots, taps + 1, x.shape[2]), conv.config.wide, clear=False)
    convolve_back(conv, grad, grad_state, dx, shares, cubes=conv.grid(slots))
    conv.sequences.clear_gaps(dx)
    if taps > 1:
        state_back(conv, grad, grad_state, dstate, cubes=conv.grid(len(dstate)))
    totals = shares.sum(axis=0)
    return (
        dx,
        totals[:taps].T.astype(weight.dtype),
        totals[taps].astype((weight if bias is None else bias).dtype),
        dstate,
    )
