"""Operations on tiles: small tensors of a fixed shape that are values, and follow NumPy."""

import math
from collections.abc import Callable, Sequence

from rudac.dsl.state.trace import builder
from rudac.dsl.values.comptime import as_dtype, comptime_int
from rudac.dsl.values.conversion import as_index, coerce, convert
from rudac.dsl.values.kinds import TRUE, as_number, describe, is_tile
from rudac.dsl.values.operators import apply, select
from rudac.dsl.values.promotion import array_dtype, common_dtype, dtype_of, mean_dtypes, sum_dtype
from rudac.dsl.values.shapes import as_axis, broadcast, expand_key, reduced_axes, reshape, tile_type
from rudac.errors import CompileError
from rudac.ir.core import INDEX, Block, Type, Value, constant
from rudac.ir.dtypes import I32, I64, U64, DType, accumulator
from rudac.ir.transforms.broadcasting import common_shape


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


def from_nested(items: object, dtype: object) -> Value:
    """The tile of nested tuples of numbers or tiles, as `np.array` makes it."""

    def leaves(item: object) -> list[object]:
        if not isinstance(item, tuple):
            return [as_number(item)]
        if not item:
            raise CompileError("a tile cannot be empty")
        return [leaf for part in item for leaf in leaves(part)]

    def build(item: object) -> Value:
        if not isinstance(item, tuple):
            return coerce(item, element_type, "this tile")
        parts = [build(part) for part in item]
        if len({part.shape for part in parts}) > 1:
            raise CompileError(f"the items of a tile must have one shape, not {describe(tuple(parts))}")
        return concatenate([reshape(part, (1, *part.shape)) for part in parts], 0)

    numbers = leaves(items)
    element_type = array_dtype(Value(Type(common_dtype(*numbers)))) if dtype is None else as_dtype(dtype)
    return build(items)


def repeat(start: int, stop: int, inits: Sequence[Value], body: Callable[..., Sequence[Value]]) -> list[Value]:
    """A loop that is not unrolled. `body` takes the index and the carried values, and returns the next ones."""
    types = [init.type for init in inits]
    with builder().inside(Block([Value(type) for type in (INDEX, *types)])) as block:
        builder().emit("yield", [TRUE, *body(*block.params)])
    return builder().emit("for", [constant(start), constant(stop), constant(1), *inits], types, [block]).results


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


def slice_axis(tile: Value, axis: int, span: range) -> Value:
    spans = [range(size) for size in tile.shape]
    if span == spans[axis]:
        return tile
    spans[axis] = span
    starts = tuple(span.start for span in spans)
    # A step that is never taken may be too long for an index.
    steps = tuple(span.step if len(span) > 1 else 1 for span in spans)
    return builder().value("slice", [tile], Type(tile.dtype, tuple(map(len, spans))), starts=starts, steps=steps)


def extract(tile: Value, axis: int, index: Value) -> Value:
    return builder().value("extract", [tile, index], _without_axis(tile, axis), axis=axis)


def insert(tile: Value, axis: int, index: Value, part: Value) -> Value:
    return builder().value("insert", [tile, part, index], tile.type, axis=axis)


def get_item(tile: Value, key: object) -> Value:
    shape = []
    axis = 0
    for item in expand_key(key, len(tile.shape)):
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            tile = slice_axis(tile, axis, _span(item, tile.shape[axis]))
            shape.append(tile.shape[axis])
            axis += 1
        else:
            tile = extract(tile, axis, _index(item, tile.shape[axis]))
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
        updated = _replace(extract(tile, axis, index), axis, later, part)
        return insert(tile, axis, index, updated)
    span = _span(item, size)
    if span.step != 1:
        raise CompileError("a slice that is assigned to must have step 1", "interleave with rd.stack and .reshape")
    before = [slice_axis(tile, axis, range(span.start))] if span.start > 0 else []
    after = [slice_axis(tile, axis, range(span.stop, size))] if span.stop < size else []
    updated = _replace(slice_axis(tile, axis, span), axis + 1, later, part)
    return concatenate([*before, updated, *after], axis)


def take_along_axis(tile: Value, indices: Value, axis: int, may_be_outside: bool = True) -> Value:
    """As in NumPy, a negative index counts from the end. One that is out of range faults, and gives 0."""
    size = tile.shape[axis]
    others = common_shape(_without_axis(tile, axis).shape, _without_axis(indices, axis).shape)
    source, places = (broadcast(x, (*others[:axis], x.shape[axis], *others[axis:])) for x in (tile, indices))
    type = tile_type(tile.dtype, places.shape)
    if not may_be_outside:
        return builder().value("take", [source, places], type, axis=axis)
    is_inside = apply("lt", places, size)
    if places.dtype is not U64:
        is_inside = apply("and", is_inside, apply("le", -size, places))
    builder().emit("check", [reduce("min", is_inside, None, False)], problem="an index into a tile is out of range")
    wide = convert(places, I64)
    from_start = select(apply("lt", wide, 0), apply("add", wide, size), wide)
    return select(is_inside, builder().value("take", [source, from_start], type, axis=axis), constant(0, tile.dtype))


def sort_integers(tile: Value, axis: int) -> Value:
    """The op takes a power of two, so the rest is padded with what sorts last."""
    size = tile.shape[axis]
    if padding := (1 << (size - 1).bit_length()) - size:
        shape = (*tile.shape[:axis], padding, *tile.shape[axis + 1 :])
        tile = concatenate([tile, broadcast(constant(tile.dtype.max, tile.dtype), shape)], axis)
    return slice_axis(builder().value("sort", [tile], tile.type, axis=axis), axis, range(size))


# Reductions and products


def reduce(kind: str, tile: Value, axis: object, keepdims: object) -> Value:
    """`kind` is "add", "mul", "min" or "max". The result has the tile's element type."""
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
    if a.shape[-1] != b.shape[-2:][0]:
        raise CompileError(f"cannot multiply shapes {a.shape} and {b.shape}: the inner sizes differ")
    dtype = common_dtype(a, b)
    if dtype.is_float:
        result_dtype = accumulator(dtype)
    else:
        result_dtype = I32 if dtype.max <= I32.max else I64
    if len(b.shape) > 2:
        return _batched_matmul(convert(a, dtype), convert(b, dtype), result_dtype)
    rows, depth, columns = math.prod(a.shape[:-1]), b.shape[0], math.prod(b.shape[1:])
    matrices = [reshape(convert(a, dtype), (rows, depth)), reshape(convert(b, dtype), (depth, columns))]
    attrs = {"tf32": True} if tf32 else {}
    result = builder().value("dot", matrices, tile_type(result_dtype, (rows, columns)), **attrs)
    return reshape(result, a.shape[:-1] + b.shape[1:])


def _batched_matmul(a: Value, b: Value, dtype: DType) -> Value:
    """A loop of products, over the leading axes that both operands broadcast to."""
    batch, matrix = common_shape(a.shape[:-2], b.shape[:-2]), (*a.shape[-2:-1], b.shape[-1])
    count = math.prod(batch)
    result = broadcast(constant(0, dtype), tile_type(dtype, (count, *matrix)).shape)

    def stacked(tile: Value) -> Callable[[Value], Value]:
        if math.prod(tile.shape[:-2]) == 1:
            only = reshape(tile, tile.shape[-2:])
            return lambda index: only
        stack = reshape(broadcast(tile, (*batch, *tile.shape[-2:])), (count, *tile.shape[-2:]))
        return lambda index: extract(stack, 0, index)

    left, right = stacked(a), stacked(b)
    (result,) = repeat(0, count, [result], lambda at, done: [insert(done, 0, at, matmul(left(at), right(at)))])
    return reshape(result, (*batch, *matrix))
