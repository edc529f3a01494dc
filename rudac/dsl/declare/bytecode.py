"""Whether a function's code was compiled from a given text."""

import ast
import dis
import inspect
import warnings
from collections.abc import Hashable, Iterator
from functools import lru_cache
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR

_NAMING = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hascompare}
_OPERATORS = "BINARY_OP", "IS_OP", "CONTAINS_OP", "UNARY_", "CALL_INTRINSIC"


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


def _constant(value: Any) -> Hashable:
    if isinstance(value, CodeType):
        return _instructions(value)
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_constant, value))
    return hex(value) if type(value) is int else repr(value)


def _instructions(code: CodeType) -> Hashable:
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, _constant(code.co_consts)


def _marks(code: CodeType, skipped: set[int]) -> set[Hashable]:
    """Each span of text that has code, and the name, constant or operator there, outside the `skipped` lines."""
    marks: set[Hashable] = set()
    for part in _nested(code):
        for instruction in dis.get_instructions(part):
            span, operand = instruction.positions, instruction.argval
            if span is None or span.lineno is None or span.lineno in skipped:
                continue
            if instruction.opname == "KW_NAMES":
                marks.add(part.co_consts[instruction.arg or 0])
            elif instruction.opname.startswith(_OPERATORS):
                marks.add((span, instruction.opname, operand))
            elif instruction.opcode in _NAMING and operand is not None and not isinstance(operand, CodeType):
                marks.add((span, _constant(operand)))
            elif instruction.opname.startswith(("JUMP_BACKWARD", "JUMP_FORWARD", "POP_TOP", "RETURN_", "NOP")):
                marks.add((span, None))
    return marks


def is_compiled_from(code: CodeType, text: str, node: ast.FunctionDef, loader: Any) -> bool:
    """`node` is the def in `text` that has the code's name and first line."""

    def counterparts(hook: SourceFileLoader | None) -> list[CodeType]:
        others = compiled(text, code.co_filename, hook)
        return [x for x in others if (x.co_name, x.co_firstlineno) == (code.co_name, code.co_firstlineno)]

    is_hooked = isinstance(loader, SourceFileLoader) and type(loader) is not SourceFileLoader
    candidates = counterparts(None) + (counterparts(loader) if is_hooked else [])
    if any(_instructions(other) == _instructions(code) for other in candidates):
        return True
    # The instructions differ if a notebook compiled the def on its own, or a test runner rewrote its asserts.
    is_rewritten = not all(name.isidentifier() for part in _nested(code) for name in part.co_names)
    asserts = [part for part in ast.walk(node) if isinstance(part, ast.Assert) and is_rewritten]
    skipped = {line for part in asserts for line in range(part.lineno, (part.end_lineno or part.lineno) + 1)}
    return any(_marks(other, skipped) == _marks(code, skipped) for other in candidates)
