"""Runs a tile kernel, one cube after another."""

from collections.abc import Callable, Sequence

import numpy as np

from rudac.errors import DeviceError, KernelFault
from rudac.ir import arithmetic
from rudac.ir.accessors import Launch
from rudac.ir.arithmetic import Array
from rudac.ir.core import Op
from rudac.ir.effects import written_buffers
from rudac.ir.interpret.cube_races import VERBS, CubeRaceDetector
from rudac.ir.interpret.sequential import ArrayView, SequentialInterpreter
from rudac.ir.interpret.state import Datum, Grid, State
from rudac.ir.ops import ELEMENTWISE

Slices = tuple[slice, ...]


def _slice(op: Op, tile: Array) -> Array:
    axes = zip(op.attrs["starts"], op.attrs["steps"], op.result.shape, strict=True)
    return tile[np.ix_(*(start + step * np.arange(count) for start, step, count in axes))]


def _reduce(op: Op, tile: Array) -> Array:
    return arithmetic.COMBINERS[op.attrs["kind"]].reduce(tile, axis=op.attrs["axis"], dtype=tile.dtype)


def _take(op: Op, tile: Array, indices: Array) -> Array:
    axis = op.attrs["axis"]
    return np.take_along_axis(tile, indices.clip(0, tile.shape[axis] - 1), axis)


def _dot(op: Op, left: Array, right: Array, accumulator: Array | None = None) -> Array:
    wide = np.float64 if op.result.dtype.is_float else np.int64
    product = (left.astype(wide) @ right.astype(wide)).astype(op.result.dtype.numpy)
    return product if accumulator is None else accumulator + product


#: The ops that need nothing but their operands, and cannot fault.
PURE: dict[str, Callable[..., Array | None]] = {
    "iota": lambda op: np.arange(op.result.shape[0], dtype=np.int64),
    "broadcast": lambda op, tile: np.broadcast_to(tile, op.result.shape),
    "reshape": lambda op, tile: tile.reshape(op.result.shape),
    "transpose": lambda op, tile: tile.transpose(op.attrs["order"]),
    "slice": _slice,
    "concat": lambda op, *tiles: np.concatenate(tiles, op.attrs["axis"]),
    "take": _take,
    "sort": lambda op, tile: np.sort(tile, op.attrs["axis"]),
    "reduce": _reduce,
    "cumsum": lambda op, tile: np.cumsum(tile, op.attrs["axis"], dtype=tile.dtype),
    "dot": _dot,
    "materialise": lambda op, tile: tile,
    "relayout": lambda op, tile: tile,
    "prefetch": lambda op, *operands: None,
    "prefetch_rows": lambda op, *operands: None,
    "trim": lambda op, *sizes: None,
}


def _overlap(view: ArrayView, offsets: Sequence[Array], shape: tuple[int, ...]) -> tuple[Slices, Slices]:
    """Where a tile at `offsets` meets a view: slices into the view, and slices into the tile."""
    in_view, in_tile = [], []
    for offset, count, size in zip(map(int, offsets), shape, view.array.shape, strict=True):
        start = min(max(offset, 0), size)
        stop = min(max(offset + count, start), size) if view.valid else start
        skipped = min(max(-offset, 0), count)
        in_view.append(slice(start, stop))
        in_tile.append(slice(skipped, skipped + stop - start))
    return tuple(in_view), tuple(in_tile)


def _as_indices(axis: slice | Array) -> Array:
    indices = np.arange(axis.start, axis.stop) if isinstance(axis, slice) else np.atleast_1d(axis)
    return indices.astype(np.int64)


class TileLaunch(SequentialInterpreter):
    """`races` serves every launch of the program."""

    def __init__(self, launch: Launch, grid: Grid, state: State, races: CubeRaceDetector) -> None:
        super().__init__(state)
        self.launch = launch
        self.grid = grid
        self.races = races
        self.cube = 0

    def run(self) -> None:
        can_race = self.state.strict and self.grid.cubes > 1
        watched = written_buffers(self.launch) if can_race else set()
        try:
            self.races.start_launch({buffer: self.state.get(buffer) for buffer in watched})
        except MemoryError:
            remedy = 'use rd.device("interpret", strict=False)'
            raise DeviceError("there is no memory to look for races", remedy, self.launch.op.location) from None
        for cube in range(self.grid.cubes):
            self.cube = cube
            self.races.start_cube()
            self.block(self.launch.body, [])

    def execute(self, op: Op, args: list[Datum]) -> Datum:
        return PURE[op.name](op, *args) if op.name in PURE else super().execute(op, args)

    # Faults and races

    def fault(self, op: Op, problem: str) -> None:
        problem = f"{problem} in cube {self.grid.coordinates(self.cube)}"
        if self.state.strict:
            raise KernelFault(problem, location=op.location)
        # A device checks divisions even in a kernel that is not checked.
        if self.launch.is_checked or op.name in ELEMENTWISE:
            self.state.faults.setdefault(op.location, problem)

    def _check_valid(self, op: Op, view: ArrayView) -> bool:
        if not view.valid:
            self.fault(op, "access through a view whose index is out of range")
        return view.valid

    def _check_inside(self, op: Op, indices: Sequence[Array], shape: tuple[int, ...]) -> bool:
        position = tuple(map(int, indices))
        is_inside = all(0 <= index < size for index, size in zip(position, shape, strict=True))
        if not is_inside:
            self.fault(op, f"index {position} is out of range for shape {shape}")
        return is_inside

    def _check_race(
        self, op: Op, kind: str, view: ArrayView, axes: Sequence[slice | Array], mask: Array | bool = True
    ) -> None:
        """Note an access to a block of the view. `axes` has a slice, an index or indices for each axis."""
        if not (self.races.watches(view.buffer) and view.valid and view.array.size):
            return
        indices = [_as_indices(axis) for axis in axes]
        steps = (index * stride for index, stride in zip(np.ix_(*indices), view.strides, strict=True))
        places = np.asarray(view.offset + sum(steps))
        chosen = np.broadcast_to(mask, places.shape)
        if race := self.races.access(view.buffer, kind, places[chosen]):
            in_block = np.argwhere(chosen)[race.at]
            position = tuple(int(index[at]) for index, at in zip(indices, in_block, strict=True))
            cube, other = self.grid.coordinates(self.cube), self.grid.coordinates(race.other)
            raise KernelFault(
                f"a race: cube {cube} {VERBS[kind]} index {position}, which cube {other} {VERBS[race.kind]}",
                "cubes run in any order, so let each write its own part, and combine the parts in another launch",
                op.location,
            )

    # Ops

    def run_cube_pos(self, op: Op) -> np.int64:
        return np.int64(self.grid.position(self.cube, op.attrs.get("axis")))

    def run_cube_count(self, op: Op) -> np.int64:
        return np.int64(self.grid.sizes[op.attrs["axis"]])

    def run_faulted(self, op: Op) -> np.bool_:
        return np.bool_(bool(self.state.faults))

    def run_print(self, op: Op, *values: Array) -> None:
        print(op.attrs["text"].format(*values), end="")

    def run_read(self, op: Op, view: ArrayView, *indices: Array) -> Array:
        if self._check_valid(op, view) and self._check_inside(op, indices, view.array.shape):
            self._check_race(op, "read", view, indices)
            return view.array[tuple(map(int, indices))]
        return op.result.dtype(0)

    def run_write(self, op: Op, view: ArrayView, *operands: Array) -> None:
        *indices, value = operands
        if self._check_valid(op, view) and self._check_inside(op, indices, view.array.shape):
            self._check_race(op, "write", view, indices)
            view.array[tuple(map(int, indices))] = value

    def run_atomic(self, op: Op, view: ArrayView, *operands: Array) -> Array:
        indices, values = operands[: view.array.ndim], operands[view.array.ndim :]
        if not (self._check_valid(op, view) and self._check_inside(op, indices, view.array.shape)):
            return op.result.dtype(0)
        self._check_race(op, "atomic", view, indices)
        place = tuple(map(int, indices))
        old = view.array[place]
        view.array[place] = arithmetic.updated(op.attrs["kind"], old, *values)
        return old

    def run_load(self, op: Op, view: ArrayView, *operands: Array) -> Array:
        *offsets, fill = operands
        self._check_valid(op, view)
        tile = np.full(op.result.shape, fill, op.result.dtype.numpy)
        in_view, in_tile = _overlap(view, offsets, tile.shape)
        self._check_race(op, "read", view, in_view)
        tile[in_tile] = view.array[in_view]
        return tile

    def run_store(self, op: Op, view: ArrayView, *operands: Array) -> None:
        *offsets, tile, mask = operands
        if self._check_valid(op, view) and view.array.size:
            in_view, in_tile = _overlap(view, offsets, tile.shape)
            chosen = np.broadcast_to(mask, tile.shape)[in_tile]
            self._check_race(op, "write", view, in_view, chosen)
            np.copyto(view.array[in_view], tile[in_tile], where=chosen)

    def run_gather(self, op: Op, view: ArrayView, rows: Array, fill: Array) -> Array:
        tile = np.full(op.result.shape, fill, op.result.dtype.numpy)
        present = (rows >= 0) & (rows < len(view.array)) & self._check_valid(op, view)
        whole_row = [slice(0, size) for size in view.array.shape[1:]]
        self._check_race(op, "read", view, [rows[present], *whole_row])
        tile[present] = view.array[rows[present]]
        return tile

    def run_scatter(self, op: Op, view: ArrayView, rows: Array, *operands: Array) -> None:
        *offsets, tile, mask = operands
        if not (self._check_valid(op, view) and view.array.size):
            return
        in_view, in_tile = _overlap(view, [np.asarray(0), *offsets], (1, *tile.shape[rows.ndim :]))
        present = (rows >= 0) & (rows < len(view.array))
        parts, chosen = (np.broadcast_to(x, tile.shape)[present][:, *in_tile[1:]] for x in (tile, mask))
        axes = [rows[present], *map(_as_indices, in_view[1:])]
        places = tuple(np.broadcast_to(index, chosen.shape)[chosen] for index in np.ix_(*axes))
        self._check_race(op, "atomic" if "kind" in op.attrs else "write", view, axes, chosen)
        if "kind" in op.attrs:
            arithmetic.COMBINERS[op.attrs["kind"]].at(view.array, places, parts[chosen])
        else:
            self._check_distinct(op, places)
            view.array[places] = parts[chosen]

    def _check_distinct(self, op: Op, places: tuple[Array, ...]) -> None:
        if not self.state.strict:
            return
        distinct, counts = np.unique(np.stack(places, axis=1), axis=0, return_counts=True)
        if (counts > 1).any():
            position = tuple(map(int, distinct[counts.argmax()]))
            raise KernelFault(
                f"a race: cube {self.grid.coordinates(self.cube)} scatters several elements to index {position}",
                "a device may keep any of them, so mask all but one, or use scatter_add",
                op.location,
            )

    def run_extract(self, op: Op, tile: Array, index: Array) -> Array:
        axis = op.attrs["axis"]
        if self._check_inside(op, [index], (tile.shape[axis],)):
            return np.take(tile, int(index), axis)
        return np.zeros(op.result.shape, tile.dtype)

    def run_insert(self, op: Op, tile: Array, part: Array, index: Array) -> Array:
        axis = op.attrs["axis"]
        result = tile.copy()
        if self._check_inside(op, [index], (tile.shape[axis],)):
            np.moveaxis(result, axis, 0)[int(index)] = part
        return result
