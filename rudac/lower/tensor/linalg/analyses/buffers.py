"""The shape of each buffer's tensor, and which buffers a write changes.

A loop or a branch carries a buffer by reference, and a tensor by value. So one buffer may go by several names, and a
write through one has to reach each of the others that is used later.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator

from rudac.ir.accessors import Constant, Launch, TensorOp, carried, host_ops, view_of
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.effects import written_buffers
from rudac.ir.ops import CONTROL_FLOW, TENSOR_OPS
from rudac.lower.tensor.linalg.analyses.facts import Facts
from rudac.lower.tensor.linalg.analyses.polynomials import (
    ONE,
    ZERO,
    Polynomial,
    Shape,
    dense_strides,
    product,
    squeezed,
)


def written_by(op: Op) -> list[Value]:
    """The buffers that an op names as it writes."""
    if op.name in TENSOR_OPS:
        return [view_of(TensorOp(op).out).buffer]
    if op.name != "launch":
        return []
    written = written_buffers(Launch(op))
    return [value for value in Launch(op).body.captures() if value in written]


def _used_by(op: Op) -> Iterator[Value]:
    """Making a view is no use."""
    operands = [] if op.name == "view" else list(op.args)
    if op.name not in CONTROL_FLOW:
        operands += [value for region in op.regions for value in region.captures()]
    for value in operands:
        if value.type.memory:
            yield view_of(value).buffer if value.type.is_view else value


def _new_shapes(program: Program, facts: Facts) -> dict[Value, Shape]:
    """A new buffer takes the shape of the first view that is all of it in C order, less its axes of size 1."""
    counts: dict[Value, Polynomial] = {}
    shapes: dict[Value, Shape] = {}
    for op in host_ops(program.body):
        facts.define(op)
        if op.name in ("alloc", "constant"):
            count = facts.expanded(op.args[0]) if op.name == "alloc" else Polynomial.of(Constant(op).count)
            counts[op.result] = count
            shapes[op.result] = squeezed([count])
        elif op.name == "view" and (view := view_of(op.result)).buffer in counts:
            sizes = tuple(map(facts.expanded, view.sizes))
            axes = zip(sizes, view.strides, dense_strides(sizes), strict=True)
            is_dense = all(size == ONE or facts.expanded(stride) == wanted for size, stride, wanted in axes)
            if is_dense and ZERO != product(sizes) == counts[view.buffer]:
                del counts[view.buffer]
                shapes[view.buffer] = squeezed(sizes)
    return shapes


class Buffers:
    """`parameters` has the shape of each argument. Those in `kept` are read after the program has ended."""

    def __init__(self, program: Program, parameters: dict[Value, Shape], kept: Collection[Value], facts: Facts) -> None:
        self._shapes = parameters | _new_shapes(program, facts)
        #: What flows into each buffer that is carried.
        self._sources = {
            receiver: item.sources
            for op in host_ops(program.body)
            for item in carried(op)
            for receiver in item.receivers
            if receiver.type.is_buffer
        }
        self._roots = {buffer: self._upstream([buffer]) - self._sources.keys() for buffer in self._sources}
        self._carriers: defaultdict[Value, list[Value]] = defaultdict(list)
        for buffer, roots in self._roots.items():
            for root in roots:
                self._carriers[root].append(buffer)

        self._positions = {op: position for position, op in enumerate(host_ops(program.body))}
        #: The position from which each buffer is defined, and the last at which it may be used.
        self._starts = dict.fromkeys(parameters, -1)
        self._ends: dict[Value, int] = {}
        self._find_lifetimes(program.body, [])
        self._ends.update(dict.fromkeys(kept, len(self._positions)))

        #: For a write and a buffer that it names, the other names that the buffer may have, and that are used later.
        self.aliases = {
            (op, buffer): self._live_aliases(op, buffer) for op in self._positions for buffer in written_by(op)
        }
        shared = [name for (_, buffer), others in self.aliases.items() if others for name in (buffer, *others)]
        #: The buffers that need a tag, by which the run can tell whether two are one.
        self.tagged = self._upstream(shared)
        # A loop's result is its parameter after the last trip, so they both have a tag or neither has.
        pairs = [item.receivers for op in self._positions for item in carried(op)]
        while lacking := [name for pair in pairs if self.tagged & {*pair} for name in pair if name not in self.tagged]:
            self.tagged |= self._upstream(lacking)

    def _upstream(self, buffers: list[Value]) -> set[Value]:
        found, pending = set(), list(buffers)
        while pending:
            if (buffer := pending.pop()) not in found:
                found.add(buffer)
                pending += self._sources.get(buffer, ())
        return found

    def _last_position(self, op: Op) -> int:
        return self._positions[op.regions[-1].terminator if op.name in CONTROL_FLOW else op]

    def _find_lifetimes(self, block: Block, loops: list[Op]) -> None:
        for op in block.ops:
            for buffer in _used_by(op):
                # The next trip of a loop uses it again, if it was there before the loop.
                loop = next((loop for loop in loops if self._starts[buffer] <= self._positions[loop]), None)
                last = self._last_position(loop) if loop else self._positions[op]
                self._ends[buffer] = max(last, self._ends.get(buffer, 0))
            if op.name in CONTROL_FLOW:
                for region in op.regions:
                    self._starts.update(dict.fromkeys(region.params, self._positions[op] + 1))
                    self._find_lifetimes(region, [*loops, op] if op.name == "for" else loops)
            self._starts.update(dict.fromkeys(op.results, self._last_position(op) + 1))

    def may_alias(self, a: Value, b: Value) -> bool:
        """A new buffer is none of those that were there before it."""
        later = max(a, b, key=lambda buffer: (self._starts[buffer], buffer in self._sources))
        return a is not b and later in self._sources and bool(self._roots.get(a, {a}) & self._roots.get(b, {b}))

    def _live_aliases(self, op: Op, buffer: Value) -> list[Value]:
        position = self._positions[op]
        related = {name for root in self._roots.get(buffer, [buffer]) for name in (root, *self._carriers[root])}
        live = (name for name in related if self._starts[name] <= position < self._ends.get(name, 0))
        return sorted((name for name in live if self.may_alias(buffer, name)), key=lambda name: name.serial)

    def changed_in(self, op: Op) -> list[Value]:
        """The buffers from outside a loop or a branch that it may change."""
        ops = (inner for region in op.regions for inner in host_ops(region))
        names = (
            name for inner in ops for buffer in written_by(inner) for name in (buffer, *self.aliases[inner, buffer])
        )
        return [name for name in dict.fromkeys(names) if self._starts[name] <= self._positions[op]]

    def shape(self, buffer: Value) -> Shape | None:
        """None for a carried buffer whose shape varies. Its tensor is flat."""
        shapes = {self._shapes[root] for root in self._roots.get(buffer, [buffer])}
        return shapes.pop() if len(shapes) == 1 else None
