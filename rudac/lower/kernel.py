"""What the kernels of every device share: each thread notes the lowest-numbered site at which it has faulted."""

from typing import Protocol

from rudac.ir.core import Op
from rudac.ir.dtypes import U32
from rudac.lower.dispatch import CLAIM, NO_FAULT, SHOWN_VALUES
from rudac.lower.mlir.code import Register, select
from rudac.lower.mlir.emitter import Emitter


class FaultAtomic(Protocol):
    """An atomic on the word that is `position` words after the call's fault word. Returns what the word held."""

    def __call__(self, position: int, kind: str, /, *operands: Register) -> Register: ...


class KernelEmitter(Emitter):
    """The site is kept in a register until the thread ends, so a check adds no branch and no access to memory."""

    #: The address space of a thread's own memory, as it follows the element type of a memref.
    local_space = ""

    def watch_for_faults(self, update_word: FaultAtomic, first_site: Register | None) -> None:
        """Make the variable that holds the site. This has to come before any loop or branch.

        In a function, the sites are numbered from `first_site`.
        """
        self._first_site = 0 if first_site is None else first_site.resize(U32)
        self._update_word = update_word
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

    def report_fault(self) -> None:
        """End the thread's watch."""
        site = self._get_fault()
        with self.code.when(site.differs(NO_FAULT)):
            self._update_word(0, "min", site + self._first_site)

    def show_values(self, op: Op, values: list[Register]) -> None:
        """Note that a `check` has failed, and hand its values to the host, unless another thread has been first."""
        code = self.code
        site = code.constant(op.attrs["site"], U32)
        # A thread tries once for each site at most, however many of its elements are wrong.
        with code.when(site < self._get_fault()):
            self._set_fault(site)
            claimed_by = self._update_word(CLAIM, "cas", code.constant(NO_FAULT, U32), site + self._first_site)
            with code.when(claimed_by.equals(NO_FAULT)):
                words = [half.resize(U32) for value in values for half in (value, value >> 32)]
                for position, word in enumerate(words, SHOWN_VALUES):
                    self._update_word(position, "exchange", word)

    def emit_check(self, op: Op) -> None:
        condition, *values = map(self.scalar, op.args)
        if values and "site" in op.attrs:
            with self.code.when(~condition):
                self.show_values(op, values)
        else:
            self.note_fault(op, ~condition)

    def emit_faulted(self, op: Op) -> None:
        self.scalars[op.result] = self._get_fault().differs(NO_FAULT)
