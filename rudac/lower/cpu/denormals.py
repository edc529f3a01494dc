"""IREE's runtime sets each thread that runs a kernel to flush denormal numbers. A kernel undoes that while it runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from rudac.ir.dtypes import U32, U64
from rudac.lower.mlir.text import POINTER, Code, Register
from rudac.targets.cpus import Target

#: MXCSR's flush-to-zero and denormals-are-zero bits, and FPCR's flush-to-zero bit.
_X86_FLUSH, _ARM_FLUSH = 1 << 15 | 1 << 6, 1 << 24


def _assembly(instruction: str, constraint: str) -> str:
    return f'llvm.inline_asm has_side_effects "{instruction}", "{constraint},~{{memory}}"'


@contextmanager
def keeping_denormals(code: Code, target: Target) -> Iterator[None]:
    """The mode is set in a branch, because LLVM would move arithmetic across it within a block."""
    if target.architecture == "x86_64":
        slot = code.value(f"llvm.alloca {code.integer(1)} x i32 : (i64) -> !llvm.ptr", POINTER)
        code.emit(f"{_assembly('stmxcsr ($0)', 'r')} {slot} : (!llvm.ptr) -> ()")
        mode, flush = code.value(f"llvm.load {slot} : !llvm.ptr -> i32", U32), _X86_FLUSH
    else:
        mode, flush = code.value(f"{_assembly('mrs $0, fpcr', '=r')} : () -> i64", U64), _ARM_FLUSH

    def enter(wanted: Register) -> None:
        with code.when((mode & flush).differs(0)):
            if target.architecture == "x86_64":
                code.emit(f"llvm.store {wanted}, {slot} : i32, !llvm.ptr")
                code.emit(f"{_assembly('ldmxcsr ($0)', 'r')} {slot} : (!llvm.ptr) -> ()")
            else:
                code.emit(f"{_assembly('msr fpcr, $0', 'r')} {wanted} : (i64) -> ()")

    enter(mode & (mode.dtype.max ^ flush))
    yield
    enter(mode)
