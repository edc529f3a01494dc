"""When each temporary is needed. A loop or a branch may carry any of several, so they are counted by reference.

A buffer holds a reference if it comes from a `temporary`, a loop or a branch, or is a loop's parameter. It gives that
up after its last use. A function borrows its parameters from its caller.
"""

from collections import defaultdict
from collections.abc import Iterable

from rudac.ir.accessors import Loop
from rudac.ir.core import Block, Op, Value
from rudac.ir.rewriter import Rewriter


def _buffers(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.type.is_buffer]


def _used_inside(op: Op) -> list[Value]:
    return _buffers(arg for region in op.regions for inner in region.walk() for arg in inner.args)


def _used_by(op: Op) -> list[Value]:
    return _buffers(op.args) + _used_inside(op)


def _delay_temporaries(block: Block) -> None:
    """Move each to just before its first use."""
    unused: dict[Value, Op] = {}
    rewriter = Rewriter(block)
    for op in rewriter:
        if op.name == "temporary":
            unused[op.result] = op
            rewriter.erase()
        for buffer in _used_by(op):
            if buffer in unused:
                rewriter.insert(unused.pop(buffer))


def _last_uses(block: Block, owned_params: list[Value]) -> dict[Op, list[Value]]:
    """For each op, the buffers of this block that nothing after it uses."""
    last = dict.fromkeys(owned_params, block.ops[0])
    for op in block.ops:
        last.update({buffer: op for buffer in _used_by(op) if buffer in last})
        if op.name != "constant":
            last.update(dict.fromkeys(_buffers(op.results), op))
    ending = defaultdict(list)
    for buffer, op in last.items():
        ending[op].append(buffer)
    return ending


def _count_in(block: Block, owned_params: list[Value]) -> None:
    _delay_temporaries(block)
    ending = _last_uses(block, owned_params)
    rewriter = Rewriter(block)
    for op in rewriter:
        still_needed = {*op.results, *_used_inside(op)}
        if op.name in ("for", "yield"):
            for buffer in _buffers(op.args):
                rewriter.emit("retain", [buffer])
        else:
            still_needed.update(op.args)
        for buffer in ending.get(op, ()):
            place = rewriter.insert_after if buffer in still_needed else rewriter.insert
            place(Op("release", [buffer], []))
        for region in op.regions:
            _count_in(region, _buffers(Loop(op).params) if op.name == "for" else [])


def count_references(body: Block) -> None:
    """Put a `retain` or a `release` wherever a buffer gains or loses a reference."""
    _count_in(body, [])
