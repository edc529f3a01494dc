"""Lowers the kernels of a program's launches, and leaves its operations on whole tensors as they are."""

from collections.abc import Callable, Hashable

from rudac.ir.accessors import Launch
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.faults import Site, Sites
from rudac.ir.rewriter import rewrite_host
from rudac.ir.text.printer import to_text
from rudac.ir.transforms.slicing import backward_slice

#: Runs the pipeline on a program, in place.
Transform = Callable[[Program], None]


def _alone(launch: Launch) -> tuple[Program, list[Value]]:
    """A program of one launch with the arithmetic and the views that lead to it, and that program's arguments."""
    used = [*launch.cubes, *launch.body.captures()]
    ops, inputs = backward_slice(used)
    operands = [*(arg for op in ops for arg in op.args), *used]
    arguments = [value for value in dict.fromkeys(operands) if value in inputs]
    builder = Builder(Block([Value(argument.type) for argument in arguments]))
    copies = dict(zip(arguments, builder.block.params, strict=True))
    for op in [*ops, launch.op]:
        builder.clone(op, copies)
    builder.emit("yield", [])
    for op in builder.block.walk():
        op.attrs.pop("site", None)
    return Program(launch.name, builder.block), arguments


def lower_launches(program: Program, transform: Transform) -> dict[Op, list[Site]]:
    """Each lowered kernel numbers its sites from 0. Returns them, for each launch."""
    lowered: dict[Hashable, Program] = {}
    tables = {}
    for op, rewriter in rewrite_host(program):
        if op.name != "launch":
            continue
        alone, arguments = _alone(Launch(op))
        sites = Sites(alone)
        key = to_text(alone), *sites.numbers.values()
        if key not in lowered:
            for check in alone.body.walk():
                if check.name == "check":
                    del check.args[1:]  # IREE's errors have no room for values.
            transform(alone)
            lowered[key] = alone
        copies = dict(zip(lowered[key].body.params, arguments, strict=True))
        for statement in lowered[key].body.statements:
            tables[rewriter.clone(statement, copies)] = sites.table
        rewriter.erase()
    return tables
