"""The operations that can be fused. In rudac each computes in f32 and rounds to its result's type, as torch does."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch.nn import functional

import rudac as rd
from rudac import Comptime, Float, Tensor, ops
from rudac.ops._common.numerics import compute_type, times_sigmoid
from rudac.ops._common.types import AnyTensor, FloatType
from rudac.torch._transformers.fusion.graph import Operation

Floats: TypeAlias = Tensor[Float]
Operand: TypeAlias = Floats | float

#: torch's softplus is the identity above this.
SOFTPLUS_THRESHOLD = 20


@rd.func
def _cast(x: AnyTensor, dtype: FloatType) -> Floats:
    return x if x.dtype == dtype else x.astype(dtype)


@rd.func
def _widened(x: Floats) -> Floats:
    return _cast(x, compute_type(x.dtype))


@rd.func
def _map(formula: Callable[..., Floats], dtype: FloatType, *operands: object) -> Floats:
    return _cast(formula(*[rd.cast(x, compute_type(dtype)) for x in operands]), dtype)


def _elementwise(in_torch: Callable[..., torch.Tensor], formula: Callable[..., Operand]) -> Operation:
    """It takes the type of the result, and then the operands."""

    def with_type(_: torch.dtype, *operands: object) -> torch.Tensor:
        return in_torch(*operands)

    return Operation(with_type, _map, leading=(formula,))


@rd.func
def _add(a: Operand, b: Operand) -> Operand:
    return a + b


@rd.func
def _subtract(a: Operand, b: Operand) -> Operand:
    return a - b


@rd.func
def _multiply(a: Operand, b: Operand) -> Operand:
    return a * b


@rd.func
def _divide(a: Operand, b: Operand) -> Operand:
    return a / b


@rd.func
def _negate(x: Floats) -> Floats:
    return -x


@rd.func
def _power(x: Floats, exponent: float) -> Floats:
    return x**exponent


@rd.func
def _cube(x: Floats) -> Floats:
    return x * x * x


@rd.func
def _clamp(x: Floats, low: float, high: float) -> Floats:
    return rd.minimum(rd.maximum(x, low), high)


@rd.func
def _relu(x: Floats) -> Floats:
    return rd.maximum(x, 0.0)


@rd.func
def _silu(x: Floats) -> Floats:
    return times_sigmoid(x, x)


@rd.func
def _gelu(x: Floats) -> Floats:
    return 0.5 * x * (1 + rd.erf(x * math.sqrt(0.5)))


@rd.func
def _tanh_gelu(x: Floats) -> Floats:
    """(1 + tanh(y)) / 2 is sigmoid(2 y)."""
    return times_sigmoid(x, 2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


@rd.func
def _softplus(x: Floats) -> Floats:
    return rd.where(x > SOFTPLUS_THRESHOLD, x, rd.log1p(rd.exp(x)))


ADD = _elementwise(operator.add, _add)
SUBTRACT = _elementwise(operator.sub, _subtract)
MULTIPLY = _elementwise(operator.mul, _multiply)
DIVIDE = _elementwise(operator.truediv, _divide)
POWER = _elementwise(torch.pow, _power)
CUBE = _elementwise(lambda x: x.pow(3), _cube)
CLAMP = _elementwise(torch.clamp, _clamp)
GELU = _elementwise(functional.gelu, _gelu)
TANH_GELU = _elementwise(lambda x: functional.gelu(x, approximate="tanh"), _tanh_gelu)
SOFTPLUS = _elementwise(functional.softplus, _softplus)
#: By their names in torch.
UNARY = {
    "neg": _elementwise(torch.neg, _negate),
    "square": _elementwise(torch.square, rd.square),
    "sqrt": _elementwise(torch.sqrt, rd.sqrt),
    "rsqrt": _elementwise(torch.rsqrt, rd.rsqrt),
    "exp": _elementwise(torch.exp, rd.exp),
    "erf": _elementwise(torch.erf, rd.erf),
    "tanh": _elementwise(torch.tanh, rd.tanh),
    "sigmoid": _elementwise(torch.sigmoid, rd.sigmoid),
    "relu": _elementwise(torch.relu, _relu),
    "silu": _elementwise(functional.silu, _silu),
}


@rd.func
def _linear(x: Floats, weight: Floats | ops.Quantized, bias: Floats | None) -> Floats:
    return ops.linear(x, weight, bias)


@rd.func
def _mean(x: Floats, axis: Comptime[int], keepdims: Comptime[bool]) -> Floats:
    return _cast(_widened(x).mean(axis=axis, keepdims=keepdims), x.dtype)


@rd.func
def _sum(x: Floats, axis: Comptime[int], keepdims: Comptime[bool]) -> Floats:
    return _cast(_widened(x).sum(axis=axis, keepdims=keepdims), x.dtype)


@rd.func
def _layer_norm(x: Floats, _: object, weight: Floats | None, bias: Floats | None, eps: float) -> Floats:
    rows = _widened(x)
    centred = rows - rows.mean(axis=-1, keepdims=True)
    normed = centred * rd.rsqrt((centred * centred).mean(axis=-1, keepdims=True) + eps)
    if weight is not None:
        normed = normed * _widened(weight)
    if bias is not None:
        normed = normed + _widened(bias)
    return _cast(normed, x.dtype)


@rd.func
def _rms_norm(x: Floats, _: object, weight: Floats | None, eps: float) -> Floats:
    return ops.rms_norm(x, weight, eps=eps)


@rd.func
def _concatenate(parts: Sequence[Floats], axis: Comptime[int]) -> Floats:
    return rd.concatenate(parts, axis=axis)


CAST = Operation(torch.Tensor.to, _cast)
LINEAR = Operation(functional.linear, _linear)
MEAN = Operation(torch.mean, _mean)
SUM = Operation(torch.sum, _sum)
LAYER_NORM = Operation(functional.layer_norm, _layer_norm)
RMS_NORM = Operation(functional.rms_norm, _rms_norm)
CONCATENATE = Operation(torch.cat, _concatenate)


@rd.func
def _same(x: AnyTensor) -> AnyTensor:
    return x


@rd.func
def _reshape(x: AnyTensor, shape: tuple[int, ...]) -> AnyTensor:
    return x.reshape(shape)


@rd.func
def _expand(x: AnyTensor, shape: tuple[int, ...]) -> AnyTensor:
    return rd.broadcast_to(x, shape)


@rd.func
def _permute(x: AnyTensor, axes: Comptime[tuple[int, ...]]) -> AnyTensor:
    return x.transpose(axes)


@rd.func
def _slice(x: AnyTensor, axis: Comptime[int], start: int, stop: int, step: Comptime[int]) -> AnyTensor:
    return x.swapaxes(0, axis)[start:stop:step].swapaxes(0, axis)


def _slice_in_torch(x: torch.Tensor, axis: int, start: int, stop: int, step: int) -> torch.Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


CONTIGUOUS = Operation(torch.Tensor.contiguous, _same, is_view=True)
RESHAPE = Operation(torch.reshape, _reshape, is_view=True)
EXPAND = Operation(torch.broadcast_to, _expand, is_view=True)
PERMUTE = Operation(torch.permute, _permute, is_view=True)
SLICE = Operation(_slice_in_torch, _slice, is_view=True)
