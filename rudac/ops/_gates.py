"""The gates on attention's output, and the split of the projection that makes queries and gates together."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import rudac as rd
from rudac import Comptime, Mut, Tensor, bf16, f32
from rudac.ops._elementwise import apply
from rudac.ops._rows import as_rows, require_like, sigmoid_and_slope, times_sigmoid, widest

F = TypeVar("F", bound=rd.Float)
T = TypeVar("T")

#: Above this, softplus is taken to be the identity.
SOFTPLUS_LIMIT = 20.0


# The split


@rd.func
def copied(x: Any) -> Any:
    return (x,)


@rd.func
def count_groups(q_dim: int, gate_dim: int, group_dim: Any) -> int:
    if group_dim is None:
        return 1
    rd.require(group_dim > 0 and q_dim % max(group_dim, 1) == 0, "'group_dim' must be positive, and divide the queries")
    groups = max(q_dim // max(group_dim, 1), 1)
    rd.require(gate_dim % groups == 0, "the gates must divide evenly among the groups that 'group_dim' makes")
    return groups


@rd.func
def grouped(x: Any, groups: int) -> Any:
    return x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)


@rd.program
def split_q_gate(packed: Tensor[T], q_dim: int, group_dim: int | None = None) -> Any:
    """`(q, gate)` from rows that hold, for each group, `group_dim` queries and then that group's gates.

    A row has `q_dim` queries in all, and the rest are gates. Without `group_dim` there is one group.
    """
    rd.require(packed.ndim > 0, "'packed' must have at least 1 axis")
    gate_dim = packed.shape[-1] - q_dim
    rd.require(q_dim > 0 and gate_dim > 0, "'q_dim' must be positive, and less than the last axis of 'packed'")
    groups = count_groups(q_dim, gate_dim, group_dim)
    q, gate = [rd.empty((*packed.shape[:-1], size), packed.dtype, clear=False) for size in (q_dim, gate_dim)]
    apply(copied, (grouped(q, groups),), (grouped(packed, groups)[..., : q_dim // groups],))
    apply(copied, (grouped(gate, groups),), (grouped(packed, groups)[..., q_dim // groups :],))
    return q, gate


@rd.program
def split_q_gate_backward(dq: Tensor[T], dgate: Tensor[T], group_dim: int | None = None) -> Any:
    """The gradient of `packed`, which is the inverse of `split_q_gate`."""
    rd.require(dq.ndim > 0, "'dq' must have at least 1 axis")
    agree = dgate.ndim == dq.ndim and dgate.shape[:-1] == dq.shape[:-1]
    rd.require(agree, "'dgate' must have the shape of 'dq', but for its last axis")
    q_dim, gate_dim = dq.shape[-1], dgate.shape[-1]
    rd.require(q_dim > 0 and gate_dim > 0, "the last axes of 'dq' and 'dgate' must not be empty")
    groups = count_groups(q_dim, gate_dim, group_dim)
    packed = rd.empty((*dq.shape[:-1], q_dim + gate_dim), dq.dtype, clear=False)
    apply(copied, (grouped(packed, groups)[..., : q_dim // groups],), (grouped(dq, groups),))
    apply(copied, (grouped(packed, groups)[..., q_dim // groups :],), (grouped(dgate, groups),))
    return packed


# The sigmoid gate


@rd.func
def gated(x: Any, gate: Any) -> Any:
    wide = widest(x, gate)
    return (times_sigmoid(rd.cast(x, wide), rd.cast(gate, wide)),)


@rd.func
def gated_in_bf16(x: Any, gate: Any) -> Any:
    return (f32(bf16(x) * rd.sigmoid(bf16(gate))),)


@rd.func
def gate_gradients(grad: Any, x: Any, gate: Any) -> Any:
    grad, x, gate = [rd.cast(value, widest(grad, x, gate)) for value in (grad, x, gate)]
    sigmoid, slope = sigmoid_and_slope(gate)
    return grad * sigmoid, grad * (x * slope)


@rd.program
def sigmoid_gate_in_place(
    x: Tensor[F] | None, gate: Tensor[rd.Float] | None, *, out: Mut[Tensor[F]], round_bf16: Comptime[bool] = False
) -> None:
    """None stands for `out`."""
    if x is not None:
        require_like(out, "out", x, "x")
    if gate is not None:
        require_like(gate, "gate", out, "x")
    apply(gated_in_bf16 if round_bf16 else gated, (out,), (x, gate))


def _view(array: Any) -> Any:
    """What two arrays have in common if they are the same elements in the same order."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.dtype, array.shape, array.strides
    if hasattr(array, "data_ptr") and str(array.layout) == "torch.strided":
        return array.data_ptr(), array.dtype, array.shape, array.stride(), array.device, array.is_neg()
    return id(array)


def _returning_out(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A launch refuses one array as both an input and an output, so such a call passes it only once."""
    if (out := kwargs.get("out")) is None:
        return run(*args, **kwargs)
    view = _view(out)

    def unless_out(value: Any) -> Any:
        return None if value is out or _view(value) == view else value

    inputs = [*args, *(kwargs[name] for name in ("x", "gate") if name in kwargs)]
    if all(value is not None for value in inputs) and any(unless_out(value) is None for value in inputs):
        named = {name: unless_out(value) if name in ("x", "gate") else value for name, value in kwargs.items()}
        sigmoid_gate_in_place(*map(unless_out, args), **named)
    else:
        run(*args, **kwargs)
    return out


@rd.program(wrapper=_returning_out)
def sigmoid_gate(
    x: Tensor[F], gate: Tensor[rd.Float], *, out: Mut[Tensor[F]] | None = None, round_bf16: Comptime[bool] = False
) -> Any:
    """x * sigmoid(gate). `out` receives the result and is returned; it may be `x` or `gate` itself.

    With `round_bf16`, the inputs, the sigmoid and the product are each rounded to bf16, as a bf16 model rounds them.
    """
    require_like(gate, "gate", x, "x")
    result = rd.empty(x.shape, x.dtype, clear=False) if out is None else out
    sigmoid_gate_in_place(x, gate, out=result, round_bf16=round_bf16)
    return result if out is None else None


@rd.program
def sigmoid_gate_backward(grad: Tensor[rd.Float], x: Tensor[rd.Float], gate: Tensor[rd.Float]) -> Any:
    """`(dx, dgate)` of `sigmoid_gate`."""
    require_like(gate, "gate", x, "x")
    require_like(grad, "grad", x, "x")
    dx, dgate = rd.empty(x.shape, x.dtype, clear=False), rd.empty(x.shape, gate.dtype, clear=False)
    apply(gate_gradients, (dx, dgate), (grad, x, gate))
    return dx, dgate


# The softplus gate


@rd.launch(flush_denormals=True)
def softplus_rows(
    x: Tensor[Any],
    gate: Tensor[Any],
    grad: Tensor[Any] | None,
    out: Mut[Tensor[Any]],
    dgate: Mut[Tensor[Any]] | None,
    rows: Comptime[int],
    columns: Comptime[int],
) -> None:
    """The backward pass scales `grad` as the forward pass scales `x`."""
    first, wide = rd.CUBE_POS * rows, widest(x, gate)
    z, total = gate.load(first, rows).astype(wide), rd.zeros(rows, wide)
    scale = rd.where(z > SOFTPLUS_LIMIT, z, rd.log1p(rd.exp(rd.minimum(z, SOFTPLUS_LIMIT))))
    for left in range(0, x.shape[1], columns):
        block = (x if grad is None else grad).load((first, left), (rows, columns)).astype(wide)
        out.store((first, left), block * scale[:, None])
        if dgate is not None:
            total += (block * x.load((first, left), (rows, columns)).astype(wide)).sum(axis=1)
    if dgate is not None:
        dgate.store(first, total * rd.where(z > SOFTPLUS_LIMIT, 1.0, rd.sigmoid(z)))


@rd.func
def launch_softplus(x: Any, gate: Any, grad: Any, out: Any, dgate: Any) -> None:
    fits = gate.ndim == x.ndim - 1 and gate.shape == x.shape[:-1]
    rd.require(fits, "'gate' must have the shape of 'x', less its last axis")
    rows, columns = 32, min(max(rd.static(x.shape[-1]), 1), 128 if rd.ON_GPU else 512)
    grad, dgate = (None, None) if grad is None else (as_rows(grad), dgate.reshape(gate.size))
    cubes = rd.cdiv(gate.size, rows)
    softplus_rows(as_rows(x), gate.reshape(gate.size), grad, as_rows(out), dgate, rows, columns, cubes=cubes)


@rd.program
def softplus_gate(x: Tensor[rd.Float], gate: Tensor[rd.Float]) -> Any:
    """x * softplus(gate), with one gate for each head: `x` is [..., head, feature] and `gate` is [..., head]."""
    out = rd.empty(x.shape, x.dtype, clear=False)
    launch_softplus(x, gate, None, out, None)
    return out


@rd.program
def softplus_gate_backward(grad: Tensor[rd.Float], x: Tensor[rd.Float], gate: Tensor[rd.Float]) -> Any:
    """`(dx, dgate)` of `softplus_gate`."""
    require_like(grad, "grad", x, "x")
    dx, dgate = rd.empty(x.shape, x.dtype, clear=False), rd.empty(gate.shape, gate.dtype, clear=False)
    launch_softplus(x, gate, grad, dx, dgate)
    return dx, dgate
