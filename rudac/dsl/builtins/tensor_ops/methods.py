"""What a tensor offers in a program, beyond its views, and the builtins that make whole tensors."""

from dataclasses import replace
from functools import partial

from rudac.dsl.builtins.tensor_ops import emit
from rudac.dsl.builtins.tensor_ops.shapes import new_sizes, regrouped, stretched
from rudac.dsl.declare.annotations import Axis, Dynamic, Tensor
from rudac.dsl.declare.definitions import func
from rudac.dsl.tracer import calls
from rudac.dsl.tracer.language import Rule
from rudac.dsl.values import tensors
from rudac.dsl.values.comptime import as_dtype, comptime_int
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import as_index, cast
from rudac.dsl.values.kinds import FALSE, TensorView
from rudac.dsl.values.operators import apply, ceil_div, product
from rudac.dsl.values.promotion import array_dtype, common_dtype, mean_dtypes, sum_dtype
from rudac.dsl.values.shapes import as_axis, limit_axes, reduced_axes, spread_arguments
from rudac.dsl.values.sizes import same
from rudac.dsl.values.tensors import Sizes, allocate, require
from rudac.errors import CompileError
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import BOOL, DType, accumulator


def _dense_copy(x: TensorView, sizes: Sizes) -> TensorView:
    return replace(emit.copy(x), sizes=sizes, strides=tensors.dense_strides(sizes), is_scalar=FALSE)


#: The builtins that only this file's traced code uses.
BUILTINS: list[Rule] = [_dense_copy]


@func
def _view_or_copy(x: Dynamic, view: Dynamic, is_right: bool) -> Dynamic:
    return view if is_right else _dense_copy(x, view.shape)


def _cast(x: TensorView, dtype: DType) -> TensorView:
    return emit.map_elements(partial(cast, dtype=dtype), [x])


def _reduce(kind: str, x: TensorView, dtype: DType, axes: list[int]) -> TensorView:
    """The result keeps the axes, and is still in the type of the arithmetic on `dtype`."""
    if not axes:
        return _cast(x, accumulator(dtype))
    return emit.reduce(kind, emit.converted(x, accumulator(dtype)), axes)


def _result(x: TensorView, axes: list[int], keepdims: object) -> TensorView:
    return tensors.as_result(x if comptime_int(keepdims, "keepdims") else tensors.without_axes(x, axes))


def _require_elements(kind: str, x: TensorView, axes: list[int]) -> None:
    for axis in axes:
        require(apply("gt", x.sizes[axis], 0), f"the {kind} of '{x.name}' needs an element")


def _mean(x: TensorView, axes: list[int], dtype: DType) -> TensorView:
    summed, own = mean_dtypes(x.dtype)
    count = product(x.sizes[axis] for axis in axes)

    def divided(total: Value) -> Value:
        return cast(apply("div", cast(total, accumulator(own)), count), dtype)

    return emit.map_elements(divided, [_reduce("add", x, summed, axes)])


def _variance(x: TensorView, axes: list[int], ddof: object, is_root: bool) -> TensorView:
    """It takes two passes, as in NumPy, so a large mean costs no digits."""
    _, dtype = mean_dtypes(x.dtype)
    wide = accumulator(dtype)
    count = apply("max", apply("sub", product(x.sizes[axis] for axis in axes), ddof), 0)

    def squared(value: Value, mean: Value) -> Value:
        deviation = apply("sub", cast(value, wide), mean)
        return apply("mul", deviation, deviation)

    def finished(total: Value) -> Value:
        variance = apply("div", total, count)
        return cast(apply("sqrt", variance) if is_root else variance, dtype)

    squares = emit.map_elements(squared, [x, _mean(x, axes, wide)])
    return emit.map_elements(finished, [_reduce("add", squares, wide, axes)])


class ProgramTensor(Tensor[object]):
    def copy(self) -> Dynamic:
        return replace(emit.copy(self._tensor), is_scalar=self._tensor.is_scalar)

    def astype(self, dtype: object) -> Dynamic:
        return replace(_cast(self._tensor, as_dtype(dtype)), is_scalar=self._tensor.is_scalar)

    def reshape(self, *shape: object) -> Dynamic:
        sizes = new_sizes(self._tensor, spread_arguments(shape))
        return calls.call(_view_or_copy, [self._tensor, *regrouped(self._tensor, sizes)])

    def flatten(self) -> Dynamic:
        """A copy with one axis."""
        return _dense_copy(self._tensor, (self.size,))

    def ravel(self) -> Dynamic:
        """The tensor with one axis: a view if it is in C order, and otherwise a copy."""
        x = self._tensor
        if x.is_scalar.const:
            return self.flatten()
        view = replace(x, sizes=(self.size,), strides=(constant(1),))
        return calls.call(_view_or_copy, [x, view, tensors.is_contiguous(x)])

    def squeeze(self, axis: Axis = None) -> Dynamic:
        """The view without these axes, which must have size 1."""
        x = self._tensor
        if axis is not None:
            axes = self._axes(axis)
        elif all(size.const is not None for size in x.sizes):
            axes = [number for number, size in enumerate(x.sizes) if size.const == 1]
        else:
            raise CompileError("the rank of a squeezed tensor cannot depend on its sizes", "name the axis to drop")
        for number in axes:
            require(same(x.sizes[number], constant(1)), f"axis {number} of '{x.name}' must have size 1 to be squeezed")
        return tensors.without_axes(x, axes)

    def _axes(self, axis: Axis) -> list[int]:
        return reduced_axes(axis, self.ndim)

    def _combined(self, kind: str, dtype: DType, axis: Axis, keepdims: object) -> TensorView:
        axes = self._axes(axis)
        return _result(emit.converted(_reduce(kind, self._tensor, dtype, axes), dtype), axes, keepdims)

    def _extreme(self, kind: str, axis: Axis, keepdims: object) -> TensorView:
        _require_elements(kind, self._tensor, self._axes(axis))
        return self._combined(kind, self.dtype, axis, keepdims)

    def _index_of(self, kind: str, axis: int | None, keepdims: object) -> TensorView:
        x, along = (self.reshape(-1), 0) if axis is None else (self._tensor, as_axis(axis, self.ndim))
        _require_elements(kind, x, [along])
        out = _reduce(kind, x, x.dtype, [along])
        if axis is None:
            ones = (constant(1),) * self.ndim
            out = replace(out, sizes=ones, strides=ones)
        return _result(out, self._axes(axis), keepdims)

    def sum(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._combined("add", sum_dtype(self.dtype), axis, keepdims)

    def prod(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._combined("mul", sum_dtype(self.dtype), axis, keepdims)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        _, dtype = mean_dtypes(self.dtype)
        axes = self._axes(axis)
        return _result(_mean(self._tensor, axes, dtype), axes, keepdims)

    def var(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Dynamic:
        axes = self._axes(axis)
        return _result(_variance(self._tensor, axes, ddof, is_root=False), axes, keepdims)

    def std(self, axis: Axis = None, *, ddof: float = 0, keepdims: bool = False) -> Dynamic:
        axes = self._axes(axis)
        return _result(_variance(self._tensor, axes, ddof, is_root=True), axes, keepdims)

    def max(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._extreme("max", axis, keepdims)

    def min(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._extreme("min", axis, keepdims)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Dynamic:
        """The index of the first maximum, or of the first NaN."""
        return self._index_of("argmax", axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Dynamic:
        """The index of the first minimum, or of the first NaN."""
        return self._index_of("argmin", axis, keepdims)

    def any(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._combined("max", BOOL, axis, keepdims)

    def all(self, axis: Axis = None, keepdims: bool = False) -> Dynamic:
        return self._combined("min", BOOL, axis, keepdims)


def full(shape: object, value: object, dtype: object) -> TensorView:
    value = lift_array(value)
    own = value.dtype if isinstance(value, TensorView) else array_dtype(value)
    element_type = own if dtype is None else as_dtype(dtype)
    out = allocate("rd.full", tensors.as_sizes(shape), element_type)
    emit.assign(out, value)
    return out


def arange(start: object, stop: object, step: object, dtype: DType) -> TensorView:
    first, last, stride = (as_index(bound, "a bound of rd.arange") for bound in (start, stop, step))
    require(apply("ne", stride, 0), "the step of rd.arange cannot be zero")
    count = apply("max", ceil_div(apply("sub", last, first), stride), 0)

    def element(indices: list[Value], operands: list[object]) -> Value:
        return cast(apply("add", first, apply("mul", indices[0], stride)), dtype)

    return emit.generate("rd.arange", (count,), element)


def broadcast_to(value: object, shape: object) -> TensorView:
    value, sizes = lift_array(value), tensors.as_sizes(shape)
    x = value if isinstance(value, TensorView) else full((), value, None)
    if x.rank > len(sizes):
        raise CompileError(f"{x} cannot be broadcast to {len(sizes)} axes")
    limit_axes(len(sizes))
    tensors.require_allocatable("rd.broadcast_to", sizes)
    view = stretched(x, sizes, f"'{x.name}' and its rd.broadcast_to")
    return replace(view, name=f"rd.broadcast_to({x.name})", mutable=False, is_scalar=FALSE)


def cumsum(x: TensorView, axis: object) -> TensorView:
    if axis is None:
        x, axis = ProgramTensor(x).reshape(-1), 0
    dtype = sum_dtype(x.dtype)
    return emit.converted(emit.scan("add", emit.converted(x, accumulator(dtype)), as_axis(axis, x.rank)), dtype)


def concatenate(operands: tuple[object, ...], axis: object) -> TensorView:
    parts = [part for part in map(lift_array, operands) if isinstance(part, TensorView)]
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
        emit.assign(replace(out, offset=apply("mul", start, out.strides[axis]), sizes=part.sizes), part)
    return out
