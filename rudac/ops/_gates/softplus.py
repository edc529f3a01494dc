"""The softplus gate, which scales each row of x by a gate of its own.

With softplus(z) = log(1 + exp(z)), and dX for the gradient of X:

    out   = x softplus(gate)
    dx    = dOut softplus(gate)
    dgate = (dOut . x) sigmoid(gate)
"""

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._common.checks import require_same_shape
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.shapes import as_rows

#: Above this, softplus is taken to be the identity.
SOFTPLUS_LIMIT = 20.0

#: How many rows a cube takes.
BLOCK_ROWS = 32


@rd.launch(flush_denormals=True)
def softplus_rows(
    x: Tensor[Float],
    gate: Tensor[Float],
    grad: Tensor[Float] | None,
    out: Mut[Tensor[Float]],
    dgate: Mut[Tensor[Float]] | None,
    columns: Comptime[int],
) -> None:
    """Both passes. With `grad` it is the backward one, which scales `grad` in place of `x`, so that `out` is dx."""
    compute, shape = compute_type(x.dtype, gate.dtype), (BLOCK_ROWS, columns)
    top = rd.CUBE_POS * BLOCK_ROWS
    z = gate.load(top, BLOCK_ROWS).astype(compute)
    grad_dot_x = rd.zeros(BLOCK_ROWS, compute)
    softplus = rd.where(z > SOFTPLUS_LIMIT, z, rd.log1p(rd.exp(rd.minimum(z, SOFTPLUS_LIMIT))))
    for left in range(0, x.shape[1], columns):
        block = (x if grad is None else grad).load((top, left), shape).astype(compute)
        out.store((top, left), block * softplus[:, None])
        if dgate is not None:
            grad_dot_x += (block * x.load((top, left), shape).astype(compute)).sum(axis=1)
    if dgate is not None:
        dgate.store(top, grad_dot_x * rd.where(z > SOFTPLUS_LIMIT, 1.0, rd.sigmoid(z)))


@rd.func
def check_and_launch(
    x: Tensor[Float],
    gate: Tensor[Float],
    out: Mut[Tensor[Float]],
    grad: Tensor[Float] | None = None,
    dgate: Mut[Tensor[Float]] | None = None,
) -> None:
    fits = gate.ndim == x.ndim - 1 and gate.shape == x.shape[:-1]
    rd.require(fits, "'gate' must have the shape of 'x', less its last axis")
    columns = min(max(rd.static(x.shape[-1]), 1), 128 if rd.ON_GPU else 512)
    if grad is not None and dgate is not None:
        grad, dgate = as_rows(grad), dgate.reshape(gate.size)
    cubes = rd.cdiv(gate.size, BLOCK_ROWS)
    softplus_rows(as_rows(x), gate.reshape(gate.size), grad, as_rows(out), dgate, columns, cubes=cubes)


@rd.program
def softplus_gate(x: Tensor[Float], gate: Tensor[Float]) -> Tensor[Float]:
    """x * softplus(gate), with one gate for each head: `x` is [..., head, feature] and `gate` is [..., head]."""
    out = rd.empty(x.shape, x.dtype, clear=False)
    check_and_launch(x, gate, out)
    return out


@rd.program
def softplus_gate_backward(
    grad: Tensor[Float], x: Tensor[Float], gate: Tensor[Float]
) -> tuple[Tensor[Float], Tensor[Float]]:
    """`(dx, dgate)` of `softplus_gate`."""
    require_same_shape(grad, "grad", x, "x")
    dx, dgate = rd.empty(x.shape, x.dtype, clear=False), rd.empty(gate.shape, gate.dtype, clear=False)
    check_and_launch(x, gate, dx, grad, dgate)
    return dx, dgate
