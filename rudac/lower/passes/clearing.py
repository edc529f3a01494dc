"""Clears each `rd.empty` just before its first use, unless that is a launch which writes all of it."""

from collections import defaultdict
from collections.abc import Iterator

from rudac.ir.accessors import Call, Launch, bodies, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Program, Value, constant
from rudac.ir.dtypes import BOOL
from rudac.ir.functions.inlining import calls_by_callee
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


class _Clearing:
    """If a buffer's first use is a call, the function clears it. It gets a parameter for the count, which may be 0."""

    def __init__(self, program: Program) -> None:
        self._calls = calls_by_callee(program)
        #: For each function, the parameters that it may have to clear, with their counts.
        self._counts: defaultdict[Program, dict[Value, Value]] = defaultdict(dict)

    def _leave_to_callee(self, call: Call, buffer: Value, count: Value) -> None:
        params, counts = call.callee.body.params, self._counts[call.callee]
        param = params[call.op.args.index(buffer)]
        if param not in counts:
            counts[param] = Value(INDEX)
            params.append(counts[param])
            for other in self._calls[call.callee]:
                other.op.args.append(constant(0))
        call.op.args[params.index(counts[param])] = count

    def _insert_clears(self, block: Block, for_caller: dict[Value, Value]) -> None:
        # The buffers that have to be cleared and have not been used yet, with their counts of elements.
        unused = dict(for_caller)
        host = Rewriter(block)
        for op in host:
            for _, buffer in list(_buffer_uses(op)) if unused else ():
                if buffer not in unused:
                    continue
                count = unused.pop(buffer)
                if op.name == "call" and op.args.count(buffer) == 1:
                    self._leave_to_callee(Call(op), buffer, count)
                else:
                    is_overwritten = _overwrites(host, op, buffer, count)
                    host.emit("clear", [buffer, host.apply("select", is_overwritten, constant(0), count)])
            if op.name == "alloc" and op.attrs.pop("clear", False):
                unused[op.result] = op.args[0]
        for buffer, count in for_caller.items():
            if buffer in unused:
                host.emit("clear", [buffer, count])

    def clear_in(self, body: Program) -> None:
        """Its callers must have had their turn."""
        for block in list(body.body.blocks()):
            for_caller = self._counts[body] if block is body.body else {}
            if for_caller or any(op.attrs.get("clear") for op in block.ops):
                self._insert_clears(block, for_caller)


def clear_tensors(program: Program) -> None:
    clearing = _Clearing(program)
    for body in bodies(program):
        clearing.clear_in(body)
