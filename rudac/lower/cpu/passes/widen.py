"""Converts a product's operands to its result's type once, and not each time that the inner loop reads them."""

from dataclasses import replace

from rudac.ir.builder import Builder
from rudac.ir.core import Program


def widen_products(program: Program) -> None:
    for block in list(program.body.blocks()):
        ops, block.ops = block.ops, []
        builder = Builder(block)
        for op in ops:
            if op.name == "dot" and op.args[0].dtype is not op.result.dtype:
                op.args = [builder.shared("cast", [arg], replace(arg.type, dtype=op.result.dtype)) for arg in op.args]
            block.ops.append(op)
