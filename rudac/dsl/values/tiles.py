"""Operations on tiles: small tensors of a fixed shape that are values, and follow NumPy."""

import math

from rudac.dsl.state.trace import builder
from rudac.dsl.values.comptime import as_dtype, comptime_int
from rudac.dsl.values.conversion import as_index, coerce, convert
from rudac.dsl.values.kinds import describe, is_tile
from rudac.dsl.values.operators import apply, select
from rudac.dsl.values.promotion import array_dtype, common_dtype, dtype_of, mean_dtypes, sum_dtype
from rudac.dsl.values.shapes import as_axis, broadcast, expand_key, reduced_axes, reshape, tile_type
from rudac.errors import CompileError
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import I32, I64, accumulator


def as_tile(value: object, what: str) -> Value:
    if not is_tile(value):
        raise CompileError(f"{what} needs a tile, not {describe(value)}", "x.load(offsets, shape) reads a tile")
    return value


def _without_axis(tile: Value, axis: int) -> Type:
    return Type(tile.dtype, tile.shape[:axis] + tile.shape[axis + 1 :])


# Making and rearranging


def full(shape: object, value: object, dtype: object) -> Value:
    type = tile_type(array_dtype(value) if dtype is None else as_dtype(dtype), shape)
    return broadcast(coerce(value, type.dtype, "this tile"), type.shape)


def iota(count: int) -> Value:
    """The integers from 0 up to `count`."""
    return builder().value("iota", [], tile_type(I64, count))


def transpose(tile: Value, order: tuple[int, ...]) -> Value:
    if order == tuple(range(len(order))):
        return tile
    shape = tuple(tile.shape[axis] for axis in order)
    return builder().value("transpose", [tile], Type(tile.dtype, shape), order=order)


def infer_shape(tile: Value, sizes: tuple[object, ...]) -> tuple[int, ...]:
    """What `reshape` was given, with a -1 worked out."""
    given = tuple(comptime_int(size, "a tile's shape") for size in sizes)
    count = math.prod(tile.shape)
    others = max(1, math.prod(size for size in given if size != -1))
    shape = tuple(count // others if size == -1 else size for size in given)
    if given.count(-1) > 1 or math.prod(shape) != count:
        raise CompileError(f"cannot reshape {tile.shape} to {given}")
    return tile_type(tile.dtype, shape).shape


def squeeze(tile: Value, axis: object) -> Value:
    axes = reduced_axes(axis, len(tile.shape))
    if axis is not None and any(tile.shape[number] != 1 for number in axes):
        raise CompileError(f"cannot squeeze axis {axis} of shape {tile.shape}: its size is not 1")
    return reshape(tile, tuple(size for number, size in enumerate(tile.shape) if size != 1 or number not in axes))


def concatenate(tiles: list[Value], axis: object) -> Value:
    first = tiles[0]
    along = as_axis(axis, len(first.shape))
    for tile in tiles:
        if len(tile.shape) != len(first.shape) or _without_axis(tile, along).shape != _without_axis(first, along).shape:
            shapes = ", ".join(str(tile.shape) for tile in tiles)
            raise CompileError(f"cannot concatenate shapes {shapes} on axis {along}")
    if len(tiles) == 1:
        return first
    dtype = common_dtype(*tiles)
    shape = list(first.shape)
    shape[along] = sum(tile.shape[along] for tile in tiles)
    parts = [convert(tile, dtype) for tile in tiles]
    return builder().value("concat", parts, tile_type(dtype, tuple(shape)), axis=along)


# Subscripts


def _index(item: object, size: int) -> Value:
    remedy = "choose by element with rd.where, or read rows of a tensor with x.gather(rows)"
    index = as_index(item, "a tile's index", remedy)
    if index.const is None:
        return index
    if not -size <= index.const < size:
        raise CompileError(f"index {index.const} is out of range for an axis of size {size}")
    return constant(index.const % size)


def _span(item: slice, size: int) -> range:
    """The positions that a slice picks."""
    start, stop, step = (
        None if bound is None else comptime_int(bound, "a tile's slice") for bound in (item.start, item.stop, item.step)
    )
    if step == 0 or not (span := range(size)[start:stop:step]):
        raise CompileError("this slice is empty, and a tile cannot be")
    return span


def _slice(tile: Value, axis: int, span: range) -> Value:
    spans = [range(size) for size in tile.shape]
    if span == spans[axis]:
        return tile
    spans[axis] = span
    starts = tuple(span.start for span in spans)
    # A step that is never taken may be too long for an index.
    steps = tuple(span.step if len(span) > 1 else 1 for span in spans)
    return builder().value("slice", [tile], Type(tile.dtype, tuple(map(len, spans))), starts=starts, steps=steps)


def _extract(tile: Value, axis: int, index: Value) -> Value:
    return builder().value("extract", [tile, index], _without_axis(tile, axis), axis=axis)


def get_item(tile: Value, key: object) -> Value:
    shape = []
    axis = 0
    for item in expand_key(key, len(tile.shape)):
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            tile = _slice(tile, axis, _span(item, tile.shape[axis]))
            shape.append(tile.shape[axis])
            axis += 1
        else:
            tile = _extract(tile, axis, _index(item, tile.shape[axis]))
    return reshape(tile, tuple(shape))


def with_item(tile: Value, key: object, part: object) -> Value:
    """The tile that `tile[key] = part` leaves behind."""
    items = expand_key(key, len(tile.shape))
    if any(item is None for item in items):
        raise CompileError("None cannot appear in the target of an assignment")
    if tile.dtype.is_weak and dtype_of(part).is_float:
        tile = convert(tile, common_dtype(tile, part))
    return _replace(tile, 0, items, coerce(part, tile.dtype, "this tile"))


def _replace(tile: Value, axis: int, items: list[object], part: Value) -> Value:
    """Put `part` where the items, which start at `axis`, point."""
    if not items:
        return broadcast(part, tile.shape)
    item, *later = items
    size = tile.shape[axis]
    if not isinstance(item, slice):
        index = _index(item, size)
        updated = _replace(_extract(tile, axis, index), axis, later, part)
        return builder().value("insert", [tile, updated, index], tile.type, axis=axis)
    span = _span(item, size)
    if span.step != 1:
        raise CompileError("a slice that is assigned to must have step 1", "interleave with rd.stack and .reshape")
    before = [_slice(tile, axis, range(span.start))] if span.start > 0 else []
    after = [_slice(tile, axis, range(span.stop, size))] if span.stop < size else []
    updated = _replace(_slice(tile, axis, span), axis + 1, later, part)
    return concatenate([*before, updated, *after], axis)


# Reductions and products


def reduce(kind: str, tile: Value, axis: object, keepdims: object) -> Value:
    """`kind` is "add", "min" or "max". The result has the tile's element type."""
    axes = reduced_axes(axis, len(tile.shape))
    result = convert(tile, accumulator(tile.dtype))
    for removed, original in enumerate(axes):
        along = original - removed
        result = builder().value("reduce", [result], _without_axis(result, along), kind=kind, axis=along)
    result = convert(result, tile.dtype)
    if comptime_int(keepdims, "keepdims"):
        return reshape(result, tuple(1 if number in axes else size for number, size in enumerate(tile.shape)))
    return result


def mean(tile: Value, axis: object, keepdims: object) -> Value:
    summed_in, dtype = mean_dtypes(tile.dtype)
    total = convert(reduce("add", convert(tile, summed_in), axis, keepdims), accumulator(dtype))
    count = math.prod(tile.shape[number] for number in reduced_axes(axis, len(tile.shape)))
    return convert(apply("div", total, count), dtype)


def variance(tile: Value, axis: object, ddof: object, keepdims: object, is_root: bool) -> Value:
    _, dtype = mean_dtypes(tile.dtype)
    wide = convert(tile, accumulator(dtype))
    deviations = apply("sub", wide, mean(wide, axis, keepdims=True))
    count = math.prod(tile.shape[number] for number in reduced_axes(axis, len(tile.shape)))
    total = reduce("add", apply("mul", deviations, deviations), axis, keepdims)
    result = apply("div", total, apply("max", apply("sub", count, ddof), 0))
    return convert(apply("sqrt", result) if is_root else result, dtype)


def arg_extreme(kind: str, tile: Value, axis: object, keepdims: object) -> Value:
    """The index of the first minimum or maximum. If there is a NaN, that is the extreme."""
    if axis is None:
        index_shape = tile.shape
    else:
        size, *later = tile.shape[as_axis(axis, len(tile.shape)) :]
        index_shape = (size,) + (1,) * len(later)
    count = math.prod(index_shape)
    indices = iota(count)
    is_extreme = apply("or", apply("eq", tile, reduce(kind, tile, axis, True)), apply("ne", tile, tile))
    # A tile has few enough elements for 32 bits, of which a vector holds twice as many.
    candidates = select(is_extreme, reshape(convert(indices, I32), index_shape), count - 1)
    return convert(reduce("min", candidates, axis, keepdims), I64)


def cumsum(tile: Value, axis: object) -> Value:
    if axis is None:
        tile = reshape(tile, (math.prod(tile.shape),))
        axis = 0
    dtype = sum_dtype(tile.dtype)
    wide = convert(convert(tile, dtype), accumulator(dtype))
    return convert(builder().value("cumsum", [wide], wide.type, axis=as_axis(axis, len(tile.shape))), dtype)


def matmul(left: object, right: object, tf32: bool = False) -> Value:
    a, b = as_tile(left, "@"), as_tile(right, "@")
    if max(len(a.shape), len(b.shape)) > 2:
        raise CompileError("@ on tiles takes one or two axes", "loop over the leading axes")
    if a.shape[-1] != b.shape[0]:
        raise CompileError(f"cannot multiply shapes {a.shape} and {b.shape}: the inner sizes differ")
    dtype = common_dtype(a, b)
    if dtype.is_float:
        result_dtype = accumulator(dtype)
    else:
        result_dtype = I32 if dtype.max <= I32.max else I64
    rows, depth, columns = math.prod(a.shape[:-1]), b.shape[0], math.prod(b.shape[1:])
    matrices = [reshape(convert(a, dtype), (rows, depth)), reshape(convert(b, dtype), (depth, columns))]
    attrs = {"tf32": True} if tf32 else {}
    result = builder().value("dot", matrices, tile_type(result_dtype, (rows, columns)), **attrs)
    return reshape(result, a.shape[:-1] + b.shape[1:])
