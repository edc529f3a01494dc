"""Puts a `trim` before each nest whose far rows or columns cannot reach memory, so that an edge tile skips them.

Axes whose elements only ever meet those at the same index form a group. If nothing but stores reads along a group,
what lies past the end of their tensors is never seen. A product's `trim` may have a third size, for its depth.
"""

from collections import defaultdict
from collections.abc import Iterator

from rudac.ir.accessors import Access, Dot, axis_map, carried, launches
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value, constant
from rudac.ir.ops import ELEMENTWISE, REINDEXING
from rudac.ir.rewriter import Rewriter
from rudac.ir.transforms.disjoint_sets import DisjointSets
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.cpu.passes.depths import Axis, DepthLimits
from rudac.lower.cpu.passes.nests import product_in

#: The roots of the nests that can stop early. A store always stops at its tensor's end.
_TRIMMABLE = frozenset({"materialise", "relayout", "load", "reduce"})


def _axes(values: list[Value]) -> list[Axis]:
    return [Axis(value, number) for value in values if value.type.is_tile for number in range(len(value.shape))]


def _links(op: Op) -> Iterator[tuple[Axis, Axis]]:
    """Each axis that an op reads index by index, with the axis that those elements go to."""
    if op.name in ELEMENTWISE or op.name in ("materialise", "relayout", "store"):
        destination = Access(op).tile if op.name == "store" else op.result
        for axis in _axes(op.args):
            yield axis, Axis(destination, axis.number)
    elif op.name == "dot":
        yield Axis(Dot(op).left, 0), Axis(op.result, 0)
        yield Axis(Dot(op).right, 1), Axis(op.result, 1)
    elif op.name == "reduce":
        kept = [axis for axis in _axes(op.args) if axis.number != op.attrs["axis"]]
        yield from zip(kept, _axes(op.results), strict=True)
    elif op.name in REINDEXING and op.name != "slice":
        for number, source_number in enumerate(axis_map(op) or ()):
            if source_number is not None:
                yield Axis(op.args[0], source_number), Axis(op.result, number)
    for item in carried(op):
        for axis in _axes(item.values):
            yield axis, Axis(item.result, axis.number)


def _read_in_full(op: Op) -> list[Axis]:
    """The axes along which an op may need any element, however much of its result is used."""
    if op.name == "dot":
        return [Axis(Dot(op).left, 1), Axis(Dot(op).right, 0)]
    if op.name in ("store", "for", "yield"):
        return []
    linked = {axis for axis, _ in _links(op)}
    return [axis for axis in _axes(op.args) if axis not in linked]


def _store_limits(body: Block, groups: DisjointSets[Axis], prologue: Builder) -> dict[Axis, list[Value]]:
    """For each group that only stores read along, the distance from each store's offset to its tensor's end."""
    limits: defaultdict[Axis, list[Value]] = defaultdict(list)
    untrimmed = {groups.find(axis) for op in body.walk() for axis in _read_in_full(op)}
    captures = set(body.captures())
    copies: dict[Value, Value] = {}
    for store in [Access(op) for op in body.walk() if op.name == "store"]:
        for axis, size, offset in zip(_axes([store.tile]), store.view.sizes, store.indices, strict=True):
            bounds = backward_slice([size, offset])
            if not bounds.inputs <= captures:
                # A bound that changes as the kernel runs says nothing about what a later store needs.
                untrimmed.add(groups.find(axis))
                continue
            for op in bounds.ops:
                if op.result not in copies:
                    prologue.clone(op, copies)
            limits[groups.find(axis)].append(prologue.apply("sub", copies.get(size, size), copies.get(offset, offset)))
    return {group: distances for group, distances in limits.items() if group not in untrimmed}


def _trim(body: Block) -> None:
    groups = DisjointSets[Axis]()
    for op in body.walk():
        for source, destination in _links(op):
            groups.union(source, destination)
    prologue = Builder(Block())
    limits = _store_limits(body, groups, prologue)

    depths = DepthLimits(body)

    def needed_size(axis: Axis) -> Value:
        if axis in depths.of_axes:
            return depths.of_axes[axis]
        size = constant(axis.tile.shape[axis.number])
        farthest = constant(0)
        for limit in limits.get(groups.find(axis), [size]):
            farthest = prologue.apply("max", farthest, limit)
        return prologue.apply("min", farthest, size)

    for block in list(body.blocks()):
        rewriter = Rewriter(block)
        for op in rewriter:
            if op.name in _TRIMMABLE:
                axes = _axes(op.args if op.name == "reduce" else op.results)
                dot = product_in(op) if op.name == "materialise" else None
                depth = [depths.of_products[dot]] if dot in depths.of_products else []
                if depth or any(groups.find(axis) in limits or axis in depths.of_axes for axis in axes):
                    rewriter.emit("trim", [*map(needed_size, axes), *depth])
    start = Rewriter(body)
    for op in prologue.block.ops:
        start.insert(op)


def trim_edges(program: Program) -> None:
    for launch in launches(program):
        _trim(launch.body)
