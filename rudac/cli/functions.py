"""Finding the function that a command line names."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from rudac import ops
from rudac.errors import ArgumentError, RudacError
from rudac.jit.kernel import Kernel


def _import_file(path: Path) -> ModuleType:
    # Under its own name, a file such as random.py would replace a module that is in use.
    name = f"_rudac_source_{path.stem}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    # Like a script, it is compiled afresh. Cached bytecode would miss an edit of the same size within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _import(source: str) -> ModuleType:
    """As for `python file.py` and `python -m module`, the file's folder or the current one is searched first."""
    is_file = source.lower().endswith(".py")
    path = Path(os.path.realpath(source))
    if is_file and not path.is_file():
        raise ArgumentError(f"there is no file {source}")
    folder = path.parent if is_file else Path.cwd()
    sys.path.insert(0, str(folder))
    try:
        return _import_file(path) if is_file else importlib.import_module(source)
    except RudacError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise ArgumentError(f"cannot import {source}: {type(error).__name__}: {error}{where}") from None


def find(reference: str) -> tuple[Kernel, str]:
    """The function, and the file of the module in which it was found."""
    source, _, name = reference.rpartition(":")
    module = _import(source) if source else ops
    kernels = {key: found for key, found in vars(module).items() if isinstance(found, Kernel)}
    if name in kernels:
        return kernels[name], str(module.__file__)
    if not source:
        raise ArgumentError(f"there is no op {name!r}", f"give file.py:name, module:name, or {' or '.join(kernels)}")
    remedy = f"it has {', '.join(kernels)}" if kernels else None
    raise ArgumentError(f"{source} has no @rd.program or @rd.launch named {name!r}", remedy)
