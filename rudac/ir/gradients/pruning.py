"""Drops the launches of a forward pass that were there only for a result which the gradient does not need."""

from collections.abc import Iterable, Iterator

from rudac.ir.accessors import view_of
from rudac.ir.core import Block, Op, Value
from rudac.ir.gradients.forward import Forward
from rudac.ir.ops import TENSOR_OPS
from rudac.ir.rewriter import erase_ops

_WORK = TENSOR_OPS | {"launch"}


def _buffers_used(ops: Iterable[Op]) -> Iterator[Value]:
    for user in (inner for op in ops for inner in op.walk() if inner.name != "view"):
        yield from (view_of(arg).buffer if arg.type.is_view else arg for arg in user.args if arg.type.memory)


def drop_unused_calls(forward: Forward, backward: list[Op], returned: Iterable[Value]) -> None:
    """Only a call that has a backward pass of its own is known to write nothing but its outputs."""
    used = {*_buffers_used(backward), *returned}
    dropped: set[Op] = set()
    for op in reversed(forward.block.ops):
        if call := forward.custom_passes.get(op):
            made = {result for own in call.ops for result in own.results}
            # A shared function has checks in it, which have to stay.
            is_in_sight = all(inner.name != "call" for inner in Block(ops=call.ops).walk())
            if is_in_sight and used.isdisjoint(made) and made.issuperset(output.buffer for output in call.outputs):
                dropped.update(inner for inner in Block(ops=call.ops).walk() if inner.name in _WORK)
        if op not in dropped:
            used.update(_buffers_used([op]))
    erase_ops(forward.block, dropped.__contains__)
