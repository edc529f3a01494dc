"""The locations in a function are relative to its calls, so an error that is found there lacks its callers."""

from collections.abc import Iterator
from contextlib import contextmanager

from rudac.errors import Location, RudacError, called_from
from rudac.ir.accessors import bodies, calls
from rudac.ir.core import Program


@contextmanager
def reached_from(program: Program, body: Program) -> Iterator[None]:
    """Give an error in one of a program's bodies the first chain of calls that leads there."""
    try:
        yield
    except RudacError as error:
        first_calls: dict[Program, tuple[Program, Location | None]] = {}
        for caller in bodies(program):
            for call in calls(caller):
                first_calls.setdefault(call.callee, (caller, call.op.location))
        while body is not program:
            body, location = first_calls[body]
            error.location = called_from(error.location, location)
        raise
