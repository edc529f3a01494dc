"""Finding a function's source, and pointing into it."""

import ast
import linecache
from functools import cached_property, lru_cache
from types import FunctionType

from rudac.errors import CompileError, Location


@lru_cache(maxsize=16)
def _functions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """A file's functions, by name and first line. Most of a file is expressions, and they hold no def."""
    try:
        pending: list[ast.AST] = [ast.parse(text)]
    except SyntaxError:
        return {}
    found = {}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[node.name, (node.decorator_list[0] if node.decorator_list else node).lineno] = node
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            pending += getattr(node, field, ())
    return found


class Source:
    """The text is taken when the function is defined, so a later edit of the file cannot change a loaded kernel."""

    def __init__(self, function: FunctionType) -> None:
        self._code = function.__code__
        linecache.checkcache(self._code.co_filename)
        self._lines = linecache.getlines(self._code.co_filename, function.__globals__)

    @cached_property
    def tree(self) -> ast.FunctionDef:
        code = self._code
        if node := _functions("".join(self._lines)).get((code.co_name, code.co_firstlineno)):
            return node
        raise CompileError(
            f"cannot find the source of '{code.co_name}' in {code.co_filename}",
            "define it with a plain def in a .py file or an IPython cell; lambda, exec and python -c leave no source",
        )

    def locate(self, node: ast.expr | ast.stmt | ast.arg, caller: Location | None) -> Location:
        text = self._lines[node.lineno - 1].rstrip()
        # The parser counts columns in UTF-8 bytes.
        end = node.end_col_offset if node.end_lineno == node.lineno else None
        start, stop = node.col_offset, min(end or len(text), len(text))
        if not text.isascii():
            start, stop = (len(text.encode()[:column].decode()) for column in (node.col_offset, end))
        return Location(self._code.co_filename, node.lineno, self._code.co_name, text, start, stop, caller)
