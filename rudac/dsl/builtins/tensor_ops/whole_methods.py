"""What a tensor offers in a program, beyond its views, and the builtins that make whole tensors."""

from dataclasses import replace
from typing import Any

from rudac.dsl.builtins.tensor_ops import whole
from rudac.dsl.builtins.tensor_ops.whole_shapes import Sizes, new_sizes, regrouped, same
from rudac.dsl.declare.definitions import func
from rudac.dsl.tracer import calls, objects
from rudac.dsl.values import tensors
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.operators import apply, ceil_div, product
from rudac.dsl.values.tensors import Memory, Tensor, allocate, require
from rudac.dsl.values.tiles import Axis, as_axis, reduced_axes
from rudac.errors import CompileError
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import BOOL, DType, accumulator


@calls.builtin
def _dense_copy(x: Memory, sizes: Sizes) -> Memory:
    return replace(whole.copy(x), sizes=sizes, strides=tensors.dense_strides(sizes), is_scalar=tensors.FALSE)


@func
def _view_or_copy(x: Any, view: Any, is_right: bool) -> Any:
    return view if is_right else _dense_copy(x, view.shape)


def _converted(x: Memory, dtype: DType) -> Memory:
    return x if x.buffer.dtype is dtype else objects.cast(x, dtype)


class Whole(Tensor[Any]):
    def copy(self) -> Any:
        return replace(whole.copy(self._memory), is_scalar=self._memory.is_scalar)

    def astype(self, dtype: Any) -> Any:
        return replace(objects.cast(self._memory, rules.as_dtype(dtype)), is_scalar=self._memory.is_scalar)

    def reshape(self, *shape: Any) -> Any:
        sizes = new_sizes(self._memory, rules.as_tuple(*shape) if len(shape) == 1 else shape)
        return calls.call(_view_or_copy, [self._memory, *regrouped(self._memory, sizes)])

    def _axes(self, axis: Axis) -> list[int]:
        return reduced_axes(axis, self.ndim)[::-1]

    def _reduce(self, kind: str, dtype: DType, axis: Axis, keepdims: Any) -> Memory:
        """The result is still in the type of the arithmetic."""
        x, axes = self._memory, self._axes(axis)
        for number in axes:
            x = whole.reduce_axis(kind, x, number, accumulator(dtype))
        x = x if axes else self.astype(accumulator(dtype))
        kept = tuple(None if number in axes else slice(None) for number in range(self.ndim))
        return tensors.as_result(tensors.view_item(x, kept) if rules.comptime_int(keepdims, "keepdims") else x)

    def _extreme(self, kind: str, axis: Axis, keepdims: Any) -> Memory:
        for number in self._axes(axis):
            require(apply("gt", self.shape[number], 0), f"the {kind} of '{self._memory.name}' needs an element")
        return _converted(self._reduce(kind, self.dtype, axis, keepdims), self.dtype)

    def sum(self, axis: Axis = None, keepdims: bool = False) -> Any:
        dtype = rules.summed_as(self.dtype)
        return _converted(self._reduce("add", dtype, axis, keepdims), dtype)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Any:
        summed, dtype = rules.mean_dtypes(self.dtype)
        total, count = self._reduce("add", summed, axis, keepdims), product(self.shape[at] for at in self._axes(axis))
        return whole.each(
            lambda value: rules.cast(apply("div", rules.cast(value, accumulator(dtype)), count), dtype), [total]
        )

    def max(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return self._extreme("max", axis, keepdims)

    def min(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return self._extreme("min", axis, keepdims)

    def any(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return self._reduce("max", BOOL, axis, keepdims)

    def all(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return self._reduce("min", BOOL, axis, keepdims)


def full(shape: Any, value: Any, dtype: Any) -> Memory:
    own = value.buffer.dtype if isinstance(value, Memory) else rules.own_dtype(value)
    out = tensors.empty("rd.full", shape, own if dtype is None else rules.as_dtype(dtype))
    whole.assign(out, value)
    return out


def arange(start: Any, stop: Any, step: Any, dtype: DType) -> Memory:
    first, last, stride = (rules.index(bound, "a bound of rd.arange") for bound in (start, stop, step))
    require(apply("ne", stride, 0), "the step of rd.arange cannot be zero")
    count = apply("max", ceil_div(apply("sub", last, first), stride), 0)
    out = tensors.empty("rd.arange", count, dtype)
    return whole.fill(out, lambda at: rules.cast(apply("add", first, apply("mul", at, stride)), dtype), [], "")


def cumsum(x: Memory, axis: Any) -> Memory:
    if axis is None:
        x, axis = Whole(x).reshape(-1), 0
    return whole.running_sum(x, as_axis(axis, len(x.sizes)))


def concatenate(parts: tuple[Any, ...], axis: Any) -> Memory:
    if not all(isinstance(part, Memory) and len(part.sizes) == len(parts[0].sizes) for part in parts):
        raise CompileError("rd.concatenate needs tensors with the same number of axes")
    sizes, starts = list(parts[0].sizes), [constant(0)]
    axis = as_axis(axis, len(sizes))
    for part in parts:
        for other in set(range(len(sizes))) - {axis}:
            require(same(part.sizes[other], sizes[other]), f"the parts of rd.concatenate must agree on axis {other}")
        starts.append(apply("add", starts[-1], part.sizes[axis]))
    sizes[axis] = starts.pop()
    out = allocate(parts[0].name, tuple(sizes), rules.common_dtype(*(Value(Type(x.buffer.dtype)) for x in parts)))
    for part, start in zip(parts, starts, strict=True):
        whole.assign(replace(out, offset=apply("mul", start, out.strides[axis]), sizes=part.sizes), part)
    return out
