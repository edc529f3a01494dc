"""Reads and writes through views. One that has a window is a slice, and any other is index arithmetic."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rudac.ir.accessors import View
from rudac.ir.core import INDEX, Value
from rudac.lower.mlir.code import Register, select
from rudac.lower.tensor.linalg.analyses.polynomials import (
    ONE,
    ZERO,
    Polynomial,
    Shape,
    dense_strides,
    product,
    squeezed,
)
from rudac.lower.tensor.linalg.analyses.windows import Span, Window, find_window
from rudac.lower.tensor.linalg.barriers import Barriers
from rudac.lower.tensor.linalg.tensors import Indexed, Tensor, Tensors

#: Takes an index for each axis of a view, and gives the element there. It is for use inside a loop nest.
Reader = Callable[[Sequence[Register]], Register]


class _Axis(NamedTuple):
    """An axis of a view, in the direction in which memory runs. `weight` is its stride in the values to be written."""

    stride: Register
    size: Register
    weight: Register


def _by_falling_stride(axes: list[_Axis]) -> list[_Axis]:
    """A bubble sort that runs with the program."""
    for end in reversed(range(len(axes))):
        for at in range(end):
            first, second = axes[at : at + 2]
            swaps = first.stride < second.stride
            axes[at] = _Axis(*(select(swaps, b, a) for a, b in zip(first, second, strict=True)))
            axes[at + 1] = _Axis(*(select(swaps, a, b) for a, b in zip(first, second, strict=True)))
    return axes


class Views:
    """`contents` has the tensor that each buffer holds at this point, or only its shape if nothing has written it."""

    def __init__(self, tensors: Tensors, barriers: Barriers) -> None:
        self.tensors = tensors
        self.barriers = barriers
        self.contents: dict[Value, Tensor | Shape] = {}
        #: Whether part of a tensor has been replaced that IREE may take for an argument, and then change in place.
        self.may_change_argument = False
        self._code = tensors.code
        self._scalars = tensors.scalars

    def shape(self, view: View) -> Shape:
        return tuple(map(self.tensors.facts.polynomial, view.sizes))

    def held(self, buffer: Value) -> Tensor:
        contents = self.contents[buffer]
        return contents if isinstance(contents, Tensor) else self.tensors.empty(contents, buffer.dtype)

    def _buffer_shape(self, buffer: Value) -> Shape:
        contents = self.contents[buffer]
        return contents.shape if isinstance(contents, Tensor) else contents

    def _is_empty(self, view: View) -> bool:
        """MLIR refuses any slice of a tensor that it knows to be empty."""
        return ZERO in (*self.shape(view), *map(self.tensors.facts.normal, self._buffer_shape(view.buffer)))

    def _window(self, view: View) -> Window | None:
        return find_window(view, self._buffer_shape(view.buffer), self.tensors.facts)

    def _spans(self, view: View, window: Window) -> list[Span]:
        """The window's spans. An empty view's offset may be anything, and a slice's may not."""
        first, *others = window.spans
        count = product(self.shape(view))
        if not window.may_stray or (count.const and first.start.const is None):
            return window.spans
        start = Value(INDEX)
        self._scalars.bind(start, select(self._scalars.integer(count) > 0, self._scalars.integer(first.start), 0))
        return [first._replace(start=Polynomial.of(start)), *others]

    # Reading

    def sliced(self, view: View) -> Indexed | None:
        """A view as a tensor, with the view's axis for each of its own. None if it has no window."""
        shape = self.shape(view)
        if self._is_empty(view):
            axes = [axis for axis, size in enumerate(shape) if size != ONE]
            return Indexed(self.tensors.empty(squeezed(shape), view.buffer.dtype), axes)
        if (window := self._window(view)) is None:
            return None
        x = self.held(view.buffer)
        if not window.is_whole:
            x = self.tensors.extract_slice(self.tensors.reshape(x, window.frame), self._spans(view, window))
        return Indexed(self.tensors.reshape(x, tuple(shape[axis] for axis in window.axes)), window.axes)

    def reader(self, view: View) -> Reader:
        if sliced := self.sliced(view):
            x, axes = sliced
            return lambda indices: self.tensors.extract(x, [indices[axis] for axis in axes])
        flat = self.tensors.flatten(self.held(view.buffer))
        offset, *strides = map(self._scalars.register, [view.offset, *view.strides])
        return lambda indices: self.element(flat, offset, strides, indices)

    def element(self, flat: Tensor, offset: Register, strides: list[Register], indices: Sequence[Register]) -> Register:
        steps = (index * stride for index, stride in zip(indices, strides, strict=True))
        return self.tensors.extract(flat, [sum(steps, offset)])

    def broadcasting_reader(self, view: View, shape: Shape) -> Reader:
        """Takes indices into a tensor of that shape, to which the view is broadcast."""
        read = self.reader(view)
        sizes = self.shape(view)
        is_single = {
            axis: self._scalars.integer(size).equals(1) for axis, size in enumerate(sizes) if size != shape[axis]
        }
        return lambda indices: read(
            [select(is_single[axis], 0, index) if axis in is_single else index for axis, index in enumerate(indices)]
        )

    def operand(self, view: View, shape: Shape) -> Indexed | None:
        """Like `sliced`, for a view that is broadcast to a shape. None if only the run can tell along which axes."""
        pairs = zip(self.shape(view), shape, strict=True)
        is_known = all(size == wanted or size.const is not None for size, wanted in pairs)
        return self.sliced(view) if is_known else None

    def read(self, view: View, shape: Shape, axes: Sequence[int]) -> Tensor:
        """The view, broadcast to a shape, as a tensor of the given axes. The others have size 1."""
        wanted = tuple(shape[axis] for axis in axes)
        dtype = view.buffer.dtype
        operand = self.operand(view, shape)
        if operand is None:
            read = self.broadcasting_reader(view, shape)
            return self.tensors.generic(wanted, dtype, [], lambda index, _: read(self.indices(index, axes, len(shape))))
        x, present = self.within(operand, axes)
        if any(size != ONE for loop, size in enumerate(wanted) if loop not in present):
            return self.tensors.generic(wanted, dtype, [Indexed(x, present)], lambda _, elements: elements[0])
        return self.tensors.reshape(
            self.tensors.transpose(x, [present.index(loop) for loop in sorted(present)]), wanted
        )

    def within(self, operand: Indexed, axes: Sequence[int]) -> Indexed:
        """An operand of a nest that has a loop for each of the axes."""
        return Indexed(operand.tensor, [axes.index(axis) for axis in operand.loops])

    def indices(self, index: Callable[[int], Register], axes: Sequence[int], rank: int) -> list[Register]:
        """The index along every axis, in a nest that has a loop for each of `axes`."""
        return [index(axes.index(axis)) if axis in axes else self._code.integer(0) for axis in range(rank)]

    # Writing

    def write(self, view: View, compute: Callable[[list[int]], Tensor]) -> None:
        """`compute` takes the view's axes that are not of size 1, in some order, and gives the values in that order."""
        if self._is_empty(view):
            return
        shape = self.shape(view)
        axes = [axis for axis, size in enumerate(shape) if size != ONE]
        window = self._window(view)
        if window is not None and len(window.axes) == len(axes):
            axes = window.axes
        else:
            window = None
        values = compute(axes)
        if window and window.is_whole:
            new = values
        elif window is None or (values.is_uniform and not all(map(self._scalars.is_made_of_dimensions, shape))):
            # IREE cannot compile the fill of a slice whose size comes from a scalar.
            new = self._scatter(view, axes, values)
        else:
            old = self.barriers.writable(self.held(view.buffer))
            self.may_change_argument |= old.may_be_argument
            frame = self.tensors.reshape(old, window.frame)
            new = self.tensors.insert_slice(values, frame, self._spans(view, window))
        self.contents[view.buffer] = self.tensors.reshape(new, self._buffer_shape(view.buffer))

    def _scatter(self, view: View, axes: list[int], values: Tensor) -> Tensor:
        """linalg has no scatter, so each element of the buffer works out whether it is in the view, and where.

        Slicing, permuting and reshaping keep each stride greater than all that the lesser strides can span. So dividing
        by the strides, from the greatest down, gives the indices.
        """
        scalars = self._scalars
        old = self.tensors.flatten(self.held(view.buffer))
        flat = self.tensors.flatten(values)
        lowest = scalars.register(view.offset)
        first = self._code.integer(0)
        beyond = scalars.integer(old.shape[0] + 1)
        rising = []
        for axis, dense in zip(axes, dense_strides(values.shape), strict=True):
            size, stride = scalars.register(view.sizes[axis]), scalars.register(view.strides[axis])
            weight = scalars.integer(dense)
            is_reversed = stride < 0
            lowest += select(is_reversed, (size - 1) * stride, 0)
            first += select(is_reversed, (size - 1) * weight, 0)
            stride = select((size > 1) & stride.differs(0), abs(stride), beyond)
            rising.append(_Axis(stride, size, select(is_reversed, -weight, weight)))
        ordered = _by_falling_stride(rising)

        def body(index: Callable[[int], Register], elements: list[Register]) -> Register:
            rest, source = index(0) - lowest, first
            is_inside = rest >= 0
            for stride, size, weight in ordered:
                steps = rest // stride
                is_inside &= steps < size
                rest -= steps * stride
                source += steps * weight
            is_inside &= rest.equals(0)
            (element,) = self._code.if_else(is_inside, lambda: [self.tensors.extract(flat, [source])], lambda: elements)
            return element

        return self.tensors.generic(old.shape, old.dtype, [Indexed(old, [0])], body)
