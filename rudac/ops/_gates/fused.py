"""The gates that flash-linear-attention has inside its kernels. The compiler fuses each, and derives its gradient."""

import rudac.language as rd
from rudac.language import Float, Tensor, f64
from rudac.ops._common.checks import require_same_shape
from rudac.ops._common.numerics import compute_type
from rudac.ops._norm import rms_norm


@rd.program
def log_decay(
    g: Tensor[Float], log_rates: Tensor[Float] | None, bias: Tensor[Float] | None, lower_bound: f64 | None
) -> Tensor[Float]:
    """-rate softplus(g + bias), or else lower_bound sigmoid(rate (g + bias)), in f32 or f64.

    `g` is [batch, token, head], and may have a last axis of channels. There is a rate for each head, which is 1 by
    default, and `bias` has the shape of one token's `g`.
    """
    compute = compute_type(g.dtype)
    x = g.astype(compute)
    if bias is not None:
        rd.require(bias.shape == g.shape[2:], "'bias' must have the shape of one token's 'g'")
        x = x + bias.astype(compute)
    if log_rates is None:
        rates = 1.0
    else:
        rd.require(log_rates.shape == g.shape[2:3], "'log_rates' must have one number for each head")
        rates = rd.exp((log_rates[:, None] if g.ndim == 4 else log_rates).astype(compute))
    if lower_bound is None:
        return -rates * rd.logaddexp(x, 0.0)
    return rd.cast(lower_bound, compute) * rd.sigmoid(rates * x)


@rd.program
def sigmoid_gated_rms_norm(x: Tensor[Float], gate: Tensor[Float], weight: Tensor[Float], eps: f64) -> Tensor[Float]:
    """`gated_rms_norm` with a sigmoid in place of silu, as in Kimi Linear. It rounds once, to the type of `x`."""
    require_same_shape(gate, "gate", x, "x")
    compute = compute_type(x.dtype, gate.dtype, weight.dtype)
    return (rms_norm(x.astype(compute), weight, eps=eps) * rd.sigmoid(gate.astype(compute))).astype(x.dtype)
