"""The sigmoid gate.

For each element, with dX for the gradient of X:

    out   = x sigmoid(gate)
    dx    = dOut sigmoid(gate)
    dgate = dOut x sigmoid'(gate)
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor, bf16, f32
from rudac.ops._common.checks import require_same_shape
from rudac.ops._common.numerics import compute_type, sigmoid_and_derivative, times_sigmoid
from rudac.ops._common.types import ScalarOrTile
from rudac.ops._gates.elementwise import map_elements

F = TypeVar("F", bound=Float)


@rd.func
def gated(x: ScalarOrTile, gate: ScalarOrTile) -> tuple[Float]:
    compute = compute_type(x.dtype, gate.dtype)
    return (times_sigmoid(rd.cast(x, compute), rd.cast(gate, compute)),)


@rd.func
def gated_in_bf16(x: Float, gate: Float) -> tuple[f32]:
    return (f32(bf16(x) * rd.sigmoid(bf16(gate))),)


@rd.func
def gate_gradients(grad: ScalarOrTile, x: ScalarOrTile, gate: ScalarOrTile) -> tuple[Float, Float]:
    compute = compute_type(grad.dtype, x.dtype, gate.dtype)
    grad, x, gate = [rd.cast(value, compute) for value in (grad, x, gate)]
    sigmoid, derivative = sigmoid_and_derivative(gate)
    return grad * sigmoid, grad * (x * derivative)


@rd.program
def sigmoid_gate_in_place(
    x: Tensor[F] | None, gate: Tensor[Float] | None, *, out: Mut[Tensor[F]], round_bf16: Comptime[bool] = False
) -> None:
    """An input of None is read from `out`."""
    if x is not None:
        require_same_shape(out, "out", x, "x")
    if gate is not None:
        require_same_shape(gate, "gate", out, "x")
    map_elements(gated_in_bf16 if round_bf16 else gated, (out,), (x, gate))


def _identity(array: Any) -> object:
    """A value that is equal for two arrays if they are the same elements in the same order."""
    if isinstance(array, np.ndarray):
        return array.ctypes.data, array.dtype, array.shape, array.strides
    if hasattr(array, "data_ptr") and str(array.layout) == "torch.strided":
        return array.data_ptr(), array.dtype, array.shape, array.stride(), array.device, array.is_neg()
    return id(array)


def _allowing_in_place(run: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """The wrapper that returns `out`, and lets it be one of the inputs.

    A launch refuses one array as both an input and an output, so such an input is passed as None.
    """
    out = kwargs.get("out")
    if out is None:
        return run(*args, **kwargs)
    out_identity = _identity(out)

    def is_out(value: object) -> bool:
        return value is out or _identity(value) == out_identity

    named_inputs = {name: kwargs[name] for name in ("x", "gate") if name in kwargs}
    inputs = [*args, *named_inputs.values()]
    # A None from the caller is a mistake, which only `run` refuses.
    if all(value is not None for value in inputs) and any(is_out(value) for value in inputs):
        positional = [None if is_out(value) else value for value in args]
        replaced = {name: None for name, value in named_inputs.items() if is_out(value)}
        sigmoid_gate_in_place(*positional, **(kwargs | replaced))
    else:
        run(*args, **kwargs)
    return out


@rd.program(wrapper=_allowing_in_place)
def sigmoid_gate(
    x: Tensor[F], gate: Tensor[Float], *, out: Mut[Tensor[F]] | None = None, round_bf16: Comptime[bool] = False
) -> Tensor[F] | None:
    """x * sigmoid(gate). `out` receives the result and is returned; it may be `x` or `gate` itself.

    With `round_bf16`, the inputs, the sigmoid and the product are each rounded to bf16, as a bf16 model rounds them.
    """
    require_same_shape(gate, "gate", x, "x")
    result = rd.empty(x.shape, x.dtype, clear=False) if out is None else out
    sigmoid_gate_in_place(x, gate, out=result, round_bf16=round_bf16)
    return result if out is None else None


@rd.program
def sigmoid_gate_backward(
    grad: Tensor[Float], x: Tensor[Float], gate: Tensor[Float]
) -> tuple[Tensor[Float], Tensor[Float]]:
    """`(dx, dgate)` of `sigmoid_gate`."""
    require_same_shape(gate, "gate", x, "x")
    require_same_shape(grad, "grad", x, "x")
    dx, dgate = rd.empty(x.shape, x.dtype, clear=False), rd.empty(x.shape, gate.dtype, clear=False)
    map_elements(gate_gradients, (dx, dgate), (grad, x, gate))
    return dx, dgate
