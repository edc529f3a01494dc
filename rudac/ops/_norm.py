"""The RMS norm, and the gated one that follows the delta rule.

For each row, with dX for the gradient of X, and with no silu(gate) in the plain norm:

    r       = 1 / sqrt(mean(x x) + eps)
    n       = r x
    out     = n weight silu(gate)

    dn      = dOut weight silu(gate)
    dx      = r (dn - n mean(dn n))
    dgate   = dOut n weight silu'(gate)
    dweight = the sum over rows of dOut n silu(gate)
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, Tile, f64
from rudac.ops._common.checks import require_same_shape
from rudac.ops._common.numerics import compute_type, silu_and_derivative, times_sigmoid
from rudac.ops._common.shapes import as_rows

MAX_FEATURES = 1 << 16

#: A cube of the backward pass takes so many blocks of rows, which keeps its partial sum of dweight small beside them.
BLOCKS_PER_CUBE = 16


@rd.func
def inverse_rms(x: Tile[Float], eps: Float) -> Tile[Float]:
    return rd.rsqrt((x * x).sum(axis=1) / x.shape[1] + eps)[:, None]


@rd.launch(flush_denormals=True)
def normalise(
    x: Tensor[Float],
    gate: Tensor[Float],
    weight: Tensor[Float],
    out: Mut[Tensor[Float]],
    eps: Float,
    block: Comptime[tuple[int, int]],
) -> None:
    height, features = block
    compute = compute_type(x.dtype, gate.dtype, weight.dtype)
    corner = rd.CUBE_POS * height, 0
    rows, z = x.load(corner, block).astype(compute), gate.load(corner, block).astype(compute)
    out.store(corner, rows * inverse_rms(rows, eps) * weight.load(0, features).astype(compute) * times_sigmoid(z, z))


@rd.launch(flush_denormals=True)
def normalise_back(
    grad: Tensor[Float],
    x: Tensor[Float],
    gate: Tensor[Float],
    weight: Tensor[Float],
    dx: Mut[Tensor[Float]],
    dgate: Mut[Tensor[Float]],
    dweight_partials: Mut[Tensor[Float]],
    eps: Float,
    block: Comptime[tuple[int, int]],
) -> None:
    height, features = block
    compute = dweight_partials.dtype
    first = rd.CUBE_POS * BLOCKS_PER_CUBE * height
    weights = weight.load(0, features).astype(compute)
    dweight = rd.zeros(features, compute)
    for top in range(first, min(first + BLOCKS_PER_CUBE * height, len(x)), height):
        d_out, rows, z = [tensor.load((top, 0), block).astype(compute) for tensor in (grad, x, gate)]
        # With an eps of 0, the rows past the end would bring NaN into dweight.
        r = rd.where(rd.arange(height)[:, None] < len(x) - top, inverse_rms(rows, eps), 0.0)
        normed = rows * r
        silu, silu_derivative = silu_and_derivative(z)
        dgate.store((top, 0), d_out * normed * weights * silu_derivative)
        d_weighted = d_out * silu
        mean = (d_weighted * weights * normed).sum(axis=1, keepdims=True) / features
        dx.store((top, 0), r * (d_weighted * weights - normed * mean))
        dweight += (d_weighted * normed).sum(axis=0)
    dweight_partials[rd.CUBE_POS].store(0, dweight)


@rd.func
def block_height(features: Comptime[int]) -> int:
    """A block is whole rows, of about 2,048 elements together."""
    return min(max(2048 // features, 1), 64)


@rd.func
def checked_features(x: Tensor[Float], gate: Tensor[Float], weight: Tensor[Float], eps: f64) -> int:
    """Check the arguments, and return the length of a row."""
    rd.require(x.ndim > 0, "'x' must have at least 1 axis")
    features = rd.static(x.shape[-1])
    rd.require(0 < features <= MAX_FEATURES, f"'x' must have between 1 and {MAX_FEATURES} features")
    require_same_shape(gate, "gate", x, "x")
    rd.require(weight.ndim == 1 and len(weight) == features, "'weight' must have 1 axis, as long as the last of 'x'")
    rd.require(eps >= 0 and rd.isfinite(eps), "'eps' must be finite, and not negative")
    return features


@rd.program
def rms_norm(x: Tensor[Float], weight: Tensor[Float] | None = None, *, eps: f64 = 1e-6) -> Tensor[Float]:
    """x / sqrt(mean(x * x) + eps) * weight, with the mean along the last axis. The compiler fuses it into a launch."""
    rd.require(x.ndim > 0, "'x' must have at least 1 axis")
    rd.require(eps >= 0 and rd.isfinite(eps), "'eps' must be finite, and not negative")
    compute = compute_type(x.dtype, x.dtype if weight is None else weight.dtype)
    rows = x.astype(compute)
    normed = rows * rd.rsqrt((rows * rows).mean(axis=-1, keepdims=True) + rd.cast(eps, compute))
    if weight is not None:
        problem = "'weight' must have 1 axis, as long as the last of 'x'"
        rd.require(weight.ndim == 1 and len(weight) == x.shape[-1], problem)
        normed = normed * rd.broadcast_to(weight, x.shape).astype(compute)
    return normed.astype(x.dtype)


@rd.func
def rms_norm_backward(
    grad: Tensor[Float], x: Tensor[Float], weight: Tensor[Float] | None, *, eps: f64
) -> tuple[Tensor[Float], Tensor[Float] | None]:
    """`(dx, dweight)` of `rms_norm`."""
    compute = compute_type(x.dtype, x.dtype if weight is None else weight.dtype)
    rows = x.astype(compute)
    r = rd.rsqrt((rows * rows).mean(axis=-1, keepdims=True) + rd.cast(eps, compute))
    normed, dn = rows * r, grad.astype(compute)
    if weight is not None:
        dn = dn * rd.broadcast_to(weight, x.shape).astype(compute)
    dx = r * (dn - normed * (dn * normed).mean(axis=-1, keepdims=True))
    if weight is None:
        return dx, None
    return dx, (grad.astype(compute) * x.astype(compute) * r).sum(axis=tuple(rd.unroll(x.ndim - 1)))


@rd.program
def gated_rms_norm(x: Tensor[Float], gate: Tensor[Float], weight: Tensor[Float], *, eps: f64 = 1e-6) -> Tensor[Float]:
    """x / sqrt(mean(x * x) + eps) * weight * silu(gate), with the mean along the last axis."""
    features = checked_features(x, gate, weight, eps)
    height = block_height(features)
    out = rd.empty(x.shape, x.dtype, clear=False)
    rows = as_rows(x)
    eps = rd.cast(eps, compute_type(x.dtype, gate.dtype, weight.dtype))
    normalise(rows, as_rows(gate), weight, as_rows(out), eps, (height, features), cubes=rd.cdiv(len(rows), height))
    return out


@rd.program
def gated_rms_norm_backward(
    grad: Tensor[Float], x: Tensor[Float], gate: Tensor[Float], weight: Tensor[Float], *, eps: f64 = 1e-6
) -> tuple[Tensor[Float], Tensor[Float], Tensor[Float]]:
    """`(dx, dgate, dweight)` of `gated_rms_norm`."""
    features = checked_features(x, gate, weight, eps)
    require_same_shape(grad, "grad", x, "x")
    height, compute = block_height(features), compute_type(x.dtype, gate.dtype, weight.dtype)
    dx, dgate = rd.empty(x.shape, x.dtype, clear=False), rd.empty(x.shape, gate.dtype, clear=False)
    grads, rows, gates, dx_rows, dgate_rows = [as_rows(tensor) for tensor in (grad, x, gate, dx, dgate)]
    cubes = rd.cdiv(len(rows), BLOCKS_PER_CUBE * height)
    partials = rd.empty((cubes, features), compute, clear=False)
    eps = rd.cast(eps, compute)
    normalise_back(grads, rows, gates, weight, dx_rows, dgate_rows, partials, eps, (height, features), cubes=cubes)
    return dx, dgate, partials.sum(axis=0).astype(weight.dtype)
