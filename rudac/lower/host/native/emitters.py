"""What the stages of a program need in order to be written as native code."""

from rudac.ir.core import Op
from rudac.ir.dtypes import F64, I64
from rudac.ir.native_host import Outcome
from rudac.ir.ops import TRANSCENDENTALS
from rudac.lower.host.emitters import Host
from rudac.lower.host.native.arena import NativeArena
from rudac.lower.host.native.functions import NativeLibrary, field_address, is_going_well, store_field
from rudac.lower.host.native.launches import Launches, Table
from rudac.lower.host.stages import Stages
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.pointers import call_maths, store_word
from rudac.targets.machine import Machine


class NativeHost(Host):
    library: NativeLibrary
    arena: NativeArena
    batches: Launches

    def __init__(self, machine: Machine, stages: Stages) -> None:
        super().__init__(machine)
        self.table = Table()
        self.library = NativeLibrary()
        self.arena = NativeArena(self.library, machine)
        self.batches = Launches(self.library, self.table, stages.dispatches)

    def compute(self, op: Op, operands: list[Register]) -> Register:
        """As in the VM, maths is the C library's, in f64. So both kinds of host code find the same sizes."""
        if op.name not in TRANSCENDENTALS:
            return compute(op, operands)
        function = self.library.imported(operands[0].code, op.name)
        return call_maths(function, [x.resize(F64) for x in operands]).resize(op.result.dtype)

    def constant(self, code: Code, data: bytes) -> Register:
        return self.table.load(code, data)

    def guard(self, code: Code, condition: Register, number: Register, *values: Register) -> None:
        def body(code: Code, condition: Register, number: Register, *values: Register) -> None:
            with code.when(~condition):
                fail(code, number, number, *values)

        self.library.call(code, f"guard{len(values)}", [condition, number, *values], body)


def fail(code: Code, *report: Register) -> None:
    """Only a call's first failure is reported."""
    with code.when(is_going_well(code)):
        store_field(code, "outcome", int(Outcome.FAILED))
        for position, word in enumerate(report):
            store_word(field_address(code, "failure") + position * I64.itemsize, word)
