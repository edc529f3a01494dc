"""Clears each `rd.empty` just before its first use, unless that is a launch which writes all of it."""

from collections.abc import Iterator

from rudac.ir.accessors import Launch, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value, constant
from rudac.ir.dtypes import BOOL
from rudac.ir.rewriter import Rewriter
from rudac.lower.passes.coverage import writes_all


def _buffer_uses(op: Op) -> Iterator[tuple[Op, Value]]:
    """This op and those in it that take a buffer, or a view of one, with that buffer. Making a view is no use."""
    for user in op.walk():
        if user.name == "view":
            continue
        for arg in user.args:
            if arg.type.is_view:
                yield user, view_of(arg).buffer
            elif arg.type.is_buffer:
                yield user, arg


def _overwrites(host: Builder, op: Op, buffer: Value, count: Value) -> Value:
    """Whether the op is a launch that writes all of a buffer, and does nothing else with it."""
    users = {user for user, used in _buffer_uses(op) if used is buffer}
    if op.name == "launch" and all(user.name in ("store", "write") for user in users):
        return writes_all(host, Launch(op), users, count)
    return constant(False, BOOL)


def _insert_clears(block: Block) -> None:
    # The buffers that have to be cleared and have not been used yet, with their counts of elements.
    unused: dict[Value, Value] = {}
    host = Rewriter(block)
    for op in host:
        for _, buffer in _buffer_uses(op):
            if buffer in unused:
                count = unused.pop(buffer)
                is_overwritten = _overwrites(host, op, buffer, count)
                host.emit("clear", [buffer, host.apply("select", is_overwritten, constant(0), count)])
        if op.name == "alloc" and op.attrs.pop("clear", False):
            unused[op.result] = op.args[0]


def clear_tensors(program: Program) -> None:
    for block in list(program.body.blocks()):
        if any(op.attrs.get("clear") for op in block.ops):
            _insert_clears(block)
