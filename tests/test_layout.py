"""The rules for the repository's layout that import-linter does not check."""

import ast
from collections import Counter

from tests.support import ROOT

#: What a function may import for itself, because it is optional or slow to load.
HEAVY = "iree", "ml_dtypes", "safetensors", "torch", "transformers", "rudac.lower", "rudac.ir.text.parser"


def sources(*folders):
    return [path for folder in folders for path in sorted((ROOT / folder).rglob("*.py"))]


def statements(tree):
    """Like `ast.walk`, but it skips expressions, which are most of the nodes."""
    for node in ast.iter_child_nodes(tree):
        if not isinstance(node, ast.expr):
            yield node
            yield from statements(node)


def imported_names(tree):
    for node in statements(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_folder_has_more_than_16_python_files():
    counts = Counter(path.parent for path in sources("rudac", "tests", "tools", "benchmarks", "examples"))
    assert {folder: count for folder, count in counts.items() if count > 16} == {}


def test_a_function_imports_only_heavy_dependencies():
    found = []
    for path in sources("rudac"):
        functions = [node for node in statements(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef)]
        found += [(path, name) for node in functions for name in imported_names(node) if not name.startswith(HEAVY)]
    assert found == []


def test_no_test_file_imports_another():
    imports = [(path, name) for path in sources("tests") for name in imported_names(ast.parse(path.read_bytes()))]
    assert [(path, name) for path, name in imports if name.startswith("tests.") and ".test_" in name] == []
