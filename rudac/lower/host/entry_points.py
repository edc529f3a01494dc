"""The functions by which a module is called. `rudac.ir.signature` has their names and their parameters."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from rudac.ir.accessors import view_of
from rudac.ir.core import Program
from rudac.ir.dtypes import I64
from rudac.ir.effects import allocates_after_writing
from rudac.ir.signature import SIZES_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.lower.host.emitters import AddKernel, AllocatingDryRun, DryRun, HostFunction, Run
from rudac.lower.host.functions import Function, call
from rudac.lower.host.hal import BUFFER_VIEW, Hal, is_device_of, load_device, tensor_bytes, tensor_memory
from rudac.lower.mlir.code import Code, Register
from rudac.targets.machine import Machine


def entry_points(
    program: Program, signature: Signature, machine: Machine, add_kernel: AddKernel, faults: Sequence[str], dense: bool
) -> dict[str, Function]:
    """One target's functions, by name. `faults` has the message for each site."""
    functions = {signature.name + STRIDED_SUFFIX: _strided_entry(program, machine, add_kernel, faults)}
    if signature.results:
        functions[signature.name + SIZES_SUFFIX] = _sizes_entry(program, machine, faults)
    if dense:
        functions[signature.name] = _dense_entry(signature, machine)
    return functions


def _strided_entry(program: Program, machine: Machine, add_kernel: AddKernel, faults: Sequence[str]) -> Function:
    """Runs the program. It takes the program's parameters, and then a buffer for each result."""
    result_buffers = [view_of(result).buffer for result in program.body.yields]
    function = HostFunction(program.body.params + result_buffers, machine, faults)
    dry_run = AllocatingDryRun(function) if allocates_after_writing(program) else DryRun(function)
    dry_run.visit_block(program.body)
    run = Run(function, program, add_kernel)
    run.visit_block(program.body)
    run.finish()
    return Function(list(function.parameters.values()), function.code, [])


def _sizes_entry(program: Program, machine: Machine, faults: Sequence[str]) -> Function:
    """Returns the sizes of all results in a row, so that the caller can allocate them."""
    function = HostFunction(program.body.params, machine, faults)
    dry_run = DryRun(function)
    dry_run.visit_block(program.body)
    sizes = [dry_run.scalar(size) for result in program.body.yields for size in view_of(result).sizes]
    return Function(list(function.parameters.values()), function.code, sizes)


def _dense_layout(code: Code, shape: list[Register]) -> tuple[Register, list[Register]]:
    """The count of elements and the strides of a tensor in C order."""
    count = code.integer(1)
    strides: list[Register] = []
    for size in reversed(shape):
        strides.insert(0, count)
        count *= size
    return count, strides


def _dense_entry(signature: Signature, machine: Machine) -> Function:
    """For IREE's own tools. It takes dense tensors, and returns the results and then the `Mut` arguments."""
    code = Code()
    hal = Hal(code)
    parameters: list[Register] = []
    arguments: list[Register] = []  # Those of the other two entry points.
    mutated: list[Register] = []
    for parameter in signature.parameters:
        if parameter.shape is None:
            scalar = code.fresh(parameter.types[0].dtype)
            parameters.append(scalar)
            arguments.append(scalar)
            continue
        view = code.fresh(BUFFER_VIEW)
        parameters.append(view)
        buffer, shape = hal.unwrap(view, len(parameter.shape), parameter.dtype, parameter.name)
        offset = code.integer(0)
        _, strides = _dense_layout(code, shape)
        arguments += [buffer, offset, *shape, *strides]
        if parameter.mutable:
            mutated.append(view)

    results = []
    if signature.results:
        size_types = [I64] * sum(rank for _, rank in signature.results)
        sizes = iter(call(code, signature.name + SIZES_SUFFIX, arguments, size_types))
        for dtype, rank in signature.results:
            shape = list(islice(sizes, rank))
            count, _ = _dense_layout(code, shape)
            buffer = hal.allocate(tensor_bytes(count, dtype), tensor_memory(machine))
            arguments.append(buffer)
            results.append(hal.wrap(buffer, shape, dtype))

    grid = [code.fresh(I64) for _ in range(3)] if signature.is_kernel else []
    call(code, signature.name + STRIDED_SUFFIX, arguments + grid)
    return Function(parameters + grid, code, results + mutated)


# Modules with several targets


def name_for_target(name: str, machine: Machine) -> str:
    return f"{name}${machine.driver}"


def choose_by_device(name: str, like: Function, machines: Sequence[Machine]) -> Function:
    """An entry point, with the type of `like`, that calls the function for the device that the module is loaded on."""
    code = Code()
    parameters = code.fresh_like(like.parameters)
    device = load_device(code)

    def call_for(machine: Machine) -> list[Register]:
        return call(code, name_for_target(name, machine), parameters, [result.dtype for result in like.results])

    def choose(first: Machine, *others: Machine) -> list[Register]:
        if not others:
            return call_for(first)
        return code.if_else(is_device_of(code, device, first), partial(call_for, first), partial(choose, *others))

    return Function(parameters, code, choose(*machines))
