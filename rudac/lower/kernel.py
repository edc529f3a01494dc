"""What the kernels of every device share: each thread notes the lowest-numbered site at which it has faulted."""

from collections.abc import Callable

from rudac.ir.core import Op
from rudac.ir.dtypes import U32
from rudac.lower.dispatch import NO_FAULT
from rudac.lower.mlir.code import Register, select
from rudac.lower.mlir.emitter import Emitter


class KernelEmitter(Emitter):
    """The site is kept in a register until the thread ends, so a check adds no branch and no access to memory."""

    #: The address space of a thread's own memory, as it follows the element type of a memref.
    local_space = ""

    def watch_for_faults(self) -> None:
        """Make the variable that holds the site. This has to come before any loop or branch."""
        self._fault_type = f"memref<1xi32{self.local_space}>"
        memref = self.code.handle(f"memref.alloca() : {self._fault_type}")
        self._fault = f"{memref}[{self.code.to_index(0)}]"
        self._set_fault(self.code.constant(NO_FAULT, U32))

    def _get_fault(self) -> Register:
        return self.code.value(f"memref.load {self._fault} : {self._fault_type}", U32)

    def _set_fault(self, site: Register) -> None:
        self.code.emit(f"memref.store {site}, {self._fault} : {self._fault_type}")

    def note_fault(self, op: Op, faulty: Register | None = None) -> None:
        """Note the op's site, if it has one: where `faulty` holds, or with no flag, for certain."""
        if "site" not in op.attrs:
            return
        before = self._get_fault()
        least = before.apply("arith.minui", op.attrs["site"])
        self._set_fault(least if faulty is None else select(faulty, least, before))

    def report_fault(self, lower_word: Callable[[Register], object]) -> None:
        """End the thread's watch. `lower_word` takes the atomic minimum of the call's fault word and a site."""
        site = self._get_fault()
        with self.code.when(site.differs(NO_FAULT)):
            lower_word(site)

    def emit_check(self, op: Op) -> None:
        self.note_fault(op, ~self.scalar(op.args[0]))

    def emit_faulted(self, op: Op) -> None:
        self.scalars[op.result] = self._get_fault().differs(NO_FAULT)
