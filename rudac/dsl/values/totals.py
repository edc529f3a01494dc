"""Running totals. A variable that starts as a literal, and is updated from itself, gets at least 32 bits.

While the update is traced, the literal is marked, and arithmetic on a marked literal widens its other operands.
"""

import ast
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from rudac.dsl.values import typing_rules as rules
from rudac.ir.core import Value
from rudac.ir.dtypes import WEAK, WEAK32

#: The operations that add to a total. Bitwise ones, minima and maxima cannot outgrow their operands.
OPERATIONS = ("add", "sub", "mul", "div", "fma")


class _IntegerStart(int):
    pass


class _FloatStart(float):
    pass


def is_marked(value: Any) -> bool:
    return type(value) in (_IntegerStart, _FloatStart)


def _each(function: Any, value: tuple[Any, ...]) -> Any:
    parts = [function(part) for part in value]
    is_same = all(new is old for new, old in zip(parts, value, strict=True))
    return value if is_same else getattr(value, "_make", tuple)(parts)


def marked(value: Any) -> Any:
    if isinstance(value, tuple):
        return _each(marked, value)
    if isinstance(value, Value):
        return rules.convert(value, WEAK32) if value.dtype is WEAK else value
    return _IntegerStart(value) if type(value) is int else _FloatStart(value) if type(value) is float else value


def can_start(value: Any) -> bool:
    """Whether marking could change the value. Most cannot, which saves looking at the code around them."""
    return value.dtype is WEAK if isinstance(value, Value) else type(value) in (int, float) or isinstance(value, tuple)


def unmarked(value: Any) -> Any:
    if isinstance(value, tuple):
        return _each(unmarked, value)
    return (int(value) if isinstance(value, int) else float(value)) if is_marked(value) else value


def place(node: ast.AST) -> str | None:
    """The text of a variable, or of a field of one."""
    if isinstance(node, ast.Attribute):
        return (owner := place(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _places(node: ast.AST, use: type) -> set[str]:
    found = (place(part) for part in ast.walk(node) if isinstance(getattr(part, "ctx", None), use))
    return {name for name in found if name}


def _flows(node: ast.AST) -> Iterator[tuple[set[str], set[str]]]:
    """For each assignment in the node, what it reads and what it sets."""
    for part in ast.walk(node):
        if isinstance(part, ast.Assign | ast.AugAssign | ast.AnnAssign) and part.value:
            yield _places(part.value, ast.Load), _places(part, ast.Store)


_FLOWS: WeakKeyDictionary[ast.AST, list[tuple[set[str], set[str]]]] = WeakKeyDictionary()
_CYCLES: WeakKeyDictionary[ast.AST, frozenset[str]] = WeakKeyDictionary()


def fed_back(node: ast.stmt, loop: ast.stmt | None) -> frozenset[str]:
    """The places that an assignment reads, and that its result flows back into. `loop` is the outermost around it."""
    if node not in _CYCLES:
        if loop and loop not in _FLOWS:
            _FLOWS[loop] = list(_flows(loop))
        reached, count = _places(node, ast.Store), 0
        while loop and count < len(reached):
            count = len(reached)
            for read, written in _FLOWS[loop]:
                reached |= written if read & reached else set()
        _CYCLES[node] = frozenset(reached & _places(node, ast.Load))
    return _CYCLES[node]
