"""Linear layers, the RMS norm and rotary embeddings."""

from collections.abc import Sequence

import rudac.language as rd
from rudac.language import Comptime, Float, Integer, Tensor
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.shapes import as_rows
from rudac.ops._linear import Quantized, dequantize, linear
from rudac.ops._norm import rms_norm, rms_norm_backward
from rudac.ops._rope import rope, rotated


@rd.func
def _linear_backward(
    grad: Tensor[Float],
    x: Tensor[Float],
    w: Tensor[Float] | Quantized,
    bias: Tensor[Float] | None,
    *,
    needed: Comptime[tuple[str, ...]],
) -> tuple[Tensor[Float] | None, ...]:
    """Quantised weights have no gradient, but one passes through them."""
    dx = dw = dbias = None
    compute = compute_type(x.dtype, x.dtype if isinstance(w, Quantized) else w.dtype)
    # A product reads an operand in its own type, and sums in the wider of the two.
    rows = grad if grad.dtype == compute else grad.astype(compute)
    if "x" in needed:
        dx = rows @ (dequantize(w) if isinstance(w, Quantized) else w)
    if "w" in needed and not isinstance(w, Quantized):
        dw = as_rows(rows).T @ as_rows(x)
    if "bias" in needed:
        dbias = as_rows(rows).sum(axis=0)
    return dx, dw, dbias


@rd.func
def _rope_backward(
    grad: Tensor[Float],
    x: Tensor[Float],
    positions: Tensor[Integer] | None,
    *,
    start: int,
    base: Comptime[float],
    rotary_dim: Comptime[int | None],
    frequencies: Comptime[Sequence[float] | None],
    interleaved: Comptime[bool],
    layout: Comptime[str],
) -> Tensor[Float]:
    """A rotation's transpose is its inverse."""
    return rotated(grad, positions, start, base, rotary_dim, frequencies, interleaved, layout, is_inverse=True)


rms_norm.defvjp(rms_norm_backward)
linear.defvjp(_linear_backward)
rope.defvjp(_rope_backward)
