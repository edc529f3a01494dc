"""Marks the loads whose tile can be read where it lies, without a copy, when it is clear of the tensor's edges."""

from rudac.ir.core import Program, Value
from rudac.ir.ops import view_of, written_buffers
from rudac.lower.passes.nests import stored_reads
from rudac.lower.targets import Target


def borrow_loads(program: Program, target: Target) -> None:
    for launch in program.launches():
        (body,), written = launch.regions, written_buffers(launch)
        packed: set[Value] = set()
        for op in body.walk():
            if op.name in ("for", "yield", "insert"):
                packed.update(op.args)
            elif op.name == "dot" and min(op.result.shape) > target.lanes * target.columns:
                # A product reads its operands many times, and a tensor's rows often fall in one set of the cache.
                packed.update(stored_reads(op))
        for op in body.walk():
            if op.name == "load" and op.result not in packed:
                view = view_of(op.args[0])
                if view.buffer not in written and view.unit_axis == op.result.type.lanes:
                    op.attrs["borrow"] = 1
