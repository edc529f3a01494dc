"""Runs IR on NumPy arrays. It is the oracle for every back end, and shares no code with them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from rudac.errors import ArgumentError, DeviceError, KernelFault, Location
from rudac.ir import arithmetic
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.dtypes import I64
from rudac.ir.faults import TRIPS_AFTER_FAULT
from rudac.ir.interpret.cube_races import CubeRaceDetector
from rudac.ir.interpret.unit_interpreter import UnitLaunch, cube_position
from rudac.ir.ops import ELEMENTWISE, written_buffers


class DeferredFault(KernelFault):
    """The first fault of a call that ran to its end. A device may name any one of `locations`."""

    locations: tuple[Location | None, ...] = ()


class _View(NamedTuple):
    array: Any
    valid: bool
    #: Where the array lies: its buffer, and its offset and strides in elements.
    buffer: Any = None
    offset: int = 0
    strides: tuple[int, ...] = ()


def _slice(op: Op, tile: Any) -> Any:
    axes = zip(op.attrs["starts"], op.attrs["steps"], op.result.shape, strict=True)
    return tile[np.ix_(*(start + step * np.arange(count) for start, step, count in axes))]


def _reduce(op: Op, tile: Any) -> Any:
    combine: Any = arithmetic.RULES[op.attrs["kind"]]
    return combine.reduce(tile, axis=op.attrs["axis"], dtype=tile.dtype)


def _dot(op: Op, left: Any, right: Any, start: Any = None) -> Any:
    wide = np.float64 if op.result.dtype.is_float else np.int64
    product = (left.astype(wide) @ right.astype(wide)).astype(op.result.dtype.numpy)
    return product if start is None else start + product


def _view(op: Op, buffer: Any, valid: Any, offset: Any, *layout: Any) -> _View:
    rank = len(op.result.shape)
    sizes = [int(size) for size in layout[:rank]]
    if not valid or 0 in sizes:
        return _View(np.broadcast_to(np.zeros((), buffer.dtype), sizes), bool(valid))
    # NumPy's stride tricks do not carry bfloat16, so they are applied to the raw elements.
    raw = buffer[int(offset) :].view(f"u{buffer.itemsize}")
    # An axis of one element may have a stride too long for NumPy, as after x[::2**62].
    strides = tuple(int(step) if size > 1 else 0 for size, step in zip(sizes, layout[rank:], strict=True))
    array = as_strided(raw, sizes, [stride * raw.itemsize for stride in strides]).view(buffer.dtype)
    return _View(array, True, buffer, int(offset), strides)


#: Ops that cannot fault.
_PURE: dict[str, Callable[..., Any]] = {
    "iota": lambda op: np.arange(op.result.shape[0], dtype=np.int64),
    "broadcast": lambda op, tile: np.broadcast_to(tile, op.result.shape),
    "reshape": lambda op, tile: tile.reshape(op.result.shape),
    "transpose": lambda op, tile: tile.transpose(op.attrs["order"]),
    "slice": _slice,
    "concat": lambda op, *tiles: np.concatenate(tiles, op.attrs["axis"]),
    "reduce": _reduce,
    "cumsum": lambda op, tile: np.cumsum(tile, op.attrs["axis"], dtype=tile.dtype),
    "dot": _dot,
    "materialise": lambda op, tile: tile,
    "keep": lambda op, tile: tile,
    "relayout": lambda op, tile: tile,
    "view": _view,
    **dict.fromkeys(("prefetch", "trim"), lambda op, *operands: None),
}


def _overlap(view: _View, offsets: Sequence[Any], shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Where a tile at `offsets` meets a view: slices into the view, and slices into the tile."""
    in_view, in_tile = [], []
    for offset, count, size in zip(map(int, offsets), shape, view.array.shape, strict=True):
        start = min(max(offset, 0), size)
        stop = min(max(offset + count, start), size) if view.valid else start
        skipped = min(max(-offset, 0), count)
        in_view.append(slice(start, stop))
        in_tile.append(slice(skipped, skipped + stop - start))
    return tuple(in_view), tuple(in_tile)


class _Run:
    """One run of a program. With `rehearsal` set it does the host's checks and launches nothing."""

    def __init__(self, strict: bool, rehearsal: bool) -> None:
        self.strict = strict
        self.rehearsal = rehearsal
        self.values: dict[Value, Any] = {}
        self.unwritten: dict[int, Any] = {}
        #: Without `strict`, the first problem at each place where a device would fault.
        self.faults: dict[Location | None, str] = {}
        self.races = CubeRaceDetector()
        self.is_checked = True
        self.number = 0
        self.cube: tuple[int, ...] = ()
        self.cubes: tuple[int, ...] = ()

    def block(self, block: Block, params: Sequence[Any]) -> list[Any]:
        self.values.update(zip(block.params, params, strict=True))
        for op in block.ops:
            args = [self.values[arg] if arg.const is None else arg.dtype(arg.const) for arg in op.args]
            if op.name == "yield":
                break
            results = self.execute(op, args)
            self.values.update(zip(op.results, results if op.regions else [results], strict=False))
        return args

    def execute(self, op: Op, args: list[Any]) -> Any:
        if op.name in ELEMENTWISE:
            if op.name in ("floordiv", "mod") and op.result.dtype.is_integer:
                self.check(op, bool(np.all(args[1])), "integer division by zero")
            return arithmetic.evaluate(op.name, args, op.result.dtype)
        if op.name in _PURE:
            return _PURE[op.name](op, *args)
        return getattr(self, f"run_{op.name}")(op, *args)

    def check(self, op: Op, fine: bool, problem: str) -> bool:
        if fine:
            return True
        problem = f"{problem} in cube {self.cube}" if self.cube else problem
        if self.strict or self.rehearsal:
            raise KernelFault(problem, location=op.location)
        if self.is_checked or op.name in ELEMENTWISE:
            self.faults.setdefault(op.location, problem)
        return False

    def reachable(self, op: Op, view: _View) -> bool:
        return self.check(op, view.valid, "access through a view whose index is out of range")

    def inside(self, op: Op, indices: Sequence[Any], shape: tuple[int, ...]) -> bool:
        position = tuple(map(int, indices))
        fine = all(0 <= index < size for index, size in zip(position, shape, strict=True))
        return fine or self.check(op, False, f"index {position} is out of range for shape {shape}")

    def touch(self, op: Op, kind: str, view: _View, axes: Sequence[Any], mask: Any = True) -> None:
        """Look for a race on a block of the view's elements. `axes` has a slice, an index or indices for each axis."""
        if not self.races.watches(view.buffer):
            return
        indices = [np.arange(x.start, x.stop) if isinstance(x, slice) else np.atleast_1d(x) for x in axes]
        grid = np.ix_(*(index.astype(np.int64) for index in indices))
        places = np.asarray(view.offset + sum(index * step for index, step in zip(grid, view.strides, strict=True)))
        chosen = np.broadcast_to(mask, places.shape)
        if race := self.races.access(view.buffer, kind, places[chosen]):
            position = tuple(int(index[at]) for index, at in zip(indices, np.argwhere(chosen)[race.at], strict=True))
            other = tuple(cube_position(race.other, self.cubes, axis) for axis in range(3))
            raise KernelFault(
                f"a race: cube {self.cube} {kind}s index {position}, which cube {other} {race.kind}s",
                "cubes run in any order, so let each write its own part, and combine the parts in another launch",
                op.location,
            )

    def run_for(self, op: Op, start: Any, stop: Any, step: Any, *state: Any) -> Sequence[Any]:
        values = list(state)
        for index in range(int(start), int(stop), int(step)):
            more, *values = self.block(op.regions[0], [np.int64(index), *values])
            if not more or (self.faults and stop == I64.max and index >= TRIPS_AFTER_FAULT):
                break
        return values

    def run_if(self, op: Op, condition: Any) -> Sequence[Any]:
        return self.block(op.regions[0 if condition else 1], [])

    def run_require(self, op: Op, condition: Any) -> None:
        if not condition:
            raise ArgumentError(op.attrs["message"])

    def run_check(self, op: Op, condition: Any) -> None:
        self.check(op, bool(condition), op.attrs["problem"])

    def run_alloc(self, op: Op, count: Any) -> Any:
        """The rehearsal allocates too, so that it is the first to run out of memory."""
        dtype = op.result.dtype
        try:
            buffer, unwritten = np.empty(int(count), dtype.numpy), np.empty(int(count), bool)
        except MemoryError:
            raise DeviceError(f"there is no memory for {count} elements of {dtype}", location=op.location) from None
        if not self.rehearsal:
            # What a kernel leaves unwritten should be easy to spot.
            buffer[:], unwritten[:] = np.nan if dtype.is_float else dtype.max, True
            self.unwritten[id(buffer)] = unwritten
        return buffer

    def run_clear(self, op: Op, buffer: Any, count: Any) -> None:
        if not self.rehearsal:
            buffer[:count] = 0

    def run_launch(self, op: Op, *cubes: Any) -> Sequence[Any]:
        self.cubes = tuple(map(int, cubes))
        if self.rehearsal:
            return []
        if "units" not in op.attrs or op.attrs.get("tiled") or op.attrs.get("from_tiles"):
            for buffer in written_buffers(op) & self.values.keys():
                self.unwritten.pop(id(self.values[buffer]), None)
        if "units" in op.attrs:
            launch = UnitLaunch(op, self.cubes, self.values, self.unwritten, self.strict, self.faults)
            for number in range(math.prod(self.cubes)):
                launch.run_cube(number)
            return []
        self.is_checked = op.attrs.get("checked", True)
        written = written_buffers(op) & self.values.keys() if self.strict and math.prod(self.cubes) > 1 else set()
        try:
            self.races.start_launch({buffer: self.values[buffer] for buffer in written})
        except MemoryError:
            problem, remedy = "there is no memory to look for races", 'use rd.device("interpret", strict=False)'
            raise DeviceError(problem, remedy, op.location) from None
        for number in range(math.prod(self.cubes)):
            self.races.start_cube()
            self.number = number
            self.cube = tuple(cube_position(self.number, self.cubes, axis) for axis in range(3))
            self.block(op.regions[0], [])
        self.cube = ()
        return []

    def run_print(self, op: Op, *values: Any) -> None:
        print(op.attrs["text"].format(*values), end="")

    def run_cube_pos(self, op: Op) -> Any:
        return np.int64(cube_position(self.number, self.cubes, op.attrs.get("axis")))

    def run_cube_count(self, op: Op) -> Any:
        return np.int64(self.cubes[op.attrs["axis"]])

    def run_read(self, op: Op, view: _View, *indices: Any) -> Any:
        if self.reachable(op, view) and self.inside(op, indices, view.array.shape):
            self.touch(op, "read", view, indices)
            return view.array[tuple(map(int, indices))]
        return op.result.dtype(0)

    def run_write(self, op: Op, view: _View, *operands: Any) -> None:
        *indices, value = operands
        if self.reachable(op, view) and self.inside(op, indices, view.array.shape):
            self.touch(op, "write", view, indices)
            view.array[tuple(map(int, indices))] = value

    def run_load(self, op: Op, view: _View, *operands: Any) -> Any:
        *offsets, fill = operands
        self.reachable(op, view)
        tile = np.full(op.result.shape, fill, op.result.dtype.numpy)
        in_view, in_tile = _overlap(view, offsets, tile.shape)
        self.touch(op, "read", view, in_view)
        tile[in_tile] = view.array[in_view]
        return tile

    def run_store(self, op: Op, view: _View, *operands: Any) -> None:
        *offsets, tile, mask = operands
        if self.reachable(op, view) and view.array.size:
            in_view, in_tile = _overlap(view, offsets, tile.shape)
            chosen = np.broadcast_to(mask, tile.shape)[in_tile]
            self.touch(op, "write", view, in_view, chosen)
            np.copyto(view.array[in_view], tile[in_tile], where=chosen)

    def run_gather(self, op: Op, view: _View, rows: Any, fill: Any) -> Any:
        tile = np.full(op.result.shape, fill, op.result.dtype.numpy)
        present = (rows >= 0) & (rows < len(view.array)) & self.reachable(op, view)
        self.touch(op, "read", view, [rows[present], *(slice(0, size) for size in view.array.shape[1:])])
        tile[present] = view.array[rows[present]]
        return tile

    def run_extract(self, op: Op, tile: Any, index: Any) -> Any:
        axis = op.attrs["axis"]
        if self.inside(op, [index], tile.shape[axis : axis + 1]):
            return np.take(tile, int(index), axis)
        return np.zeros(op.result.shape, tile.dtype)

    def run_insert(self, op: Op, tile: Any, part: Any, index: Any) -> Any:
        axis, result = op.attrs["axis"], tile.copy()
        if self.inside(op, [index], tile.shape[axis : axis + 1]):
            np.moveaxis(result, axis, 0)[int(index)] = part
        return result


def interpret(program: Program, arguments: Sequence[Any], strict: bool = True) -> list[Any]:
    """Run a program on scalars and flat buffers, and return the arrays that it yields.

    With `strict`, any misstep raises `KernelFault` at once. Without it the program runs as on a device: an element out
    of range reads as 0 and is not written, and that or an integer division by zero is raised when the call has ended.
    """
    with np.errstate(all="ignore"):
        _Run(strict, rehearsal=True).block(program.body, arguments)
        run = _Run(strict, rehearsal=False)
        views = run.block(program.body, arguments)
    if run.faults:
        location, problem = next(iter(run.faults.items()))
        fault = DeferredFault(problem, location=location)
        fault.locations = tuple(run.faults)
        raise fault
    return [view.array if view.array.size else view.array.copy() for view in views]
