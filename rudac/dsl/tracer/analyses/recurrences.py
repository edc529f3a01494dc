"""Finds the variables that are updated from themselves, and so may be running totals (see `values.totals`)."""

import ast
from typing import NamedTuple
from weakref import WeakKeyDictionary


class _Assignment(NamedTuple):
    reads: set[str]
    writes: set[str]


# Tracing asks about the same nodes many times.
_assignments: WeakKeyDictionary[ast.AST, list[_Assignment]] = WeakKeyDictionary()
_recurrences: WeakKeyDictionary[ast.AST, set[str]] = WeakKeyDictionary()


def dotted_name(node: ast.AST) -> str | None:
    """The text of a variable, or of a field of one."""
    if isinstance(node, ast.Attribute):
        owner = dotted_name(node.value)
        return f"{owner}.{node.attr}" if owner else None
    return node.id if isinstance(node, ast.Name) else None


def _names(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    """The dotted names in the node that are loaded, or stored."""
    uses = (part for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), context))
    return {name for use in uses if (name := dotted_name(use))}


def _assignments_in(loop: ast.AST) -> list[_Assignment]:
    if loop not in _assignments:
        _assignments[loop] = [
            _Assignment(_names(node.value, ast.Load), _names(node, ast.Store))
            for node in ast.walk(loop)
            if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
        ]
    return _assignments[loop]


def recurrent_names(statement: ast.stmt, loop: ast.stmt | None) -> set[str]:
    """The names that an assignment reads, and that its result flows back into. `loop` is the outermost around it."""
    if statement not in _recurrences:
        reached = _names(statement, ast.Store)
        count = 0
        while loop and count < len(reached):
            count = len(reached)
            for assignment in _assignments_in(loop):
                if assignment.reads & reached:
                    reached |= assignment.writes
        _recurrences[statement] = reached & _names(statement, ast.Load)
    return _recurrences[statement]
