"""Handing numbers to rudac's runtime, through the optional imports that `rudac.ir.signature` describes."""

from rudac.ir.dtypes import I64
from rudac.ir.signature import APPEND, CLOCK
from rudac.lower.host.functions import Library
from rudac.lower.mlir.code import Code, Register


def append(library: Library, code: Code, module: str, *numbers: Register) -> None:
    def body(code: Code, number: Register) -> None:
        library.call_import(code, f"{module}.{APPEND}", [number], fallback=lambda code, number: None)

    for number in numbers:
        # Each use of an optional import is a branch, so there is one, in a function of its own.
        library.call(code, f"{module}.{APPEND}", [number], body)


def clock(library: Library, code: Code, module: str) -> Register:
    """The time in nanoseconds."""

    def body(code: Code) -> list[Register]:
        return library.call_import(code, f"{module}.{CLOCK}", [], fallback=lambda code: [code.constant(0, I64)])

    (nanoseconds,) = library.call(code, f"{module}.{CLOCK}", [], body)
    return nanoseconds
