"""IREE's threads flush denormal numbers, and others do not. A kernel sets the mode that it wants while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from rudac.ir.dtypes import U32, U64
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.syntax import POINTER
from rudac.targets.cpus import Cpu


def _assembly(instruction: str, constraint: str) -> str:
    return f'llvm.inline_asm has_side_effects "{instruction}", "{constraint},~{{memory}}"'


class _Mxcsr:
    """x86's floating-point control register, which is read and written through memory."""

    #: Flush-to-zero and denormals-are-zero.
    FLUSH_BITS = 1 << 15 | 1 << 6

    def __init__(self, code: Code) -> None:
        self._code = code
        self._slot = code.value(f"llvm.alloca {code.integer(1)} x i32 : (i64) -> !llvm.ptr", POINTER)

    def read(self) -> Register:
        self._code.emit(f"{_assembly('stmxcsr ($0)', 'r')} {self._slot} : (!llvm.ptr) -> ()")
        return self._code.value(f"llvm.load {self._slot} : !llvm.ptr -> i32", U32)

    def write(self, mode: Register) -> None:
        self._code.emit(f"llvm.store {mode}, {self._slot} : i32, !llvm.ptr")
        self._code.emit(f"{_assembly('ldmxcsr ($0)', 'r')} {self._slot} : (!llvm.ptr) -> ()")


class _Fpcr:
    """Arm's floating-point control register."""

    #: Flush-to-zero.
    FLUSH_BITS = 1 << 24

    def __init__(self, code: Code) -> None:
        self._code = code

    def read(self) -> Register:
        return self._code.value(f"{_assembly('mrs $0, fpcr', '=r')} : () -> i64", U64)

    def write(self, mode: Register) -> None:
        self._code.emit(f"{_assembly('msr fpcr, $0', 'r')} {mode} : (i64) -> ()")


@contextmanager
def denormal_mode(code: Code, cpu: Cpu) -> Iterator[None]:
    if cpu.architecture == "riscv64":
        # It has no such mode, and always keeps denormals.
        yield
        return
    control = _Mxcsr(code) if cpu.architecture == "x86_64" else _Fpcr(code)
    original = control.read()
    keeping = original & (original.dtype.max ^ control.FLUSH_BITS)
    wanted = original | control.FLUSH_BITS if code.flush_denormals else keeping

    def set_mode(mode: Register) -> None:
        # It is set in a branch, because LLVM would move arithmetic across it within a block.
        with code.when(original.differs(wanted)):
            control.write(mode)

    set_mode(wanted)
    yield
    set_mode(original)
