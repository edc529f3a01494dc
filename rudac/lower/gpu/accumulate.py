"""Folds `x + a @ b` into a product whose sums start from `x`, as those of the matrix units and of `fma` do for free."""

from collections import Counter

from rudac.ir.accessors import Dot
from rudac.ir.core import Op, Program
from rudac.ir.rewriter import erase_ops, rewrite


def fold_accumulators(program: Program) -> None:
    uses = Counter(arg for op in program.body.walk() for arg in op.args)
    folded: set[Op] = set()
    for op, rewriter in rewrite(program.body):
        if op.name != "add":
            continue
        left, right = op.args
        for product, addend in ((right, left), (left, right)):
            dot = product.defined_by("dot")
            if dot and Dot(dot).accumulator is None and uses[product] == 1 and dot in rewriter.block.ops:
                # The product takes the sum's place, where the addend is certain to be defined.
                op.name = "dot"
                op.args = [*dot.args, addend]
                op.attrs = dot.attrs
                folded.add(dot)
                break
    erase_ops(program.body, lambda op: op in folded)
