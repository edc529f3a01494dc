"""Puts a `trim` before each nest whose far rows or columns cannot reach memory, so that an edge tile skips them.

Axes whose elements only ever meet those at the same index form a group. If nothing but stores reads along a group,
what lies past the end of their tensors is never seen.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial, reduce

from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value, constant
from rudac.ir.ops import ELEMENTWISE, REINDEXING, axis_map, carried, view_of
from rudac.lower.passes.groups import Groups
from rudac.lower.passes.scalars import derivation

Axis = tuple[Value, int]


def _axes(values: list[Value]) -> list[Axis]:
    return [(value, axis) for value in values if value.type.is_tile for axis in range(len(value.shape))]


def _links(op: Op) -> Iterator[tuple[Axis, Axis]]:
    """Each axis that an op reads index by index, with the axis that those elements go to."""
    if op.name in ELEMENTWISE or op.name in ("keep", "relayout", "store"):
        yield from ((read, ((op.results or op.args[-2:])[0], read[1])) for read in _axes(op.args))
    elif op.name == "dot":
        yield from (((op.args[axis], axis), (op.result, axis)) for axis in (0, 1))
    elif op.name == "reduce":
        yield from (((op.args[0], at + (at >= op.attrs["axis"])), (tile, at)) for tile, at in _axes(op.results))
    elif op.name in REINDEXING - {"slice"}:
        yield from (
            ((op.args[0], old), (op.result, new)) for new, old in enumerate(axis_map(op) or ()) if old is not None
        )
    for web in carried(op):
        yield from ((read, (web[0], read[1])) for read in _axes(web))


def _trim(body: Block) -> None:
    groups, whole, stores = Groups[Axis](), list[Axis](), list[tuple[Axis, Value, Value]]()
    for op in body.walk():
        for first, second in _links(op):
            groups.join(first, second)
        if op.name == "store":
            stores += zip(_axes(op.args[-2:-1]), view_of(op.args[0]).sizes, op.args[1:], strict=False)
        elif op.name == "dot":
            whole += [(op.args[0], 1), (op.args[1], 0)]
        elif op.name not in ("for", "yield"):
            whole += {*_axes(op.args)} - {read for read, _ in _links(op)}

    prologue, captures, copies = Builder(Block()), set(body.captures()), dict[Value, Value]()
    limits: defaultdict[Axis, list[Value]] = defaultdict(list)
    for axis, size, offset in stores:
        ops, sources = derivation([size, offset])
        # A bound that changes as the kernel runs says nothing about what a later store needs.
        if sources <= captures:
            prologue.block.ops += [op.clone(copies) for op in ops if op.result not in copies]
            limits[groups[axis]].append(prologue.apply("sub", copies.get(size, size), copies.get(offset, offset)))
        else:
            whole.append(axis)
    for axis in whole:
        limits.pop(groups[axis], None)

    def needed(tile: Value, at: int) -> Value:
        size = constant(tile.shape[at])
        farthest = reduce(partial(prologue.apply, "max"), limits.get(groups[tile, at], [size]), constant(0))
        return prologue.apply("min", farthest, size)

    for block in list(body.blocks()):
        ops, block.ops = block.ops, []
        for op in ops:
            if op.name in ("keep", "relayout", "load", "reduce"):
                axes = _axes(op.args if op.name == "reduce" else op.results)
                if any(groups[axis] in limits for axis in axes):
                    block.ops.append(Op("trim", [needed(*axis) for axis in axes], []))
            block.ops.append(op)
    body.ops[:0] = prologue.block.ops


def trim_edges(program: Program) -> None:
    for launch in program.launches():
        _trim(launch.regions[0])
