"""The `rudac` command: its options, and how a failure is reported."""

import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from typing import NoReturn

from rudac import __version__
from rudac.cli import commands
from rudac.errors import ArgumentError, RudacError

_STAGES = ("ir", "mlir", "assembly")
#: The statuses that a shell reports for SIGINT and SIGPIPE.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _UsageError(ArgumentError):
    """The command line itself is wrong."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(message, f"see {self.prog} --help")


def _parsers() -> tuple[ArgumentParser, dict[str, ArgumentParser]]:
    top = _Parser(prog="rudac", description="Compile, inspect and run rudac's kernels and programs.")
    top.add_argument("--version", action="version", version=f"rudac {__version__}")
    group = top.add_subparsers(required=True, metavar="COMMAND")
    parsers: dict[str, ArgumentParser] = {}
    for name, command in commands.ALL.items():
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
    add("arguments", metavar="ARGUMENT", nargs="*", default=[], help="[name=] x.npy, '2x2xf32=1 2 3 4', or a number")
    add("--device", help="the default is the first of the file's targets that runs here")
    add("--cubes", nargs="+", type=int, metavar="N", help="a kernel's grid, on up to three axes")
    add("--elements", type=int, metavar="N", help="launch a unit kernel with at least so many units")
    add("-o", "--output", nargs="+", action="extend", metavar="OUT.npy", help="one for each result and Mut argument")

    add = parsers["inspect"].add_argument
    add("file", metavar="FILE")
    add("--emit", choices=_STAGES, help="print this stage in place of the summary")
    return top, parsers


def _as_positional(word: str) -> str:
    """IREE's `--input=` keeps its place among the arguments. A space stops argparse taking -1e-3 for an option."""
    value = word.removeprefix("--input=")
    return f" {value}" if value != word or re.match(r"-([\d.]|inf$)", word) else word


def _dispatch(words: Sequence[str]) -> None:
    top, parsers = _parsers()
    if not words or words[0] not in parsers:
        top.parse_args(words[:1])
    # Subparsers cannot mix options with positionals, so the command's own parser is asked directly.
    commands.ALL[words[0]](parsers[words[0]].parse_intermixed_args([*map(_as_positional, words[1:])]))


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
