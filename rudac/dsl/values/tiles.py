"""Tiles: small fixed-shape tensors that are values, and follow NumPy."""

import math
from collections.abc import Iterator
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from rudac.dsl.state.context import builder
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.operators import apply, select
from rudac.dsl.values.typing_rules import comptime_int, convert, describe, reshape
from rudac.errors import CompileError
from rudac.ir.core import Type, Value
from rudac.ir.dtypes import BOOL, I32, I64, accumulator

E = TypeVar("E", covariant=True)
Axis = int | tuple[int, ...] | None


def as_tile(value: Any, what: str) -> Value:
    if not rules.is_tile(value):
        raise CompileError(f"{what} needs a tile, not {describe(value)}", "x.load(offsets, shape) reads a tile")
    return value


def as_axis(axis: Any, rank: int) -> int:
    number = comptime_int(axis, "an axis")
    if not -rank <= number < rank:
        raise CompileError(f"axis {number} is out of range for {rank} axes")
    return number % rank


def reduced_axes(axis: Any, rank: int) -> list[int]:
    """The axes that a reduction's `axis` names, in order."""
    axes = range(rank) if axis is None else [as_axis(item, rank) for item in rules.as_tuple(axis)]
    if len(set(axes)) != len(axes):
        raise CompileError(f"axis {axis} names an axis twice")
    return sorted(axes)


def permutation(axes: tuple[Any, ...], rank: int) -> tuple[int, ...]:
    """The arguments of a `transpose` method as an order of axes."""
    axes = axes[0] if len(axes) == 1 and isinstance(axes[0], tuple) else axes
    order = tuple(as_axis(axis, rank) for axis in axes) or tuple(reversed(range(rank)))
    if sorted(order) != list(range(rank)):
        raise CompileError(f"transpose needs each of the {rank} axes once, not {axes}")
    return order


def expand_key(key: Any, rank: int) -> list[Any]:
    """A subscript with one entry for every axis, and a None for every new one."""
    if isinstance(key, rules.List):
        raise CompileError("a list cannot be a subscript", "write x[i, j] for an element, or x.gather(rows) for rows")
    items = list(rules.as_tuple(key))
    spare = rank - sum(item is not None and item is not Ellipsis for item in items)
    dots = [position for position, item in enumerate(items) if item is Ellipsis]
    if spare < 0 or len(dots) > 1:
        raise CompileError(f"too many indices for {rank} axes")
    rules.limit_axes(spare + sum(item is None or isinstance(item, slice) for item in items))
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * spare, *items[at + 1 :]]


def _dropping(tile: Value, axis: int) -> Type:
    return Type(tile.dtype, tile.shape[:axis] + tile.shape[axis + 1 :])


def _position(item: Any, size: int) -> Value:
    remedy = "choose by element with rd.where, or read rows of a tensor with x.gather(rows)"
    position = rules.index(item, "a tile's index", remedy)
    if position.const is None:
        return position
    if not -size <= position.const < size:
        raise CompileError(f"index {position.const} is out of range for an axis of size {size}")
    return convert(position.const % size, I64)


def _span(item: slice, size: int) -> range:
    bounds = [
        part if part is None else comptime_int(part, "a tile's slice") for part in (item.start, item.stop, item.step)
    ]
    span = range(size)[slice(*bounds)] if bounds[2] != 0 else range(0)
    if not span:
        raise CompileError("this slice is empty, and a tile cannot be")
    return span


def _slice(tile: Value, axis: int, span: range) -> Value:
    spans = [span if other == axis else range(size) for other, size in enumerate(tile.shape)]
    if span == range(tile.shape[axis]):
        return tile
    # A step that is never taken may be too long for an index.
    starts, steps = tuple(span.start for span in spans), tuple(span.step if span[1:] else 1 for span in spans)
    return builder().value("slice", [tile], Type(tile.dtype, tuple(map(len, spans))), starts=starts, steps=steps)


def get_item(tile: Value, key: Any) -> Value:
    shape: list[int] = []
    axis = 0
    for item in expand_key(key, len(tile.shape)):
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            tile = _slice(tile, axis, _span(item, tile.shape[axis]))
            shape.append(tile.shape[axis])
            axis += 1
        else:
            tile = builder().value(
                "extract", [tile, _position(item, tile.shape[axis])], _dropping(tile, axis), axis=axis
            )
    return reshape(tile, tuple(shape))


def with_item(tile: Value, key: Any, part: Any) -> Value:
    """The tile that `tile[key] = part` leaves behind."""
    items = expand_key(key, len(tile.shape))
    if any(item is None for item in items):
        raise CompileError("None cannot appear in the target of an assignment")
    if tile.dtype.is_weak and rules.dtype_of(part).is_float:
        tile = convert(tile, rules.common_dtype(tile, part))
    return _replace(tile, 0, items, rules.assign(part, tile.dtype, "this tile"))


def _replace(tile: Value, axis: int, items: list[Any], part: Value) -> Value:
    if not items:
        return rules.broadcast(part, tile.shape)
    item, size = items[0], tile.shape[axis]
    if not isinstance(item, slice):
        position = _position(item, size)
        old = builder().value("extract", [tile, position], _dropping(tile, axis), axis=axis)
        return builder().value("insert", [tile, _replace(old, axis, items[1:], part), position], tile.type, axis=axis)
    span = _span(item, size)
    if span.step != 1:
        raise CompileError("a slice that is assigned to must have step 1", "interleave with rd.stack and .reshape")
    before, after = ([_slice(tile, axis, rest)] if rest else [] for rest in (range(span.start), range(span.stop, size)))
    return concatenate([*before, _replace(_slice(tile, axis, span), axis + 1, items[1:], part), *after], axis)


def concatenate(tiles: list[Value], axis: Any) -> Value:
    axis = as_axis(axis, len(tiles[0].shape))
    if len({(len(tile.shape), _dropping(tile, axis).shape) for tile in tiles}) != 1:
        raise CompileError(f"cannot concatenate shapes {', '.join(str(tile.shape) for tile in tiles)} on axis {axis}")
    if len(tiles) == 1:
        return tiles[0]
    dtype, shape = rules.common_dtype(*tiles), list(tiles[0].shape)
    shape[axis] = sum(tile.shape[axis] for tile in tiles)
    parts = [convert(tile, dtype) for tile in tiles]
    return builder().value("concat", parts, rules.tile_type(dtype, tuple(shape)), axis=axis)


def _for_adding(tile: Value) -> Value:
    return convert(tile, rules.summed_as(tile.dtype))


def _reduce(kind: str, tile: Value, axis: Any, keepdims: Any) -> Any:
    rank = len(tile.shape)
    axes = reduced_axes(axis, rank)
    result = convert(tile, accumulator(tile.dtype))
    for done, number in enumerate(axes):
        result = builder().value("reduce", [result], _dropping(result, number - done), kind=kind, axis=number - done)
    result = convert(result, tile.dtype)
    if comptime_int(keepdims, "keepdims"):
        return reshape(result, tuple(1 if number in axes else size for number, size in enumerate(tile.shape)))
    return result


def _place_of(kind: str, tile: Value, axis: Any, keepdims: Any) -> Any:
    """Where the first extreme is. If there is a NaN, that is the extreme."""
    along = tile.shape
    if axis is not None:
        size, *later = tile.shape[as_axis(axis, len(tile.shape)) :]
        along = (size, *[1] * len(later))
    places = builder().value("iota", [], Type(I64, (math.prod(along),)))
    found = apply("or", apply("eq", tile, _reduce(kind, tile, axis, True)), apply("ne", tile, tile))
    # A tile has few enough elements for 32 bits, of which a vector holds twice as many.
    candidates = select(found, reshape(convert(places, I32), along), math.prod(along) - 1)
    return convert(_reduce("min", candidates, axis, keepdims), I64)


def cumsum(tile: Value, axis: Any) -> Value:
    if axis is None:
        tile, axis = reshape(tile, (math.prod(tile.shape),)), 0
    tile = _for_adding(tile)
    wide = convert(tile, accumulator(tile.dtype))
    return convert(builder().value("cumsum", [wide], wide.type, axis=as_axis(axis, len(tile.shape))), tile.dtype)


def matmul(left: Any, right: Any) -> Value:
    left, right = as_tile(left, "@"), as_tile(right, "@")
    if max(len(left.shape), len(right.shape)) > 2:
        raise CompileError("@ on tiles takes one or two axes", "loop over the leading axes")
    if left.shape[-1] != right.shape[0]:
        raise CompileError(f"cannot multiply shapes {left.shape} and {right.shape}: the inner sizes differ")
    dtype, depth = rules.common_dtype(left, right), right.shape[0]
    total = accumulator(dtype) if dtype.is_float else I32 if dtype.max <= I32.max else I64
    rows, columns = math.prod(left.shape[:-1]), math.prod(right.shape[1:])
    operands = [reshape(convert(left, dtype), (rows, depth)), reshape(convert(right, dtype), (depth, columns))]
    result = builder().value("dot", operands, rules.tile_type(total, (rows, columns)))
    return reshape(result, left.shape[:-1] + right.shape[1:])


class Tile(Generic[E]):
    """A fixed-shape tensor that a cube holds as a value. Operators, indexing and broadcasting follow NumPy."""

    def __init__(self, value: Value) -> None:
        self._value = value

    def __class_getitem__(cls, dtype: Any) -> Any:
        return GenericAlias(cls, dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> Any:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return self.transpose()

    def transpose(self, *axes: Any) -> Any:
        """The tile with its axes in the given order, or reversed."""
        order = permutation(axes, self.ndim)
        if order == tuple(range(self.ndim)):
            return self._value
        shape = tuple(self.shape[axis] for axis in order)
        return builder().value("transpose", [self._value], Type(self.dtype, shape), order=order)

    def reshape(self, *shape: Any) -> Any:
        """The same elements, in C order, in another shape. One size may be -1."""
        given = [
            comptime_int(size, "a tile's shape") for size in (rules.as_tuple(*shape) if len(shape) == 1 else shape)
        ]
        rest = max(1, math.prod(size for size in given if size != -1))
        sizes = tuple(self.size // rest if size == -1 else size for size in given)
        if given.count(-1) > 1 or math.prod(sizes) != self.size:
            raise CompileError(f"cannot reshape {self.shape} to {tuple(given)}")
        return reshape(self._value, rules.tile_type(self.dtype, sizes).shape)

    def astype(self, dtype: Any) -> Any:
        return rules.cast(self._value, rules.as_dtype(dtype))

    def sum(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return _reduce("add", _for_adding(self._value), axis, keepdims)

    def mean(self, axis: Axis = None, keepdims: bool = False) -> Any:
        """For integers it has the type that `/` gives them."""
        summed, dtype = rules.mean_dtypes(self.dtype)
        total = convert(_reduce("add", convert(self._value, summed), axis, keepdims), accumulator(dtype))
        count = math.prod(self.shape[number] for number in reduced_axes(axis, self.ndim))
        return convert(apply("div", total, count), dtype)

    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """The index of the first maximum, or of the first NaN."""
        return _place_of("max", self._value, axis, keepdims)

    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Any:
        """The index of the first minimum, or of the first NaN."""
        return _place_of("min", self._value, axis, keepdims)

    def max(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return _reduce("max", self._value, axis, keepdims)

    def min(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return _reduce("min", self._value, axis, keepdims)

    def any(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return _reduce("max", convert(self._value, BOOL), axis, keepdims)

    def all(self, axis: Axis = None, keepdims: bool = False) -> Any:
        return _reduce("min", convert(self._value, BOOL), axis, keepdims)

    if TYPE_CHECKING:
        # The tracer handles operators itself; these tell type checkers that they exist.
        def __getitem__(self, key: Any) -> Any: ...
        def __setitem__(self, key: Any, value: Any) -> None: ...
        def __len__(self) -> int: ...
        def __iter__(self) -> Iterator[Any]: ...
        def __neg__(self) -> "Tile[E]": ...
        def __add__(self, other: Any) -> "Tile[Any]": ...
        def __eq__(self, other: object) -> Any: ...

        __pos__ = __abs__ = __invert__ = __neg__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __pow__ = __rpow__ = __matmul__ = __add__
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __add__
        __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __ne__ = __eq__
