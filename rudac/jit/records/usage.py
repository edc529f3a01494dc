"""What a plain Python function can reach from outside itself, as its bytecode shows."""

import dis
import re
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from rudac.jit.records.anatomy import Unprovable

_ATTRIBUTE_OPS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR")
#: A set's order differs between processes, and a class pattern reads attributes that no instruction names.
_REFUSED_OPS = ("BUILD_SET", "MATCH_CLASS")


class Load(NamedTuple):
    """A use of a global, or of a variable of the closure."""

    name: str
    is_global: bool
    #: Those that are then read in a row, as in `np.linalg.norm`.
    attributes: tuple[str, ...]
    #: Whether the end of that row is only the right side of an `in`.
    is_only_searched: bool


@dataclass
class Usage:
    loads: list[Load] = field(default_factory=list)
    #: Every name that it uses as an attribute of anything.
    attributes: list[str] = field(default_factory=list)


def _load(instructions: list[dis.Instruction], at: int) -> Load:
    end = at + 1
    while instructions[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
        end += 1
    attributes = tuple(instruction.argval for instruction in instructions[at + 1 : end])
    first = instructions[at]
    return Load(first.argval, first.opname == "LOAD_GLOBAL", attributes, instructions[end].opname == "CONTAINS_OP")


def _scan(code: CodeType, closure: tuple[str, ...], usage: Usage) -> None:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        op, operand = instruction.opname, instruction.argval
        if op == "LOAD_GLOBAL" or (op == "LOAD_DEREF" and operand in closure):
            usage.loads.append(_load(instructions, at))
        elif op in _ATTRIBUTE_OPS:
            usage.attributes.append(operand)
        elif instruction.opcode in dis.hasname or op in _REFUSED_OPS:
            # That is an import, a class statement or an assignment to a global.
            raise Unprovable(f"{code.co_name} has the instruction {op}")
        elif isinstance(operand, frozenset) and instructions[at + 1].opname != "CONTAINS_OP":
            raise Unprovable(f"{code.co_name} makes a set")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            _scan(constant, closure, usage)
        elif isinstance(constant, str) and "{" in constant:
            # `str.format` reads the attributes that its text names.
            usage.attributes += re.findall(r"\.([^\W\d]\w*)", constant)


def usage_of(code: CodeType) -> Usage:
    usage = Usage()
    _scan(code, code.co_freevars, usage)
    return usage
