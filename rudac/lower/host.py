"""A module's entry points, which IREE's virtual machine runs: a program's checks, allocations and launches."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from rudac.errors import CompileError
from rudac.ir.core import Op, Program, Value
from rudac.ir.dtypes import I32, I64
from rudac.ir.ops import view_of
from rudac.ir.signature import SIZES_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.lower.dispatch import CONTROL_WORDS, Interface
from rudac.lower.emitter import Emitter
from rudac.lower.hal import BUFFER, VIEW, Hal
from rudac.lower.mlir import Code, Register, names, quoted, select

#: The virtual machine has no wide multiplication, and no tables.
_KERNEL_ONLY = ("mul_hi", "sin", "cos")

#: Compiles a launch, and returns the name of its kernel.
Export = Callable[[Op, Interface], str]
#: Values, each with its MLIR type.
Typed = list[tuple[Any, str]]


class Function(NamedTuple):
    parameters: Typed
    body: Code
    results: Typed


def _refuse_what_the_machine_lacks(op: Op) -> None:
    narrow = [value.dtype for value in (*op.args, *op.results) if value.type.is_scalar and 1 < value.dtype.bits < 32]
    if narrow or op.name in _KERNEL_ONLY:
        raise CompileError(
            f"a program's sizes, checks and control flow cannot use {narrow[0] if narrow else op.name}",
            "use a type of 32 or 64 bits" if narrow else "compute this in a kernel",
            op.location,
        )


class _Host(Emitter):
    """It starts with a rehearsal, which makes the checks and nothing else, so that a refused call writes nothing."""

    def __init__(self, program: Program, export: Export) -> None:
        super().__init__(Code())
        self.hal, self.export = Hal(self.code), export
        self.buffers: dict[Value, str] = {}
        self.parameters: Typed = []
        for value in program.body.params:
            self.take(value)
        self.skipped = ["launch", "alloc"]
        self.block(program.body)
        self.skipped = ["require"]

    def take(self, value: Value) -> None:
        """Make a value the function's next parameter."""
        register = self.scalars[value] = self.code.fresh(value.dtype)
        self.buffers[value] = register.name
        self.parameters.append((register, BUFFER if value.type.memory else register.type))

    def op(self, op: Op) -> None:
        _refuse_what_the_machine_lacks(op)
        if op.name not in self.skipped:
            super().op(op)

    def emit_require(self, op: Op) -> None:
        self.hal.require(self.scalar(op.args[0]), op.attrs["message"])

    def emit_alloc(self, op: Op) -> None:
        if op.result not in self.buffers:
            self.buffers[op.result] = self.hal.allocate(self.scalar(op.args[0]), op.result.dtype)

    def emit_launch(self, op: Op) -> None:
        code, hal, interface = self.code, self.hal, Interface(op)
        cubes = self.scalars[interface.cubes] = self.scalar(op.args[0])
        with code.when(cubes > 0):
            words, zero, workers = interface.pack(self.scalar), code.constant(0, I32), hal.workers()
            constants, spilled = ([], words) if interface.spills else (words, [])
            control = hal.allocate(code.integer(CONTROL_WORDS + len(spilled)), I32)
            for position, word in ((0, zero), (1, zero), *enumerate(spilled, CONTROL_WORDS)):
                hal.store_word(control, position, word)
            buffers = [*(self.buffers[buffer] for buffer in interface.buffers), control]
            hal.dispatch(self.export(op, interface), select(cubes < workers, cubes, workers), constants, buffers)


def _sizes_entry(program: Program, export: Export) -> Function:
    host = _Host(program, export)
    sizes = [(host.scalar(size), "i64") for result in program.body.yields for size in view_of(result).sizes]
    return Function(host.parameters, host.code, sizes)


def _strided_entry(program: Program, export: Export) -> Function:
    host = _Host(program, export)
    for result in program.body.yields:
        host.take(view_of(result).buffer)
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


def _dense_entry(signature: Signature) -> Function:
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
            arguments.append((buffer := hal.allocate(_dense_strides(code, shape)[0], dtype), BUFFER))
            results.append((hal.wrap(buffer, shape, dtype), VIEW))
    _call(code, signature.name + STRIDED_SUFFIX, arguments + cubes, 0)
    return Function(parameters + cubes, code, results + mutated)


def entry_points(program: Program, signature: Signature, export: Export, dense: bool) -> dict[str, Function]:
    functions = {signature.name + STRIDED_SUFFIX: _strided_entry(program, export)}
    if signature.results:
        functions[signature.name + SIZES_SUFFIX] = _sizes_entry(program, export)
    return {**functions, signature.name: _dense_entry(signature)} if dense else functions
