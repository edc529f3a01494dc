"""The `rudac` command: its options, and how a failure is reported."""

import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import Any, NoReturn

from rudac import __version__
from rudac.cli import checking, commands, reports
from rudac.errors import ArgumentError, RudacError

_COMMANDS = {
    "compile": commands.compile_function,
    "run": commands.run,
    "inspect": reports.inspect_file,
    "devices": reports.list_devices,
    "check": checking.check,
}
_STAGES = ("ir", "linalg", "mlir", "assembly")
#: The statuses that a shell reports for SIGINT and SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _UsageError(ArgumentError):
    """The command line itself is wrong."""


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # argparse's own pattern takes -1e-3 and -inf for options.
        self._negative_number_matcher = re.compile(r"-([\d.]|(inf|infinity|nan)$)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        raise _UsageError(message, f"see {self.prog} --help")


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    top = _Parser(prog="rudac", description="Compile, inspect and run rudac's kernels and programs.")
    top.add_argument("--version", action="version", version=f"rudac {__version__}")
    group = top.add_subparsers(required=True, metavar="COMMAND")
    parsers: dict[str, ArgumentParser] = {}
    for name, command in _COMMANDS.items():
        parsers[name] = group.add_parser(name, help=command.__doc__, description=command.__doc__)

    add = parsers["compile"].add_argument
    add("function", metavar="FUNCTION", help="file.py:name, module:name, or an op such as attention")
    forms = "?x8xf32, {rows}x8xf32, example.npy, a scalar's type, or a value to bake in"
    add("arguments", metavar="ARGUMENT", nargs="*", default=[], help=f"[name=] {forms}")
    add("-o", "--output", metavar="FILE", help="the .vmfb to write")
    add("--target", nargs="+", action="extend", help="one for each driver, such as cuda:sm_80; the default is cpu")
    add("--units", nargs="+", type=int, metavar="N", help="the size of a unit kernel's cube, on up to three axes")
    add("--emit", choices=_STAGES, help="print this stage")

    add = parsers["run"].add_argument
    add("file", metavar="FILE")
    forms = "x.npy, arrays.npz:name, weights.safetensors:name, '2x2xf32=1 2 3 4', or a number"
    add("arguments", metavar="ARGUMENT", nargs="*", default=[], help=f"[name=] {forms}")
    add("--device", help="the default is the first of the file's targets that runs here")
    add("--cubes", nargs="+", type=int, metavar="N", help="a kernel's grid, on up to three axes")
    add("--elements", type=int, metavar="N", help="launch a unit kernel with at least so many units")
    outputs = "a .npy for each result and Mut argument, or one .npz or .safetensors for all"
    add("-o", "--output", nargs="+", action="extend", metavar="OUT", help=outputs)

    add = parsers["inspect"].add_argument
    add("file", metavar="FILE")
    add("--emit", choices=_STAGES, help="print this stage in place of the summary")

    add = parsers["check"].add_argument
    add("device", metavar="DEVICE", nargs="?", default="cpu", help="such as vulkan or cuda:1; the default is cpu")
    add("--only", nargs="+", action="extend", metavar="WORD", help="run the cases with one of these in their names")
    return top, parsers


def _dispatch(words: Sequence[str]) -> None:
    top, parsers = _parsers()
    if not words or words[0] not in parsers:
        # This prints the help or the version and exits, or raises.
        top.parse_args(words[:1])
    name, *rest = words
    # IREE's `--input=` keeps its place among the arguments.
    rest = [word.removeprefix("--input=") for word in rest]
    # Subparsers cannot mix options with positionals, so the command's own parser is asked directly.
    _COMMANDS[name](parsers[name].parse_intermixed_args(rest))


def _fail(message: object, status: int = 1) -> int:
    print(f"rudac: {message}", file=sys.stderr)
    return status


def main(words: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    try:
        try:
            _dispatch(sys.argv[1:] if words is None else words)
        finally:
            sys.stdout.flush()
    except RudacError as error:
        if isinstance(error.__cause__, BrokenPipeError):
            return _fail(error, _PIPE_CLOSED)
        return _fail(error, 2 if isinstance(error, _UsageError) else 1)
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    except OSError as error:
        # Python flushes again as it exits, and would report the same failure a second time.
        if sys.stdout is sys.__stdout__:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return _fail("the output was closed", _PIPE_CLOSED) if isinstance(error, BrokenPipeError) else _fail(error)
    except Exception as error:
        return _fail(f"{type(error).__name__}: {error}")
    return 0
