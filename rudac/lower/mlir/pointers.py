"""Addresses as plain i64: words in memory, and functions whose parameters are all i64."""

from collections.abc import Sequence

from rudac.ir.dtypes import F64, I64, DType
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


def address_of(code: Code, function: str, parameters: int, results: int = 0) -> Register:
    type = f"({commas(['i64'] * parameters)}) -> ({commas(['i64'] * results)})"
    value = code.handle(f"func.constant @{function} : {type}")
    pointer = code.value(f"builtin.unrealized_conversion_cast {value} : {type} to !llvm.ptr", POINTER)
    return pointer.convert("llvm.ptrtoint", I64)


def call_address(function: Register, arguments: Sequence[Register]) -> None:
    """Call a function that has up to five parameters. The module needs the `trampoline`."""
    code = function.code
    operands = [*arguments, *[code.integer(0)] * (_MAX_ARGUMENTS - len(arguments)), function]
    code.emit(f"llvm.call @trampoline({commas(operands)}) : ({types_of(operands)}) -> ()")


def call_maths(function: Register, operands: Sequence[Register]) -> Register:
    """Call a function of one or two f64 that returns an f64. The module needs the `maths_trampoline`."""
    code = function.code
    arguments = [operands[0], operands[-1], *[code.integer(0)] * _MAX_ARGUMENTS, function]
    return code.value(f"llvm.call @maths_trampoline({commas(arguments)}) : ({types_of(arguments)}) -> f64", F64)


def has_trampoline(architecture: str) -> bool:
    return architecture in _JUMPS


def _jumping(name: str, floats: int, result: str, architecture: str) -> str:
    """A function that jumps to its last argument, since IREE refuses a kernel that has an indirect call."""
    types = ["f64"] * floats + ["i64"] * (_MAX_ARGUMENTS + 1)
    parameters = commas(f"%p{number}: {type}" for number, type in enumerate(types))
    attributes = 'sym_visibility = "private", no_inline, passthrough = ["naked"]'
    jump = f'llvm.inline_asm has_side_effects "{_JUMPS[architecture]}", "~{{memory}}" : () -> ()'
    ending = f"%unused = llvm.mlir.zero : {result}\nllvm.return %unused : {result}" if result else "llvm.return"
    header = f"llvm.func internal @{name}({parameters}){result and f' -> {result}'} attributes {{{attributes}}}"
    return braces(header, jump, ending)


def trampoline(architecture: str) -> str:
    return _jumping("trampoline", 0, "", architecture)


def maths_trampoline(architecture: str) -> str:
    return _jumping("maths_trampoline", 2, "f64", architecture)
