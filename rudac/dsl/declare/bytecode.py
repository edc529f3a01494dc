"""Deciding from its bytecode whether a function was compiled from a given text."""

import ast
import dis
import inspect
import warnings
from collections.abc import Hashable, Iterator
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import CodeType

#: The opcodes whose argument is a name, a constant or a comparison.
_WITH_OPERAND = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}
#: How the names of operators' instructions begin, and the names of those that stand for statements.
_OPERATORS = "BINARY_OP", "IS_OP", "CONTAINS_OP", "UNARY_", "CALL_INTRINSIC"
_STATEMENTS = "JUMP_BACKWARD", "JUMP_FORWARD", "POP_TOP", "RETURN_", "NOP"


def is_async(code: CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


@lru_cache(maxsize=16)
def compiled(text: str, filename: str, hook: SourceFileLoader | None = None) -> tuple[CodeType, ...]:
    """The code of everything in a file. `hook` is a loader that changes what it imports, as type checkers' do."""
    # Python has warned of these already, when it loaded the file.
    with warnings.catch_warnings(action="ignore"):
        try:
            if hook:
                return tuple(_nested(hook.source_to_code(text.encode(), filename)))
            # A notebook's cell may await outside any function.
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            return tuple(_nested(compile(text, filename, "exec", flags, dont_inherit=True)))
        except (SyntaxError, ValueError):
            return ()


def _constant(value: object) -> Hashable:
    """A key for a constant. An integer is in hexadecimal, because Python refuses to print a long one in decimal."""
    if isinstance(value, CodeType):
        return _instructions(value)
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_constant, value))
    return hex(value) if type(value) is int else repr(value)


def _instructions(code: CodeType) -> Hashable:
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, _constant(code.co_consts)


def _outline(code: CodeType, skipped: set[int]) -> set[Hashable]:
    """Each span of text that has code, and the name, constant or operator there, outside the `skipped` lines."""
    entries: set[Hashable] = set()
    for part in _nested(code):
        for instruction in dis.get_instructions(part):
            span, operand = instruction.positions, instruction.argval
            if span is None or span.lineno is None or span.lineno in skipped:
                continue
            if instruction.opname == "KW_NAMES":
                entries.add(part.co_consts[instruction.arg or 0])
            elif instruction.opname.startswith(_OPERATORS):
                entries.add((span, instruction.opname, operand))
            elif instruction.opcode in _WITH_OPERAND and operand is not None and not isinstance(operand, CodeType):
                entries.add((span, _constant(operand)))
            elif instruction.opname.startswith(_STATEMENTS):
                entries.add((span, None))
    return entries


def _rewritten_lines(code: CodeType, node: ast.FunctionDef) -> set[int]:
    """The lines of the asserts, if a test runner has rewritten them. It leaves names that are not identifiers."""
    if all(name.isidentifier() for part in _nested(code) for name in part.co_names):
        return set()
    asserts = [part for part in ast.walk(node) if isinstance(part, ast.Assert)]
    return {line for part in asserts for line in range(part.lineno, (part.end_lineno or part.lineno) + 1)}


def is_compiled_from(code: CodeType, text: str, node: ast.FunctionDef, loader: object) -> bool:
    """`node` is the def in `text` that has the code's name and first line. `loader` is that of its module."""
    recompiled = compiled(text, code.co_filename, None)
    if isinstance(loader, SourceFileLoader) and type(loader) is not SourceFileLoader:
        recompiled += compiled(text, code.co_filename, loader)
    candidates = [
        other for other in recompiled if other.co_name == code.co_name and other.co_firstlineno == code.co_firstlineno
    ]
    if any(_instructions(other) == _instructions(code) for other in candidates):
        return True
    # The instructions differ if a notebook compiled the def on its own, or a test runner rewrote its asserts.
    skipped = _rewritten_lines(code, node)
    return any(_outline(other, skipped) == _outline(code, skipped) for other in candidates)
