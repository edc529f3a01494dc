"""What a tensor offers in a program, beyond its views, and the builtins that make whole tensors."""

from dataclasses import replace
from functools import partial

from rudac.dsl.builtins.tensor_ops import launches
from rudac.dsl.builtins.tensor_ops.shapes import new_sizes, regrouped, same
from rudac.dsl.declare.annotations import Axis, Dynamic, Tensor
from rudac.dsl.declare.definitions import func
from rudac.dsl.tracer import calls
from rudac.dsl.tracer.language import Rule
from rudac.dsl.values import tensors
from rudac.dsl.values.comptime import as_dtype, comptime_int
from rudac.dsl.values.conversion import as_index, cast
from rudac.dsl.values.kinds import FALSE, TensorView
from rudac.dsl.values.operators import apply, ceil_div, product
from rudac.dsl.values.promotion import array_dtype, common_dtype, mean_dtypes, sum_dtype
from rudac.dsl.values.shapes import as_axis, reduced_axes, spread_arguments
from rudac.dsl.values.tensors import Sizes, allocate, require
from rudac.errors import CompileError
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import BOOL, DType, accumulator


def _dense_copy(x: TensorView, sizes: Sizes) -> TensorView:
    return replace(launches.copy(x), sizes=sizes, strides=tensors.dense_strides(sizes), is_scalar=FALSE)


#: The builtins that only this file's traced code uses.
BUILTINS: list[Rule] = [_dense_copy]


@func
def _view_or_copy(x: Dynamic, view: Dynamic, is_right: bool) -> Dynamic:
    return view if is_right else _dense_copy(x, view.shape)


def _cast(x: TensorView, dtype: DType) -> TensorView:
    return launches.map_elements(partial(cast, dtype=dtype), [x])


def _converted(x: TensorView, dtype: DType) -> TensorView:
    return x if x.dtype is dtype else _cast(x, dtype)


class ProgramTensor(Tensor[object]):
    def copy(self) -> Dynamic:
        return replace(launches.copy(self._tensor), is_scalar=self._tensor.is_scalar)

    def astype(self, dtype: object) -> Dynamic:
        return replace(_cast(self._tensor, as_dtype(dtype)), is_scalar=self._tensor.is_scalar)

    def reshape(self, *shape: object) -> Dynamic:
        sizes = new_sizes(self._tensor, spread_arguments(shape))
        return calls.call(_view_or_copy, [self._tensor, *regrouped(self._tensor, sizes)])

    def _axes(self, axis: Axis) -> list[int]:
        return reduced_axes(axis, self.ndim)[::-1]

    def _reduce(self, kind: str, dtype: DType, axis: Axis, keepdims: object) -> TensorView:
        """The result is still in the type of the arithmetic."""
        x, axes = self._tensor, self._axes(axis)
        for number in axes:
            x = launches.reduce_axis(kind, x, number, accumulator(dtype))
        x = x if axes else self.astype(accumulator(dtype))
        kept = tuple(None if number in axes else slice(None) for number in range(self.ndim))
        return tensors.as_result(tensors.subview(x, kept) if comptime_int(keepdims, "keepdims") else x)

    def _extreme(self, kind: str, axis: Axis, keepdims: object) -> TensorView:
        for number in self._axes(axis):
            require(apply("gt", self.shape[number], 0), f"the {kind} of '{self._tensor.name}' needs an element")
        return _converted(self._reduce(kind, self.dtype, axis, keepdims), self.dtype)

    def sum(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        dtype = sum_dtype(self.dtype)
        return _converted(self._reduce("add", dtype, axis, keepdims), dtype)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        summed, dtype = mean_dtypes(self.dtype)
        total, count = self._reduce("add", summed, axis, keepdims), product(self.shape[at] for at in self._axes(axis))
        return launches.map_elements(
            lambda value: cast(apply("div", cast(value, accumulator(dtype)), count), dtype), [total]
        )

    def max(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._extreme("max", axis, keepdims)

    def min(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._extreme("min", axis, keepdims)

    def any(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._reduce("max", BOOL, axis, keepdims)

    def all(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._reduce("min", BOOL, axis, keepdims)


def full(shape: object, value: object, dtype: object) -> TensorView:
    own = value.dtype if isinstance(value, TensorView) else array_dtype(value)
    element_type = own if dtype is None else as_dtype(dtype)
    out = allocate("rd.full", tensors.as_sizes(shape), element_type)
    launches.assign(out, value)
    return out


def arange(start: object, stop: object, step: object, dtype: DType) -> TensorView:
    first, last, stride = (as_index(bound, "a bound of rd.arange") for bound in (start, stop, step))
    require(apply("ne", stride, 0), "the step of rd.arange cannot be zero")
    count = apply("max", ceil_div(apply("sub", last, first), stride), 0)
    out = allocate("rd.arange", (count,), dtype)
    return launches.fill(out, lambda at: cast(apply("add", first, apply("mul", at, stride)), dtype), [], "")


def cumsum(x: TensorView, axis: object) -> TensorView:
    if axis is None:
        x, axis = ProgramTensor(x).reshape(-1), 0
    return launches.running_sum(x, as_axis(axis, len(x.sizes)))


def concatenate(operands: tuple[object, ...], axis: object) -> TensorView:
    parts = [part for part in operands if isinstance(part, TensorView)]
    if len(parts) != len(operands) or any(part.rank != parts[0].rank for part in parts):
        raise CompileError("rd.concatenate needs tensors with the same number of axes")
    sizes, starts = list(parts[0].sizes), [constant(0)]
    axis = as_axis(axis, len(sizes))
    for part in parts:
        for other in set(range(len(sizes))) - {axis}:
            require(same(part.sizes[other], sizes[other]), f"the parts of rd.concatenate must agree on axis {other}")
        starts.append(apply("add", starts[-1], part.sizes[axis]))
    sizes[axis] = starts.pop()
    out = allocate(parts[0].name, tuple(sizes), common_dtype(*(Value(Type(x.dtype)) for x in parts)))
    for part, start in zip(parts, starts, strict=True):
        launches.assign(replace(out, offset=apply("mul", start, out.strides[axis]), sizes=part.sizes), part)
    return out
