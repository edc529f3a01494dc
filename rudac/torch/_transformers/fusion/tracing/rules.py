"""What each of torch's functions records. A rule has its function's parameters, after the recorder.

An argument that a rule lacks, such as `out=`, raises a TypeError, which gives the trace up like any other error.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

import torch
from torch.nn import functional

from rudac.torch._transformers.fusion import operations
from rudac.torch._transformers.fusion.graph import Operation, TensorValue
from rudac.torch._transformers.fusion.sizes import ONE, Extent, Shape, give_up_unless, product
from rudac.torch._transformers.fusion.tracing import views
from rudac.torch._transformers.fusion.tracing.recorder import Recorder

Rule: TypeAlias = Callable[..., object]
Operand: TypeAlias = TensorValue | float
R = TypeVar("R", bound=Rule)

RULES: dict[object, Rule] = {}


def _rule(*names: str) -> Callable[[R], R]:
    """For the functions and methods of these names."""

    def register(rule: R) -> R:
        for name, owner in itertools.product(names, (torch, torch.Tensor, functional)):
            if callable(function := getattr(owner, name, None)):
                RULES[function] = rule
        return rule

    return register


def _property(name: str, rule: Callable[[Recorder, TensorValue], object]) -> None:
    RULES[getattr(torch.Tensor, name).__get__] = rule


_property("shape", lambda _, x: x.shape)
_property("ndim", lambda _, x: len(x.shape))
_property("dtype", lambda _, x: x.dtype)
_property("device", lambda recorder, _: recorder.device)
_property("layout", lambda _, x: torch.strided)
_property("is_nested", lambda _, x: False)
_property("mT", lambda recorder, x: views.transpose(recorder, x, -2, -1))
_rule("dim")(lambda _, x: len(x.shape))
_rule("size")(lambda _, x, dim=None: x.shape if dim is None else x.shape[dim])
_rule("numel")(lambda _, x: product(x.shape))
_rule("is_floating_point")(lambda _, x: x.dtype.is_floating_point)

_rule("view", "reshape")(views.reshape)
_rule("__getitem__")(views.subscript)
for _view in (
    *(views.contiguous, views.flatten, views.unflatten, views.squeeze, views.unsqueeze, views.expand),
    *(views.transpose, views.permute, views.split, views.chunk, views.tensor_split, views.unbind),
):
    _rule(_view.__name__)(_view)


def _example(x: Operand) -> torch.Tensor | float:
    """What promotes as `x` does."""
    if isinstance(x, TensorValue):
        return torch.empty(min(len(x.shape), 1) * [0], dtype=x.dtype, device="meta")
    give_up_unless(type(x) in (int, float))
    return x


def _binary(operation: Operation, recorder: Recorder, left: Operand, right: Operand) -> TensorValue:
    dtype = torch.result_type(_example(left), _example(right))
    shape = recorder.broadcast(*[x.shape for x in (left, right) if isinstance(x, TensorValue)])
    return recorder.apply(operation, dtype, shape, dtype, left, right)


def _reflected(operation: Operation, recorder: Recorder, right: Operand, left: Operand) -> TensorValue:
    return _binary(operation, recorder, left, right)


_rule("add")(partial(_binary, operations.ADD))
_rule("sub")(partial(_binary, operations.SUBTRACT))
_rule("mul")(partial(_binary, operations.MULTIPLY))
_rule("div")(partial(_binary, operations.DIVIDE))
_rule("__rsub__")(partial(_reflected, operations.SUBTRACT))
_rule("__rtruediv__")(partial(_reflected, operations.DIVIDE))


def _map(operation: Operation, recorder: Recorder, x: TensorValue, *numbers: float) -> TensorValue:
    give_up_unless(all(type(number) in (int, float) for number in numbers))
    return recorder.apply(operation, x.dtype, x.shape, x.dtype, x, *numbers)


def _unary(operation: Operation, recorder: Recorder, x: TensorValue, inplace: bool = False) -> TensorValue:
    give_up_unless(not inplace)
    return _map(operation, recorder, x)


for _name, _operation in operations.UNARY.items():
    _rule(_name)(partial(_unary, _operation))


@_rule("pow", "__pow__")
def _power(recorder: Recorder, x: TensorValue, exponent: float) -> TensorValue:
    usual = {2: operations.UNARY["square"], 3: operations.CUBE, -0.5: operations.UNARY["rsqrt"]}
    if exponent in usual:
        return _map(usual[exponent], recorder, x)
    return _map(operations.POWER, recorder, x, exponent)


@_rule("clamp")
def _clamp(recorder: Recorder, x: TensorValue, min: float | None = None, max: float | None = None) -> TensorValue:
    return _map(operations.CLAMP, recorder, x, -math.inf if min is None else min, math.inf if max is None else max)


@_rule("gelu")
def _gelu(recorder: Recorder, x: TensorValue, approximate: str = "none") -> TensorValue:
    return _map({"none": operations.GELU, "tanh": operations.TANH_GELU}[approximate], recorder, x)


@_rule("softplus")
def _softplus(recorder: Recorder, x: TensorValue) -> TensorValue:
    return _map(operations.SOFTPLUS, recorder, x)


@_rule("dropout")
def _dropout(recorder: Recorder, x: TensorValue, p: float, training: bool, inplace: bool = False) -> TensorValue:
    give_up_unless(p == 0 or (0 < p <= 1 and not training))
    return x


@_rule("to", "type_as")
def _to(recorder: Recorder, x: TensorValue, *targets: object, **named: object) -> TensorValue:
    give_up_unless(named.keys() <= {"dtype", "device"})
    dtype = x.dtype
    for target in *targets, *named.values():
        if isinstance(target, TensorValue | torch.dtype):
            dtype = target.dtype if isinstance(target, TensorValue) else target
        else:
            give_up_unless(target is None or target == recorder.device)
    return x if dtype == x.dtype else recorder.apply(operations.CAST, dtype, x.shape, x, dtype)


@_rule("float")
def _float(recorder: Recorder, x: TensorValue) -> TensorValue:
    return _to(recorder, x, torch.float32)


def _reduce(operation: Operation, recorder: Recorder, x: TensorValue, dim: int, keepdim: bool = False) -> TensorValue:
    axis = views.axis_of(x.shape, dim)
    shape = *x.shape[:axis], *[ONE] * keepdim, *x.shape[axis + 1 :]
    return recorder.apply(operation, x.dtype, shape, x, axis, keepdim)


_rule("mean")(partial(_reduce, operations.MEAN))
_rule("sum")(partial(_reduce, operations.SUM))


def _check_vectors(x: TensorValue, length: Extent, *vectors: TensorValue | None) -> None:
    give_up_unless(all(vector is None or (vector.shape, vector.dtype) == ((length,), x.dtype) for vector in vectors))


@_rule("linear")
def _linear(recorder: Recorder, x: TensorValue, weight: TensorValue, bias: TensorValue | None = None) -> TensorValue:
    features, depth = weight.shape
    give_up_unless(x.dtype == weight.dtype and features.static and depth.static)
    recorder.same(x.shape[-1], depth)
    _check_vectors(x, features, bias)
    return recorder.apply(operations.LINEAR, x.dtype, (*x.shape[:-1], features), x, weight, bias)


@_rule("addmm")
def _addmm(recorder: Recorder, bias: TensorValue, x: TensorValue, weight: TensorValue) -> TensorValue:
    give_up_unless(len(x.shape) == 2)
    return _linear(recorder, x, views.transpose(recorder, weight, 0, 1), bias)


def _normalised(x: TensorValue, shape: Sequence[int], *vectors: TensorValue | None) -> Shape:
    """Only the last axis can be."""
    give_up_unless(tuple(map(Extent, shape)) == x.shape[-1:])
    _check_vectors(x, x.shape[-1], *vectors)
    return x.shape[-1:]


@_rule("layer_norm")
def _layer_norm(
    recorder: Recorder,
    x: TensorValue,
    normalized_shape: Sequence[int],
    weight: TensorValue | None = None,
    bias: TensorValue | None = None,
    eps: float = 1e-5,
) -> TensorValue:
    shape = _normalised(x, normalized_shape, weight, bias)
    return recorder.apply(operations.LAYER_NORM, x.dtype, x.shape, x, shape, weight, bias, eps)


@_rule("rms_norm")
def _rms_norm(
    recorder: Recorder,
    x: TensorValue,
    normalized_shape: Sequence[int],
    weight: TensorValue | None = None,
    eps: float | None = None,
) -> TensorValue:
    give_up_unless(eps is not None and eps >= 0)
    return recorder.apply(
        operations.RMS_NORM, x.dtype, x.shape, x, _normalised(x, normalized_shape, weight), weight, eps
    )


@_rule("cat", "concat")
def _concatenate(recorder: Recorder, parts: Sequence[TensorValue], dim: int = 0) -> TensorValue:
    first = parts[0]
    give_up_unless(all(part.dtype == first.dtype for part in parts))
    axis = views.axis_of(first.shape, dim)
    shape = list(first.shape)
    for part in parts[1:]:
        for at, (size, other) in enumerate(zip(shape, part.shape, strict=True)):
            shape[at] = Extent(size.static + other.static) if at == axis else recorder.same(size, other)
    filled = tuple(part for part in parts if part.shape[axis] != Extent(0))
    return recorder.apply(operations.CONCATENATE, first.dtype, tuple(shape), filled, axis)


@_rule("repeat_interleave")
def _repeat_interleave(recorder: Recorder, x: TensorValue, repeats: int, dim: int) -> TensorValue:
    give_up_unless(type(repeats) is int and repeats > 1)
    axis = views.axis_of(x.shape, dim)
    sizes = *x.shape[: axis + 1], repeats, *x.shape[axis + 1 :]
    return views.flatten(
        recorder, views.expand(recorder, views.unsqueeze(recorder, x, axis + 1), sizes), axis, axis + 1
    )


@_rule("stack")
def _stack(recorder: Recorder, parts: Sequence[TensorValue], dim: int = 0) -> TensorValue:
    return _concatenate(recorder, [views.unsqueeze(recorder, part, dim) for part in parts], dim)
