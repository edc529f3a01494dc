"""Finding the function that a command line names."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from rudac import ops
from rudac.errors import ArgumentError, RudacError
from rudac.jit.kernel import Kernel


def _import_file(path: Path) -> ModuleType:
    # Under its own name, a file such as random.py would replace a module that is in use.
    spec = importlib.util.spec_from_file_location(f"_rudac_source_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import(source: str) -> ModuleType:
    """As for `python file.py` and `python -m module`, the file's folder or the current one is searched first."""
    is_file, path = source.endswith(".py"), Path(source).resolve()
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


def find(reference: str) -> Kernel:
    source, _, name = reference.rpartition(":")
    module = _import(source) if source else ops
    kernels = {key: found for key, found in vars(module).items() if isinstance(found, Kernel)}
    if name in kernels:
        return kernels[name]
    if not source:
        raise ArgumentError(f"there is no op {name!r}", f"give file.py:name, module:name, or {' or '.join(kernels)}")
    remedy = f"it has {', '.join(kernels)}" if kernels else None
    raise ArgumentError(f"{source} has no @rd.program or @rd.launch named {name!r}", remedy)
