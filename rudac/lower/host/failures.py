"""Ending a call with a message. Host code knows each by a code, and one function turns codes into messages."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from rudac.ir.signature import FAILURE_MODULE
from rudac.ir.type_rules import MAX_SHOWN_VALUES
from rudac.lower.host import reports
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
    """The ways in which one target's calls can fail. rudac's runtime is told the code, so a site needs no message."""

    def __init__(self, library: Library, machine: Machine, failures: Mapping[int, Failure]) -> None:
        self._library = library
        self._machine = machine
        self._failures = failures

    def fail_unless(self, code: Code, condition: Register, number: Register, *values: Register) -> None:
        name = name_for_target(f"guard{len(values)}", self._machine)
        self._library.call(code, name, [condition, number, *values], self._guard)

    def _guard(self, code: Code, condition: Register, number: Register, *values: Register) -> None:
        with code.when(~condition):
            self.fail(code, number, number, *values)

    def fail(self, code: Code, number: Register, number_with_values: Register, *values: Register) -> None:
        padding = [code.integer(0)] * (MAX_SHOWN_VALUES - len(values))
        name = name_for_target("fail", self._machine)
        self._library.call(code, name, [number, number_with_values, *values, *padding], self._report_and_fail)

    def _report_and_fail(self, code: Code, number: Register, *details: Register) -> None:
        reports.append(self._library, code, FAILURE_MODULE, number, *details)
        numbers = list(self._failures)
        for start in range(0, len(numbers), _GROUP):
            name = name_for_target(f"fail{start}", self._machine)
            self._library.call(code, name, [number], partial(self._fail, numbers[start : start + _GROUP]))
        Hal(code).fail(Status.OUT_OF_RANGE, "a check failed")

    def _fail(self, candidates: list[int], code: Code, number: Register) -> None:
        hal = Hal(code)
        for candidate in candidates:
            with code.when(number.equals(candidate)):
                hal.fail(*self._failures[candidate])
