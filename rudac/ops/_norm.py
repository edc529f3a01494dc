"""The gated RMS norm that follows the delta rule."""

from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, Tile, f64
from rudac.ops._rows import as_rows, require_like, silu_and_slope, times_sigmoid, widest

MAX_FEATURES = 1 << 16

#: A cube of the backward pass takes so many blocks, which keeps its share of the weight's gradient small beside them.
BLOCKS = 16


@rd.func
def inverse_rms(x: Tile[Any], eps: Any) -> Tile[Any]:
    return rd.rsqrt((x * x).sum(axis=1) / x.shape[1] + eps)[:, None]


@rd.launch(flush_denormals=True)
def normalise(
    x: Tensor[Any],
    gate: Tensor[Any],
    weight: Tensor[Any],
    out: Mut[Tensor[Any]],
    eps: rd.Float,
    shape: Comptime[Any],
) -> None:
    place, wide = (rd.CUBE_POS * shape[0], 0), widest(x, gate, weight)
    rows, z = x.load(place, shape).astype(wide), gate.load(place, shape).astype(wide)
    out.store(place, rows * inverse_rms(rows, eps) * weight.load(0, shape[1]).astype(wide) * times_sigmoid(z, z))


@rd.launch(flush_denormals=True)
def normalise_back(
    grad: Tensor[Any],
    x: Tensor[Any],
    gate: Tensor[Any],
    weight: Tensor[Any],
    dx: Mut[Tensor[Any]],
    dgate: Mut[Tensor[Any]],
    shares: Mut[Tensor[Any]],
    eps: rd.Float,
    shape: Comptime[Any],
) -> None:
    first, wide = rd.CUBE_POS * BLOCKS * shape[0], shares.dtype
    gain, dweight = weight.load(0, shape[1]).astype(wide), rd.zeros(shape[1], wide)
    for top in range(first, min(first + BLOCKS * shape[0], len(x)), shape[0]):
        d_out, rows, z = [tensor.load((top, 0), shape).astype(wide) for tensor in (grad, x, gate)]
        # With an eps of 0, the rows past the end would bring NaN into the weight's gradient.
        inverse = rd.where(rd.arange(shape[0])[:, None] < len(x) - top, inverse_rms(rows, eps), 0.0)
        normal, (silu, slope) = rows * inverse, silu_and_slope(z)
        dgate.store((top, 0), d_out * normal * gain * slope)
        d_scaled = d_out * silu
        along = (d_scaled * gain * normal).sum(axis=1, keepdims=True) / shape[1]
        dx.store((top, 0), inverse * (d_scaled * gain - normal * along))
        dweight += (d_scaled * normal).sum(axis=0)
    shares[rd.CUBE_POS].store(0, dweight)


@rd.func
def configure(x: Any, gate: Any, weight: Any, eps: f64) -> Any:
    """Check the arguments, and choose the shape of a block."""
    rd.require(x.ndim > 0, "'x' must have at least 1 axis")
    features = rd.static(x.shape[-1])
    rd.require(0 < features <= MAX_FEATURES, f"'x' must have between 1 and {MAX_FEATURES} features")
    require_like(gate, "gate", x, "x")
    rd.require(weight.ndim == 1 and len(weight) == features, "'weight' must have 1 axis, as long as the last of 'x'")
    rd.require(eps >= 0 and rd.isfinite(eps), "'eps' must be finite, and not negative")
    return min(max(2048 // features, 1), 64), features


@rd.program
def gated_rms_norm(x: Tensor[rd.Float], gate: Tensor[rd.Float], weight: Tensor[rd.Float], *, eps: f64 = 1e-6) -> Any:
    """x / sqrt(mean(x * x) + eps) * weight * silu(gate), with the mean along the last axis."""
    shape, out, rows = configure(x, gate, weight, eps), rd.empty(x.shape, x.dtype, clear=False), as_rows(x)
    epsilon = rd.cast(eps, widest(x, gate, weight))
    normalise(rows, as_rows(gate), weight, as_rows(out), epsilon, shape, cubes=rd.cdiv(len(rows), shape[0]))
    return out


@rd.program
def gated_rms_norm_backward(
    grad: Tensor[rd.Float], x: Tensor[rd.Float], gate: Tensor[rd.Float], weight: Tensor[rd.Float], *, eps: f64 = 1e-6
) -> Any:
    """`(dx, dgate, dweight)` of `gated_rms_norm`."""
    shape, wide = configure(x, gate, weight, eps), widest(x, gate, weight)
    require_like(grad, "grad", x, "x")
    dx, dgate = rd.empty(x.shape, x.dtype, clear=False), rd.empty(x.shape, gate.dtype, clear=False)
    grads, rows, gates, dx_rows, dgate_rows = [as_rows(tensor) for tensor in (grad, x, gate, dx, dgate)]
    shares = rd.empty((rd.cdiv(len(rows), BLOCKS * shape[0]), shape[1]), wide, clear=False)
    normalise_back(
        grads, rows, gates, weight, dx_rows, dgate_rows, shares, rd.cast(eps, wide), shape, cubes=len(shares)
    )
    return dx, dgate, shares.sum(axis=0).astype(weight.dtype)
