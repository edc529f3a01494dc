"""Code motion around reads of tensors: loads go as late as they can, and the indexing of gathers leaves loops."""

from rudac.ir.accessors import Access, launches
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.effects import written_buffers
from rudac.ir.ops import DIVISIONS, ELEMENTWISE, REINDEXING
from rudac.ir.rewriter import Rewriter, erase_ops

#: The ops that are safe to run even if the loop makes no trip.
_MOVABLE = frozenset({*ELEMENTWISE, *REINDEXING, "iota"}) - DIVISIONS


def delay_loads(program: Program) -> None:
    """Load each tile just before its first use, so that it takes up the cache for as short a time as it can."""
    for launch in launches(program):
        written = written_buffers(launch)
        for block in list(launch.body.blocks()):
            _delay_in(block, written)


def _delay_in(block: Block, written: set[Value]) -> None:
    """A load from a tensor that the kernel writes has to stay where it is."""
    waiting: dict[Value, Op] = {}
    rewriter = Rewriter(block)
    for op in rewriter:
        if op.name == "load" and Access(op).buffer not in written:
            waiting[op.result] = op
            rewriter.erase()
            continue
        captures = [value for region in op.regions for value in region.captures()]
        for value in (*op.args, *captures):
            if value in waiting:
                rewriter.insert(waiting.pop(value))


def hoist_rows(program: Program) -> None:
    """Find a gather's rows before a loop, if only its view changes from trip to trip."""
    for launch in launches(program):
        _hoist_in(launch.body)


def _hoist_in(block: Block) -> None:
    rewriter = Rewriter(block)
    for op in rewriter:
        for region in op.regions:
            _hoist_in(region)
        if op.name == "for":
            (body,) = op.regions
            moved = _invariant_indexing(body)
            erase_ops(body, set(moved).__contains__)
            for indexing in moved:
                rewriter.insert(indexing)


def _invariant_indexing(body: Block) -> list[Op]:
    varying: set[Value] = set(body.params)
    ops = list(body.walk())
    for op in ops:
        if op.name not in _MOVABLE or not varying.isdisjoint(op.args):
            varying.update(op.results, *(region.params for region in op.regions))
    needed = {Access(op).indices[0] for op in ops if op.name in ("gather", "prefetch_rows")} - varying
    found = []
    for op in reversed(ops):
        if not needed.isdisjoint(op.results):
            found.append(op)
            needed.update(op.args)
    return found[::-1]
