"""Puts a barrier between any two accesses that could race, in shared memory or in a tensor."""

from collections.abc import Iterator
from typing import NamedTuple

from rudac.ir.accessors import Loop, view_of
from rudac.ir.core import Block, Op, Value
from rudac.ir.ops import WRITES
from rudac.ir.rewriter import Rewriter
from rudac.lower.gpu.distribute.arena import overlap


class _Footprint(NamedTuple):
    """What an op may read or write: some words of the arena, or a tensor, which counts as one place."""

    buffer: Value
    words: range
    writes: bool
    write_group: int | None

    def conflicts_with(self, other: "_Footprint") -> bool:
        if self.buffer is not other.buffer or not overlap(self.words, other.words):
            return False
        if self.writes and other.writes:
            return self.write_group is None or self.write_group != other.write_group
        return self.writes or other.writes


def _footprints(op: Op) -> Iterator[_Footprint]:
    for position, arg in enumerate(op.args):
        if not arg.type.is_view:
            continue
        view = view_of(arg)
        words = range(1)
        if view.buffer.defined_by("shared"):
            (size,) = view.sizes
            words = range(view.offset.const, view.offset.const + size.const)
        # A wait completes the writes to all of its views.
        writes = op.name == "copy_wait" or (op.name in WRITES and position == 0)
        yield _Footprint(view.buffer, words, writes, op.attrs.get("write_group"))


def _synchronise(block: Block, pending: frozenset[_Footprint]) -> frozenset[_Footprint]:
    """From the accesses since the last barrier at a block's start, those at its end.

    A barrier can go inside a branch or a loop only if that is `uniform`. Any other counts as one op.
    """
    rewriter = Rewriter(block)
    for op in rewriter:
        if op.name == "sync_cube":
            pending = frozenset()
        elif op.name == "if" and op.attrs.get("uniform"):
            pending = frozenset().union(*(_synchronise(arm, pending) for arm in op.regions))
        elif op.name == "for" and op.attrs.get("uniform"):
            pending = _synchronise_loop(Loop(op), pending)
        else:
            # An asynchronous write must be free to start, but counts as made only at its wait.
            started = {access for inner in op.walk() if inner.name != "copy_wait" for access in _footprints(inner)}
            made = {
                access for inner in op.walk() if not inner.attrs.get("asynchronous") for access in _footprints(inner)
            }
            if any(access.conflicts_with(earlier) for access in started for earlier in pending):
                rewriter.emit("sync_cube", [])
                pending = frozenset()
            pending |= made
    return pending


def _synchronise_loop(loop: Loop, pending: frozenset[_Footprint]) -> frozenset[_Footprint]:
    """The body is visited as the first trip, and again as one that follows it. There may be no trip at all."""
    after_first_trip = _synchronise(loop.body, pending)
    # Writes of one group keep apart only within a trip.
    carried_over = {access._replace(write_group=None) for access in after_first_trip}
    return pending | _synchronise(loop.body, pending | carried_over)


def insert_barriers(body: Block) -> None:
    _synchronise(body, frozenset())
