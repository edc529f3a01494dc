"""The gradient of a table that a map reads, as in `table[ids]`: each element's gradient is added where it was read.

Along an axis whose index goes straight into the read, no two elements meet, so units share it out. Each unit walks the
other axes in order. That needs no atomics, and gives the same bits on every run.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from rudac.ir.accessors import Access, TensorMap, View, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, SCALARS, Block, Op, Value, constant
from rudac.ir.dtypes import BOOL, accumulator
from rudac.ir.gradients.terms.regions import copy_statements, remove_unused, use_saved_tables
from rudac.ir.gradients.terms.step import Step
from rudac.ir.ops import MAX_CUBES
from rudac.ir.transforms.gathering import emit_view

#: With fewer in a cube, two cores would write to one line of the cache.
_MIN_UNITS = 32


def _index_code(step: Step, read: Op) -> Block:
    """A block that has the parameters of the map's region, and yields the indices of the read."""
    body = TensorMap(step.op).body
    builder = Builder(Block([Value(param.type) for param in body.params]))
    copies = {value: step.scalar(value) for value in body.captures()}
    copies.update(zip(body.params, builder.block.params, strict=True))
    copy_statements(builder, body.ops[: body.ops.index(read)], copies)
    builder.emit("yield", [copies.get(index, index) for index in Access(read).indices])
    remove_unused(builder.block)
    use_saved_tables(step, builder.block)
    return builder.block


def _stretched(step: Step, view: View, sizes: list[Value]) -> Value:
    emit = step.arrays.emit
    strides = [
        stride if size.key == wanted.key else emit("select", emit("eq", size, wanted), stride, 0)
        for size, stride, wanted in zip(view.sizes, view.strides, sizes, strict=True)
    ]
    return emit_view(step.arrays.builder, view._replace(sizes=sizes, strides=strides))


@contextmanager
def _loop(builder: Builder, count: Value) -> Iterator[Value]:
    with builder.inside(Block([Value(INDEX)])) as body:
        yield body.params[0]
        builder.emit("yield", [constant(True, BOOL)])
    builder.emit("for", [constant(0), count, constant(1)], [], [body])


@contextmanager
def _each_element(step: Step, sizes: list[Value], parallel: list[int]) -> Iterator[list[Value]]:
    """Launch what is emitted for each place in the shape. The last parallel axis runs along the units."""
    builder, emit = step.arrays.builder, step.arrays.emit
    units = max(step.machine.plane_dim, _MIN_UNITS)
    outer, inner = parallel[:-1], parallel[-1] if parallel else None
    width = constant(1) if inner is None else sizes[inner]
    cubes = [emit("floordiv", emit("add", width, units - 1), units), step.arrays.product(sizes[at] for at in outer)]
    fits = emit("le", step.arrays.product(cubes), MAX_CUBES)
    builder.emit("require", [fits], message="this subscript has too many elements for its gradient")

    with builder.inside(Block()) as kernel:
        first = emit("mul", builder.value("cube_pos", [], INDEX, axis=0), units)
        place = {inner: emit("add", first, builder.value("unit_pos", [], INDEX))}
        rest = builder.value("cube_pos", [], INDEX, axis=1)
        for axis in reversed(outer):
            place[axis], rest = emit("mod", rest, sizes[axis]), emit("floordiv", rest, sizes[axis])
        with builder.inside(Block()) as work:
            with ExitStack() as loops:
                for axis, size in enumerate(sizes):
                    if axis not in parallel:
                        place[axis] = loops.enter_context(_loop(builder, size))
                yield [place[axis] for axis in range(len(sizes))]
            builder.emit("yield", [])
        builder.emit("if", [emit("lt", place[inner], width)], [], [work, Block(ops=[Op("yield", [], [])])])
        builder.emit("yield", [])
    attrs = {"name": "scatter", "checked": True, "units": units, "plane_dim": step.machine.plane_dim}
    builder.emit("launch", [*cubes, constant(1)], [], [kernel], **attrs)


def scatter(step: Step, read: Op, gradients: View) -> View:
    """The gradient of the read's view. `gradients` has that of its result, for each element of the map."""
    mapping, arrays, builder = TensorMap(step.op), step.arrays, step.arrays.builder
    sizes, dtype = gradients.sizes, accumulator(gradients.buffer.dtype)
    code = _index_code(step, read)
    used = {arg for op in code.walk() for arg in op.args}
    inputs = {
        element: _stretched(step, step.before(view_of(view)), sizes)
        for element, view in zip(code.params[len(sizes) :], mapping.inputs, strict=True)
        if element in used
    }
    total = arrays.zeros([*map(step.scalar, Access(read).view.sizes)], dtype)
    source, target = emit_view(builder, gradients), emit_view(builder, total)
    parallel = [axis for axis, index in enumerate(mapping.indices) if index in Access(read).indices]

    with _each_element(step, sizes, parallel) as place:
        copies = dict(zip(code.params, place, strict=False))
        copies.update(
            {element: builder.value("read", [view, *place], element.type) for element, view in inputs.items()}
        )
        copy_statements(builder, code.statements, copies)
        indices = [copies.get(index, index) for index in code.yields]
        gradient = builder.value("read", [source, *place], SCALARS[source.dtype])
        old = builder.value("read", [target, *indices], SCALARS[dtype])
        builder.emit("write", [target, *indices, arrays.emit("add", old, builder.apply("cast", gradient, dtype=dtype))])
    return total
