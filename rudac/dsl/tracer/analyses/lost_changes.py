"""Finds the changes to a tile that only NumPy would show: those made through an alias that is not read again."""

import ast
import warnings
from functools import lru_cache

from rudac.dsl.state.trace import current
from rudac.errors import Location


def changed_in_place(node: ast.AST) -> ast.Name | None:
    """The variable that a statement changes in place, as `x += 1` and `x[i] = 1` do."""
    target: ast.expr
    if isinstance(node, ast.AugAssign):
        target = node.target
    elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        target = node.targets[0]
    else:
        return None
    while isinstance(target, ast.Subscript):
        target = target.value
    return target if isinstance(target, ast.Name) else None


def _is_view(node: ast.expr) -> bool:
    """Whether NumPy would give a view for this expression, and not a new array."""
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr in ("reshape", "transpose")
    return isinstance(node, ast.Name | ast.Subscript | ast.Attribute)


@lru_cache(maxsize=256)
def find(function: ast.FunctionDef) -> set[ast.AST]:
    """The statements that change an alias, which nothing reads afterwards."""
    nodes = list(ast.walk(function))
    aliases = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        if isinstance(node, ast.Assign) and _is_view(node.value):
            aliases |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    changes = {name: node for node in nodes if (name := changed_in_place(node)) and name.id in aliases}
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in changes]
    reads = [name for name in names if isinstance(name.ctx, ast.Load)]
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)]
    lost = set()
    for name, statement in changes.items():
        # In a loop, a read on an earlier line comes afterwards too.
        loop_starts = [loop.lineno for loop in loops if loop.lineno <= name.lineno <= (loop.end_lineno or 0)]
        first_line = min(loop_starts, default=name.lineno)
        if not any(read.id == name.id and read.lineno >= first_line for read in reads):
            lost.add(statement)
    return lost


def warn(name: str, location: Location) -> None:
    message = (
        f"this change to '{name}' is never read. A tile is a value, so the tile that '{name}' came from stays as it "
        "is: return the new tile, or assign it back"
    )
    current().guards.log.is_repeatable = False
    warnings.warn_explicit(message, SyntaxWarning, location.file, location.line)
