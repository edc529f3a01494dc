"""The passes that prepare groups for lowering. They leave tensor ops that mean what the program's did."""

from collections.abc import Callable, Iterator
from functools import partial

from rudac.ir.accessors import bodies, host_ops, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Program, Type, Value
from rudac.ir.functions import Outliner
from rudac.ir.ops import CONTROL_FLOW, TENSOR_OPS
from rudac.ir.rewriter import Rewriter
from rudac.lower.tensor.fusion.grouping import find_groups
from rudac.lower.tensor.fusion.groups import Group, Use, dense_strides
from rudac.lower.tensor.fusion.ordering import find_aliases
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


# Sharing equal groups


def _private_buffers(group: Group) -> list[Value]:
    in_memory = group.buffers()
    written = dict.fromkeys(member.out.buffer for member in group.members)
    return [buffer for buffer in written if buffer not in in_memory and buffer.defined_by("alloc")]


def _self_contained(group: Group) -> list[Op]:
    """Copies of the group's ops, and of what shows which temporaries are its own and which views are dense."""
    ops = []
    copies: dict[Value, Value] = {}

    def copy(value: Value) -> None:
        if value.op is not None and value not in copies:
            ops.append(value.op.clone(copies))

    views = [view for member in group.members for view in member.op.args]
    sizes = {size for view in views for size in view_of(view).sizes}
    for view in views:
        for stride in dense_strides(view_of(view)):
            if stride not in sizes:
                copy(stride)
    for value in (*_private_buffers(group), *views):
        copy(value)
    return [*ops, *(member.op.clone(copies) for member in group.members)]


def outline_groups(program: Program, machine: Machine) -> None:
    """Make a function of each group. Equal groups share one, so their kernels are written and compiled once."""
    outliner = Outliner()

    def outline(builder: Builder, group: Group) -> None:
        outliner.outline(builder, group.name, _self_contained(group), lift_floats=True)

    for body in bodies(program):
        replace_groups(body, machine, outline)
