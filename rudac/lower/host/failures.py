"""Ending a call with a message. Host code knows each by a code, and one function turns codes into messages."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from rudac.lower.host.functions import Library, name_for_target
from rudac.lower.host.hal import Hal, Status
from rudac.lower.mlir.code import Code, Register
from rudac.targets.machine import Machine

#: Each message is a branch, and a function has no more than so many.
_GROUP = 24


class Failure(NamedTuple):
    status: Status
    message: str


class Failures:
    """The ways in which one target's calls can fail."""

    def __init__(self, library: Library, machine: Machine, failures: Mapping[int, Failure]) -> None:
        self._library = library
        self._machine = machine
        self._failures = failures

    def fail_unless(self, code: Code, condition: Register, number: Register) -> None:
        self._library.call(code, name_for_target("guard", self._machine), [condition, number], self._guard)

    def _guard(self, code: Code, condition: Register, number: Register) -> None:
        numbers = list(self._failures)
        with code.when(~condition):
            for start in range(0, len(numbers), _GROUP):
                name = name_for_target(f"fail{start}", self._machine)
                self._library.call(code, name, [number], partial(self._fail, numbers[start : start + _GROUP]))

    def _fail(self, candidates: list[int], code: Code, number: Register) -> None:
        hal = Hal(code)
        for candidate in candidates:
            with code.when(number.equals(candidate)):
                hal.fail(*self._failures[candidate])
