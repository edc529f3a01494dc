"""The passes that prepare groups for lowering. They leave tensor ops that mean what the program's did."""

from collections.abc import Callable, Iterator
from functools import partial

from rudac.ir.accessors import host_ops
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Program, Type, Value
from rudac.ir.ops import CONTROL_FLOW, TENSOR_OPS
from rudac.ir.rewriter import Rewriter
from rudac.lower.tensor.fusion.grouping import find_groups
from rudac.lower.tensor.fusion.ordering import find_aliases
from rudac.lower.tensor.groups import Group, Use
from rudac.lower.tensor.kernels.elements import Elements, Operand, Operands
from rudac.lower.tensor.writer import Expr, Writer
from rudac.targets.machine import Machine


def _host_blocks(program: Program) -> Iterator[Block]:
    yield program.body
    for op in host_ops(program.body):
        if op.name in CONTROL_FLOW:
            yield from op.regions


def replace_groups(
    program: Program, machine: Machine, write: Callable[[Builder, Group], None], fuses_products: bool = True
) -> None:
    """Erase all tensor ops, and have each group written in the place of its last."""
    aliases = find_aliases(program)
    for block in list(_host_blocks(program)):
        if not any(op.name in TENSOR_OPS for op in block.ops):
            continue
        groups = {group.last.op: group for group in find_groups(block, aliases, machine, fuses_products)}
        host = Rewriter(block)
        for op in host:
            if op in groups:
                write(host, groups[op])
            if op.name in TENSOR_OPS:
                host.erase()


# Chains of maps


def _aligned(host: Writer, operand: Operand, like: Use) -> Value:
    """A view of the operand with the axes of another view."""
    assert operand.buffer is not None
    layout = [operand.layout[axis] if axis in operand.layout else (1, 0) for axis in like.axes]
    return host.view(operand.buffer, operand.offset, [size for size, _ in layout], [stride for _, stride in layout])


def _merge_chain(builder: Builder, group: Group, machine: Machine) -> None:
    if len(group.members) == 1 or not group.has_only_maps or len(group.stored) > 1:
        for member in group.members:
            builder.insert(member.op)
        return
    w, out = Writer(builder, machine), group.last.out
    operands = Operands(w, group)
    inputs = {x: Value(Type(x.dtype)) for x in operands.sources(group.members) if x.buffer is not None}
    indices = [Value(INDEX) for _ in out.axes]
    views = [_aligned(w, operand, out) for operand in inputs]

    def fetch(operand: Operand) -> Expr:
        if operand in inputs:
            return w(inputs[operand])
        ((axis, _),) = operand.layout.items()
        return w(indices[out.axes.index(axis)]) * operand.stride(w, axis, group.last.sizes[axis])

    body = Block([*indices, *inputs.values()])
    with w.region(body):
        w.do("yield", Elements(w, operands, fetch).compute(group.last))
    builder.emit("tensor_map", [out.view, *views], [], [body])


def merge_maps(program: Program, machine: Machine) -> None:
    """Make one map of each chain that has one result. A product can then take it as a prologue or an epilogue."""
    replace_groups(program, machine, partial(_merge_chain, machine=machine), fuses_products=False)
