"""Passes that settle what crosses from the host into a kernel."""

from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Program, Value, constant
from rudac.lower.passes.scalars import derivation


def flatten_grids(program: Program) -> None:
    """Launch along one axis, and work the position out in the kernel. Workers then share one counter."""
    for block in list(program.body.blocks()):
        ops, block.ops = block.ops, []
        host = Builder(block)
        for op in ops:
            if op.name == "launch":
                (body,), (x, y, z), kernel = op.regions, op.args, Builder(Block())
                flat = kernel.value("cube_pos", [], INDEX, axis=0)
                row = kernel.apply("floordiv", flat, x)
                position = [kernel.apply("mod", flat, x), kernel.apply("mod", row, y), kernel.apply("floordiv", row, y)]
                known = {"cube_pos": position, "cube_count": op.args}
                body.replace(
                    {old.result: known[old.name][old.attrs["axis"]] for old in body.walk() if old.name in known}
                )
                body.ops[:0] = kernel.block.ops
                op.args = [host.apply("mul", host.apply("mul", x, y), z), constant(1), constant(1)]
            block.ops.append(op)


def sink_scalars(program: Program) -> None:
    """Copy into each kernel the views and the arithmetic that it uses.

    The host then passes few words, and computes only grids, sizes and checks.
    """
    for launch in program.launches():
        (body,), copies = launch.regions, dict[Value, Value]()
        prologue = [op.clone(copies) for op in derivation(body.captures())[0]]
        body.replace(copies)
        body.ops[:0] = prologue
