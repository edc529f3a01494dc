"""Rotary position embeddings (Su et al., 2021). Pair i of a head's features turns by an angle for each position p:

    angle = p frequency[i]          frequency[i] = base ** (-2 i / rotary_dim)
    a'    = a cos(angle) - b sin(angle)
    b'    = b cos(angle) + a sin(angle)

In f32, that angle would be off by a hundredth at position 100,000. So it is counted in 64-bit fixed point, in which a
whole turn is 2**64 and wraps round exactly. That needs no f64, which some GPUs lack.
"""

import math
from collections.abc import Sequence

import numpy as np

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Mut, Tensor, i64
from rudac.ops._common.checks import check_layout
from rudac.ops._common.numerics import compute_type

_WHOLE_TURN = 2**64


def _fixed_point(angle: float) -> int:
    """The angle as a signed 64-bit fraction of a turn."""
    fraction = round(math.remainder(angle / math.tau, 1) * _WHOLE_TURN)
    return (fraction + _WHOLE_TURN // 2) % _WHOLE_TURN - _WHOLE_TURN // 2


def _steps(frequencies: Sequence[float], is_inverse: bool) -> tuple[int, ...]:
    sign = -1 if is_inverse else 1
    return tuple(_fixed_point(sign * float(frequency)) for frequency in frequencies)


def _geometric(base: float, pairs: int) -> tuple[float, ...]:
    return tuple(base ** (-pair / pairs) for pair in range(pairs))


def _are_finite(frequencies: Sequence[float]) -> bool:
    return all(math.isfinite(frequency) for frequency in frequencies)


@rd.func
def turn_pair(
    source: Tensor[Float],
    target: Mut[Tensor[Float]],
    pair: int,
    pairs: int,
    cos: Float,
    sin: Float,
    interleaved: Comptime[bool],
) -> None:
    """In each head of one token's source[head, feature]."""
    compute = compute_type(source.dtype)
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pairs + pair)
    for head in range(len(source)):
        a, b = rd.cast(source[head, first], compute), rd.cast(source[head, second], compute)
        target[head, first] = a * cos - b * sin
        target[head, second] = b * cos + a * sin


@rd.func
def copy_unturned(source: Tensor[Float], target: Mut[Tensor[Float]], pairs: int) -> None:
    """The units of a cube share the features after the pairs."""
    for head in range(len(source)):
        for feature in range(2 * pairs + rd.UNIT_POS, source.shape[1], rd.CUBE_DIM):
            target[head, feature] = source[head, feature]


@rd.launch
def rotate(
    x: Tensor[Float],
    out: Mut[Tensor[Float]],
    positions: Tensor[Integer] | None,
    start: int,
    steps: Tensor[i64],
    interleaved: Comptime[bool],
) -> None:
    """A cube takes one token, and a unit takes one pair of each of its heads."""
    token, batch = rd.CUBE_POS_X, rd.CUBE_POS_Y
    source, target = x[batch, token], out[batch, token]
    compute, pairs = compute_type(x.dtype), len(steps)
    position = start + (token if positions is None else i64(positions[batch, token]))
    for pair in range(rd.UNIT_POS, pairs, rd.CUBE_DIM):
        angle = rd.cast(position * steps[pair], compute) * (math.tau / _WHOLE_TURN)
        turn_pair(source, target, pair, pairs, rd.cos(angle), rd.sin(angle), interleaved)
    copy_unturned(source, target, pairs)


@rd.func
def rotated(
    x: Tensor[Float],
    positions: Tensor[Integer] | None,
    start: int,
    base: Comptime[float],
    rotary_dim: Comptime[int | None],
    frequencies: Comptime[Sequence[float] | None],
    interleaved: Comptime[bool],
    layout: Comptime[str],
    is_inverse: Comptime[bool],
) -> Tensor[Float]:
    check_layout(layout)
    rd.require(x.ndim == 4, "'x' must have 4 axes")
    if frequencies is None:
        count = rd.static(x.shape[3]) if rotary_dim is None else rotary_dim
        rd.require(count > 0 and count % 2 == 0, "the number of features to rotate must be positive and even")
        rd.require(0 < base < math.inf, "'base' must be positive and finite")
        rd.require(count <= x.shape[3], "'rotary_dim' must be at most the number of features")
        frequencies = _geometric(base, count // 2)
    else:
        rd.require(len(frequencies) > 0 and _are_finite(frequencies), "'frequencies' must be some finite numbers")
        rd.require(rotary_dim in (None, 2 * len(frequencies)), "'rotary_dim' must be twice the number of 'frequencies'")
        rd.require(2 * len(frequencies) <= x.shape[3], "'x' must have two features for each of 'frequencies'")
    out = rd.empty(x.shape, x.dtype, clear=False)
    source, target = (x, out) if layout == "bshd" else (x.swapaxes(1, 2), out.swapaxes(1, 2))
    batch, tokens = source.shape[:2]
    if positions is not None:
        problem = "'positions' must be [tokens], [1, tokens] or [batch, tokens]"
        rd.require(positions.ndim in (1, 2) and positions.shape[-1] == tokens, problem)
        rd.require(positions.ndim == 1 or len(positions) in (1, batch), problem)
        positions = rd.broadcast_to(positions, (batch, tokens))
    table = np.array(_steps(frequencies, is_inverse), np.int64)
    rotate(source, target, positions, start, table, interleaved, cubes=(tokens, batch), units=rd.PLANE_DIM)
    return out


@rd.program
def rope(
    x: Tensor[Float],
    positions: Tensor[Integer] | None = None,
    *,
    start: int = 0,
    base: Comptime[float] = 10000.0,
    rotary_dim: Comptime[int | None] = None,
    frequencies: Comptime[Sequence[float] | None] = None,
    interleaved: Comptime[bool] = False,
    layout: Comptime[str] = "bshd",
) -> Tensor[Float]:
    """Rotate each token's features by its position, which is `start` plus its index or its entry in `positions`."""
    return rotated(x, positions, start, base, rotary_dim, frequencies, interleaved, layout, is_inverse=False)
