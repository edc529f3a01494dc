"""Each of the IR's ops on whole tensors, in linalg."""

from collections.abc import Callable, Sequence
from functools import partial

from rudac.ir.accessors import TensorMap, TensorMatmul, TensorReduce, TensorScan, View, view_of
from rudac.ir.arithmetic import identity
from rudac.ir.core import Value
from rudac.ir.dtypes import F32, I32, I64, DType, accumulator
from rudac.lower.dispatch import NO_FAULT
from rudac.lower.mlir.code import Register, select
from rudac.lower.tensor.linalg.analyses.polynomials import ONE, Shape, product
from rudac.lower.tensor.linalg.elements import ElementEmitter, cast, combine, widen
from rudac.lower.tensor.linalg.tensors import Indexed, Tensor
from rudac.lower.tensor.linalg.views import Views

#: Gives the index of a loop.
Index = Callable[[int], Register]


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != ONE]


class Operations:
    def __init__(self, views: Views) -> None:
        self._barriers = views.barriers
        self._views = views
        self._tensors = views.tensors
        self._code = views.tensors.code
        self._scalars = views.tensors.scalars

    def _write(self, view: View, values: Tensor) -> None:
        """The values are in C order."""
        shape = self._views.shape(view)
        axes = _long_axes(shape)
        values = self._tensors.reshape(values, tuple(shape[axis] for axis in axes))
        self._views.write(view, lambda order: self._tensors.transpose(values, [axes.index(axis) for axis in order]))

    def _convert(self, x: Tensor, dtype: DType) -> Tensor:
        if x.dtype is dtype:
            return x
        return self._tensors.elementwise(x, dtype, lambda element: cast(widen(element), x.dtype, dtype).resize(dtype))

    def _reduce(self, kind: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        initial = self._code.constant(identity(kind, x.dtype), x.dtype)
        return self._tensors.reduce(x, axes, initial, partial(combine, kind))

    # Maps

    def map(self, op: TensorMap) -> None:
        self._views.write(view_of(op.out), partial(self._mapped, op))

    def least_fault(self, op: TensorMap) -> Register:
        """The least site at which a map would fault, or `NO_FAULT`. This is a loop nest of its own."""
        axes = _long_axes(self._views.shape(view_of(op.out)))
        sites = self._nest(op, axes, finds_faults=True)
        least = self._tensors.reduce(
            sites, range(len(axes)), self._code.constant(NO_FAULT, I32), partial(combine, "min")
        )
        return self._tensors.extract(least, [])

    def _mapped(self, op: TensorMap, axes: list[int]) -> Tensor:
        shape = self._views.shape(view_of(op.out))
        if op.body.statements or op.value in op.indices:
            return self._nest(op, axes, finds_faults=False)
        if op.value in op.elements:
            return self._views.read(view_of(op.inputs[op.elements.index(op.value)]), shape, axes)
        dtype = op.out.dtype
        value = (
            self._scalars.register(op.value) if op.value.const is None else self._code.constant(op.value.const, dtype)
        )
        return self._tensors.fill(tuple(shape[axis] for axis in axes), value.resize(dtype))

    def _emitter(self, op: TensorMap, finds_faults: bool) -> ElementEmitter:
        """Also computes all that the region takes from the host."""
        captures = op.body.captures()
        views = {value: view_of(value) for value in captures if value.type.is_view}
        readers = {value: self._views.reader(view) for value, view in views.items()}
        flat = {value: self._tensors.flatten(self._views.held(value)) for value in captures if value.type.is_buffer}
        emitter = ElementEmitter(self._views, readers, flat, finds_faults)
        scalars = [value for value in captures if value.type.is_scalar]
        scalars += [value for view in views.values() for value in (view.valid, *view.sizes)]
        emitter.scalars.update({value: self._scalars.register(value) for value in scalars})
        return emitter

    def _nest(self, op: TensorMap, axes: list[int], finds_faults: bool) -> Tensor:
        """An input that is a slice is an operand. Any other is read element by element."""
        views = self._views
        shape = views.shape(view_of(op.out))
        operands: dict[Value, Indexed] = {}
        readers = {}
        for element, source in zip(op.elements, op.inputs, strict=True):
            if operand := views.operand(view_of(source), shape):
                operands[element] = views.within(operand, axes)
            else:
                readers[element] = views.broadcasting_reader(view_of(source), shape)
        emitter = self._emitter(op, finds_faults)
        used = {arg for inner in op.body.walk() for arg in inner.args}

        def body(index: Index, elements: list[Register]) -> Register:
            emitter.scalars.update(zip(operands, map(widen, elements), strict=True))
            if readers or used.intersection(op.indices):
                indices = views.indices(index, axes, len(shape))
                emitter.scalars.update(zip(op.indices, indices, strict=True))
                emitter.scalars.update({element: widen(read(indices)) for element, read in readers.items()})
            emitter.visit_block(op.body)
            return emitter.fault if finds_faults else emitter.scalar(op.value).resize(op.out.dtype)

        dtype = I32 if finds_faults else op.out.dtype
        return self._tensors.generic(tuple(shape[axis] for axis in axes), dtype, list(operands.values()), body)

    # Reductions and scans

    def _source(self, source: Value) -> tuple[Tensor, list[int]]:
        """A view as a tensor, and the view's axes that it has."""
        shape = self._views.shape(view_of(source))
        axes = _long_axes(shape)
        return self._views.read(view_of(source), shape, axes), axes

    def reduce(self, op: TensorReduce) -> None:
        x, axes = self._source(op.source)
        reduced = [position for position, axis in enumerate(axes) if axis in op.axes]
        if not op.gives_index:
            result = self._reduce(op.kind, x, reduced)
        elif reduced:
            result = self._first_extreme(op.kind.removeprefix("arg"), x, reduced[0])
        else:
            result = self._tensors.fill(x.shape, self._code.integer(0))
        self._write(view_of(op.out), result)

    def _first_extreme(self, kind: str, x: Tensor, axis: int) -> Tensor:
        """The least index at which the extreme is found. Both reductions may go in any order."""
        loops = range(len(x.shape))
        extreme = Indexed(self._reduce(kind, x, [axis]), [loop for loop in loops if loop != axis])
        size = self._scalars.integer(x.shape[axis])

        def body(index: Index, elements: list[Register]) -> Register:
            element, best = elements
            is_best = element.equals(best) | element.unordered(element) if x.dtype.is_float else element.equals(best)
            return select(is_best, index(axis), size)

        places = self._tensors.generic(x.shape, I64, [Indexed(x, loops), extreme], body)
        return self._tensors.reduce(places, [axis], size, partial(combine, "min"))

    def scan(self, op: TensorScan) -> None:
        x, axes = self._source(op.source)
        self._write(view_of(op.out), self._scan(op.kind, x, axes.index(op.axis)) if op.axis in axes else x)

    def _scan(self, kind: str, x: Tensor, axis: int) -> Tensor:
        """linalg has no scan. In each trip an element takes in the one that lies twice as far back as before."""
        loops = range(len(x.shape))
        state = [self._code.integer(1), self._barriers.passed(x)]
        with self._code.loop_below(self._scalars.integer(x.shape[axis]), state), self._scalars.scope():
            distance, totals = state[0], self._barriers.received(Tensor(state[1], x.dtype, x.shape))

            def body(index: Index, elements: list[Register]) -> Register:
                place = [index(loop) for loop in loops]
                is_first = place[axis] < distance
                place[axis] = select(is_first, 0, place[axis] - distance)
                return select(is_first, elements[0], combine(kind, self._tensors.extract(totals, place), elements[0]))

            following = self._tensors.generic(x.shape, x.dtype, [Indexed(totals, loops)], body)
            state[:] = distance * 2, self._barriers.passed(following)
        return self._barriers.received(Tensor(state[1], x.dtype, x.shape))

    # Products

    def _factor(self, view: View, batch: Shape, dtype: DType) -> Tensor:
        """linalg widens 16-bit floats as it multiplies. It takes integers to have a sign, so they are converted."""
        shape = (*batch, *self._views.shape(view)[-2:])
        x = self._views.read(view, shape, range(len(shape)))
        return x if dtype is F32 and accumulator(x.dtype) is F32 else self._convert(x, dtype)

    def matmul(self, op: TensorMatmul) -> None:
        tensors = self._tensors
        out, left, right = map(view_of, (op.out, op.left, op.right))
        shape = self._views.shape(out)
        batch, (rows, columns) = shape[:-2], shape[-2:]
        dtype = accumulator(op.out.dtype)
        count = product(batch)
        a = self._factor(left, batch, dtype)
        depth = a.shape[-1]
        right_batch = self._views.shape(right)[:-2]
        if _long_axes(right_batch):
            a = tensors.reshape(a, (count, rows, depth))
            b = tensors.reshape(self._factor(right, batch, dtype), (count, depth, columns))
            result = tensors.matmul(a, b, (count, rows, columns), dtype)
        else:
            a = tensors.reshape(a, (count * rows, depth))
            b = tensors.reshape(self._factor(right, right_batch, dtype), (depth, columns))
            result = tensors.matmul(a, b, (count * rows, columns), dtype)
        self._write(out, self._convert(result, op.out.dtype))
