"""Converts a product's operands to its result's type once, and not each time that the inner loop reads them."""

from dataclasses import replace

from rudac.ir.accessors import Dot
from rudac.ir.core import Program
from rudac.ir.rewriter import rewrite


def widen_products(program: Program) -> None:
    for op, rewriter in rewrite(program.body):
        if op.name == "dot" and Dot(op).left.dtype is not op.result.dtype:
            op.args = [rewriter.shared("cast", [arg], replace(arg.type, dtype=op.result.dtype)) for arg in op.args]
