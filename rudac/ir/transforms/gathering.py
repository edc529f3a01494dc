"""Gathering by an index for each of several axes, with the `gather` op, which indexes only the first."""

from rudac.ir.accessors import View
from rudac.ir.builder import Builder
from rudac.ir.core import Type, Value, constant, view_type
from rudac.ir.dtypes import BOOL
from rudac.ir.transforms.broadcasting import Arithmetic


def emit_view(builder: Builder, view: View) -> Value:
    return builder.shared("view", view.operands, view_type(view.buffer.dtype, len(view.sizes)))


def emit_gather(builder: Builder, view: View, rows: Value, fill: Value, type: Type) -> Value:
    return builder.value("gather", [emit_view(builder, view), rows, fill], type)


def merge_indices(builder: Builder, view: View, indices: list[Value]) -> tuple[View, Value]:
    """Merge the indexed axes into one, which walks all the memory that they span. Returns that view and its indices.

    Where any index is out of range, so is the merged one.
    """
    count = len(indices)
    if count == 1:
        return view, indices[0]
    emit = Arithmetic(builder)
    lowest, span = constant(0), constant(1)
    position, is_inside = constant(0), constant(True, BOOL)
    for index, size, stride in zip(indices, view.sizes, view.strides, strict=False):
        reach = emit("mul", emit("sub", size, 1), stride)
        lowest = emit("add", lowest, emit("min", reach, 0))
        span = emit("add", span, emit("abs", reach))
        position = emit("add", position, emit("mul", index, stride))
        is_inside = emit("and", is_inside, emit.in_range(index, size))
    elements = constant(1)
    for size in view.sizes[:count]:
        elements = emit("mul", elements, size)
    merged = view._replace(
        sizes=[emit("select", emit("eq", elements, 0), 0, span), *view.sizes[count:]],
        strides=[constant(1), *view.strides[count:]],
        offset=emit("add", view.offset, lowest),
    )
    return merged, emit("select", is_inside, emit("sub", position, lowest), -1)
