"""Shapes, axes and subscripts as users write them, and broadcasting within the limits on a tile."""

import math

from rudac.dsl.state.trace import builder
from rudac.dsl.values.comptime import comptime_int
from rudac.dsl.values.kinds import List, as_tuple, describe
from rudac.errors import CompileError
from rudac.ir.core import Type, Value
from rudac.ir.dtypes import DType
from rudac.ir.transforms import broadcasting

MAX_TILE_ELEMENTS = 1 << 22
#: NumPy's own limit, and so that of the interpreter and of results.
MAX_AXES = 64


def limit_axes(count: int) -> None:
    if count > MAX_AXES:
        raise CompileError(f"a tile or a tensor cannot have more than {MAX_AXES} axes", "merge some of the axes")


def limit_elements(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_TILE_ELEMENTS:
        raise CompileError(
            f"a tile of shape {describe(shape)} has more than {MAX_TILE_ELEMENTS} elements", "loop over smaller tiles"
        )


def tile_type(dtype: DType, shape: object) -> Type:
    sizes = tuple(comptime_int(size, "a tile's shape") for size in as_tuple(shape))
    limit_axes(len(sizes))
    if any(size < 1 for size in sizes):
        raise CompileError(f"a tile cannot have shape {describe(sizes)}: every size must be at least 1")
    limit_elements(sizes)
    return Type(dtype, sizes)


def spread_arguments(arguments: tuple[object, ...]) -> tuple[object, ...]:
    """The arguments of a method such as `reshape`, which takes them one by one or as one tuple."""
    return as_tuple(arguments[0]) if len(arguments) == 1 else arguments


# Axes


def as_axis(axis: object, rank: int) -> int:
    number = comptime_int(axis, "an axis")
    if not -rank <= number < rank:
        raise CompileError(f"axis {number} is out of range for {rank} axes")
    return number % rank


def reduced_axes(axis: object, rank: int) -> list[int]:
    """The axes that a reduction's `axis` names, in order."""
    if axis is None:
        return list(range(rank))
    axes = [as_axis(item, rank) for item in as_tuple(axis)]
    if len(set(axes)) != len(axes):
        raise CompileError(f"axis {axis} names an axis twice")
    return sorted(axes)


def permutation(arguments: tuple[object, ...], rank: int) -> tuple[int, ...]:
    """The arguments of a `transpose` method as an order of axes."""
    axes = spread_arguments(arguments)
    order = tuple(as_axis(axis, rank) for axis in axes) or tuple(reversed(range(rank)))
    if sorted(order) != list(range(rank)):
        raise CompileError(f"transpose needs each of the {rank} axes once, not {axes}")
    return order


def swapped(first: object, second: object, rank: int) -> tuple[int, ...]:
    """The order of axes that `swapaxes` gives."""
    a, b = as_axis(first, rank), as_axis(second, rank)
    return tuple({a: b, b: a}.get(axis, axis) for axis in range(rank))


# Subscripts


def subscript_items(key: object) -> tuple[object, ...]:
    """A tuple has an entry for each axis, but a list is one entry."""
    return (key,) if isinstance(key, List) else as_tuple(key)


def indexed_axes(key: object) -> int:
    """How many of its owner's axes a subscript names."""
    return sum(item is not None and item is not Ellipsis for item in as_tuple(key))


def keeps_axis(item: object) -> bool:
    """Whether this entry of a subscript gives the result an axis."""
    return item is None or isinstance(item, slice)


def expand_key(key: object, rank: int) -> list[object]:
    """A subscript with one entry for every axis, and a None for every new one."""
    if isinstance(key, List):
        raise CompileError("a list cannot be a subscript", "write x[i, j] for an element, or x.gather(rows) for rows")
    items = list(as_tuple(key))
    omitted = rank - indexed_axes(key)
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if omitted < 0 or len(ellipses) > 1:
        raise CompileError(f"too many indices for {rank} axes")
    limit_axes(omitted + sum(map(keeps_axis, items)))
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * omitted
    return items


# Broadcasting


def reshape(value: Value, shape: tuple[int, ...]) -> Value:
    """The same elements in another shape. A scalar counts as one element."""
    return broadcasting.reshape(builder(), value, shape)


def broadcast(value: Value, shape: tuple[int, ...]) -> Value:
    if value.shape == shape:
        return value
    if broadcasting.common_shape(value.shape, shape) != shape:
        raise CompileError(f"shape {value.shape} does not broadcast to {shape}")
    return broadcasting.broadcast(builder(), value, shape)


def elementwise(name: str, *operands: Value) -> Value:
    """Apply an op to operands that already have the right element types."""
    result = broadcasting.elementwise(builder(), name, *operands)
    limit_elements(result.shape)
    return result
