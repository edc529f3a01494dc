"""The state of the trace in progress, which builtins reach through `current()`."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rudac.dsl.state.guards import Guards
from rudac.errors import CompileError, Location
from rudac.ir.builder import Builder
from rudac.ir.core import Value
from rudac.targets.machine import Machine

#: A variable of a frame or a field of a struct: its owner and its name.
Cell = tuple[Any, str]


@dataclass
class Trace:
    builder: Builder
    machine: Machine
    in_kernel: bool = False
    #: The shape of a cube, inside a unit kernel.
    units: tuple[int, ...] | None = None
    #: Everything that an assignment can change.
    cells: dict[Cell, Any] = field(default_factory=dict)
    guards: Guards = field(default_factory=Guards)
    #: What the program's parameters hold in the call being compiled, where that is known.
    examples: dict[Value, Any] = field(default_factory=dict)
    #: The parameters on whose example values `rd.static` has specialised the code.
    pinned: set[Value] = field(default_factory=set)
    #: What each scalar that a loop being traced carries is on its first trip.
    firsts: dict[Value, Value] = field(default_factory=dict)
    #: Those that `rd.static` has taken never to change, each with the value that it was asked for, and where.
    assumed: dict[Value, tuple[Value, Location | None]] = field(default_factory=dict)
    #: For the length of a slice, its bounds and step as they were written.
    slices: dict[Value, tuple[Value, Value, int]] = field(default_factory=dict)
    #: How many run-time branches and loops enclose the code being traced.
    regions: int = 0
    origins: int = 0
    call_depth: int = 0
    statements: int = 0
    #: The items that comprehensions have gone through.
    items: int = 0


active: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    trace = active.get(None)
    if trace is None:
        raise CompileError(
            "this builtin works only inside a kernel or a program", "call it from a function marked @rd.launch"
        )
    return trace


def builder() -> Builder:
    return current().builder


def in_program() -> bool:
    return not current().in_kernel


def kernel_builder(what: str) -> Builder:
    """The builder, for something that only a kernel can do."""
    if not current().in_kernel:
        raise CompileError(f"{what} is not available in a program", "move this into an @rd.launch kernel and launch it")
    return builder()


def cube_shape(what: str) -> tuple[int, ...]:
    """The units along each axis, for something that only a unit kernel can do."""
    kernel_builder(what)
    if (units := current().units) is None:
        raise CompileError(
            f"{what} is not available in a tile kernel",
            "launch with units= or elements=, and use no tiles; or let each cube store its part, and combine those",
        )
    return units


def program_builder(what: str) -> Builder:
    """The builder, for something that only a program can do."""
    if current().in_kernel:
        raise CompileError(f"{what} is not available in a kernel", "do this in an @rd.program that launches the kernel")
    return builder()
