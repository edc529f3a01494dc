"""Emitting ops on whole tensors. The operands of each have one rank, and their sizes are known to fit."""

from collections.abc import Callable, Iterable, Sequence

from rudac.ir.accessors import View
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, SCALARS, Block, Value, buffer_type, constant
from rudac.ir.dtypes import BOOL, DType, accumulator
from rudac.ir.gradients.forward import Term
from rudac.ir.transforms.broadcasting import Arithmetic
from rudac.ir.transforms.gathering import emit_view

#: Takes an `Arithmetic`, and an element of each input.
ElementRule = Callable[..., Value]


def permuted(view: View, order: Sequence[int]) -> View:
    return view._replace(sizes=[view.sizes[axis] for axis in order], strides=[view.strides[axis] for axis in order])


def last_two_swapped(rank: int) -> tuple[int, ...]:
    return *range(rank - 2), rank - 1, rank - 2


def transposed(view: View) -> View:
    return permuted(view, last_two_swapped(len(view.sizes)))


def in_c_order(view: View) -> Term:
    """A new tensor as a term."""
    return Term(view, tuple(range(len(view.sizes))))


class Arrays:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.emit = Arithmetic(builder)

    def product(self, sizes: Iterable[Value]) -> Value:
        result = constant(1)
        for size in sizes:
            result = self.emit("mul", result, size)
        return result

    def dense(self, buffer: Value, sizes: Sequence[Value], offset: Value | None = None) -> View:
        """Its strides are the values that the front end makes of these sizes, so that fusion sees equal layouts."""
        strides = [self.product(reversed(sizes[axis + 1 :])) for axis in range(len(sizes))]
        return View(buffer, constant(True, BOOL), offset or constant(0), list(sizes), strides)

    def buffer(self, count: Value, dtype: DType) -> Value:
        return self.builder.value("alloc", [count], buffer_type(dtype))

    def allocate(self, sizes: Sequence[Value], dtype: DType) -> View:
        return self.dense(self.buffer(self.product(sizes), dtype), sizes)

    def op(self, name: str, views: Sequence[View], regions: Sequence[Block] = (), **attrs: object) -> None:
        self.builder.emit(name, [emit_view(self.builder, view) for view in views], [], regions, **attrs)

    def map_into(self, out: View, rule: ElementRule, *inputs: View) -> None:
        """What the rule gives is converted to the type of `out`."""
        elements = [Value(SCALARS[view.buffer.dtype]) for view in inputs]
        with self.builder.inside(Block([*(Value(INDEX) for _ in out.sizes), *elements])) as body:
            value = rule(self.emit, *elements)
            self.builder.emit("yield", [self.builder.apply("cast", value, dtype=out.buffer.dtype)])
        self.op("tensor_map", [out, *inputs], [body])

    def map(self, dtype: DType, rule: ElementRule, first: View, *others: View) -> View:
        """A new tensor of the shape of the first input."""
        out = self.allocate(first.sizes, dtype)
        self.map_into(out, rule, first, *others)
        return out

    def assign(self, out: View, source: View) -> None:
        self.map_into(out, lambda emit, element: element, source)

    def fill(self, out: View, number: float) -> None:
        self.map_into(out, lambda emit: constant(number, out.buffer.dtype))

    def zeros(self, sizes: Sequence[Value], dtype: DType) -> View:
        out = self.allocate(sizes, dtype)
        self.fill(out, 0)
        return out

    def copy(self, source: View, dtype: DType | None = None) -> View:
        return self.map(dtype or source.buffer.dtype, lambda emit, element: element, source)

    def converted(self, source: View, dtype: DType) -> View:
        """The view itself if it has that type."""
        return source if source.buffer.dtype is dtype else self.copy(source, dtype)

    def reduce(self, kind: str, source: View, axes: Sequence[int]) -> View:
        """The result keeps the axes, with size 1. It is f32 for the 16-bit floats."""
        source = self.converted(source, accumulator(source.buffer.dtype))
        sizes = [constant(1) if axis in axes else size for axis, size in enumerate(source.sizes)]
        out = self.allocate(sizes, source.buffer.dtype)
        self.op("tensor_reduce", [out, source], kind=kind, axes=tuple(axes))
        return out
