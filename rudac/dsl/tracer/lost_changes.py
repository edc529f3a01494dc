"""Finds the changes to a tile that only NumPy would show: those made through a second name that is not read again."""

import ast
import warnings
from functools import lru_cache

from rudac.errors import Location


def changed(node: ast.AST) -> ast.Name | None:
    """The variable that a statement changes in place."""
    target: ast.expr | None = node.target if isinstance(node, ast.AugAssign) else None
    if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript):
        target = node.targets[0]
    while isinstance(target, ast.Subscript):
        target = target.value
    return target if isinstance(target, ast.Name) else None


def _is_view(node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr in ("reshape", "transpose")
    return isinstance(node, ast.Name | ast.Subscript | ast.Attribute)


@lru_cache(maxsize=256)
def find(function: ast.FunctionDef) -> set[ast.AST]:
    nodes = list(ast.walk(function))
    second_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        if isinstance(node, ast.Assign) and _is_view(node.value):
            second_names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    changes = {name: node for node in nodes if (name := changed(node)) and name.id in second_names}
    reads = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)]
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While)] if changes else []
    lost = set()
    for name, statement in changes.items():
        around = [loop.lineno for loop in loops if loop.lineno <= name.lineno <= (loop.end_lineno or 0)]
        since = min(around, default=name.lineno)
        if not any(read.id == name.id and read.lineno >= since and read not in changes for read in reads):
            lost.add(statement)
    return lost


def warn(name: str, location: Location) -> None:
    message = (
        f"this change to '{name}' is never read. A tile is a value, so the tile that '{name}' came from stays as it "
        "is: return the new tile, or assign it back"
    )
    warnings.warn_explicit(message, SyntaxWarning, location.file, location.line)
