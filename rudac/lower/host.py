"""A module's entry points, which IREE's virtual machine runs: a program's checks, allocations and launches."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from rudac.ir.core import Op, Program, Value
from rudac.ir.dtypes import I32, I64
from rudac.ir.machine import Machine
from rudac.ir.ops import ELEMENTWISE, view_of
from rudac.ir.signature import SIZES_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.lower.dispatch import CONTROL_WORDS, Interface
from rudac.lower.emitter import Emitter
from rudac.lower.gpu.kernel import GRID_ROW
from rudac.lower.hal import BUFFER, VIEW, Hal
from rudac.lower.mlir import Code, Register, names, quoted, select
from rudac.lower.virtual_machine import HANDLE, HostCode, compute_on_host, refuse_what_it_lacks

#: Compiles a launch, and returns the name of its kernel.
Export = Callable[[Op, Interface], str]
#: Values, each with its MLIR type.
Typed = list[tuple[Any, str]]


class Function(NamedTuple):
    parameters: Typed
    body: Code
    results: Typed


class _Host(Emitter):
    """It starts with a rehearsal, which makes the checks and nothing else, so that a refused call writes nothing."""

    def __init__(self, program: Program, machine: Machine, export: Export) -> None:
        super().__init__(HostCode())
        self.hal, self.machine, self.export = Hal(self.code, machine), machine, export
        self.parameters: Typed = []
        self.given: set[Value] = set()
        for value in program.body.params:
            self.take(value)
        self.skipped = ["launch"]
        self.block(program.body)
        self.skipped = ["require"]

    def take(self, value: Value) -> None:
        """Make a value the function's next parameter."""
        register = self.scalars[value] = self.code.fresh(HANDLE if value.type.memory else value.dtype)
        self.parameters.append((register, register.type))
        self.given.add(value)

    def op(self, op: Op) -> None:
        refuse_what_it_lacks(op)
        if op.name in ELEMENTWISE:
            self.scalars[op.result] = compute_on_host(op, [self.scalar(arg) for arg in op.args])
        elif op.name not in self.skipped:
            super().op(op)

    def emit_require(self, op: Op) -> None:
        self.hal.require(self.scalar(op.args[0]), op.attrs["message"])

    def emit_alloc(self, op: Op) -> None:
        if "launch" in self.skipped:
            self.scalars[op.result] = self.code.value(f"util.null : {BUFFER}", HANDLE)
        elif op.result not in self.given:
            name = self.hal.allocate(self.scalar(op.args[0]), op.result.dtype)
            self.scalars[op.result] = Register(self.code, name, HANDLE)

    def emit_launch(self, op: Op) -> None:
        code, hal, interface = self.code, self.hal, Interface(op, self.machine)
        cubes = self.scalars[interface.cubes] = self.scalar(op.args[0])
        if not interface.buffers:
            return  # Nothing could show that it ran, and IREE has no dispatch without a buffer.
        with code.when(cubes > 0):
            words, buffers = interface.pack(self.scalar), [self.scalars[buffer].name for buffer in interface.buffers]
            constants, spilled = ([], words) if interface.spills else (words, [])
            if interface.has_control:
                counter = dict.fromkeys((0, 1), code.constant(0, I32))
                buffers.append(hal.filled({**counter, **dict(enumerate(spilled, CONTROL_WORDS))}))
            most = code.integer(GRID_ROW) if self.machine.is_gpu else hal.workers()
            grid = [select(cubes < most, cubes, most), *([(cubes - 1) // most + 1] if self.machine.is_gpu else [])]
            hal.dispatch(self.export(op, interface), grid, constants, buffers)


def _sizes_entry(program: Program, machine: Machine, export: Export) -> Function:
    host = _Host(program, machine, export)
    sizes = [(host.scalar(size), "i64") for result in program.body.yields for size in view_of(result).sizes]
    return Function(host.parameters, host.code, sizes)


def _strided_entry(program: Program, machine: Machine, export: Export) -> Function:
    host = _Host(program, machine, export)
    for result in program.body.yields:
        host.take(view_of(result).buffer)
    with host.hal.batching():
        host.block(program.body)
    return Function(host.parameters, host.code, [])


def _dense_strides(code: Code, sizes: list[Register]) -> list[Register]:
    """The count of elements, and then the strides."""
    strides = [code.integer(1)]
    for size in reversed(sizes):
        strides.insert(0, strides[0] * size)
    return strides


def _call(code: Code, name: str, arguments: Typed, count: int) -> list[Register]:
    results = [code.fresh(I64) for _ in range(count)]
    operands, types = (names([argument[part] for argument in arguments]) for part in (0, 1))
    code.emit(f"util.call @{quoted(name)}({operands}) : ({types}) -> ({names(['i64'] * count)})", results)
    return results


def _dense_entry(signature: Signature, machine: Machine) -> Function:
    """For IREE's own tools: it takes dense tensors, and returns the results and then the `Mut` arguments."""
    code = Code()
    hal, parameters, arguments, mutated, results = Hal(code, machine), Typed(), Typed(), Typed(), Typed()
    for parameter in signature.parameters:
        given = code.fresh(parameter.types[0].dtype)
        parameters.append((given, given.type if parameter.shape is None else VIEW))
        if parameter.shape is None:
            arguments.append(parameters[-1])
            continue
        buffer, sizes = hal.unwrap(given.name, len(parameter.shape), parameter.dtype, parameter.name)
        numbers = code.integer(0), *sizes, *_dense_strides(code, sizes)[1:]
        arguments += [(buffer, BUFFER), *((number, "i64") for number in numbers)]
        mutated += parameters[-1:] * parameter.mutable
    cubes = [(code.fresh(I64), "i64") for _ in range(3 * signature.is_kernel)]
    if signature.results:
        found = iter(_call(code, signature.name + SIZES_SUFFIX, arguments, sum(rank for _, rank in signature.results)))
        for dtype, rank in signature.results:
            shape = list(islice(found, rank))
            arguments.append((buffer := hal.allocate(_dense_strides(code, shape)[0], dtype), BUFFER))
            results.append((hal.wrap(buffer, shape, dtype), VIEW))
    _call(code, signature.name + STRIDED_SUFFIX, arguments + cubes, 0)
    return Function(parameters + cubes, code, results + mutated)


def entry_points(
    program: Program, signature: Signature, machine: Machine, export: Export, dense: bool
) -> dict[str, Function]:
    functions = {signature.name + STRIDED_SUFFIX: _strided_entry(program, machine, export)}
    if signature.results:
        functions[signature.name + SIZES_SUFFIX] = _sizes_entry(program, machine, export)
    return {**functions, signature.name: _dense_entry(signature, machine)} if dense else functions
