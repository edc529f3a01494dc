"""A kernel's reads and writes of a tensor: one element at a time, or a tile."""

import math

from rudac.dsl.state.trace import builder, current, kernel_builder
from rudac.dsl.values.conversion import as_index, coerce, convert
from rudac.dsl.values.kinds import TRUE, TensorView, as_tuple, describe, is_number, is_tile, rank_error
from rudac.dsl.values.operators import apply
from rudac.dsl.values.promotion import dtype_of
from rudac.dsl.values.shapes import broadcast, reshape, tile_type
from rudac.dsl.values.specialise import static_size, unclamped_length
from rudac.dsl.values.tensors import element_indices, require_mutable, subview
from rudac.dsl.values.tiles import as_tile, iota
from rudac.errors import CompileError
from rudac.ir.accessors import View
from rudac.ir.core import Block, Type, Value, constant
from rudac.ir.dtypes import BOOL, I64
from rudac.ir.transforms.broadcasting import common_shape
from rudac.ir.transforms.gathering import emit_gather, emit_view, merge_indices


def readable(tensor: TensorView) -> Value:
    """The tensor as the operand of an op."""
    return emit_view(builder(), tensor.view)


def writable(tensor: TensorView) -> Value:
    """The tensor as the operand of an op that writes to it."""
    require_mutable(tensor)
    return readable(tensor)


def as_element(value: object, tensor: TensorView) -> Value:
    return coerce(value, tensor.dtype, f"'{tensor.name}'")


# Elements


def read(tensor: TensorView, indices: list[Value]) -> Value:
    return kernel_builder("reading an element").value("read", [readable(tensor), *indices], Type(tensor.dtype))


def write(tensor: TensorView, key: object, value: object) -> None:
    indices = element_indices(tensor, key)
    if is_tile(value) or any(isinstance(item, slice) for item in as_tuple(key)):
        raise CompileError("assignment writes one element of a tensor", "write a tile with x.store(offsets, tile)")
    if indices is None:
        raise rank_error(tensor, "this subscript, which must pick out one element,")
    element = as_element(value, tensor)
    kernel_builder("writing an element").emit("write", [writable(tensor), *indices, element])


# Tiles


def _offsets(tensor: TensorView, offsets: object, shape: tuple[int, ...]) -> list[Value]:
    given = as_tuple(offsets)
    if not given or len(given) != len(shape):
        raise CompileError(f"{len(given)} offsets do not match a tile of shape {shape}", "give one for each axis")
    if len(shape) != tensor.rank:
        raise rank_error(tensor, f"a tile of shape {shape}")
    return [as_index(offset, "an offset") for offset in given]


def _fill(tensor: TensorView, fill: object) -> Value:
    if is_tile(fill):
        raise CompileError("fill must be a scalar")
    return as_element(fill, tensor)


def load(tensor: TensorView, offsets: object, shape: object, fill: object) -> Value:
    type = tile_type(tensor.dtype, shape)
    operands = [readable(tensor), *_offsets(tensor, offsets, type.shape), _fill(tensor, fill)]
    return kernel_builder("load").value("load", operands, type)


def store(tensor: TensorView, offsets: object, tile: object, mask: object) -> None:
    value = as_element(as_tile(tile, "store"), tensor)
    flags = coerce(True if mask is None else mask, BOOL, "a mask")
    if flags.shape:
        flags = broadcast(flags, value.shape)
    builder().emit("store", [writable(tensor), *_offsets(tensor, offsets, value.shape), value, flags])


def _rows(tensor: TensorView, rows: object, what: str) -> list[Value]:
    indices = as_tuple(rows)
    if not any(map(is_tile, indices)):
        as_tile(rows, what)  # This raises the error.
    if len(indices) > tensor.rank or not all(dtype_of(index).is_integer for index in indices):
        raise CompileError(f"{what} needs a tile of integers, and a tensor with at least one axis for each tile")
    return [convert(index, I64) for index in indices]


def gather(tensor: TensorView, rows: object, fill: object) -> Value:
    return _gather(tensor.view, _rows(tensor, rows, "gather"), _fill(tensor, fill))


def _gather(view: View, indices: list[Value], fill: Value) -> Value:
    view, rows = merge_indices(builder(), view, indices)
    row_count, *row_sizes = view.sizes
    lengths = [unclamped_length(size) for size in row_sizes]
    row_shape = tuple(length or static_size(size) for length, size in zip(lengths, row_sizes, strict=True))
    type = tile_type(view.buffer.dtype, rows.shape + row_shape)
    if not any(lengths):
        return emit_gather(builder(), view, rows, fill, type)

    # The rows are slices, which the tensor's end may cut short. Only then are they read element by element.
    is_full = TRUE
    for size, length in zip(row_sizes, row_shape, strict=True):
        is_full = apply("and", is_full, apply("eq", size, length))
    with builder().inside(Block()) as by_rows:
        full = view._replace(sizes=[row_count, *map(constant, row_shape)])
        builder().emit("yield", [emit_gather(builder(), full, rows, fill, type)])
    with builder().inside(Block()) as by_elements:
        grid = [reshape(rows, rows.shape + (1,) * len(row_shape))]
        for axis, length in enumerate(row_shape):
            grid.append(reshape(iota(length), (length,) + (1,) * (len(row_shape) - axis - 1)))
        builder().emit("yield", [_gather(view, grid, fill)])
    return builder().emit("if", [is_full], [type], [by_rows, by_elements]).result


def prefetch_rows(tensor: TensorView, rows: object) -> None:
    indices = _rows(tensor, rows, "rd.prefetch")
    if tensor.rank > len(indices) + 1:
        raise rank_error(tensor, "this index, which must pick out rows or elements,")
    view, merged = merge_indices(builder(), tensor.view, indices)
    if len(view.sizes) == 1:
        view = view._replace(sizes=[*view.sizes, constant(1)], strides=[*view.strides, constant(1)])
    count, length = math.prod(merged.shape), unclamped_length(view.sizes[1]) or static_size(view.sizes[1])
    if length and not current().machine.is_gpu:
        operands = [emit_view(builder(), view), reshape(merged, (count,))]
        builder().emit("prefetch_rows", operands, shape=(count, length))


def require_atomics(tensor: TensorView) -> None:
    if tensor.buffer.defined_by("local"):
        raise CompileError(f"an atomic needs a Mut tensor or a shared array, not {tensor}")
    if tensor.dtype.bits < 32:
        raise CompileError(f"there are no atomics on {tensor.dtype}", "accumulate in an array of 32 or 64 bits")


def _scatter(view: View, indices: list[Value], tile: Value, mask: object, kind: str | None) -> None:
    flags = coerce(True if mask is None else mask, BOOL, "a mask")
    operands = [emit_view(builder(), view), *indices, tile, broadcast(flags, tile.shape) if flags.shape else flags]
    builder().emit("scatter", operands, **{"kind": kind} if kind else {})


def scatter(tensor: TensorView, rows: object, tile: object, mask: object, kind: str | None = None) -> None:
    """The tile's last axes are those of a row, and the others broadcast with `rows`."""
    kernel_builder("scatter")
    require_mutable(tensor)
    if kind:
        require_atomics(tensor)
    view, places = merge_indices(builder(), tensor.view, _rows(tensor, rows, "scatter"))
    value, row_rank = as_element(tile, tensor), len(view.sizes) - 1
    if len(value.shape) < row_rank:
        raise rank_error(tensor, f"a scatter of {describe(value)}, which needs the {row_rank} axes of a row,")
    cut = len(value.shape) - row_rank
    leading = common_shape(places.shape, value.shape[:cut])
    value = broadcast(value, tile_type(value.dtype, leading + value.shape[cut:]).shape)
    _scatter(view, [broadcast(places, leading), *[constant(0)] * row_rank], value, mask, kind)


def update(tensor: TensorView, offsets: object, tile: object, mask: object, kind: str) -> None:
    """An atomic for each element of a tile. It is a scatter to the only row of `tensor[None]`."""
    kernel_builder(f"atomic_{kind}")
    require_mutable(tensor)
    require_atomics(tensor)
    if is_number(tile) and not is_tile(tile):
        raise CompileError(f"x.atomic_{kind} needs a tile", f"for one element, write rd.atomic_{kind}(x, index, value)")
    value = as_element(as_tile(tile, f"atomic_{kind}"), tensor)
    indices = [iota(1), *_offsets(tensor, offsets, value.shape)]
    _scatter(subview(tensor, None).view, indices, reshape(value, (1, *value.shape)), mask, kind)
