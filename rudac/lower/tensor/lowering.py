"""Replaces each op on whole tensors by a launch, in which a unit computes one element or one row."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rudac.ir.accessors import TensorMap, TensorReduce, TensorScan, view_of
from rudac.ir.arithmetic import identity
from rudac.ir.core import Op, Program, Value
from rudac.ir.rewriter import rewrite_host
from rudac.lower.tensor.products.schedules import lower_product
from rudac.lower.tensor.writer import Expr, Writer, ceil_div
from rudac.targets.machine import Machine


def _unravel(w: Writer, number: Expr, sizes: Sequence[Value]) -> list[Expr]:
    indices = []
    for size in reversed(sizes):
        indices.append(number % w(size).max(1))
        number //= w(size).max(1)
    return indices[::-1]


def _position(w: Writer, tensor: Value, indices: Sequence[Expr]) -> Expr:
    view = view_of(tensor)
    position = w(view.offset)
    for index, size, stride in zip(indices, view.sizes, view.strides, strict=True):
        position += index * w.select(w(size).equals(1), 0, stride)
    return position


def _read(w: Writer, tensor: Value, indices: Sequence[Expr]) -> Expr:
    return w.read(view_of(tensor).buffer, _position(w, tensor, indices))


def _write(w: Writer, tensor: Value, indices: Sequence[Expr], value: Expr) -> None:
    w.write(view_of(tensor).buffer, _position(w, tensor, indices), value)


@contextmanager
def _each_element(w: Writer, name: str, sizes: Sequence[Value]) -> Iterator[list[Expr]]:
    units = w.machine.default_units
    count = w.product(sizes)
    with w.launch(name, [ceil_div(count, units)], units):
        number = w.cube_pos() * units + w.unit_pos()
        with w.when(number < count):
            yield _unravel(w, number, sizes)


def _lower_map(w: Writer, op: Op) -> None:
    source = TensorMap(op)
    with _each_element(w, "map", view_of(source.out).sizes) as indices:
        elements = [_read(w, tensor, indices) for tensor in source.inputs]
        copies = dict(zip(source.body.params, w.values([*indices, *elements]), strict=True))
        for statement in source.body.statements:
            w.builder.clone(statement, copies)
        _write(w, source.out, indices, w(copies.get(source.value, source.value)))


def _lower_reduce(w: Writer, op: Op) -> None:
    reduce = TensorReduce(op)
    kind = reduce.kind.removeprefix("arg")
    sizes = [view_of(reduce.source).sizes[axis] for axis in reduce.axes]
    with _each_element(w, reduce.kind, view_of(reduce.out).sizes) as indices:
        state = [w(identity(kind, reduce.source.dtype), reduce.source.dtype), w(0)]
        with w.loop(0, w.product(sizes), state=state) as number:
            reduced = dict(zip(reduce.axes, _unravel(w, number, sizes), strict=True))
            element = _read(w, reduce.source, [reduced.get(axis, index) for axis, index in enumerate(indices)])
            before, place = state
            total = w.apply(kind, before, element)
            state[:] = total, w.select(total.differs(before) & w.apply("eq", before, before), number, place)
        _write(w, reduce.out, indices, state[1] if reduce.gives_index else state[0])


def _lower_scan(w: Writer, op: Op) -> None:
    scan = TensorScan(op)
    sizes = list(view_of(scan.out).sizes)
    length, sizes[scan.axis] = sizes[scan.axis], w(1).value
    with _each_element(w, "scan", sizes) as indices:
        state = [w(identity(scan.kind, scan.out.dtype), scan.out.dtype)]
        with w.loop(0, length, state=state) as indices[scan.axis]:
            state[0] = w.apply(scan.kind, state[0], _read(w, scan.source, indices))
            _write(w, scan.out, indices, state[0])


def _lower_matmul(w: Writer, op: Op) -> None:
    lower_product(w.builder, op, w.machine)


_RULES = {
    "tensor_map": _lower_map,
    "tensor_reduce": _lower_reduce,
    "tensor_scan": _lower_scan,
    "tensor_matmul": _lower_matmul,
}


def lower_tensor_ops(program: Program, machine: Machine) -> None:
    for op, host in rewrite_host(program):
        if op.name in _RULES:
            _RULES[op.name](Writer(host, machine), op)
            host.erase()
