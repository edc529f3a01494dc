"""Loads each tile just before its first use, so that it takes up the cache for as short a time as it can."""

from rudac.ir.accessors import Access, launches
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.effects import written_buffers
from rudac.ir.rewriter import Rewriter


def delay_loads(program: Program) -> None:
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
