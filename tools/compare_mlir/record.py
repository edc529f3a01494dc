"""Writes the MLIR of the cases on standard input into a folder. It runs with either revision's `rudac`."""

import contextlib
import hashlib
import inspect
import io
import json
import runpy
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

import rudac as rd
from rudac.lower import iree
from tools.compare_mlir.cases import STORE, Case
from tools.compare_mlir.normalise import normalised

_compile_module = iree.compile_module
_SCALAR_TYPES = (bool, int, float, rd.i8, rd.i16, rd.i32, rd.i64, rd.u8, rd.u16, rd.u32, rd.u64, rd.f32, rd.f64)


class _Recorded(BaseException):
    """Ends a case that need not run, once its module has been seen."""


def _compile_and_keep(mlir: str, *flags: str) -> bytes:
    """Examples run, so they need IREE. It is not asked for the same module twice."""
    path = STORE / "modules" / hashlib.sha256(repr((mlir, flags)).encode()).hexdigest()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_compile_module(mlir, *flags))
    return path.read_bytes()


def _compile_first_call(run: Callable[[object], object], target: str) -> None:
    """Make a random kernel's first launch into `rd.compile`, which takes targets that this machine lacks."""

    def compile_instead(kernel: Any, *args: object, units: object = None, **kwargs: object) -> NoReturn:
        parameters = inspect.signature(kernel).parameters
        given = dict(zip(parameters, args, strict=False)) | kwargs
        # A scalar that is given as a value would be baked in.
        arguments = {
            name: parameter.annotation if parameter.annotation in _SCALAR_TYPES else given[name]
            for name, parameter in parameters.items()
        }
        if units is None and "elements" in kwargs:
            units = 64
        rd.compile(kernel, **arguments, units=units, target=target)
        raise AssertionError("nothing reached IREE")

    with mock.patch.object(type(rd.launch(_compile_first_call)), "__call__", compile_instead):
        run(rd.device("interpret"))


def _run(case: Case, folder: Path) -> None:
    path = folder / "case.py"
    path.write_text(case.source)
    namespace = runpy.run_path(str(path), run_name="__main__")
    if case.kind == "kernel":
        _compile_first_call(namespace["run"], case.target)


def modules_of(case: Case) -> str:
    modules = []

    def record(mlir: str, *flags: str) -> bytes:
        modules.append(f"// {' '.join(flags)}\n{normalised(mlir)}")
        if case.kind != "example":
            raise _Recorded
        return _compile_and_keep(mlir, *flags)

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.object(iree, "compile_module", record),
        mock.patch.object(sys, "argv", ["case.py"]),
        mock.patch.dict("os.environ", RUDAC_CACHE_DIR=folder),
    ):
        try:
            _run(case, Path(folder))
        except _Recorded:
            pass
        except rd.RudacError as error:
            # A random kernel may need what its target lacks, and then both revisions must refuse it.
            if case.kind != "kernel":
                raise
            return f"// refused: {type(error).__name__}\n"
    return "".join(modules)


if __name__ == "__main__":
    for fields in json.load(sys.stdin):
        case = Case(*fields)
        Path(sys.argv[1], case.filename).write_text(modules_of(case))
