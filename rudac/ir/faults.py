"""The sites at which a call can fault or be refused, or that launch, and the numbers by which code reports them."""

import re
from collections.abc import Hashable, Iterable, Sequence
from enum import StrEnum, auto
from pathlib import PurePath
from typing import NamedTuple

from rudac.errors import ArgumentError, KernelFault, Location, RudacError, called_from, in_user_code
from rudac.ir.accessors import Access, Call, Launch, bodies
from rudac.ir.core import Block, Op, Program
from rudac.ir.ops import DIVISION_BY_ZERO, DIVISIONS, OPS, TENSOR_OPS, TILE_ACCESSES
from rudac.ir.signature import JsonObject

#: A `while` loop that has made so many trips ends if there has been a fault. It may be waiting for a value that a read
#: out of range will never give.
TRIPS_AFTER_FAULT = 1024


def with_values(text: str, values: Iterable[object]) -> str:
    """The text of a `check` or a `require`, as the user sees it."""
    for value in values:
        text = text.replace("{}", str(value), 1)
    return text


def index_problem(name: str, axis: int) -> str:
    """The text for an index that is out of range. Its values are the index and the size of the axis."""
    return f"index {{}} is out of range for size {{}}, on axis {axis} of '{name}'"


class SiteKind(StrEnum):
    FAULT = auto()
    REFUSAL = auto()
    #: A line of the user's that leads to launches. It has no problem, and is for profiles.
    LINE = auto()


class Site(NamedTuple):
    """What can go wrong, and where in the user's source."""

    problem: str
    location: Location | None
    kind: SiteKind = SiteKind.FAULT
    #: How many values go into the problem's text.
    value_count: int = 0

    def reached_from(self, caller: Location | None) -> "Site":
        """A refusal is about the user's call, so it leaves out the lines of rudac's own ops."""
        location = called_from(self.location, caller)
        return self._replace(location=in_user_code(location) if self.kind is SiteKind.REFUSAL else location)

    def error(self, values: Sequence[int] = ()) -> RudacError:
        problem = with_values(self.problem, values[: self.value_count])
        if self.kind is SiteKind.REFUSAL:
            return ArgumentError(problem, location=self.location)
        if self.value_count:
            return KernelFault(problem, location=self.location)
        remedy = 'device="interpret" shows the values and the cube'
        if self.problem == DIVISION_BY_ZERO:
            remedy += "; a divisor that is loaded past its tensor's end needs fill=1"
        return KernelFault(problem, remedy, self.location)

    def to_json(self) -> JsonObject:
        """An artifact is shipped, so it gets the lines, but not the folders that their files were in."""
        frames = []
        location = self.location
        while location:
            frame = {name: value for name, value in location._asdict().items() if name != "caller"}
            frames.append(frame | {"file": PurePath(location.file).name})
            location = location.caller
        return {"problem": self.problem, "frames": frames, "kind": self.kind, "values": self.value_count}

    @classmethod
    def from_json(cls, data: JsonObject) -> "Site":
        location = None
        for frame in reversed(data["frames"]):
            location = Location(**frame, caller=location)
        return cls(data["problem"], location, SiteKind(data.get("kind", SiteKind.FAULT)), data.get("values", 0))

    def __str__(self) -> str:
        problem = with_values(self.problem, "?" * self.value_count)
        if self.location is None:
            return problem
        return f"{problem}, at line {self.location.line} of {PurePath(self.location.file).name}"


def message(number: int, site: Site) -> str:
    """The text that an artifact fails with."""
    return str(site) if site.kind is SiteKind.REFUSAL else f"kernel fault {number}: {site}"


def user_line(location: Location | None) -> Location | None:
    """The innermost line that is the user's, as a site of the kind `LINE` has it."""
    innermost = in_user_code(location)
    return innermost and Location(innermost.file, innermost.line, innermost.function, "", 0, 0)


def number_in(report: str) -> int | None:
    """The number of the site that an error from IREE's runtime reports, if it reports one."""
    found = re.search(r"OUT_OF_RANGE; kernel fault (\d+)", report)
    return int(found[1]) if found else None


def problem_of(op: Op, is_checked: bool = True) -> str | None:
    """What can go wrong in an op, if anything can. In a kernel that is not checked, only divisions still fault."""
    if op.name in DIVISIONS:
        _, divisor = op.args
        can_fault = op.result.dtype.is_integer and not divisor.const
    elif op.name in TILE_ACCESSES:
        can_fault = is_checked and not Access(op).view.valid.const
    else:
        can_fault = is_checked and not op.attrs.get("in_bounds")
    if not can_fault:
        return None
    return op.attrs["problem"] if op.name == "check" else OPS[op.name].fault


class Sites:
    """A program's sites in order, and the number of each op's. An unrolled loop's copies of an op share one.

    A function numbers its sites from 0. Each place that calls it has a copy of them all, and a call's number is that of
    the first. The program's table ends with the lines that may lead to a launch, since passes make launches later.
    """

    def __init__(self, program: Program) -> None:
        self.numbers: dict[Op, int] = {}
        self._tables: dict[Program, list[Site]] = {}
        self._launching: list[Op] = []
        for body in reversed(bodies(program)):
            self.table = self._tables[body] = []
            self._known: dict[Hashable, int] = {}
            self._visit(body.body, is_checked=True)
        lines = (user_line(op.location) for op in self._launching)
        #: For each op that may lead to a launch, the number of its line.
        self.line_numbers = [line and self._add(line, [Site("", line, SiteKind.LINE)]) for line in lines]

    def _add(self, key: Hashable, sites: Iterable[Site]) -> int:
        if key not in self._known:
            self._known[key] = len(self.table)
            self.table += sites
        return self._known[key]

    def _visit(self, block: Block, is_checked: bool) -> None:
        for op in block.ops:
            if problem := problem_of(op, is_checked):
                site = Site(problem, op.location, value_count=len(op.args) - 1 if op.name == "check" else 0)
                self.numbers[op] = self._add(site, [site])
            elif op.name == "require":
                site = Site(op.attrs["message"], in_user_code(op.location), SiteKind.REFUSAL, len(op.args) - 1)
                self.numbers[op] = self._add(site, [site])
            elif op.name == "call" and (table := self._tables[Call(op).callee]):
                reached = (site.reached_from(op.location) for site in table)
                self.numbers[op] = self._add((Call(op).callee, op.location), reached)
            if op.name in ("launch", "call"):
                self._launching.append(op)
            elif op.name in TENSOR_OPS:
                self._launching += op.walk()
            for region in op.regions:
                self._visit(region, Launch(op).is_checked if op.name == "launch" else is_checked)
