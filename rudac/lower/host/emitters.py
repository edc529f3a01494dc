"""Writes the functions of a program's stages as MLIR."""

import hashlib
from functools import partial

from rudac.ir.accessors import Call, Constant
from rudac.ir.core import Function, Op, Value
from rudac.ir.dtypes import I64
from rudac.ir.ops import DIVISIONS, ELEMENTWISE
from rudac.lower.host.arena import NO_RECORD, Arena
from rudac.lower.host.batches import Batches
from rudac.lower.host.commands import Commands
from rudac.lower.host.failures import Failures
from rudac.lower.host.functions import Library, name_for_target
from rudac.lower.host.hal import BUFFER, Hal
from rudac.lower.host.stages import Stages
from rudac.lower.host.virtual_machine import compute_on_host
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.emitter import Emitter
from rudac.targets.machine import Machine


class Host:
    """What all of one target's host code shares."""

    def __init__(self, library: Library, machine: Machine, stages: Stages) -> None:
        self.library = library
        self.machine = machine
        self.arena = Arena(library, machine)
        self.batches = Batches(library, machine, stages.dispatches)
        self.commands = Commands(library, stages.dispatches)
        self.failures = Failures(library, machine, stages.failures)
        self._numbers: dict[Function, int] = {}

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


def _divide(op: Op, code: Code, *operands: Register) -> list[Register]:
    return [compute_on_host(op, list(operands))]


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
            self.bind(op.results, self.host.library.call(self.code, name, self.operands(op), partial(_divide, op)))
        elif op.name in ELEMENTWISE:
            self.scalars[op.result] = compute_on_host(op, self.operands(op))
        else:
            super().visit(op)

    def emit_call(self, op: Op) -> None:
        self.bind(op.results, self.host.call(self.code, Call(op).callee, self.operands(op), type(self)))


class Check(StageEmitter):
    stage = "check"

    def emit_guard(self, op: Op) -> None:
        self.host.failures.fail_unless(self.code, *self.operands(op))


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
        data = bytes.fromhex(Constant(op).hex)
        name = f"constant.{hashlib.sha256(data).hexdigest()}"
        self.scalars[op.result] = self.host.library.load(self.code, name, BUFFER, lambda code: Hal(code).upload(data))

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

    def emit_constant(self, op: Op) -> None:
        self.scalars[op.result] = self.host.commands.constant(self.code, bytes.fromhex(Constant(op).hex))

    def emit_temporary(self, op: Op) -> None:
        self.scalars[op.result] = self.host.commands.temporary(self.code, self.host.arena.next_offset(self.code))

    def emit_clear(self, op: Op) -> None:
        address, count = self.operands(op)
        self.host.commands.clear(self.code, address, count * op.args[0].dtype.itemsize)

    def emit_dispatch(self, op: Op) -> None:
        self.host.commands.dispatch(self.code, op.attrs["number"], self.operands(op))
