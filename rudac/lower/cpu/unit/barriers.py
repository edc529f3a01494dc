"""Where a unit kernel's barriers cut it, and which values live across the cuts."""

from itertools import groupby

from rudac.ir.core import Block, Op, Value


def has_barrier(op: Op) -> bool:
    return any(inner.name == "sync_cube" for inner in op.walk())


def scalar_inputs(ops: list[Op]) -> list[Value]:
    """The scalars that these ops take from elsewhere. A view stands for its operands."""
    captures = Block([], ops).captures()
    view_operands = [arg for value in captures if (view := value.defined_by("view")) for arg in view.args]
    inputs = dict.fromkeys([*captures, *view_operands])
    return [value for value in inputs if value.type.is_scalar and value.const is None]


def live_across_barriers(block: Block) -> list[Value]:
    """The values that may be made in one barrier-free run of ops and used in another. Some are listed twice."""
    values = list(block.params)
    for is_cut, group in groupby(block.ops, has_barrier):
        ops = list(group)
        if is_cut:
            for op in ops:
                values += op.args
                for region in op.regions:
                    values += live_across_barriers(region)
            values += block.yields
            values += [result for op in ops for result in op.results]
        else:
            values += block.yields
            values += scalar_inputs(ops)
    return [value for value in values if value.const is None]
