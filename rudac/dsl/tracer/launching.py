"""A launch inside a program: its grid, its checks and its region."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from rudac.dsl.declare.definitions import Definition
from rudac.dsl.state.trace import Cells, builder, current, operation_builder
from rudac.dsl.tracer.control import region
from rudac.dsl.values.comptime import comptime_int
from rudac.dsl.values.conversion import as_index
from rudac.dsl.values.kinds import TRUE, StructValue, TensorView, as_tuple, describe
from rudac.dsl.values.operators import apply, ceil_div, product
from rudac.dsl.values.tensors import may_share_buffer, require
from rudac.errors import CompileError
from rudac.ir.core import Block, Value, constant
from rudac.ir.ops import MAX_CUBES
from rudac.ir.signature import default_cube
from rudac.ir.transforms.scalarising import scalarise

# Grids


class Grid(NamedTuple):
    """How many cubes there are along each of three axes, and how many units in each. A tile kernel has no units."""

    cubes: list[Value]
    units: tuple[int, ...] | None


def _three_axes(counts: object, keyword: str, name: str) -> tuple[object, ...]:
    given = as_tuple(counts)
    if not 1 <= len(given) <= 3:
        raise CompileError(f"the launch of '{name}' needs {keyword}=, with one to three integers")
    return tuple(given) + (1,) * (3 - len(given))


def cube_shape(units: object, name: str) -> tuple[int, ...] | None:
    """The shape that a launch's `units=` asks for."""
    if units is None:
        return None
    most = current().machine.max_units
    shape = tuple(comptime_int(count, "units") for count in _three_axes(units, "units", name))
    if min(shape) < 1 or math.prod(shape) > most:
        raise CompileError(
            f"'units' must be positive, and come to at most {most} here, not {describe(units)}",
            "launch more cubes, each with fewer units" if min(shape) > 0 else "give each axis at least one unit",
        )
    return shape


def make_grid(name: str, cubes: object, units: object, elements: object = None) -> Grid:
    """The grid that these keywords of a launch ask for."""
    shape = cube_shape(units, name)
    if elements is not None:
        if as_tuple(cubes):
            raise CompileError(f"the launch of '{name}' takes cubes= or elements=, not both")
        counts = [as_index(count, "elements") for count in _three_axes(elements, "elements", name)]
        for count in counts:
            require(apply("le", 0, count), f"elements of '{name}' must not be negative")
        axes = len(as_tuple(elements))
        shape = shape or default_cube(current().machine.default_units, axes)
        cubes = tuple(map(ceil_div, counts, shape)) if axes > 1 else ceil_div(counts[0], math.prod(shape))
    return Grid([as_index(count, "cubes") for count in _three_axes(cubes, "cubes", name)], shape)


def pop_grid(name: str, keywords: dict[str, object]) -> Grid:
    """Remove the grid from a launch's keywords."""
    if "device" in keywords:
        raise CompileError("a launch in a program runs on the program's device", "pass device= to the program")
    return make_grid(name, keywords.pop("cubes", ()), keywords.pop("units", None), keywords.pop("elements", None))


# Checks


def _require_valid_grid(name: str, grid: Grid) -> None:
    total = constant(1)
    fits = TRUE
    for count in grid.cubes:
        total = apply("mul", total, count)
        in_range = apply("and", apply("le", 0, count), apply("le", apply("max", count, total), MAX_CUBES))
        fits = apply("and", fits, in_range)
    # A check that is made at run time has only its message, so that holds the remedy.
    limit = f"must come to at most {MAX_CUBES}: for more work, loop in each cube"
    require(fits, f"cubes of '{name}' must not be negative, and {limit}")


def _tensors_in(value: object) -> Iterator[TensorView]:
    if isinstance(value, TensorView):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif isinstance(value, StructValue):
        yield from _tensors_in(tuple(held for (owner, _), held in current().cells.items() if owner is value))


def extent(tensor: TensorView) -> tuple[Value, Value]:
    """The lowest and the highest offset that a view reaches."""
    low = high = tensor.offset
    for size, stride in zip(tensor.sizes, tensor.strides, strict=True):
        reach = apply("mul", apply("sub", size, 1), stride)
        low = apply("add", low, apply("min", reach, 0))
        high = apply("add", high, apply("max", reach, 0))
    return low, high


def _are_disjoint(a: TensorView, b: TensorView) -> Value:
    a_low, a_high = extent(a)
    b_low, b_high = extent(b)
    are_apart = apply("or", apply("lt", a_high, b_low), apply("lt", b_high, a_low))
    if a.buffer is not b.buffer:
        are_apart = apply("or", are_apart, apply("ne", a.origin, b.origin))
    either_is_empty = apply("eq", apply("min", product(a.sizes), product(b.sizes)), 0)
    return apply("or", are_apart, either_is_empty)


def require_no_aliasing(name: str, arguments: Mapping[str, object]) -> None:
    """Cubes run in no order, so memory that one parameter writes must not be reachable through another."""
    tensors = [(parameter, tensor) for parameter, value in arguments.items() for tensor in _tensors_in(value)]
    for (first, a), (second, b) in itertools.combinations(tensors, 2):
        if may_share_buffer(a, b) and (a.mutable or b.mutable):
            require(_are_disjoint(a, b), f"'{first}' and '{second}' of '{name}' overlap, and one of them is Mut")


def _refuse_changed_structs(definition: Definition, arguments: Mapping[str, object], before: Cells) -> None:
    """Each cube works on its own copy of a struct's fields, which is not what `Mut` promises."""
    after = current().cells
    for name, struct in arguments.items():
        if not (isinstance(struct, StructValue) and definition.hints[name].option(is_struct=True).mutable):
            continue
        if any(owner is struct and after[owner, field] is not held for (owner, field), held in before.items()):
            raise CompileError(
                f"a change to a field of '{name}' cannot reach the caller of '{definition.name}'",
                "keep the value in a Mut tensor, or drop Mut to let each cube change its own copy",
                definition.locate(name, builder().location),
            )


# Launches


@contextmanager
def kernel_region(units: tuple[int, ...] | None) -> Iterator[Block]:
    """Trace into a new block as a kernel's code."""
    trace = current()
    trace.in_kernel, trace.units = True, units
    block = Block()
    try:
        with region(block):
            yield block
    finally:
        trace.in_kernel, trace.units = False, None


def launch(name: str, grid: Grid, body: Callable[[], object], checked: bool, flush_denormals: bool = False) -> None:
    """Emit a launch of the code that `body` traces."""
    _require_valid_grid(name, grid)
    with kernel_region(grid.units) as block:
        if body() is not None:
            raise CompileError(f"the kernel '{name}' returns a value", "write results to a Mut parameter")
        builder().emit("yield", [])
    attrs: dict[str, object] = {"name": name, "checked": bool(checked)}
    if grid.units:
        block = scalarise(block)
        attrs.update(units=math.prod(grid.units), plane_dim=current().machine.plane_dim)
    if flush_denormals:
        attrs["flush_denormals"] = True
    operation_builder().emit("launch", grid.cubes, [], [block], **attrs)


def launch_kernel(
    definition: Definition, grid: Grid, arguments: Mapping[str, object], body: Callable[[], object]
) -> None:
    """Launch a user's kernel, whose arguments do not overlap."""
    before = current().cells

    def checked_body() -> object:
        result = body()
        _refuse_changed_structs(definition, arguments, before)
        return result

    launch(definition.name, grid, checked_body, definition.checked, definition.flush_denormals)
