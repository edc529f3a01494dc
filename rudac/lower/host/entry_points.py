"""The functions by which a module is called. `rudac.ir.signature` has their names and their parameters."""

from collections.abc import Sequence
from functools import partial
from itertools import islice

from rudac.ir.core import Value
from rudac.ir.dtypes import I64, DType
from rudac.ir.signature import (
    COMMANDS_SUFFIX,
    MAX_KEPT_BYTES,
    PREPARE_SUFFIX,
    SET_PROFILING,
    SETUP_SUFFIX,
    SIZES_SUFFIX,
    STRIDED_SUFFIX,
    TRIM_SUFFIX,
    Signature,
)
from rudac.lower.dispatch import NO_FAULT
from rudac.lower.host.batches import profiling_flag
from rudac.lower.host.commands import lists_commands
from rudac.lower.host.emitters import Check, ListCommands, Plan, Run, StageEmitter, VmHost
from rudac.lower.host.functions import Library, VmFunction, call, name_for_target
from rudac.lower.host.hal import BUFFER, BUFFER_VIEW, Hal, is_device_of, load_device, tensor_bytes, tensor_memory
from rudac.lower.host.parameters import fixed_shape, load_parameters
from rudac.lower.host.planner import NO_RECORD
from rudac.lower.host.stages import Stage, Stages
from rudac.lower.mlir.code import Code, Register
from rudac.targets.machine import Machine


def entry_points(
    host: VmHost, stages: Stages, signature: Signature, has_arena: bool, dense: bool
) -> dict[str, VmFunction]:
    """One target's functions, by name. `has_arena` says whether any target of the module has temporaries."""
    if not lists_commands(host.machine):
        return _running_entries(host, stages, signature, has_arena, dense)
    functions = _listing_entries(host, stages, signature)
    if dense:
        return _running_entries(host, stages, signature, has_arena, dense) | functions
    return functions | {"rudac.kernels": VmFunction.write([], host.commands.name_kernels)}


def _listing_entries(host: VmHost, stages: Stages, signature: Signature) -> dict[str, VmFunction]:
    types = [I64 if parameter.type.is_buffer else parameter.dtype for parameter in stages.parameters]
    without_results = types[: len(types) - len(signature.results)]
    return {
        signature.name + PREPARE_SUFFIX: VmFunction.write(without_results, partial(_prepare_entry, host, stages)),
        signature.name + COMMANDS_SUFFIX: VmFunction.write([*types, I64, I64], partial(_commands_entry, host, stages)),
        signature.name + SETUP_SUFFIX: VmFunction.write([], host.commands.setup),
    }


def _running_entries(
    host: VmHost, stages: Stages, signature: Signature, has_arena: bool, dense: bool
) -> dict[str, VmFunction]:
    types = [_register_type(parameter) for parameter in stages.parameters]
    functions = {signature.name + STRIDED_SUFFIX: VmFunction.write(types, partial(_strided_entry, host, stages))}
    if signature.results:
        without_results = types[: -len(signature.results)]
        functions[signature.name + SIZES_SUFFIX] = VmFunction.write(
            without_results, partial(_sizes_entry, host, stages)
        )
    if has_arena:
        functions[signature.name + TRIM_SUFFIX] = VmFunction.write([I64], partial(_trim_entry, host))
    functions[SET_PROFILING] = VmFunction.write([I64], partial(_set_profiling_entry, host))
    if dense:
        functions[signature.name] = _dense_entry(signature, host.library, host.machine)
    return functions


def _register_type(value: Value) -> DType:
    return BUFFER if value.type.is_buffer else value.dtype


def _call_stage(
    host: VmHost, code: Code, stage: Stage | None, parameters: Sequence[Register], emitter: type[StageEmitter]
) -> list[Register]:
    if stage is None:
        return []
    return host.call(code, stage.function, [parameters[position] for position in stage.positions], emitter)


def _strided_entry(host: VmHost, stages: Stages, code: Code, *parameters: Register) -> None:
    """Runs the program. It takes the program's parameters, and then a buffer for each result."""
    _call_stage(host, code, stages.check, parameters, Check)
    if stages.plan:
        host.arena.begin(code)
        as_planned = [code.integer(NO_RECORD) if parameter.dtype is BUFFER else parameter for parameter in parameters]
        _call_stage(host, code, stages.plan, as_planned, Plan)
        host.arena.allocate(code)
    host.batches.begin(code)
    _call_stage(host, code, stages.run, parameters, Run)
    fault_word = host.batches.finish(code)
    if stages.plan:
        host.arena.trim(code, code.integer(MAX_KEPT_BYTES))
    if fault_word is not None:
        with code.when(fault_word.differs(NO_FAULT)):
            host.failures.fail(code, fault_word.resize(I64), *host.batches.shown_values(code))


def _sizes_entry(host: VmHost, stages: Stages, code: Code, *parameters: Register) -> list[Register]:
    """Returns the sizes of all results in a row, so that the caller can allocate them."""
    return _call_stage(host, code, stages.check, parameters, Check)


def _prepare_entry(host: VmHost, stages: Stages, code: Code, *parameters: Register) -> list[Register]:
    def with_buffers(buffer: Register) -> list[Register]:
        return [buffer if value.type.is_buffer else parameters[at] for at, value in enumerate(stages.parameters)]

    sizes = _call_stage(host, code, stages.check, with_buffers(Hal(code).null(BUFFER)), Check)
    workspace_bytes = code.integer(host.commands.control_bytes)
    if stages.plan:
        host.arena.begin(code)
        _call_stage(host, code, stages.plan, with_buffers(code.integer(NO_RECORD)), Plan)
        workspace_bytes += host.arena.planned_bytes(code)
    return [*sizes, workspace_bytes]


def _commands_entry(host: VmHost, stages: Stages, code: Code, *parameters: Register) -> list[Register]:
    *arguments, workspace, constants = parameters
    host.commands.begin(code, workspace, constants)
    _call_stage(host, code, stages.run, arguments, ListCommands)
    if stages.plan:
        host.arena.trim(code, code.integer(0))
    return [host.commands.finish(code)]


def _trim_entry(host: VmHost, code: Code, limit: Register) -> list[Register]:
    return [host.arena.trim(code, limit)]


def _set_profiling_entry(host: VmHost, code: Code, flag: Register) -> None:
    profiling_flag(host.library, code)[0] = flag


def _dense_layout(code: Code, shape: list[Register]) -> tuple[Register, list[Register]]:
    """The count of elements and the strides of a tensor in C order."""
    count = code.integer(1)
    strides: list[Register] = []
    for size in reversed(shape):
        strides.insert(0, count)
        count *= size
    return count, strides


def _dense_entry(signature: Signature, library: Library, machine: Machine) -> VmFunction:
    """For IREE's own tools. It takes dense tensors, and returns the results and then the `Mut` arguments."""
    code = Code()
    hal = Hal(code)
    parameters: list[Register] = []
    arguments: list[Register] = []  # Those of the other two entry points.
    mutated: list[Register] = []
    archived = [parameter for parameter in signature.parameters if parameter.name in signature.archived]
    loaded = iter(load_parameters(library, code, archived, machine) if archived else ())
    for parameter in signature.parameters:
        if parameter.shape is None:
            scalar = code.fresh(parameter.types[0].dtype)
            parameters.append(scalar)
            arguments.append(scalar)
            continue
        if parameter.name in signature.archived:
            buffer, shape = next(loaded), [code.integer(size) for size in fixed_shape(parameter)]
        else:
            view = code.fresh(BUFFER_VIEW)
            parameters.append(view)
            buffer, shape = hal.unwrap(view, len(parameter.shape), parameter.dtype, parameter.name)
            if parameter.mutable:
                mutated.append(view)
        offset = code.integer(0)
        _, strides = _dense_layout(code, shape)
        arguments += [buffer, offset, *shape, *strides]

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
    return VmFunction(parameters + grid, code, results + mutated)


# Modules with several targets


def choose_by_device(name: str, like: VmFunction, machines: Sequence[Machine]) -> VmFunction:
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

    return VmFunction(parameters, code, choose(*machines))
