"""The steps from a traced program to one that `module` can emit."""

from collections.abc import Callable
from functools import partial

from rudac.ir.core import Program
from rudac.ir.verify import verify
from rudac.lower.cpu.passes.fuse import fuse
from rudac.lower.cpu.passes.layout import choose_layouts
from rudac.lower.cpu.passes.loads import borrow_loads, delay_loads, prefetch_loads
from rudac.lower.cpu.passes.speculate import speculate
from rudac.lower.cpu.passes.trim import trim_edges
from rudac.lower.cpu.passes.widen import widen_products
from rudac.lower.gpu.distribute.kernel import distribute
from rudac.lower.passes.bounds import prove_bounds
from rudac.lower.passes.checks import end_faulty_loops, insert_checks, number_sites
from rudac.lower.passes.clearing import clear_tensors
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.lower.passes.launches import flatten_grids, limit_tensors, sink_scalars
from rudac.lower.passes.spread import refuse_divergence
from rudac.targets.cpus import TARGETS
from rudac.targets.machine import Machine


def passes(machine: Machine) -> list[Callable[[Program], None]]:
    everywhere: list[Callable[[Program], None]] = [
        number_sites,
        clear_tensors,
        prove_bounds,
        insert_checks,
        remove_dead_code,
        partial(limit_tensors, machine=machine),
        refuse_divergence,
        flatten_grids,
        sink_scalars,
        insert_checks,
        partial(end_faulty_loops, machine=machine),
        remove_dead_code,
    ]
    if machine.is_gpu:
        return [*everywhere, partial(distribute, machine=machine), verify]
    target = TARGETS[machine.architecture]
    return [
        *everywhere,
        speculate,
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


def transform(program: Program, machine: Machine) -> None:
    for step in passes(machine):
        step(program)
