"""Subscripts that have tensors of indices in them, as in `table[ids]` and `x[rows, :, columns]`. They follow NumPy."""

from dataclasses import replace

import numpy as np

from rudac.dsl.builtins.tensor_ops.shapes import common_sizes, preferred_sizes
from rudac.dsl.state.trace import builder
from rudac.dsl.values import accesses, tensors
from rudac.dsl.values.comptime import evaluate, to_python
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import convert
from rudac.dsl.values.kinds import TensorView, is_number, rank_error
from rudac.dsl.values.shapes import expand_key, indexed_axes, limit_axes, subscript_items
from rudac.errors import CompileError
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL, I64, U64
from rudac.ir.faults import index_problem


def _as_item(item: object) -> object:
    if isinstance(item, tuple):
        numbers = to_python(item, "a list of indices", "make a tensor of them")
        item = evaluate(np.array, numbers) if item else np.zeros(0, np.int64)
    item = lift_array(item)
    if isinstance(item, TensorView) and item.dtype is BOOL:
        raise CompileError(
            "a boolean mask cannot be a subscript, because sizes never depend on elements",
            "choose with rd.where(mask, x, 0), and assign with x[...] = rd.where(mask, y, x)",
        )
    if isinstance(item, TensorView) and not item.dtype.is_integer:
        raise CompileError(f"an index must be an integer, not {item}", "convert it with .astype(rd.i64)")
    return item


def index_items(key: object) -> tuple[object, ...]:
    """The entries of a subscript, with a tensor for each array or list of indices."""
    return tuple(map(_as_item, subscript_items(key)))


def _is_index(item: object) -> bool:
    return isinstance(item, TensorView) or is_number(item)


def _first_result_axis(items: tuple[object, ...], rank: int) -> int:
    """The indices' axes take the place of the axes that they index, if nothing lies between those. Else they lead."""
    positions = [position for position, item in enumerate(items) if _is_index(item)]
    if positions[-1] - positions[0] >= len(positions):
        return 0
    return next(axis for axis, item in enumerate(expand_key(items, rank)) if _is_index(item))


def checked_index(given: object, size: Value, problem: str) -> Value:
    """An element of a tensor of indices, counted from the start. It faults if it is out of range."""
    index = tensors.from_start(given, size)
    # The read makes the same test without signs, so a back end needs only one for both.
    is_inside = builder().apply("lt", *(builder().apply("bitcast", x, dtype=U64) for x in (index, size)))
    builder().emit("check", [is_inside, convert(given, I64), size], problem=problem)
    return index


class Gather:
    """A subscript as a map: the sizes of its result, the inputs `ids`, and the rule for an element."""

    def __init__(self, x: TensorView, items: tuple[object, ...]) -> None:
        if indexed_axes(items) > x.rank:
            raise rank_error(x, f"a subscript with {indexed_axes(items)} indices")
        ids = [item for item in items if isinstance(item, TensorView)]
        self.may_be_view = all(tensor.is_scalar.const is not False for tensor in ids)
        # All the other entries make a view, in which the tensors then index whole axes.
        expanded = expand_key(items, x.rank)
        table = tensors.subview(x, tuple(slice(None) if isinstance(item, TensorView) else item for item in expanded))
        self.table = replace(table, sizes=preferred_sizes(table))
        remaining = [item for item in expanded if not is_number(item)]
        self.axes = [axis for axis, item in enumerate(remaining) if isinstance(item, TensorView)]
        indexing = (item for item in expanded if item is not None)
        self.problems = [
            index_problem(x.name, axis) for axis, item in enumerate(indexing) if isinstance(item, TensorView)
        ]

        common = common_sizes(ids, f"the indices into '{x.name}'")
        others = tensors.without_axes(self.table, self.axes).sizes
        first = _first_result_axis(items, x.rank)
        self.id_axes = range(first, first + len(common))
        self.sizes = (*others[:first], *common, *others[first:])
        limit_axes(len(self.sizes))
        self.ids = [tensors.subview(tensor, (..., *[None] * len(others[first:]))) for tensor in ids]
        # Made here, the view is the host's, and not one for each element.
        accesses.readable(self.table)

    def element(self, place: list[Value], ids: list[object]) -> Value:
        indices = [index for axis, index in enumerate(place) if axis not in self.id_axes]
        for axis, given, problem in zip(self.axes, ids, self.problems, strict=True):
            indices.insert(axis, checked_index(given, self.table.sizes[axis], problem))
        return accesses.read(self.table, indices)
