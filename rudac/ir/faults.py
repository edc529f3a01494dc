"""The ops that can fault on a device, and the numbers by which compiled code reports them."""

import re
from collections.abc import Hashable, Iterable
from enum import StrEnum, auto
from pathlib import PurePath
from typing import NamedTuple

from rudac.errors import ArgumentError, KernelFault, Location, RudacError, called_from
from rudac.ir.accessors import Access, Call, Launch, bodies
from rudac.ir.core import Block, Op, Program
from rudac.ir.ops import DIVISION_BY_ZERO, DIVISIONS, OPS, TILE_ACCESSES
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

    def error(self, values: Iterable[int] = ()) -> RudacError:
        problem = with_values(self.problem, values)
        if self.kind is SiteKind.REFUSAL:
            return ArgumentError(problem, location=self.location)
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
        return {"problem": self.problem, "frames": frames}

    @classmethod
    def from_json(cls, data: JsonObject) -> "Site":
        location = None
        for frame in reversed(data["frames"]):
            location = Location(**frame, caller=location)
        return cls(data["problem"], location)

    def __str__(self) -> str:
        if self.location is None:
            return self.problem
        return f"{self.problem}, at line {self.location.line} of {PurePath(self.location.file).name}"


def message(number: int, site: Site | None) -> str:
    """The text that a module fails with. One in the disk cache serves equal kernels at any line, so it has no site."""
    return f"kernel fault {number}" + (f": {site}" if site else "")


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
        can_fault = is_checked
    if not can_fault:
        return None
    return op.attrs["problem"] if op.name == "check" else OPS[op.name].fault


class Sites:
    """A program's sites in order, and the number of each op's. An unrolled loop's copies of an op share one.

    A function numbers its sites from 0. Each place that calls it has a copy of them all, and a call's number is that of
    the first.
    """

    def __init__(self, program: Program) -> None:
        self.numbers: dict[Op, int] = {}
        self._tables: dict[Program, list[Site]] = {}
        for body in reversed(bodies(program)):
            self.table = self._tables[body] = []
            self._known: dict[Hashable, int] = {}
            self._visit(body.body, is_checked=True)

    def _number(self, op: Op, key: Hashable, sites: Iterable[Site]) -> None:
        if key not in self._known:
            self._known[key] = len(self.table)
            self.table += sites
        self.numbers[op] = self._known[key]

    def _visit(self, block: Block, is_checked: bool) -> None:
        for op in block.ops:
            if problem := problem_of(op, is_checked):
                site = Site(problem, op.location)
                self._number(op, site, [site])
            elif op.name == "call" and (table := self._tables[Call(op).callee]):
                reached = (site._replace(location=called_from(site.location, op.location)) for site in table)
                self._number(op, (Call(op).callee, op.location), reached)
            for region in op.regions:
                self._visit(region, Launch(op).is_checked if op.name == "launch" else is_checked)
