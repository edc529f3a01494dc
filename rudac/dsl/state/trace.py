"""The state of the trace in progress, which the rest of the front end reaches through `current()`."""

from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from rudac.dsl.state.facts import Facts
from rudac.dsl.state.guards import Guards
from rudac.errors import CompileError, Location
from rudac.ir.builder import Builder
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import DType
from rudac.ir.gradients.forward import Recording
from rudac.targets.machine import Machine

MAX_CALL_DEPTH = 32
MAX_OPERATIONS = 15_000

#: Something that an assignment can change: a variable of a frame, or a field of a struct. It is its owner and its name.
Cell = tuple[object, str]
Cells = dict[Cell, object]


class SliceBounds(NamedTuple):
    """A slice as it was written, before it was clamped to its tensor."""

    start: Value
    stop: Value
    step: int


class StaticUse(NamedTuple):
    """A value that code was specialised on, and where."""

    value: Value
    location: Location | None


@dataclass
class Specialisation:
    """What `rd.static` works from, and what it has relied on."""

    #: What the program's parameters hold in the call being compiled, where that is known.
    examples: dict[Value, float] = field(default_factory=dict)
    #: The parameters on whose example values the code has been specialised.
    pinned: set[Value] = field(default_factory=set)
    #: The initial value of each scalar that is carried by a loop that is still being traced.
    initial_values: dict[Value, Value] = field(default_factory=dict)
    #: The carried scalars that are assumed to keep their initial values, each with the use that assumes it.
    assumed_invariant: dict[Value, StaticUse] = field(default_factory=dict)
    #: The bounds of each slice of a tensor, by its length.
    slices: dict[Value, SliceBounds] = field(default_factory=dict)
    #: For each parameter of a shared function, its argument in the call that the function is traced for.
    arguments: dict[Value, Value] = field(default_factory=dict)
    #: The `static_key` of those that have been evaluated. The function serves only calls in which it is the same.
    static_keys: dict[Value, Hashable] = field(default_factory=dict)


@dataclass
class Trace:
    builder: Builder
    machine: Machine
    in_kernel: bool = False
    #: The shape of a cube, inside a unit kernel.
    units: tuple[int, ...] | None = None
    #: The present value of every variable and field.
    cells: Cells = field(default_factory=dict)
    guards: Guards = field(default_factory=Guards)
    specialisation: Specialisation = field(default_factory=Specialisation)
    facts: Facts = field(default_factory=Facts)
    #: The `constant` op for each content. They go in front of the program when it is complete.
    constants: dict[tuple[DType, str], Op] = field(default_factory=dict)
    #: It is there while the forward pass of a gradient is traced.
    recording: Recording | None = None
    #: How many run-time branches, loops and launches enclose the code being traced.
    region_depth: int = 0
    call_depth: int = 0
    #: How many tensor parameters and allocations there have been.
    buffer_count: int = 0
    statement_count: int = 0
    #: How many ops on whole tensors, launches and calls of shared functions there have been.
    operation_count: int = 0
    #: How many items comprehensions have gone through.
    item_count: int = 0


active_trace: ContextVar[Trace] = ContextVar("trace")


def current() -> Trace:
    trace = active_trace.get(None)
    if trace is None:
        raise CompileError(
            "this builtin works only inside a kernel or a program", "call it from a function marked @rd.launch"
        )
    return trace


def is_tracing() -> bool:
    return active_trace.get(None) is not None


def in_program() -> bool:
    """Whether the code being traced is host code."""
    return not current().in_kernel


def builder() -> Builder:
    return current().builder


def operation_builder() -> Builder:
    """The builder, for an op on whole tensors, a launch or a call. A program can have only so many."""
    trace = current()
    trace.operation_count += 1
    if trace.operation_count > MAX_OPERATIONS:
        raise CompileError(
            f"the program has more than {MAX_OPERATIONS} operations on whole tensors and launches",
            "loop with range, or move what repeats into an @rd.program, whose calls count as one each",
        )
    return trace.builder


def kernel_builder(what: str) -> Builder:
    """The builder, for something that only a kernel can do."""
    if in_program():
        raise CompileError(f"{what} is not available in a program", "move this into an @rd.launch kernel and launch it")
    return builder()


def require_program(what: str) -> None:
    """Refuse something that only a program can do, unless this is one."""
    if not in_program():
        raise CompileError(f"{what} is not available in a kernel", "do this in an @rd.program that launches the kernel")


def require_unit_kernel(what: str) -> tuple[int, ...]:
    """Refuse something that only a unit kernel can do, unless this is one. Returns the units along each axis."""
    kernel_builder(what)
    units = current().units
    if units is None:
        raise CompileError(
            f"{what} is not available in a tile kernel",
            "launch with units= or elements=, and use no tiles; or let each cube store its part, and combine those",
        )
    return units
