"""A launch as a `flow.dispatch` of its executable, with a tied result for each tensor that it writes."""

from collections.abc import Callable
from typing import NamedTuple

from rudac.ir.accessors import Launch
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL, I32, I64
from rudac.lower.dispatch import (
    CLAIM,
    CONTROL_WORDS,
    FAULT_DISTANCE,
    GRID_ROW,
    NO_FAULT,
    WORD_BYTES,
    Interface,
    KernelSymbol,
)
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.syntax import braces, commas
from rudac.lower.tensor.linalg.analyses.buffers import written_by
from rudac.lower.tensor.linalg.analyses.polynomials import Polynomial
from rudac.lower.tensor.linalg.tensors import Tensor, Tensors, type_of
from rudac.lower.tensor.linalg.views import Views
from rudac.targets.machine import Machine

#: On the CPU, each launch has its fault word in its own control block, just behind the distance to it.
_CPU_FAULT_WORD = FAULT_DISTANCE + 1


class Target(NamedTuple):
    machine: Machine
    #: Adds a launch's kernel to the module.
    add_kernel: Callable[[Launch, Interface], KernelSymbol]


def workgroup_count(machine: Machine) -> str:
    """The region of an export that gives IREE's grid. On a GPU a workgroup is a cube, and on the CPU a worker."""
    code = Code()
    cubes = code.value("arith.index_cast %cubes : index to i64", I64)
    if machine.is_gpu:
        grid = [select(cubes < GRID_ROW, cubes, GRID_ROW), (cubes + (GRID_ROW - 1)) // GRID_ROW]
    else:
        found, workers = code.fresh(BOOL), code.fresh(I64)
        key = '"hal.dispatch" :: "concurrency"'
        code.emit(f"hal.device.query<%device : !hal.device> key({key}) : i1, i64 = 1 : i64", [found, workers])
        grid = [select(cubes < workers, cubes, workers), code.integer(1)]
    code.emit(f"hal.return {commas(map(code.to_index, grid))}, {code.to_index(1)} : index, index, index")
    return braces("count(%device: !hal.device, %cubes: index) -> (index, index, index)", str(code))


def _fault_word(machine: Machine) -> int:
    return 0 if machine.is_gpu else _CPU_FAULT_WORD


def _control_block(tensors: Tensors, machine: Machine, spilled: list[Register]) -> Tensor:
    header = [0] * CONTROL_WORDS
    header[_fault_word(machine)] = header[_fault_word(machine) + CLAIM] = NO_FAULT
    if not machine.is_gpu:
        header[FAULT_DISTANCE] = -_CPU_FAULT_WORD * WORD_BYTES
    shape = (Polynomial.of(CONTROL_WORDS + len(spilled)),)
    if not spilled:
        return tensors.constant(str(header), shape, I32)
    words = [*(tensors.code.constant(word, I32) for word in header), *spilled]
    type = type_of(shape, I32)
    return Tensor(tensors.code.value(f"tensor.from_elements {commas(words)} : {type.name}", type), I32, shape)


def dispatch(launch: Launch, target: Target, views: Views) -> Register | None:
    """Returns the fault word, if the kernel can fault."""
    tensors = views.tensors
    code, scalars = tensors.code, tensors.scalars
    interface = Interface(launch, target.machine)
    written = written_by(launch.op)
    if not written and not interface.can_fault:
        return None  # Nothing could show that it ran.
    cubes = launch.cubes[0]  # The grid has been flattened to one axis.
    words = interface.pack(lambda value: scalars.register(cubes if value is interface.cubes else value))
    constants = [] if interface.spills else words
    bound: dict[Value | None, Tensor] = {buffer: views.held(buffer) for buffer in interface.buffers}
    bound.update({buffer: views.barriers.writable(bound[buffer]) for buffer in written})
    if interface.has_control:
        bound[None] = _control_block(tensors, target.machine, words if interface.spills else [])
    tied = {buffer: x for buffer, x in bound.items() if buffer is None or buffer in written}

    operands = commas([*constants, *(x.register for x in bound.values())])
    types = commas([*(word.type for word in constants), *map(tensors.sized_type, bound.values())])
    result_types = commas(f"{x.register} as {tensors.sized_type(x)}" for x in tied.values())
    results = dict(zip(tied, code.fresh_like(x.register for x in tied.values()), strict=True))
    workload = code.to_index(scalars.register(cubes))
    kernel = target.add_kernel(launch, interface)
    code.emit(f"flow.dispatch {kernel}[{workload}]({operands}) : ({types}) -> ({result_types})", list(results.values()))
    for buffer in written:
        views.may_change_argument |= bound[buffer].may_be_argument
        views.contents[buffer] = bound[buffer]._replace(
            register=results[buffer], may_be_argument=False, is_uniform=False
        )
    if not interface.can_fault:
        return None
    return tensors.extract(bound[None]._replace(register=results[None]), [code.integer(_fault_word(target.machine))])
