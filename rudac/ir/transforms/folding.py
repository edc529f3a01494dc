"""Constant folding and the reuse of equal scalars, for code whose operands have changed since it was built."""

from rudac.ir.accessors import Branch
from rudac.ir.builder import Builder, fold
from rudac.ir.core import Block, Op, Value
from rudac.ir.ops import ELEMENTWISE


def _fold_op(op: Op, builder: Builder, replacements: dict[Value, Value]) -> None:
    op.args = [replacements.get(arg, arg) for arg in op.args]
    builder.location = op.location
    if op.name in ELEMENTWISE and op.result.type.is_scalar and not op.attrs:
        replacements[op.result] = builder.apply(op.name, *op.args, dtype=op.result.dtype)
    elif op.name in ELEMENTWISE and (folded := fold(op.name, op.args, op.result.dtype)):
        replacements[op.result] = folded
    elif op.name == "if" and (holds := Branch(op).condition.const) is not None:
        arm = Branch(op).then if holds else Branch(op).otherwise
        for inner in arm.statements:
            _fold_op(inner, builder, replacements)
        replacements.update(zip(op.results, [replacements.get(value, value) for value in arm.yields], strict=True))
    elif not (op.name in ("require", "check") and op.args[0].const):
        for region in op.regions:
            _fold_block(region, builder.nested(region), replacements)
        builder.insert(op)


def _fold_block(block: Block, builder: Builder, replacements: dict[Value, Value]) -> None:
    ops, block.ops = block.ops, []
    for op in ops:
        _fold_op(op, builder, replacements)


def fold_constants(block: Block, replacements: dict[Value, Value]) -> None:
    """Redirect the uses of some values, and simplify what follows from that."""
    _fold_block(block, Builder(block), replacements)
