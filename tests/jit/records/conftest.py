import importlib
import linecache
import sys

import pytest


@pytest.fixture
def start(cache_of_ir, traces, tmp_path, monkeypatch):
    """Writes modules, and imports the last. All their objects are new, as they would be in a new process."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def start(**modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
            written.add(name)
        importlib.invalidate_caches()
        linecache.clearcache()
        traces.clear()
        return importlib.import_module(name)

    yield start
    for name in written:
        sys.modules.pop(name, None)
