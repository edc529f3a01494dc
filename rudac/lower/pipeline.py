"""The passes that take a traced program to one that can be emitted as MLIR, in the order in which they run."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rudac.errors import CompileError
from rudac.ir.accessors import bodies
from rudac.ir.core import Program
from rudac.ir.functions import inline_for_fusion, simplify_calls
from rudac.ir.verify import verify
from rudac.lower.cpu.passes.borrow import borrow_loads
from rudac.lower.cpu.passes.fuse import fuse
from rudac.lower.cpu.passes.layout import choose_layouts
from rudac.lower.cpu.passes.motion import delay_loads, hoist_rows
from rudac.lower.cpu.passes.prefetch import prefetch_loads
from rudac.lower.cpu.passes.speculate import speculate
from rudac.lower.cpu.passes.trim import trim_edges
from rudac.lower.cpu.passes.widen import widen_products
from rudac.lower.derived_maths.expansion import expand_derived_maths
from rudac.lower.gpu.accumulate import fold_accumulators
from rudac.lower.gpu.distribute.kernel import distribute
from rudac.lower.gpu.narrow import narrow_products
from rudac.lower.locations import reached_from
from rudac.lower.passes.bounds import prove_bounds
from rudac.lower.passes.checks import end_faulty_loops, insert_checks, number_sites
from rudac.lower.passes.clearing import clear_tensors
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.lower.passes.launches import flatten_grids, limit_tensors, sink_scalars
from rudac.lower.passes.reciprocals import use_reciprocals
from rudac.lower.passes.uniformity import refuse_divergence
from rudac.lower.tensor.fusion.sharing import fuse_and_share
from rudac.lower.tensor.lowering import lower_tensor_ops
from rudac.targets.machine import Machine

#: Whether to verify the IR after every step, and not only after the last. The tests turn it on.
VERIFY_EACH_STEP = False


class Step(NamedTuple):
    """A pass, which changes a program in place. Unless it is global, it is also run on each function."""

    name: str
    run: Callable[[Program], None]
    is_global: bool = False


def steps(machine: Machine) -> list[Step]:
    pipeline = [
        Step("number fault sites", number_sites, is_global=True),
        Step("expand derived maths", expand_derived_maths),
        Step("inline what may fuse", inline_for_fusion, is_global=True),
        Step("share equal groups of tensor ops", partial(fuse_and_share, machine=machine), is_global=True),
        Step("simplify calls", simplify_calls, is_global=True),
        Step("lower tensor ops", partial(lower_tensor_ops, machine=machine)),
        Step("clear new tensors", clear_tensors, is_global=True),
        Step("prove bounds", prove_bounds),
        Step("insert checks", insert_checks),
        Step("remove dead code", remove_dead_code),
        Step("limit new tensors", partial(limit_tensors, machine=machine)),
        Step("refuse divergent barriers", refuse_divergence),
        Step("flatten grids", flatten_grids),
        Step("sink scalars into kernels", sink_scalars),
        Step("insert checks for sunk scalars", insert_checks),
        Step("end faulty loops", partial(end_faulty_loops, machine=machine)),
        Step("remove the host's dead code", remove_dead_code),
    ]
    if machine.is_gpu:
        pipeline += [
            Step("narrow products", partial(narrow_products, machine=machine)),
            Step("remove unused casts", remove_dead_code),
            Step("fold accumulators", fold_accumulators),
            Step("distribute tiles over units", partial(distribute, machine=machine)),
            Step("divide by reciprocals", use_reciprocals),
        ]
    else:
        pipeline += [
            Step("speculate on bounds", speculate),
            Step("remove decided comparisons", remove_dead_code),
            Step("hoist the rows of gathers", hoist_rows),
            Step("delay loads", delay_loads),
            Step("widen products", partial(widen_products, cpu=machine.cpu)),
            Step("remove unused casts", remove_dead_code),
            Step("choose layouts", partial(choose_layouts, cpu=machine.cpu)),
            Step("fuse", fuse),
            Step("borrow loads", partial(borrow_loads, cpu=machine.cpu)),
            Step("prefetch loads", prefetch_loads),
            Step("trim edges", partial(trim_edges, cpu=machine.cpu)),
        ]
    return pipeline


def _verify_after(step: Step, program: Program) -> None:
    try:
        verify(program)
    except CompileError as error:
        raise CompileError(f"{error.message}, after the step '{step.name}'", location=error.location) from None


def transform(program: Program, machine: Machine) -> None:
    """Run every step on a program, in place."""
    pipeline = steps(machine)
    for step in pipeline:
        for body in [program] if step.is_global else bodies(program):
            with reached_from(program, body):
                step.run(body)
        if VERIFY_EACH_STEP or step is pipeline[-1]:
            _verify_after(step, program)
