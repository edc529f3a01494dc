"""What ops, kernels and programs do to memory, and whether they can fault."""

from rudac.ir.accessors import Access, Call, Launch, bodies, carried, view_of
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.ops import CONTROL_FLOW, EFFECTS, WRITES


def has_effect(op: Op) -> bool:
    """Whether the op must run even if nothing uses its results. A read must if it can fault."""
    return op.name in EFFECTS or (op.name == "read" and "site" in op.attrs)


def can_fault(block: Block) -> bool:
    """Only valid once the fault sites have been numbered."""
    return any("site" in op.attrs for op in block.walk())


def written_buffers(launch: Launch) -> set[Value]:
    return {Access(op).buffer for op in launch.body.walk() if op.name in WRITES}


def _written_in(body: Program, by_callees: dict[Program, set[Value]]) -> set[Value]:
    pending = []
    sources: dict[Value, list[Value]] = {}
    for op in body.body.walk():
        if op.name == "call":
            call = Call(op)
            pending += [arg for param, arg in call.bindings.items() if param in by_callees[call.callee]]
        elif op.name in WRITES:
            target = op.args[0]
            pending.append(view_of(target).buffer if target.type.is_view else target)
        elif op.name in ("retype", "alias"):
            sources[op.result] = op.args
        elif op.name in CONTROL_FLOW:
            sources.update({receiver: item.sources for item in carried(op) for receiver in item.receivers})
    written = set()
    while pending:
        buffer = pending.pop()
        written.add(buffer)
        pending += sources.pop(buffer, ())
    return written.intersection(body.body.params)


def written_parameters(function: Program) -> set[Value]:
    """The buffers among its parameters that it may write to, itself or through calls."""
    written: dict[Program, set[Value]] = {}
    for body in reversed(bodies(function)):
        written[body] = _written_in(body, written)
    return written[function]
