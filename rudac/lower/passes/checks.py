"""Passes that make a device report what would otherwise give 0 and go on.

An op that can fault gets the number of its `site`. An access to an element keeps that, and the back end reports it on
the failing path of the test that it makes anyway. Any other op gets a `check` in front of it.
"""

from collections import ChainMap

from rudac.ir.builder import Builder
from rudac.ir.core import FLAG, Block, Op, Program, Type, Value, constant
from rudac.ir.dtypes import BOOL, I64, U64
from rudac.ir.faults import TRIPS_AFTER_FAULT, Sites, problem_of
from rudac.ir.ops import ELEMENT_ACCESSES, view_of
from rudac.lower.host.virtual_machine import what_it_lacks
from rudac.targets.machine import Machine


def number_sites(program: Program) -> None:
    for op, number in Sites(program).numbers.items():
        op.attrs["site"] = number


def _below(builder: Builder, index: Value, size: int) -> Value:
    return builder.apply("lt", builder.apply("bitcast", index, dtype=U64), constant(size, U64))


def _has_no_zero(builder: Builder, divisor: Value) -> Value:
    while divisor.op and divisor.op.name == "broadcast":
        divisor = divisor.op.args[0]
    flags = builder.apply("ne", divisor, constant(0, divisor.dtype))
    while flags.shape:
        flags = builder.value("reduce", [flags], Type(BOOL, flags.shape[1:]), kind="min", axis=0)
    return flags


def _condition(builder: Builder, op: Op, launch: Op | None) -> Value:
    """What holds unless the op faults."""
    if op.name in ("floordiv", "mod"):
        return _has_no_zero(builder, op.args[1])
    if op.name in ("extract", "insert"):
        return _below(builder, op.args[-1], op.args[0].shape[op.attrs["axis"]])
    if op.name == "shuffle":
        assert launch
        return _below(builder, op.args[1], launch.attrs["plane_dim"])
    return view_of(op.args[0]).valid


def _insert(block: Block, launch: Op | None, checked: ChainMap[object, None], beyond_host: set[Value]) -> None:
    """`checked` has the conditions that were checked on the way here."""
    ops, block.ops = block.ops, []
    builder = Builder(block)
    for op in ops:
        builder.location = op.location
        if launch is None and (what_it_lacks(op) or not beyond_host.isdisjoint(op.args)):
            beyond_host.update(op.results)
        elif "site" in op.attrs and op.name not in ELEMENT_ACCESSES and op.name != "check":
            site, condition = op.attrs.pop("site"), _condition(builder, op, launch)
            if not condition.const and condition.key not in checked:
                checked[condition.key] = None
                builder.emit("check", [condition], site=site, problem=problem_of(op))
        for region in op.regions:
            _insert(region, op if op.name == "launch" else launch, checked.new_child(), beyond_host)
        block.ops.append(op)


def insert_checks(program: Program) -> None:
    """A division that the host cannot compute keeps its site, until it has been copied into a kernel."""
    _insert(program.body, None, ChainMap(), set())


def can_fault(block: Block) -> bool:
    return any("site" in op.attrs for op in block.walk())


def end_faulty_loops(program: Program, machine: Machine) -> None:
    """A GPU's units know only of their own faults, so there a loop that they have to leave together goes on."""
    for launch in program.launches():
        for loop in [op for op in launch.regions[0].walk() if op.name == "for" and op.args[1].const == I64.max]:
            (body,) = loop.regions
            is_joint = machine.is_gpu and any(op.name in ("sync_cube", "sync_plane") for op in body.walk())
            if is_joint or not can_fault(body):
                continue
            ending, builder = body.ops.pop(), Builder(body)
            is_late = builder.apply("le", constant(TRIPS_AFTER_FAULT), body.params[0])
            stops = builder.apply("and", is_late, builder.value("faulted", [], FLAG))
            ending.args[0] = builder.apply("and", ending.args[0], builder.apply("not", stops))
            body.ops.append(ending)
