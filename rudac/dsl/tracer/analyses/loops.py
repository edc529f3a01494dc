"""What a loop assigns to, and how much code a nest of unrolled loops is sure to make."""

import ast
from collections.abc import Sequence


def assigned_names(node: ast.stmt) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]


def _bound_nodes(loop: ast.For) -> list[ast.AST]:
    """All the nodes of the expressions that decide a loop's trips."""
    source = loop.iter
    if isinstance(source, ast.Call) and ast.unparse(source.func).rpartition(".")[2] == "unroll":
        return [part for argument in source.args for part in ast.walk(argument)]
    return list(ast.walk(source))


def _may_change(bounds: list[ast.AST], loop: ast.For) -> bool:
    """Whether the bounds of inner loops could differ between the trips of this one."""
    if any(isinstance(part, ast.Attribute | ast.Call | ast.Subscript) for part in bounds):
        return True
    return not {part.id for part in bounds if isinstance(part, ast.Name)}.isdisjoint(assigned_names(loop))


def certain_trips(nest: Sequence[tuple[ast.For | ast.While, int]]) -> int:
    """How often the innermost body is sure to be traced. `nest` has each loop and its unrolled trips, outermost first.

    A loop counts only if each of its trips reaches the same inner loops.
    """
    total = 1
    inner = None
    inner_bounds: list[ast.AST] = []
    for loop, trips in reversed(nest):
        if not isinstance(loop, ast.For) or trips == 0:
            break
        has_jump = any(isinstance(part, ast.Break | ast.Continue | ast.Return) for part in ast.walk(loop))
        is_conditional = inner is not None and inner not in loop.body
        if has_jump or is_conditional or _may_change(inner_bounds, loop):
            break
        total *= trips
        inner = loop
        inner_bounds += _bound_nodes(loop)
    return total
