"""Allocating tensors, and taking views of them. Nothing here reads or writes an element."""

from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

from rudac.dsl.state.trace import SliceBounds, builder, current, in_program
from rudac.dsl.values.comptime import comptime_int
from rudac.dsl.values.conversion import as_index, convert
from rudac.dsl.values.kinds import FALSE, TRUE, List, Number, TensorView, as_tuple, rank_error
from rudac.dsl.values.operators import apply, between, ceil_div, product, select
from rudac.dsl.values.promotion import dtype_of
from rudac.dsl.values.shapes import expand_key, indexed_axes, keeps_axis, limit_axes
from rudac.dsl.values.sizes import assume
from rudac.errors import ArgumentError, CompileError, in_user_code
from rudac.ir.core import Value, buffer_type, constant
from rudac.ir.dtypes import BOOL, DType
from rudac.ir.faults import index_problem, with_values

Sizes = tuple[Value, ...]

#: No allocation comes near this, and the product of two such sizes in bytes would overflow.
_MAX_ELEMENTS = 1 << 44


def require(condition: Number, message: str, *values: Value) -> None:
    """Refuse the call unless the condition holds: now if that is certain, else when the program runs.

    The values are integers, which take the place of the message's first `{}`s.
    """
    flag = convert(condition, BOOL)
    known = [value.const for value in values]
    if flag.const is False and None not in known and current().region_depth == 0:
        raise ArgumentError(with_values(message, known), location=in_user_code(builder().location))
    if flag.const is not True and flag not in current().facts.required:
        assume(flag)
        # A module holds its messages in UTF-8, which has no lone surrogates.
        builder().emit("require", [flag, *values], message=message.encode(errors="backslashreplace").decode())


def assert_that(condition: Number, message: str) -> None:
    """Python's `assert`: a refusal in a program, and a fault in a kernel."""
    if in_program():
        require(condition, message)
    else:
        builder().emit("check", [convert(condition, BOOL)], problem=message.encode(errors="backslashreplace").decode())


def require_mutable(tensor: TensorView) -> None:
    if not tensor.mutable:
        raise CompileError(
            f"'{tensor.name}' is read-only",
            "declare the parameter as Mut[...] to write to it, or in a program write to a copy: rd.full(x.shape, x)",
        )
    if tensor.is_scalar.const is not False:
        raise CompileError(
            f"this scalar from '{tensor.name}' cannot be changed in place",
            "assign to its variable, or make a tensor of it with rd.full((), s)",
        )


# New tensors


def new_origin() -> Value:
    current().buffer_count += 1
    return constant(current().buffer_count)


def dense_strides(sizes: Sizes) -> Sizes:
    """The strides of C order."""
    limit_axes(len(sizes))
    return tuple(product(reversed(sizes[axis + 1 :])) for axis in range(len(sizes)))


def dense(name: str, buffer: Value, sizes: Sizes) -> TensorView:
    """All of a new buffer, in C order."""
    return TensorView(name, buffer, True, TRUE, constant(0), sizes, dense_strides(sizes), new_origin())


def _shape_key(sizes: Sizes) -> Hashable:
    """Neither the order of the axes nor those of size 1 decide whether a shape can be allocated."""
    return frozenset(Counter(size.key for size in sizes if size.const != 1).items())


def require_allocatable(name: str, sizes: Sizes, within: Sizes | None = None) -> None:
    """`within` is a shape that has all of these sizes, and perhaps more."""
    allocatable = current().facts.allocatable
    if not any(shape is not None and _shape_key(shape) in allocatable for shape in (sizes, within)):
        require(_fits(sizes), f"the sizes of {name} must not be negative, and must come to at most 2**44 elements")
    allocatable[_shape_key(sizes)] = None


def _fits(sizes: Sizes) -> Value:
    # Dividing the limit, and not multiplying the sizes, cannot overflow. Constant sizes go first, and so fold.
    room = constant(_MAX_ELEMENTS)
    fits = TRUE
    for size in sorted(sizes, key=lambda size: size.const is None):
        fits = apply("and", fits, between(0, size, room))
        room = apply("floordiv", room, apply("max", size, 1))
    return fits


def allocate(name: str, sizes: Sizes, dtype: DType, clear: bool = False) -> TensorView:
    """A new tensor in a program. Without `clear`, the caller has to write every element."""
    require_allocatable(name, sizes)
    attrs = {"clear": True} if clear else {}
    return dense(name, builder().value("alloc", [product(sizes)], buffer_type(dtype), **attrs), sizes)


def as_sizes(shape: object) -> Sizes:
    return tuple(as_index(size, "a size") for size in as_tuple(shape))


def as_result(tensor: TensorView) -> TensorView:
    """What NumPy computes is a scalar if it has no axes."""
    return replace(tensor, is_scalar=FALSE if tensor.sizes else TRUE)


# What is known of a view


def has_dense_strides(tensor: TensorView) -> bool:
    """Whether it is known now to be in C order."""
    pairs = zip(tensor.strides, dense_strides(tensor.sizes), strict=True)
    return all(stride.key == wanted.key for stride, wanted in pairs)


def may_share_buffer(a: TensorView, b: TensorView) -> bool:
    if a.buffer is b.buffer:
        return True
    if a.origin.const is not None and b.origin.const is not None and a.origin.const != b.origin.const:
        return False
    # A new allocation is none of the buffers that were there before it.
    later = max(a.buffer, b.buffer, key=lambda buffer: buffer.serial)
    return not later.defined_by("alloc")


# Views


def permute(tensor: TensorView, order: tuple[int, ...]) -> TensorView:
    sizes = tuple(tensor.sizes[axis] for axis in order)
    strides = tuple(tensor.strides[axis] for axis in order)
    return replace(tensor, sizes=sizes, strides=strides)


def without_axes(tensor: TensorView, axes: Collection[int]) -> TensorView:
    """The view without these axes, which have size 1."""
    kept = tuple(axis for axis in range(tensor.rank) if axis not in axes)
    return permute(tensor, kept)


def is_contiguous(tensor: TensorView) -> Number:
    """Whether it is in C order."""
    is_dense: Number = True
    for size, stride, wanted in zip(tensor.sizes, tensor.strides, dense_strides(tensor.sizes), strict=True):
        if stride.key != wanted.key:
            is_dense = apply("and", is_dense, apply("or", apply("eq", stride, wanted), apply("eq", size, 1)))
    return is_dense


def flatten(tensor: TensorView) -> TensorView:
    """The tensor as one axis, in C order."""
    if tensor.rank == 1:
        return tensor
    count = product(tensor.sizes)
    is_dense = is_contiguous(tensor)
    if is_dense is not True:
        if not in_program():
            raise CompileError(f"{tensor} cannot be seen as an Array", "index it down to one axis first")
        problem = f"'{tensor.name}' must be contiguous to be seen as an Array"
        require(apply("or", is_dense, apply("eq", count, 0)), problem)
    return replace(tensor, sizes=(count,), strides=(constant(1),))


def _index(item: object) -> Value:
    index = as_index(item, "an index", "read with x.gather(rows), and write with x.scatter(rows, tile)")
    if index.const is not None and index.const < 0 and not in_program():
        raise CompileError(
            f"index {index.const} is out of range: an index into memory does not count from the end",
            "write x[len(x) - 1]",
        )
    return index


def from_start(item: object, size: Value) -> Value:
    """An index that counts from the end if it is negative, as one that counts from the start."""
    index = _index(item)
    if dtype_of(item).kind == "u":
        return index
    is_negative = apply("lt", index, 0)
    return index if is_negative.const is False else select(is_negative, apply("add", index, size), index)


def is_inside(index: Value, size: Value) -> Value:
    return apply("and", apply("le", 0, index), apply("lt", index, size))


class _Span(NamedTuple):
    start: Value
    length: Value
    step: int


def _span(item: slice, size: Value) -> _Span:
    """The part of an axis that a slice picks, clamped as in NumPy."""
    step = 1 if item.step is None else comptime_int(item.step, "a slice's step")
    if step == 0:
        raise CompileError("a slice's step cannot be zero")
    if item.start is None and item.stop is None and step == 1:
        return _Span(constant(0), size, 1)
    low, high = (constant(0), size) if step > 0 else (constant(-1), apply("sub", size, 1))

    def as_bound(given: object) -> Value:
        return as_index(given, "a slice's bound")

    def clamped(given: object, default: Value) -> Value:
        if given is None:
            return default
        bound = as_bound(given)
        from_end = apply("max", apply("add", bound, size), low)
        return select(apply("lt", bound, 0), from_end, apply("min", bound, high))

    if step > 0:
        start, stop = clamped(item.start, low), clamped(item.stop, high)
        distance = apply("sub", stop, start)
    else:
        start, stop = clamped(item.start, high), clamped(item.stop, low)
        distance = apply("sub", start, stop)
    length = apply("max", distance if abs(step) == 1 else ceil_div(distance, abs(step)), 0)
    written_start = 0 if item.start is None and step > 0 else item.start
    if written_start is not None and item.stop is not None:
        current().specialisation.slices[length] = SliceBounds(as_bound(written_start), as_bound(item.stop), step)
    return _Span(start, length, step)


def element_indices(tensor: TensorView, key: object) -> list[Value] | None:
    """The indices, if the subscript picks out one element."""
    if indexed_axes(key) > tensor.rank and not isinstance(key, List):
        raise rank_error(tensor, f"a subscript with {indexed_axes(key)} indices")
    items = expand_key(key, tensor.rank)
    if in_program() and any(item is Ellipsis for item in as_tuple(key)):
        return None  # As in NumPy, `x[i, ...]` is a view even if no axis is left.
    return None if any(map(keeps_axis, items)) else [_index(item) for item in items]


def subview(tensor: TensorView, key: object) -> TensorView:
    """`tensor[key]` as a view. One element is a view without axes."""
    valid, offset = tensor.valid, tensor.offset
    sizes, strides = [], []
    axes = zip(range(tensor.rank), tensor.sizes, tensor.strides, strict=True)
    for item in expand_key(key, tensor.rank):
        if item is None:
            sizes.append(constant(1))
            strides.append(constant(0))
            continue
        axis, size, stride = next(axes)
        if isinstance(item, slice):
            start, length, step = _span(item, size)
            sizes.append(length)
            strides.append(apply("mul", stride, step))
        elif in_program():
            start = from_start(item, size)
            require(is_inside(start, size), index_problem(tensor.name, axis), _index(item), size)
        else:
            start = _index(item)
            valid = apply("and", valid, is_inside(start, size))
        offset = apply("add", offset, apply("mul", start, stride))
    return replace(tensor, valid=valid, offset=offset, sizes=tuple(sizes), strides=tuple(strides))
