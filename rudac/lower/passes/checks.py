"""Passes that make a device report what would otherwise give 0 and go on.

An op that can fault gets the number of its `site`. An access to an element keeps that, and the back end reports it on
the failing path of the test that it makes anyway. Any other op gets a `check` in front of it.
"""

from collections import ChainMap
from collections.abc import Hashable

from rudac.ir.accessors import Access, Launch, Loop, launches
from rudac.ir.builder import Builder
from rudac.ir.core import FLAG, Block, Op, Program, Type, Value, constant
from rudac.ir.dtypes import BOOL, U64
from rudac.ir.effects import can_fault
from rudac.ir.faults import TRIPS_AFTER_FAULT, Sites, problem_of
from rudac.ir.host_limits import unsupported_on_host
from rudac.ir.ops import BARRIERS, DIVISIONS, ELEMENT_ACCESSES, TILE_ACCESSES
from rudac.ir.rewriter import Rewriter
from rudac.lower.passes import fault_votes
from rudac.lower.passes.bounds import index_and_limit
from rudac.targets.machine import Machine


def number_sites(program: Program) -> None:
    for op, number in Sites(program).numbers.items():
        op.attrs["site"] = number


def _has_no_zero(builder: Builder, divisor: Value) -> Value:
    while broadcast := divisor.defined_by("broadcast"):
        (divisor,) = broadcast.args
    flags = builder.apply("ne", divisor, constant(0, divisor.dtype))
    while flags.shape:
        flags = builder.value("reduce", [flags], Type(BOOL, flags.shape[1:]), kind="min", axis=0)
    return flags


def _precondition(builder: Builder, op: Op, launch: Launch | None) -> Value:
    """What holds unless the op faults."""
    if op.name in DIVISIONS:
        _, divisor = op.args
        return _has_no_zero(builder, divisor)
    if op.name in TILE_ACCESSES:
        return Access(op).view.valid
    assert launch is not None
    index, limit = index_and_limit(op, launch)
    # Without its sign, a negative index is too large.
    return builder.apply("lt", builder.apply("bitcast", index, dtype=U64), constant(limit, U64))


def _needs_check(op: Op) -> bool:
    return "site" in op.attrs and op.name not in ELEMENT_ACCESSES and op.name not in ("check", "require", "call")


def _insert_checks(
    block: Block, launch: Launch | None, checked: ChainMap[Hashable, None], not_on_host: set[Value]
) -> None:
    """`checked` has the keys of the conditions that were checked on the way here.

    `not_on_host` gathers the values of host code that only a kernel can compute.
    """
    rewriter = Rewriter(block)
    for op in rewriter:
        if launch is None and (unsupported_on_host(op) or not not_on_host.isdisjoint(op.args)):
            not_on_host.update(op.results)
        elif _needs_check(op):
            site = op.attrs.pop("site")
            condition = _precondition(rewriter, op, launch)
            if not condition.const and condition.key not in checked:
                checked[condition.key] = None
                rewriter.emit("check", [condition], site=site, problem=problem_of(op))
        for region in op.regions:
            _insert_checks(region, Launch(op) if op.name == "launch" else launch, checked.new_child(), not_on_host)


def insert_checks(program: Program) -> None:
    """A division that the host cannot compute keeps its site, until it has been copied into a kernel."""
    _insert_checks(program.body, None, ChainMap(), set())


def _end_after_fault(loop: Loop) -> None:
    rewriter = Rewriter(loop.body, before=loop.body.terminator)
    is_late = rewriter.apply("le", constant(TRIPS_AFTER_FAULT), loop.index)
    gives_up = rewriter.apply("and", is_late, rewriter.value("faulted", [], FLAG))
    loop.condition = rewriter.apply("and", loop.condition, rewriter.apply("not", gives_up))


def end_faulty_loops(program: Program, machine: Machine) -> None:
    """Make a `while` loop that can fault give up some time after it has. It might never end otherwise.

    A GPU's units know only of their own faults, so there they vote on a loop that they have to leave together.
    """
    for launch in launches(program):
        for loop in [Loop(op) for op in launch.body.walk() if op.name == "for"]:
            if not loop.is_while or not can_fault(loop.body):
                continue
            has_barrier = any(op.name in BARRIERS for op in loop.body.walk())
            if machine.is_gpu and has_barrier:
                fault_votes.end_together(loop, launch)
            else:
                _end_after_fault(loop)
