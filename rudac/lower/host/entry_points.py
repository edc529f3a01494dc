"""A module's entry points, which IREE's virtual machine runs: a program's checks, allocations and launches."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from rudac.ir.core import Op, Program, Value
from rudac.ir.dtypes import I64
from rudac.ir.ops import ELEMENTWISE, allocates_after_writing, view_of
from rudac.ir.signature import SIZES_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.lower.dispatch import GRID_ROW, NO_FAULT, Interface
from rudac.lower.host.batches import MAX_BYTES, Batches, Cell, tensor_bytes
from rudac.lower.host.hal import BUFFER, INVALID_ARGUMENT, OUT_OF_RANGE, VIEW, Hal
from rudac.lower.host.virtual_machine import HANDLE, HostCode, compute_on_host, refuse_what_it_lacks
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.emitter import Emitter
from rudac.lower.mlir.syntax import commas, quoted
from rudac.targets.machine import Machine

#: Compiles a launch, and returns the name of its kernel.
Export = Callable[[Op, Interface], str]
#: Values, each with its MLIR type.
Typed = list[tuple[Any, str]]


class Function(NamedTuple):
    parameters: Typed
    body: Code
    results: Typed


class _Host(Emitter):
    """A pass over a program's host code, in a function whose parameters have the given registers."""

    def __init__(self, code: Code, hal: Hal, given: dict[Value, Register]) -> None:
        super().__init__(code)
        self.hal, self.given = hal, given
        self.scalars.update(given)

    def visit(self, op: Op) -> None:
        refuse_what_it_lacks(op)
        if op.name in ELEMENTWISE:
            self.scalars[op.result] = compute_on_host(op, [self.scalar(arg) for arg in op.args])
        else:
            super().visit(op)

    def handle(self, name: str) -> Register:
        return Register(self.code, name, HANDLE)


class _Rehearsal(_Host):
    """Makes the checks and launches nothing, so that a refused call writes nothing."""

    def __init__(self, code: Code, hal: Hal, given: dict[Value, Register], faults: Sequence[str]) -> None:
        super().__init__(code, hal, given)
        self.faults = faults

    def emit_require(self, op: Op) -> None:
        with self.code.when(~self.scalar(op.args[0])):
            self.hal.fail(INVALID_ARGUMENT, op.attrs["message"])

    def emit_check(self, op: Op) -> None:
        with self.code.when(~self.scalar(op.args[0])):
            self.hal.fail(OUT_OF_RANGE, self.faults[op.attrs["site"]])

    def null(self) -> Register:
        return self.code.value(f"util.null : {BUFFER}", HANDLE)

    def emit_alloc(self, op: Op) -> None:
        self.scalars[op.result] = self.null()

    def emit_clear(self, op: Op) -> None:
        pass

    def emit_launch(self, op: Op) -> None:
        pass


class _AllocatingRehearsal(_Rehearsal):
    """Also allocates each large tensor, and holds it for as long as the run will. So it is the first to run out."""

    def __init__(
        self, code: Code, hal: Hal, given: dict[Value, Register], faults: Sequence[str], machine: Machine
    ) -> None:
        super().__init__(code, hal, given, faults)
        self.machine, self.used = machine, Cell(code, BUFFER)

    def emit_alloc(self, op: Op) -> None:
        if op.result in self.given:
            return
        size = tensor_bytes(self.scalar(op.args[0]), op.result.dtype)

        def allocate() -> list[Register]:
            return [self.handle(self.hal.allocate(size, on_device=True, on_host=not self.machine.is_gpu))]

        (self.scalars[op.result],) = self.code.if_else(size >= MAX_BYTES, allocate, lambda: [self.null()])

    def emit_launch(self, op: Op) -> None:
        for value in op.regions[0].captures():
            if value.type.memory and value not in self.given:
                self.used.set(self.scalars[value])
        self.used.set(self.null())


class _Run(_Host):
    """Allocates and launches."""

    def __init__(
        self, code: Code, hal: Hal, given: dict[Value, Register], program: Program, machine: Machine, export: Export
    ) -> None:
        super().__init__(code, hal, given)
        self.machine, self.export = machine, export
        self.interfaces = {launch: Interface(launch, machine) for launch in program.launches()}
        self.batches = Batches(code, hal, machine, list(self.interfaces.values()))

    def emit_require(self, op: Op) -> None:
        """The rehearsal has passed it."""

    emit_check = emit_require

    def emit_alloc(self, op: Op) -> None:
        if op.result not in self.given:
            self.scalars[op.result] = self.handle(self.batches.allocate(self.scalar(op.args[0]), op.result.dtype))

    def emit_clear(self, op: Op) -> None:
        buffer, count = op.args
        self.batches.clear(self.scalars[buffer].name, self.scalar(count) * buffer.dtype.itemsize)

    def emit_launch(self, op: Op) -> None:
        code, interface = self.code, self.interfaces[op]
        cubes = self.scalars[interface.cubes] = self.scalar(op.args[0])
        if not interface.buffers and not interface.can_fault:
            return  # Nothing could show that it ran, and IREE has no dispatch without a buffer.
        with code.when(cubes > 0):
            words, buffers = interface.pack(self.scalar), [self.scalars[buffer].name for buffer in interface.buffers]
            most = code.integer(GRID_ROW) if self.machine.is_gpu else self.hal.workers()
            grid = [select(cubes < most, cubes, most), *([(cubes - 1) // most + 1] if self.machine.is_gpu else [])]
            self.batches.dispatch(self.export(op, interface), interface, grid, words, buffers)

    def finish(self, faults: Sequence[str]) -> None:
        """Wait for the kernels, and fail if one has faulted."""
        if (word := self.batches.finish()) is None:
            return
        ops = (op for launch in self.interfaces for op in launch.regions[0].walk())
        with self.code.when(word.differs(NO_FAULT)):
            for site in sorted({op.attrs["site"] for op in ops if "site" in op.attrs}):
                with self.code.when(word.equals(site)):
                    self.hal.fail(OUT_OF_RANGE, faults[site])


def _registers(code: Code, values: list[Value]) -> dict[Value, Register]:
    return {value: code.fresh(HANDLE if value.type.memory else value.dtype) for value in values}


def _parameters(given: dict[Value, Register]) -> Typed:
    return [(register, register.type) for register in given.values()]


def _sizes_entry(program: Program, faults: Sequence[str]) -> Function:
    code = HostCode()
    host = _Rehearsal(code, Hal(code), _registers(code, program.body.params), faults)
    host.visit_block(program.body)
    sizes = [(host.scalar(size), "i64") for result in program.body.yields for size in view_of(result).sizes]
    return Function(_parameters(host.given), code, sizes)


def _strided_entry(program: Program, machine: Machine, export: Export, faults: Sequence[str]) -> Function:
    code, results = HostCode(), [view_of(result).buffer for result in program.body.yields]
    hal, given = Hal(code), _registers(code, program.body.params + results)
    if allocates_after_writing(program):
        _AllocatingRehearsal(code, hal, given, faults, machine).visit_block(program.body)
    else:
        _Rehearsal(code, hal, given, faults).visit_block(program.body)
    run = _Run(code, hal, given, program, machine, export)
    run.visit_block(program.body)
    run.finish(faults)
    return Function(_parameters(given), code, [])


def _dense_strides(code: Code, sizes: list[Register]) -> list[Register]:
    """The count of elements, and then the strides."""
    strides = [code.integer(1)]
    for size in reversed(sizes):
        strides.insert(0, strides[0] * size)
    return strides


def _call(code: Code, name: str, arguments: Typed, count: int) -> list[Register]:
    results = [code.fresh(I64) for _ in range(count)]
    operands, types = (commas([argument[part] for argument in arguments]) for part in (0, 1))
    code.emit(f"util.call @{quoted(name)}({operands}) : ({types}) -> ({commas(['i64'] * count)})", results)
    return results


def _dense_entry(signature: Signature, machine: Machine) -> Function:
    """For IREE's own tools: it takes dense tensors, and returns the results and then the `Mut` arguments."""
    code = Code()
    hal, parameters, arguments, mutated, results = Hal(code), Typed(), Typed(), Typed(), Typed()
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
            size = tensor_bytes(_dense_strides(code, shape)[0], dtype)
            arguments.append((buffer := hal.allocate(size, on_device=True, on_host=not machine.is_gpu), BUFFER))
            results.append((hal.wrap(buffer, shape, dtype), VIEW))
    _call(code, signature.name + STRIDED_SUFFIX, arguments + cubes, 0)
    return Function(parameters + cubes, code, results + mutated)


def entry_points(
    program: Program, signature: Signature, machine: Machine, export: Export, faults: Sequence[str], dense: bool
) -> dict[str, Function]:
    """`faults` has the message for each site."""
    functions = {signature.name + STRIDED_SUFFIX: _strided_entry(program, machine, export, faults)}
    if signature.results:
        functions[signature.name + SIZES_SUFFIX] = _sizes_entry(program, faults)
    return {**functions, signature.name: _dense_entry(signature, machine)} if dense else functions
