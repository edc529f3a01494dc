"""Writes the functions of a program's stages as MLIR."""

import hashlib
from abc import ABC, abstractmethod
from functools import partial
from typing import Protocol

from rudac.ir.accessors import Call, Constant
from rudac.ir.core import Function, Op, Value
from rudac.ir.dtypes import I64
from rudac.ir.ops import DIVISIONS, ELEMENTWISE
from rudac.lower.host.arena import Arena
from rudac.lower.host.batches import Batches
from rudac.lower.host.commands import CommandList
from rudac.lower.host.failures import Failures
from rudac.lower.host.functions import Functions, Library, name_for_target
from rudac.lower.host.hal import BUFFER, Hal
from rudac.lower.host.planner import NO_RECORD, Planner
from rudac.lower.host.stages import Stages
from rudac.lower.host.virtual_machine import compute_on_host
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.emitter import Emitter
from rudac.targets.machine import Machine


class Commands(Protocol):
    def clear(self, code: Code, buffer: Register, size: Register) -> None: ...

    def dispatch(self, code: Code, number: int, operands: list[Register]) -> None: ...


class Host(ABC):
    """What all of one target's host code shares. It runs either in IREE's virtual machine, or as native code."""

    library: Functions
    arena: Planner
    batches: Commands

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._numbers: dict[Function, int] = {}

    @abstractmethod
    def compute(self, op: Op, operands: list[Register]) -> Register:
        """Emit an element-wise op."""

    @abstractmethod
    def constant(self, code: Code, data: bytes) -> Register:
        """A buffer that holds these bytes."""

    @abstractmethod
    def guard(self, code: Code, condition: Register, number: Register, *values: Register) -> None:
        """Fail the call, with the failure of that number, unless the condition holds."""

    def call(
        self, code: Code, function: Function, arguments: list[Register], emitter: "type[StageEmitter]"
    ) -> list[Register]:
        number = self._numbers.setdefault(function, len(self._numbers))
        name = name_for_target(f"{emitter.stage}{number}", self.machine)
        return self.library.call(code, name, arguments, partial(self._write, function, emitter))

    def _write(
        self, function: Function, emitter_class: "type[StageEmitter]", code: Code, *parameters: Register
    ) -> list[Register]:
        emitter = emitter_class(self, code)
        emitter.bind(function.body.params, list(parameters))
        emitter.visit_block(function.body)
        return [emitter.scalar(value) for value in function.body.yields]


class VmHost(Host):
    library: Library
    arena: Arena
    batches: Batches

    def __init__(self, library: Library, machine: Machine, stages: Stages) -> None:
        super().__init__(machine)
        self.library = library
        self.arena = Arena(library, machine)
        self.batches = Batches(library, machine, stages.dispatches)
        self.commands = CommandList(library, stages.dispatches)
        self.failures = Failures(library, machine, stages.failures)

    def compute(self, op: Op, operands: list[Register]) -> Register:
        return compute_on_host(op, operands)

    def constant(self, code: Code, data: bytes) -> Register:
        return load_constant(self.library, code, data)

    def guard(self, code: Code, condition: Register, number: Register, *values: Register) -> None:
        self.failures.fail_unless(code, condition, number, *values)


def load_constant(library: Library, code: Code, data: bytes) -> Register:
    """A buffer that holds these bytes for as long as the module is loaded."""
    name = f"constant.{hashlib.sha256(data).hexdigest()}"
    return library.load(code, name, BUFFER, lambda code: Hal(code).upload(data))


def _power_of_two(divisor: Value) -> int | None:
    """Its exponent, if it is such a constant of 64 bits. A shift then rounds down, as `//` does."""
    number = divisor.const
    if divisor.dtype is I64 and isinstance(number, int) and number > 0 and number.bit_count() == 1:
        return number.bit_length() - 1
    return None


class StageEmitter(Emitter):
    #: What its functions are named after.
    stage: str

    def __init__(self, host: Host, code: Code) -> None:
        super().__init__(code)
        self.host = host

    def operands(self, op: Op) -> list[Register]:
        return [self.scalar(arg) for arg in op.args]

    def visit(self, op: Op) -> None:
        if op.name in DIVISIONS and (power := _power_of_two(op.args[1])) is not None:
            dividend = self.scalar(op.args[0])
            self.scalars[op.result] = dividend >> power if op.name == "floordiv" else dividend & ((1 << power) - 1)
        elif op.name in DIVISIONS:
            # Rounding down, and a divisor of 0 or -1, take many instructions. In place, IREE would also simplify
            # x * n / n to x, although the product may wrap.
            name = f"{op.name}.{op.result.dtype}"
            divide = partial(self._compute, op)
            self.bind(op.results, self.host.library.call(self.code, name, self.operands(op), divide))
        elif op.name in ELEMENTWISE:
            self.scalars[op.result] = self.host.compute(op, self.operands(op))
        else:
            super().visit(op)

    def _compute(self, op: Op, code: Code, *operands: Register) -> list[Register]:
        return [self.host.compute(op, list(operands))]

    def emit_call(self, op: Op) -> None:
        self.bind(op.results, self.host.call(self.code, Call(op).callee, self.operands(op), type(self)))


class Check(StageEmitter):
    stage = "check"

    def emit_guard(self, op: Op) -> None:
        self.host.guard(self.code, *self.operands(op))


class Plan(StageEmitter):
    """Here a buffer is the position of its record in the arena."""

    stage = "plan"

    def emit_constant(self, op: Op) -> None:
        self.scalars[op.result] = self.code.integer(NO_RECORD)

    def emit_temporary(self, op: Op) -> None:
        self.scalars[op.result] = self.host.arena.reserve(self.code, self.scalar(op.args[0]))

    def emit_retain(self, op: Op) -> None:
        self.host.arena.count_references(self.code, self.scalar(op.args[0]), 1)

    def emit_release(self, op: Op) -> None:
        self.host.arena.count_references(self.code, self.scalar(op.args[0]), -1)


class Run(StageEmitter):
    stage = "run"

    def emit_constant(self, op: Op) -> None:
        self.scalars[op.result] = self.host.constant(self.code, bytes.fromhex(Constant(op).hex))

    def emit_temporary(self, op: Op) -> None:
        self.scalars[op.result] = self.host.arena.next_temporary(self.code)

    def emit_clear(self, op: Op) -> None:
        buffer, count = self.operands(op)
        self.host.batches.clear(self.code, buffer, count * op.args[0].dtype.itemsize)

    def emit_dispatch(self, op: Op) -> None:
        self.host.batches.dispatch(self.code, op.attrs["number"], self.operands(op))


class ListCommands(StageEmitter):
    """The stage of `Run`, for a caller that launches the kernels itself. Here a buffer is its address."""

    stage = "list"
    host: VmHost

    def emit_constant(self, op: Op) -> None:
        self.scalars[op.result] = self.host.commands.constant(self.code, bytes.fromhex(Constant(op).hex))

    def emit_temporary(self, op: Op) -> None:
        self.scalars[op.result] = self.host.commands.temporary(self.code, self.host.arena.next_offset(self.code))

    def emit_clear(self, op: Op) -> None:
        address, count = self.operands(op)
        self.host.commands.clear(self.code, address, count * op.args[0].dtype.itemsize)

    def emit_dispatch(self, op: Op) -> None:
        self.host.commands.dispatch(self.code, op.attrs["number"], self.operands(op))
