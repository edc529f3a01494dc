"""A launch inside a program: its grid, its checks and its region."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rudac.dsl.declare.definitions import Definition
from rudac.dsl.state.context import current
from rudac.dsl.tracer.control import region
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.merging import Cells, Struct
from rudac.dsl.values.operators import apply, ceil_div, product
from rudac.dsl.values.tensors import Memory, may_share, require
from rudac.errors import CompileError
from rudac.ir.core import Block, Value, constant
from rudac.ir.ops import MAX_CUBES


class Grid(NamedTuple):
    """`units` is the shape of a cube, or None for a tile kernel."""

    cubes: list[Value]
    units: tuple[int, ...] | None


def _three(counts: Any, keyword: str, name: str) -> tuple[Any, ...]:
    counts = rules.as_tuple(counts)
    if not 1 <= len(counts) <= 3:
        raise CompileError(f"the launch of '{name}' needs {keyword}=, with one to three integers")
    return (*counts, 1, 1)[:3]


def cube_of(units: Any, name: str) -> tuple[int, ...] | None:
    """The shape that a launch's `units=` asks for."""
    if units is None:
        return None
    machine = current().machine
    shape = tuple(rules.comptime_int(count, "units") for count in _three(units, "units", name))
    if min(shape) < 1 or math.prod(shape) > machine.max_units:
        raise CompileError(
            f"'units' must be positive, and come to at most {machine.max_units} here, not {rules.describe(units)}",
            "launch more cubes, each with fewer units" if min(shape) > 0 else "give each axis at least one unit",
        )
    return shape


def take_grid(name: str, keywords: dict[str, Any]) -> Grid:
    """Remove the grid from a launch's keywords."""
    if "device" in keywords:
        raise CompileError("a launch in a program runs on the program's device", "pass device= to the program")
    cubes, units = keywords.pop("cubes", ()), cube_of(keywords.pop("units", None), name)
    if (elements := keywords.pop("elements", None)) is not None:
        if rules.as_tuple(cubes):
            raise CompileError(f"the launch of '{name}' takes cubes= or elements=, not both")
        count, units = rules.index(elements, "elements"), units or (current().machine.default_units, 1, 1)
        require(apply("le", 0, count), f"elements of '{name}' must not be negative")
        cubes = ceil_div(count, math.prod(units))
    return Grid([rules.index(count, "cubes") for count in _three(cubes, "cubes", name)], units)


def _tensors(value: Any) -> Iterator[Memory]:
    if isinstance(value, Struct):
        value = tuple(held for (owner, _), held in current().cells.items() if owner is value)
    if isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)
    elif isinstance(value, Memory):
        yield value


def _extent(memory: Memory) -> tuple[Any, Any]:
    """The lowest and the highest offset that a view reaches."""
    low = high = memory.offset
    for size, stride in zip(memory.sizes, memory.strides, strict=True):
        reach = apply("mul", apply("sub", size, 1), stride)
        low, high = apply("add", low, apply("min", reach, 0)), apply("add", high, apply("max", reach, 0))
    return low, high


def _require_apart(name: str, arguments: dict[str, Any]) -> None:
    """Cubes run in no order, so memory that one parameter writes must not be reachable through another."""
    named = [(key, memory) for key, value in arguments.items() for memory in _tensors(value)]
    for (first, a), (second, b) in itertools.combinations(named, 2):
        if may_share(a, b) and (a.mutable or b.mutable):
            (a_low, a_high), (b_low, b_high) = _extent(a), _extent(b)
            apart = apply("or", apply("lt", a_high, b_low), apply("lt", b_high, a_low))
            apart = apart if a.buffer is b.buffer else apply("or", apart, apply("ne", a.origin, b.origin))
            empty = apply("eq", apply("min", product(a.sizes), product(b.sizes)), 0)
            require(apply("or", apart, empty), f"'{first}' and '{second}' of '{name}' overlap, and one of them is Mut")


def _refuse_lost_changes(definition: Definition, arguments: dict[str, Any], before: Cells, after: Cells) -> None:
    """Each cube works on its own copy of a struct's fields, which is not what `Mut` promises."""
    for name, struct in arguments.items():
        if isinstance(struct, Struct) and definition.hints[name].mutable:
            if any(cell[0] is struct and after[cell] is not held for cell, held in before.items()):
                raise CompileError(
                    f"a change to a field of '{name}' cannot reach the caller of '{definition.name}'",
                    "keep the value in a Mut tensor, or drop Mut to let each cube change its own copy",
                    definition.locate(name, current().builder.location),
                )


@contextmanager
def kernel_region(block: Block, units: tuple[int, ...] | None) -> Iterator[Block]:
    """Trace into `block` as a kernel's code."""
    trace = current()
    trace.in_kernel, trace.units = True, units
    try:
        with region(block, trace.cells):
            yield block
    finally:
        trace.in_kernel, trace.units = False, None


def launch(name: str, grid: Grid, body: Callable[[], Any], checked: bool, flush_denormals: bool = False) -> None:
    trace = current()
    total, fits = constant(1), True
    for count in grid.cubes:
        total = apply("mul", total, count)
        in_range = apply("and", apply("le", 0, count), apply("le", apply("max", count, total), MAX_CUBES))
        fits = apply("and", fits, in_range)
    # A check that is made at run time has only its message, so that holds the remedy.
    limit = f"must come to at most {MAX_CUBES}: for more work, loop in each cube"
    require(fits, f"cubes of '{name}' must not be negative, and {limit}")
    with kernel_region(Block(), grid.units) as block:
        if body() is not None:
            raise CompileError(f"the kernel '{name}' returns a value", "write results to a Mut parameter")
        trace.builder.emit("yield", [])
    shape = {"units": math.prod(grid.units), "plane_dim": trace.machine.plane_dim} if grid.units else {}
    for op in block.walk() if grid.units else ():
        if any(result.type.is_tile for result in op.results):
            raise CompileError("a tile is not available in a unit kernel", "launch with cubes= alone", op.location)
    flushing = {"flush_denormals": True} if flush_denormals else {}
    trace.builder.emit("launch", grid.cubes, [], [block], name=name, checked=checked, **shape, **flushing)


def launch_kernel(definition: Definition, grid: Grid, arguments: dict[str, Any], body: Callable[[], Any]) -> None:
    """Launch a user's kernel."""
    before = current().cells

    def checked_body() -> Any:
        result = body()
        _refuse_lost_changes(definition, arguments, before, current().cells)
        return result

    _require_apart(definition.name, arguments)
    launch(definition.name, grid, checked_body, definition.checked, definition.flush_denormals)
