"""Copying parts of a map's region into the backward pass."""

from collections.abc import Iterable

from rudac.ir.accessors import view_of
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Value
from rudac.ir.gradients.terms.step import Step
from rudac.ir.rewriter import erase_ops
from rudac.ir.transforms.gathering import emit_view


def hoist_tables(block: Block, op: Op) -> None:
    """Move in front of a map the views that its region makes, if they are the same for all elements."""
    (body,) = op.regions
    local = body.definitions()
    views = [inner for inner in body.walk() if inner.name == "view" and local.isdisjoint(inner.args)]
    if views:
        erase_ops(body, views.__contains__)
        position = block.ops.index(op)
        block.ops[position:position] = views


def _reports(op: Op) -> bool:
    return op.name in ("check", "print")


def copy_statements(builder: Builder, statements: Iterable[Op], copies: dict[Value, Value]) -> None:
    """The forward pass makes the checks and prints, so those are left out."""
    for op in statements:
        if not _reports(op):
            for region in builder.clone(op, copies).regions:
                erase_ops(region, _reports)


def remove_unused(block: Block) -> None:
    """Keep only the statements that the block's results need."""
    needed, kept = set(block.yields), [block.terminator]
    for op in reversed(block.statements):
        if not needed.isdisjoint(op.results):
            needed.update(arg for inner in op.walk() for arg in inner.args)
            kept.append(op)
    block.ops = kept[::-1]


def use_saved_tables(step: Step, block: Block) -> None:
    """Make the block's reads find what they found in the forward pass."""
    tables = [value for value in block.captures() if value.type.memory]
    if any(table.type.is_buffer for table in tables):
        raise step.refusal("a function in rd.elementwise that takes a view for each element")
    block.replace({table: emit_view(step.arrays.builder, step.before(view_of(table))) for table in tables})
