"""The steps from a traced program to MLIR."""

from collections.abc import Callable
from functools import partial

from rudac.ir.core import Program
from rudac.ir.signature import Signature
from rudac.ir.verify import verify
from rudac.lower.module import emit_module
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.lower.passes.fuse import fuse
from rudac.lower.passes.launches import flatten_grids, sink_scalars
from rudac.lower.passes.layout import choose_layouts
from rudac.lower.passes.loads import borrow_loads, delay_loads, prefetch_loads
from rudac.lower.passes.trim import trim_edges
from rudac.lower.passes.widen import widen_products
from rudac.lower.targets import TARGETS, Target


def passes(target: Target) -> list[Callable[[Program], None]]:
    return [
        flatten_grids,
        sink_scalars,
        remove_dead_code,
        delay_loads,
        widen_products,
        partial(choose_layouts, target=target),
        fuse,
        partial(borrow_loads, target=target),
        prefetch_loads,
        trim_edges,
        verify,
    ]


def lower(program: Program, signature: Signature, target: str, description: str, dense: bool) -> str:
    """The module's text. With `dense`, it also has the entry point for IREE's own tools."""
    for step in passes(TARGETS[target]):
        step(program)
    return emit_module(program, signature, TARGETS[target], description, dense)
