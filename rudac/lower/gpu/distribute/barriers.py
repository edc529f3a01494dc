"""Packs a kernel's shared tiles into one array, and puts a barrier between accesses that could meet."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from rudac.ir.core import Block, Op, Value, buffer_type, constant
from rudac.ir.dtypes import U32
from rudac.ir.ops import view_of

#: Each writes its first operand, and reads any other view. A wait completes the writes to all of its views.
_WRITES = ("write", "copy_async", "copy_out")


def _lifetimes(body: Block) -> dict[Value, range]:
    """A tile that is made outside a loop, and used in it, lives to the loop's end."""
    times = {op: time for time, op in enumerate(body.walk())}
    ends = {op.result: time for op, time in times.items() if op.name == "shared"}
    for op, time in times.items():
        is_loop = op.name == "for"
        for view in op.regions[0].captures() if is_loop else op.args:
            if view.type.memory == "view" and (buffer := view_of(view).buffer) in ends:
                ends[buffer] = max(ends[buffer], times[op.regions[0].ops[-1]] if is_loop else time)
    return {buffer: range(times[buffer.op], end + 1) for buffer, end in ends.items() if buffer.op}


def _overlap(a: range, b: range) -> bool:
    return a.start < b.stop and b.start < a.stop


def pack(body: Block) -> int:
    """The largest tiles go first, each in the lowest gap that is free for all its life. Returns the words needed."""
    lifetimes, places = _lifetimes(body), dict[Value, range]()
    sizes = {buffer: buffer.op.attrs["size"] for buffer in lifetimes if buffer.op}
    for buffer in sorted(sizes, key=lambda buffer: -sizes[buffer]):
        place = range(sizes[buffer])
        taken = (other for tile, other in places.items() if _overlap(lifetimes[tile], lifetimes[buffer]))
        for other in sorted(taken, key=lambda other: other.start):
            place = range(other.stop, other.stop + len(place)) if _overlap(place, other) else place
        places[buffer] = place
    if words := max((place.stop for place in places.values()), default=0):
        arena = Op("shared", [], [buffer_type(U32)], {"size": words})
        for block in list(body.blocks()):
            block.ops = [op for op in block.ops if op.name != "shared"]
        for op in body.walk():
            if op.name == "view" and op.args[0] in places:
                op.args[0], op.args[2] = arena.result, constant(places[op.args[0]].start)
        body.ops.insert(0, arena)
    return words


class _Access(NamedTuple):
    """Writes of one phase do not meet. A tensor counts as one place."""

    buffer: Value
    words: range
    writes: bool
    phase: Any

    def meets(self, other: "_Access") -> bool:
        is_apart = self.writes and other.writes and self.phase is not None and self.phase == other.phase
        touches = self.buffer is other.buffer and _overlap(self.words, other.words)
        return touches and (self.writes or other.writes) and not is_apart


def _accesses(op: Op) -> Iterator[tuple[Op, _Access]]:
    for inner in Block([], [op]).walk():
        for at, arg in enumerate(inner.args):
            if arg.type.memory == "view":
                view, writes = view_of(arg), inner.name == "copy_wait" or (inner.name in _WRITES and at == 0)
                is_shared = view.buffer.op is not None and view.buffer.op.name == "shared"
                words = range(view.offset.const, view.offset.const + view.sizes[0].const) if is_shared else range(1)
                yield inner, _Access(view.buffer, words, writes, inner.attrs.get("phase"))


def _order(block: Block, pending: set[_Access]) -> set[_Access]:
    """Returns the accesses since the last barrier. A deferred write must be free to start, but counts from its wait."""
    ops, block.ops = block.ops, []
    for op in ops:
        if op.name == "sync_cube":
            pending = set()
        elif op.attrs.get("uniform") and op.name == "if":
            pending = {access for region in op.regions for access in _order(region, set(pending))}
        elif op.attrs.get("uniform"):
            ending = _order(op.regions[0], set(pending))
            pending |= _order(op.regions[0], pending | {access._replace(phase=None) for access in ending})
        else:
            accesses = list(_accesses(op))
            starting = {access for inner, access in accesses if inner.name != "copy_wait"}
            if any(access.meets(earlier) for access in starting for earlier in pending):
                block.ops.append(Op("sync_cube", [], [], location=op.location))
                pending = set()
            pending |= {access for inner, access in accesses if not inner.attrs.get("deferred")}
        block.ops.append(op)
    return pending


def insert_barriers(body: Block) -> None:
    _order(body, set())
    for op in body.walk():
        op.attrs = {name: value for name, value in op.attrs.items() if name not in ("uniform", "phase", "deferred")}
