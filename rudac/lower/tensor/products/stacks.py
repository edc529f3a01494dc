"""Stacks of matrices whose elements a scalar region computes: a product's operands, and its result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from rudac.ir.accessors import View
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Type, Value, constant
from rudac.ir.dtypes import BOOL, I64, DType
from rudac.ir.transforms.broadcasting import broadcast, reshape
from rudac.ir.transforms.lifting import lift
from rudac.lower.tensor.writer import Expr, Operand, Writer

#: The axes of a matrix, in a stack of any rank.
ROWS, COLUMNS = -2, -1

Item = TypeVar("Item")
#: The indices of an element, or of the first element of a tile.
Place = Sequence[Expr]
Shape = tuple[int, int]


def swap_last(items: Sequence[Item]) -> list[Item]:
    return [*items[:ROWS], items[COLUMNS], items[ROWS]]


def transposed(view: View) -> View:
    return view._replace(sizes=swap_last(view.sizes), strides=swap_last(view.strides))


def contiguous_axis(view: View) -> int | None:
    """The axis of the matrices along which neighbours are known to be adjacent."""
    return next((axis for axis in (COLUMNS, ROWS) if view.strides[axis].const == 1), None)


def stretched(host: Writer, view: View, sizes: Sequence[Value]) -> View:
    """The view, broadcast to these sizes by strides of 0.

    A contiguous axis of the matrices keeps its own size and its stride, so that it can still be read by vectors.
    """
    new_sizes, strides = list(sizes), list(view.strides)
    for axis in range(-len(sizes), 0):
        size, stride = view.sizes[axis], view.strides[axis]
        if size.const == 1:
            strides[axis] = constant(0)
        elif size.key == sizes[axis].key or size.const is not None:
            continue
        elif axis >= ROWS and stride.const == 1:
            new_sizes[axis] = size
        else:
            strides[axis] = host.select(host(size).equals(1), 0, stride).value
    return view._replace(sizes=new_sizes, strides=strides)


def allocate(host: Writer, sizes: Sequence[Value], dtype: DType, is_needed: Expr | None = None) -> View:
    """A temporary in C order. It takes no memory unless it is needed."""
    count = host.product(sizes) if is_needed is None else host.select(is_needed, host.product(sizes), 0)
    buffer = host.alloc(count, dtype)
    strides = [host.product(sizes[axis + 1 :]).value for axis in range(len(sizes))]
    return View(buffer, constant(True, BOOL), constant(0), list(sizes), strides)


def unravel(number: Expr, sizes: Sequence[Operand]) -> list[Expr]:
    """The indices of the element of that number, in C order."""
    indices = []
    for size in reversed(sizes[1:]):
        is_one = number.writer(size).const == 1
        indices.append(number.writer(0) if is_one else number % size)
        number //= size
    return [number, *reversed(indices)] if sizes else []


def _position(writer: Writer, view: View, indices: Sequence[Operand]) -> Expr:
    """Where an element is in the buffer. Indices that are left off the end count as 0."""
    position = writer(view.offset)
    for index, stride in zip(indices, view.strides, strict=False):
        position += writer(index) * stride
    return position


def read(writer: Writer, view: View, indices: Sequence[Operand]) -> Expr:
    return writer.read(view.buffer, _position(writer, view, indices))


def write(writer: Writer, view: View, indices: Sequence[Operand], element: Expr) -> None:
    writer.write(view.buffer, _position(writer, view, indices), element)


def matrix_at(writer: Writer, view: View, batch: Place) -> Value:
    """A view of one matrix of a stack."""
    return writer.view(view.buffer, _position(writer, view, batch), view.sizes[ROWS:], view.strides[ROWS:])


def _inline(builder: Builder, body: Block, arguments: Sequence[Value]) -> Value:
    values = dict(zip(body.params, arguments, strict=True))
    for op in body.statements:
        builder.clone(op, values)
    (result,) = body.yields
    return values.get(result, result)


def positions(writer: Writer, start: Expr, shape: Shape, axis: int) -> Value:
    """A tile's row or column numbers, as a tile with size 1 on the other axis."""
    builder, length = writer.builder, shape[axis]
    numbers = builder.apply("add", builder.value("iota", [], Type(I64, (length,))), start.value)
    return reshape(builder, numbers, (length, 1) if axis == ROWS else (1, length))


@dataclass(frozen=True)
class Stack:
    """Each element is what `body` yields. Without a body, it is that of the one input.

    The body takes an index for each of `index_axes`, where None stands for 0, and then an element of each input. An
    input that is None is the product itself. The others have been `stretched` to `sizes`.
    """

    sizes: list[Value]
    inputs: list[View | None]
    body: Block | None = None
    index_axes: Sequence[int | None] = ()

    @property
    def views(self) -> list[View]:
        return [view for view in self.inputs if view is not None]

    @property
    def _main_view(self) -> View:
        """The input that matters most: of those that vary along both axes, the one of the narrowest type."""

        def rank(view: View) -> tuple[int, int]:
            return sum(stride.const == 0 for stride in view.strides[ROWS:]), view.buffer.dtype.bits

        return min(self.views, key=rank)

    @property
    def contiguous_axis(self) -> int | None:
        return contiguous_axis(self._main_view)

    def transposed(self) -> "Stack":
        swapped: dict[int | None, int] = {ROWS: COLUMNS, COLUMNS: ROWS}
        return replace(
            self,
            sizes=swap_last(self.sizes),
            inputs=[view and transposed(view) for view in self.inputs],
            index_axes=[swapped.get(axis, axis) for axis in self.index_axes],
        )

    def _doubtful_axis(self, view: View) -> int | None:
        """The axis along which only the run tells whether an input is broadcast."""
        return next((axis for axis in (COLUMNS, ROWS) if view.sizes[axis].key != self.sizes[axis].key), None)

    def usual_cases(self, writer: Writer, axis: int) -> list[tuple[Expr, "Stack"]]:
        """Stacks that leave no doubt about broadcasting along an axis, each with when it is equal to this one.

        Either no input is broadcast, or all but the main one are. At most one of the conditions holds.
        """
        doubtful = [view for view in self.views if self._doubtful_axis(view) == axis]

        def case(broadcast_views: list[View]) -> tuple[Expr, Stack]:
            holds, inputs = writer(True), list(self.inputs)
            for number, view in enumerate(inputs):
                if view is None or view not in doubtful:
                    continue
                is_whole = writer(view.sizes[axis]).equals(self.sizes[axis])
                holds &= ~is_whole if view in broadcast_views else is_whole
                strides = list(view.strides)
                strides[axis] = constant(0 if view in broadcast_views else 1)
                inputs[number] = view._replace(sizes=self.sizes, strides=strides)
            return holds, replace(self, inputs=inputs)

        others = [view for view in doubtful if view != self._main_view]
        return [case([]), case(others)] if others else [case([])]

    # Elements

    def _read(self, writer: Writer, view: View, places: Sequence[Place], lane_axis: int | None) -> list[Expr]:
        def read_all(fixed_axis: int | None = None) -> list[Expr]:
            elements = []
            for place in places:
                indices = [0 if axis == fixed_axis else place[axis] for axis in range(-len(place), 0)]
                elements.append(read(writer, view, indices))
            return elements

        axis = self._doubtful_axis(view)
        if axis is None:
            return read_all()
        is_broadcast = writer(view.sizes[axis]).equals(1)
        if axis == lane_axis:
            return writer.branch(is_broadcast, partial(read_all, axis), read_all)
        strides = list(view.strides)
        strides[axis] = writer.select(is_broadcast, 0, 1).value
        return [read(writer, view._replace(strides=strides), place) for place in places]

    def elements(
        self, writer: Writer, places: Sequence[Place], products: Sequence[Expr] = (), lane_axis: int | None = COLUMNS
    ) -> list[Expr]:
        """The element at each place. `products` has the product's, if that is an input.

        Reads keep a constant stride along the `lane_axis`, so that units that are neighbours there can read a vector.
        """
        by_input = [
            list(products) if view is None else self._read(writer, view, places, lane_axis) for view in self.inputs
        ]
        if self.body is None:
            return by_input[0]
        results = []
        for number, place in enumerate(places):
            indices = [writer(0) if axis is None else place[axis] for axis in self.index_axes]
            arguments = [*indices, *(elements[number] for elements in by_input)]
            results.append(writer(_inline(writer.builder, self.body, [argument.value for argument in arguments])))
        return results

    # Tiles

    def _load(self, writer: Writer, view: View, corner: Place, shape: Shape) -> Value:
        matrix = matrix_at(writer, view, corner[:ROWS])

        def load(*fixed_axes: int) -> list[Expr]:
            starts: list[Operand] = list(corner[ROWS:])
            extents = list(shape)
            for axis in (ROWS, COLUMNS):
                if axis in fixed_axes or view.strides[axis].const == 0:
                    starts[axis], extents[axis] = 0, 1
            dtype = view.buffer.dtype
            tile = writer.op("load", [matrix, *starts, constant(0, dtype)], Type(dtype, tuple(extents)))
            return [writer(broadcast(writer.builder, tile.value, shape))]

        axis = self._doubtful_axis(view)
        (tile,) = (
            load() if axis is None else writer.branch(writer(view.sizes[axis]).equals(1), partial(load, axis), load)
        )
        return tile.value

    def tile(self, writer: Writer, corner: Place, shape: Shape, product: Value | None = None) -> Value:
        """Past the stack's edges, the tile holds anything."""
        tiles = [product if view is None else self._load(writer, view, corner, shape) for view in self.inputs]
        arguments = [tile for tile in tiles if tile is not None]
        if self.body is None:
            return arguments[0]
        indices = []
        for axis in self.index_axes:
            if axis is None or axis < ROWS:
                indices.append(constant(0) if axis is None else corner[axis].value)
            else:
                indices.append(positions(writer, corner[axis], shape, axis))
        (result,) = lift(writer.builder, self.body, [*indices, *arguments], shape)
        return result

    @property
    def is_zero_padded(self) -> bool:
        """Whether its tiles are certain to hold zeros past the edges of axes that are longer than 1."""
        is_whole = all(
            view.strides[axis].const != 0 or self.sizes[axis].const == 1
            for view in self.views
            for axis in (ROWS, COLUMNS)
        )
        if self.body is None:
            return is_whole
        (source,) = self.body.yields
        while cast := source.defined_by("cast"):
            (source,) = cast.args
        only_converts = len(self.inputs) == 1 and source is self.body.params[-1]
        return is_whole and only_converts and self._doubtful_axis(self.views[0]) is None
