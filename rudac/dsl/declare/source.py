"""Finding a function's source, and pointing into it."""

import ast
import linecache
import sys
from functools import cached_property, lru_cache
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

from rudac.dsl.declare import bytecode
from rudac.errors import CompileError, Location


class _Import(NamedTuple):
    """The code of a file's top level, and the file's lines when that code first decorated a function."""

    code: CodeType
    lines: list[str]


class _Found(NamedTuple):
    tree: ast.FunctionDef
    lines: list[str]


#: What IPython calls the code of its timing commands.
_TIMED_CELLS = "<timed ", "<magic-timeit"
#: The latest import of each file.
_imports: dict[str, _Import] = {}


@lru_cache(maxsize=16)
def _functions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """A file's functions, by name and first line. Most of a file is expressions, and they hold no def."""
    try:
        pending: list[ast.AST] = [ast.parse(text)]
    except (SyntaxError, ValueError):
        return {}
    found = {}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found[node.name, first_line] = node
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            pending += getattr(node, field, ())
    return found


def _running_module(filename: str) -> CodeType | None:
    """The file's top level, if it is running now."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name != "<module>" or frame.f_code.co_filename != filename):
        frame = frame.f_back
    return frame.f_code if frame else None


def versions(filename: str, namespace: dict[str, object]) -> list[list[str]]:
    """The lines that a file had when it was last seen to be imported, and those that it has now."""
    linecache.checkcache(filename)
    lines = linecache.getlines(filename, namespace)
    imported = _imports.get(filename)
    running = _running_module(filename)
    if running and (imported is None or imported.code is not running):
        imported = _imports[filename] = _Import(running, lines)
    return [imported.lines, lines] if imported and imported.lines is not lines else [lines]


class Source:
    """The text that Python compiled the function from. A file that has been edited since cannot change a kernel."""

    def __init__(self, function: FunctionType) -> None:
        self._code = function.__code__
        self._versions = versions(self._code.co_filename, function.__globals__)
        self._loader = function.__globals__.get("__loader__")
        # rudac's own files are read as they are imported, and checking them would slow every process's first call.
        self._is_trusted = str(function.__globals__.get("__name__")).startswith("rudac.")

    @cached_property
    def _found(self) -> _Found:
        code = self._code
        for lines in self._versions:
            text = "".join(lines)
            node = _functions(text).get((code.co_name, code.co_firstlineno))
            if node and (self._is_trusted or bytecode.is_compiled_from(code, text, node, self._loader)):
                return _Found(node, lines)
        if any(self._versions) and code.co_name != "<lambda>" and not bytecode.is_async(code):
            raise CompileError(
                f"the source of '{code.co_name}' in {code.co_filename} is not the code that Python loaded",
                "if the file has been edited, reload its module or restart Python",
            )
        if code.co_filename.startswith(_TIMED_CELLS):
            raise CompileError(
                f"'{code.co_name}' is defined under %%time or %%timeit, and IPython keeps no source of such a cell",
                "define it in a cell of its own, and time only the call",
            )
        raise CompileError(
            f"cannot find the source of '{code.co_name}' in {code.co_filename}",
            "define it with a plain def in a .py file or an IPython cell; lambda, exec and python -c leave no source",
        )

    @property
    def tree(self) -> ast.FunctionDef:
        return self._found.tree

    @property
    def lines(self) -> list[str]:
        """Those of the def, from its first decorator on."""
        return self._found.lines[self._code.co_firstlineno - 1 : self.tree.end_lineno]

    def locate(self, node: ast.expr | ast.stmt | ast.arg, caller: Location | None) -> Location:
        text = self._found.lines[node.lineno - 1].rstrip()
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        if text.isascii():
            start, stop = node.col_offset, min(end or len(text), len(text))
        else:
            # The parser counts columns in UTF-8 bytes.
            start, stop = (len(text.encode()[:column].decode()) for column in (node.col_offset, end))
        return Location(self._code.co_filename, node.lineno, self._code.co_name, text, start, stop, caller)
