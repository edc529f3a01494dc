"""Addresses as plain i64: words in memory, and functions whose parameters are all i64."""

from collections.abc import Sequence

from rudac.ir.dtypes import I64, DType
from rudac.lower.mlir.code import Code, Register, types_of
from rudac.lower.mlir.syntax import POINTER, braces, commas, type_name

_MAX_ARGUMENTS = 5
#: A jump to the address in the register of the argument after those.
_JUMPS = {"x86_64": "jmp *%r9", "aarch64": "br x5", "riscv64": "jr a5"}


def as_pointer(address: Register) -> Register:
    return address.convert("llvm.inttoptr", POINTER)


def stack_words(code: Code, count: int) -> Register:
    """The address of room for so many i64."""
    room = code.value(f"llvm.alloca {code.integer(count)} x i64 : (i64) -> !llvm.ptr", POINTER)
    return room.convert("llvm.ptrtoint", I64)


def load_word(address: Register, dtype: DType = I64) -> Register:
    return address.code.value(f"llvm.load {as_pointer(address)} : !llvm.ptr -> {type_name(dtype)}", dtype)


def store_word(address: Register, word: Register) -> None:
    address.code.emit(f"llvm.store {word}, {as_pointer(address)} : {word.type}, !llvm.ptr")


def address_of(code: Code, function: str, parameters: int) -> Register:
    type = f"({commas(['i64'] * parameters)}) -> ()"
    value = code.handle(f"func.constant @{function} : {type}")
    pointer = code.value(f"builtin.unrealized_conversion_cast {value} : {type} to !llvm.ptr", POINTER)
    return pointer.convert("llvm.ptrtoint", I64)


def call_address(function: Register, arguments: Sequence[Register]) -> None:
    """Call a function that has up to five parameters. The module needs the `trampoline`."""
    code = function.code
    operands = [*arguments, *[code.integer(0)] * (_MAX_ARGUMENTS - len(arguments)), function]
    code.emit(f"llvm.call @trampoline({commas(operands)}) : ({types_of(operands)}) -> ()")


def trampoline(architecture: str) -> str:
    """A function that jumps to its last argument, since IREE refuses a kernel that has an indirect call."""
    parameters = commas(f"%p{number}: i64" for number in range(_MAX_ARGUMENTS + 1))
    attributes = 'sym_visibility = "private", no_inline, passthrough = ["naked"]'
    jump = f'llvm.inline_asm has_side_effects "{_JUMPS[architecture]}", "~{{memory}}" : () -> ()'
    return braces(f"llvm.func internal @trampoline({parameters}) attributes {{{attributes}}}", jump, "llvm.return")
