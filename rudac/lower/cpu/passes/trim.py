"""Puts a `trim` before each nest whose far rows or columns cannot reach memory, so that an edge tile skips them.

Axes whose elements only ever meet those at the same index form a group. If nothing but stores reads along a group,
what lies past the end of their tensors is never seen. Nor is what leads only to the tail of a reduction or of a
product. A product's `trim` may have a third size, for its depth.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile

from rudac.ir.accessors import Access, Dot, Loop, axis_map, carried, launches
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value, constant
from rudac.ir.ops import ELEMENTWISE, REINDEXING
from rudac.ir.rewriter import Rewriter
from rudac.ir.transforms.disjoint_sets import DisjointSets
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.cpu.passes.limits import Limit, Scope
from rudac.lower.cpu.passes.nests import materialised_product
from rudac.lower.cpu.passes.tails import Axis, Stop, Tails
from rudac.targets.cpus import Cpu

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


def _scalar_opening(body: Block) -> list[Op]:
    """The ops that a kernel runs before it has any tile, such as those that look up where a cube's work lies."""
    return list(takewhile(lambda op: not any(_axes(inner.results) for inner in op.walk()), body.statements))


def _store_limits(body: Block, groups: DisjointSets[Axis], prologue: Builder) -> dict[Axis, list[Value]]:
    """For each group that only stores read along, the distance from each store's offset to its tensor's end."""
    limits: defaultdict[Axis, list[Value]] = defaultdict(list)
    untrimmed = {groups.find(axis) for op in body.walk() for axis in _read_in_full(op)}
    settled = {*body.captures(), *(result for op in _scalar_opening(body) for result in op.results)}
    copies: dict[Value, Value] = {}
    for store in [Access(op) for op in body.walk() if op.name == "store"]:
        for axis, size, offset in zip(_axes([store.tile]), store.view.sizes, store.indices, strict=True):
            bounds = backward_slice([size, offset])
            if not bounds.inputs <= settled:
                # A bound that changes as the kernel runs says nothing about what a later store needs.
                untrimmed.add(groups.find(axis))
                continue
            for op in bounds.ops:
                if op.result not in copies:
                    prologue.clone(op, copies)
            limits[groups.find(axis)].append(prologue.apply("sub", copies.get(size, size), copies.get(offset, offset)))
    return {group: distances for group, distances in limits.items() if group not in untrimmed}


def _extents(body: Block, stops: Mapping[Op, Stop]) -> dict[Axis, Collection[Limit]]:
    """For each axis that is read only by ops that stop early, how far each of those reads."""
    # The inner dicts are sets that keep their order.
    extents: defaultdict[Axis, dict[Limit, None]] = defaultdict(dict)
    whole: set[Axis] = set()
    loop_ends = {Loop(op).index: Loop(op).stop for op in body.walk() if op.name == "for"}

    def visit(block: Block, yielded_to: list[Value]) -> None:
        for op in reversed(block.ops):
            # Nothing is known of what a store or a loop needs.
            links = [] if op.name == "store" or op.regions else list(_links(op))
            if op.name == "yield":
                links = list(zip(_axes(op.args), _axes(yielded_to), strict=False))
            for source, destination in links:
                if destination in whole:
                    whole.add(source)
                extents[source] |= extents[destination]
            linked = Counter(source for source, _ in links)
            for axis in Counter(_axes(op.args)) - linked:
                if op in stops:
                    extents[axis][stops[op].extent] = None
                elif op.name == "extract" and op.args[1] in loop_ends:
                    extents[axis][loop_ends[op.args[1]]] = None
                else:
                    whole.add(axis)
            for region in op.regions:
                visit(region, op.results if op.name == "if" else [])

    visit(body, [])
    return {axis: limits for axis, limits in extents.items() if limits and axis not in whole}


def _trim(body: Block, cpu: Cpu) -> None:
    groups = DisjointSets[Axis]()
    for op in body.walk():
        for source, destination in _links(op):
            groups.union(source, destination)
    prologue, opening = Builder(Block()), len(_scalar_opening(body))
    store_limits = _store_limits(body, groups, prologue)
    tails, scope = Tails(cpu), Scope(body)
    stops = {op: stop for op, _ in scope.walk() if (stop := tails.stop(op)) and scope.can_emit(stop.limit)}
    extents = _extents(body, stops)

    def stored_size(axis: Axis) -> Value:
        size = constant(axis.length)
        farthest = constant(0)
        for limit in store_limits.get(groups.find(axis), [size]):
            farthest = prologue.apply("max", farthest, limit)
        return prologue.apply("min", farthest, size)

    for op, rewriter in scope.walk():
        if op.name not in _TRIMMABLE:
            continue
        axes = _axes(op.args if op.name == "reduce" else op.results)
        wanted = [extents.get(axis, ()) for axis in axes]
        if op.name == "reduce":
            wanted[op.attrs["axis"]] = [stops[op].limit] if op in stops else []
        sizes = [
            scope.largest(limits, rewriter) or stored_size(axis) for axis, limits in zip(axes, wanted, strict=True)
        ]
        dot = materialised_product(op)
        depth = [scope.emit(stops[dot].limit, rewriter)] if dot and dot in stops else []
        if depth or any(size.const != axis.length for size, axis in zip(sizes, axes, strict=True)):
            rewriter.emit("trim", [*sizes, *depth])
    start = Rewriter(body, before=body.ops[opening])
    for op in prologue.block.ops:
        start.insert(op)


def trim_edges(program: Program, cpu: Cpu) -> None:
    for launch in launches(program):
        _trim(launch.body, cpu)
