"""The exceptions that rudac raises, and the source locations they carry."""

import os
from typing import NamedTuple

_PACKAGE = os.path.dirname(__file__) + os.sep


class Location(NamedTuple):
    """A span on one line of the user's source, and the call that led there."""

    file: str
    line: int
    function: str
    text: str
    start: int
    end: int
    caller: "Location | None" = None

    def render(self) -> str:
        """The chain of calls, outermost first, laid out as a Python traceback."""
        indent = len(self.text) - len(self.text.lstrip())
        carets = " " * (self.start - indent) + "^" * max(1, self.end - self.start)
        frame = f'  File "{self.file}", line {self.line}, in {self.function}\n    {self.text.strip()}\n    {carets}'
        return f"{self.caller.render()}\n{frame}" if self.caller else frame


def called_from(location: Location | None, caller: Location | None) -> Location | None:
    """A location within a shared function, as one call of it reaches it. No location stands for the call itself."""
    if location is None or caller is None:
        return location or caller
    return location._replace(caller=called_from(location.caller, caller))


def is_own_file(path: str) -> bool:
    """Whether a file is rudac's own, as those of its ops are."""
    return path.startswith(_PACKAGE)


def in_user_code(location: Location | None) -> Location | None:
    """A chain of calls without the lines that are rudac's own."""
    if location is None:
        return None
    caller = in_user_code(location.caller)
    return caller if is_own_file(location.file) else location._replace(caller=caller)


class RudacError(Exception):
    """The base of every error that rudac raises."""

    def __init__(self, message: str, remedy: str | None = None, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.remedy = remedy
        self.location = location

    def __str__(self) -> str:
        where = f"\n{self.location.render()}" if self.location else ""
        remedy = f"\nhint: {self.remedy}" if self.remedy else ""
        return self.message + where + remedy


class CompileError(RudacError):
    """The source of a kernel or program is not valid in the language."""


class ArgumentError(RudacError, ValueError):
    """A call's arguments were refused. Nothing has been written."""


class DeviceError(RudacError):
    """A device or target is absent, or cannot run the work."""


class KernelFault(RudacError):
    """A kernel went wrong as it ran: an element out of range, a division by zero, or in the interpreter a race."""


class ArtifactError(RudacError):
    """A saved file cannot be read or cannot run here."""
