"""Runs a unit kernel in NumPy. A cube's units go in step, under a mask, and a value has an item for each."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rudac.errors import KernelFault, Location
from rudac.ir import arithmetic
from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import I64, by_name
from rudac.ir.faults import TRIPS_AFTER_FAULT
from rudac.ir.interpret import matrices
from rudac.ir.interpret.races import RaceDetector
from rudac.ir.ops import ELEMENTWISE, view_of, written_buffers

_VERBS = {"read": "reads", "write": "writes", "atomic": "atomically updates"}


def cube_position(number: int, cubes: tuple[int, ...], axis: int | None) -> int:
    """What `cube_pos` gives in the cube of that number. With no axis, it is the number."""
    return number if axis is None else number // math.prod(cubes[:axis]) % cubes[axis]


class _Access(NamedTuple):
    """The units that reach an element, and where in the buffer each one's is."""

    buffer: Any
    units: Any
    places: Any


class UnitLaunch:
    """`unwritten` marks, by the `id` of each buffer that starts without values, the elements that still have none.

    Without `strict`, `faults` gets the first problem at each place where a device would fault.
    """

    def __init__(
        self,
        launch: Op,
        cubes: tuple[int, ...],
        values: dict[Value, Any],
        unwritten: dict[int, Any],
        strict: bool,
        faults: dict[Location | None, str],
    ) -> None:
        self.launch, self.cubes, self.values, self.unwritten, self.strict = launch, cubes, values, unwritten, strict
        self.faults = faults
        self.units, self.plane_dim = np.arange(launch.attrs["units"]), launch.attrs["plane_dim"]
        ops = set(launch.regions[0].walk())
        shared = {op.result for op in ops if op.name == "shared"}
        #: The operands of the views that the host made, since it holds those as arrays.
        self.outer_views = {
            arg: arg.op.args for op in ops for arg in op.args if arg.op and arg.op.name == "view" and arg.op not in ops
        }
        self.watched = written_buffers(launch) | shared if strict else set()
        self.races = RaceDetector(-(-len(self.units) // self.plane_dim), self.plane_dim)
        self.shared: dict[Op, Any] = {}
        self.cube = 0
        #: A kernel that was made from tiles works on padding too, and clips its accesses unless they are `safe`.
        self.is_tiled = launch.attrs.get("tiled", False) or launch.attrs.get("from_tiles", False)
        #: The copies in flight, in the groups that were committed and then the open one.
        self.copies: list[list[tuple[Op, Any, Any, Any, Any]]] = []

    def run_cube(self, number: int) -> None:
        self.cube, self.shared, self.copies = number, {}, [[]]
        self.races.start_cube(number)
        self.block(self.launch.regions[0], [], self.units >= 0)

    def get(self, value: Value) -> Any:
        if value in self.outer_views:
            return [self.get(arg) for arg in self.outer_views[value]]
        held = self.values[value] if value.const is None else value.dtype(value.const)
        return np.broadcast_to(held, self.units.shape) if value.type.is_scalar else held

    def block(self, block: Block, params: Sequence[Any], active: Any) -> list[Any]:
        self.values.update(zip(block.params, params, strict=True))
        for op in block.ops[:-1]:
            args = [self.get(arg) for arg in op.args]
            if op.name in ELEMENTWISE:
                if op.name in ("floordiv", "mod") and op.result.dtype.is_integer and not self.is_tiled:
                    self.check_as_device(op, active & (args[1] == 0), lambda unit: "integer division by zero")
                results = arithmetic.evaluate(op.name, args, op.result.dtype)
            else:
                results = getattr(self, f"run_{op.name}")(op, active, *args)
            self.values.update(zip(op.results, results if op.regions or op.results[1:] else [results], strict=False))
        return [self.get(value) for value in block.yields]

    def fault(self, op: Op, unit: int, problem: str, remedy: str | None = None) -> KernelFault:
        cube = tuple(cube_position(self.cube, self.cubes, axis) for axis in range(3))
        return KernelFault(f"{problem}, in unit {unit} of cube {cube}", remedy, op.location)

    def check(self, op: Op, faulty: Any, problem: Callable[[int], str]) -> None:
        if self.strict and faulty.any():
            raise self.fault(op, unit := int(faulty.argmax()), problem(unit))

    def check_as_device(self, op: Op, faulty: Any, problem: Callable[[int], str]) -> None:
        """A check that devices make too."""
        self.check(op, faulty, problem)
        is_checked = op.name in ELEMENTWISE or op.name == "check" or self.launch.attrs.get("checked", True)
        if not self.strict and is_checked and op.location not in self.faults and faulty.any():
            self.faults[op.location] = self.fault(op, unit := int(faulty.argmax()), problem(unit)).message

    def run_check(self, op: Op, active: Any, condition: Any) -> None:
        self.check_as_device(op, active & ~condition, lambda unit: op.attrs["problem"])

    def run_faulted(self, op: Op, active: Any) -> Any:
        return np.bool_(bool(self.faults))

    # Control

    def run_if(self, op: Op, active: Any, condition: Any) -> Sequence[Any]:
        masks = active & condition, active & ~condition
        arms = [self.block(region, [], mask) for region, mask in zip(op.regions, masks, strict=True) if mask.any()]
        return [np.where(condition, yes, no) for yes, no in zip(arms[0], arms[-1], strict=True)]

    def run_for(self, op: Op, active: Any, index: Any, stop: Any, step: Any, *first: Any) -> Sequence[Any]:
        state, active = list(first), active & (index < stop)
        while active.any():
            more, *yielded = self.block(op.regions[0], [index, *state], active)
            state = [np.where(active, new, old) for new, old in zip(yielded, state, strict=True)]
            if self.faults:
                active = active & ((stop != I64.max) | (index < TRIPS_AFTER_FAULT))
            index, active = index + step, active & more & ((stop - index).view(np.uint64) > step)
        return state

    def run_cube_pos(self, op: Op, active: Any) -> Any:
        return np.int64(cube_position(self.cube, self.cubes, op.attrs.get("axis")))

    def run_cube_count(self, op: Op, active: Any) -> Any:
        return np.int64(self.cubes[op.attrs["axis"]])

    def run_unit_pos(self, op: Op, active: Any) -> Any:
        return self.units

    def run_print(self, op: Op, active: Any, *args: Any) -> None:
        for unit in self.units[active]:
            print(op.attrs["text"].format(*(arg[unit] for arg in args)), end="")

    # Together

    def run_sync_cube(self, op: Op, active: Any) -> None:
        if not active.all():
            problem = "a divergent barrier: other units reach it, and this one does not"
            raise self.fault(op, int(active.argmin()), problem, "move rd.sync_cube() out of the branch or loop")
        self.races.sync_cube()

    def _left_behind(self, active: Any) -> Any:
        """The units that are not active, although another of their plane is."""
        planes = active.reshape(-1, self.plane_dim)
        return (planes.any(axis=1, keepdims=True) & ~planes).ravel()

    def run_sync_plane(self, op: Op, active: Any) -> None:
        if (missing := self._left_behind(active)).any():
            problem = "a divergent plane operation: other units of the plane reach it, and this one does not"
            raise self.fault(op, int(missing.argmax()), problem, "let every unit take part, with a neutral value")
        self.races.sync_planes(active[:: self.plane_dim])

    def run_shuffle(self, op: Op, active: Any, value: Any, lane: Any) -> Any:
        lane = self.units % self.plane_dim ^ lane if op.attrs.get("xor") else lane
        outside = active & ((lane < 0) | (lane >= self.plane_dim))
        self.check_as_device(
            op, outside, lambda unit: f"lane {lane[unit]} is out of range for a plane of {self.plane_dim}"
        )
        return value[self.units - self.units % self.plane_dim + lane % self.plane_dim]

    # Memory

    def _fresh(self, op: Op, size: int) -> Any:
        buffer = np.zeros(size, op.result.dtype.numpy)
        self.unwritten[id(buffer)] = np.ones(size, bool)
        self.races.forget(op.result)
        return buffer

    def run_local(self, op: Op, active: Any) -> Any:
        return self._fresh(op, op.attrs["size"] * len(self.units))

    def run_shared(self, op: Op, active: Any) -> Any:
        if op not in self.shared:
            self.shared[op] = self._fresh(op, op.attrs["size"])
        return self.shared[op]

    def run_view(self, op: Op, active: Any, *operands: Any) -> Any:
        return operands

    def _reach(self, op: Op, active: Any, view: Any, indices: Sequence[Any]) -> _Access:
        (buffer, valid, places, *layout), source = view, view_of(op.args[0]).buffer
        sizes, inside = layout[: len(indices)], valid
        checked = active & (not self.is_tiled or bool(op.attrs.keys() & {"safe", "in_bounds", "site"}))
        self.check_as_device(op, checked & ~valid, lambda unit: "access through a view whose index is out of range")
        for index, size, stride in zip(indices, sizes, layout[len(indices) :], strict=True):
            inside, places = inside & (index >= 0) & (index < size), places + index * stride

        def position(unit: int) -> tuple[int, ...]:
            return tuple(int(index[unit]) for index in indices)

        self.check_as_device(
            op,
            checked & ~inside,
            lambda unit: f"index {position(unit)} is out of range for shape {tuple(int(size[unit]) for size in sizes)}",
        )
        is_local = source.op is not None and source.op.name == "local"
        units = self.units[active & inside]
        places = places[units] + (units * (len(buffer) // len(self.units)) if is_local else 0)
        if source in self.watched and not is_local:
            if race := self.races.access(source, len(buffer), op.name, places, units):
                other = f"unit {race.other}" + f" of cube number {race.cube}" * (race.cube != self.cube)
                problem = f"a race: it {_VERBS[op.name]} index {position(race.unit)}, which {other} {_VERBS[race.kind]}"
                raise self.fault(op, race.unit, problem, "put rd.sync_cube() between them, or use an atomic")
        if id(buffer) in self.unwritten:
            if op.name != "write" and self.strict and (unset := self.unwritten[id(buffer)][places]).any():
                unit = int(units[unset.argmax()])
                raise self.fault(op, unit, f"index {position(unit)} is uninitialised: nothing has written it")
            self.unwritten[id(buffer)][places] = False
        return _Access(buffer, units, places)

    def run_read(self, op: Op, active: Any, view: Any, *indices: Any) -> Any:
        access, result = self._reach(op, active, view, indices), np.zeros(len(self.units), op.result.dtype.numpy)
        result[access.units] = access.buffer[access.places]
        return result

    def run_write(self, op: Op, active: Any, view: Any, *operands: Any) -> None:
        access = self._reach(op, active, view, operands[:-1])
        access.buffer[access.places] = operands[-1][access.units]

    def run_atomic(self, op: Op, active: Any, view: Any, *operands: Any) -> Any:
        kind, rank = op.attrs["kind"], len(op.args[0].shape)
        buffer, units, places = self._reach(op, active, view, operands[:rank])
        olds = np.zeros(len(self.units), buffer.dtype)
        for unit, place in zip(units, places, strict=True):
            olds[unit], new = buffer[place], operands[-1][unit]
            if kind != "cas" or olds[unit].tobytes() == operands[rank][unit].tobytes():
                buffer[place] = arithmetic.RULES[kind](olds[unit], new) if kind in ELEMENTWISE else new
        return olds

    # Matrix units

    def run_pack(self, op: Op, active: Any, low: Any, high: Any) -> Any:
        return matrices.pack(low, high, by_name(op.attrs["dtype"]))

    def _require_planes(self, op: Op, active: Any) -> None:
        self.check(op, self._left_behind(active), lambda unit: f"a divergent {op.name}")

    def run_mma(self, op: Op, active: Any, *operands: Any) -> Any:
        self._require_planes(op, active)
        return matrices.mma(operands, by_name(op.attrs["dtype"]))

    def _words(self, op: Op, name: str, active: Any, view: Any, index: Any) -> list[_Access]:
        """The four words of a wide access to shared memory."""
        self.check(op, active & ((view[2] + index) % 4 != 0), lambda unit: f"word {index[unit]} is not aligned")
        narrow = Op(name, op.args[op.name == "copy_out" :], [], {"safe": True}, location=op.location)
        return [self._reach(narrow, active, view, [index + at]) for at in range(4)]

    def _rows(self, op: Op, active: Any, view: Any, index: Any) -> Any:
        rows = np.zeros((len(self.units), 4), np.uint32)
        for at, access in enumerate(self._words(op, "read", active, view, index)):
            rows[access.units, at] = access.buffer[access.places]
        return rows

    def _span(self, op: Op, active: Any, buffer: Any, place: Any) -> Any:
        """The elements of a tensor that a copy moves, counted from its first."""
        count = matrices.COPY_BYTES // buffer.itemsize
        wrong = (place % count != 0) | (place < 0) | (place + count > len(buffer))
        self.check(op, active & wrong, lambda unit: f"a copy at element {place[unit]} is out of range or not aligned")
        return np.arange(count)

    def run_ldmatrix(self, op: Op, active: Any, view: Any, index: Any) -> Any:
        self._require_planes(op, active)
        return matrices.ldmatrix(self._rows(op, active, view, index), op.attrs["transposed"])

    def run_copy_out(self, op: Op, active: Any, target: Any, view: Any, index: Any) -> None:
        (buffer, valid, place), write = target, Op("write", op.args, [], location=op.location)
        elements = self._rows(op, active, view, index).view(buffer.dtype)
        for at in self._span(op, active & valid, buffer, place):
            self.run_write(write, active, (buffer, valid, place + at), elements[:, at])

    def run_copy_async(self, op: Op, active: Any, view: Any, index: Any, source: Any) -> None:
        """It may land at any time up to its wait, so until then its words count as written, and hold nothing."""
        (buffer, valid, place), words = source, np.zeros((len(self.units), 4), np.uint32)
        reads = active & valid
        words[reads] = buffer[place[reads, None] + self._span(op, reads, buffer, place)].view(np.uint32)
        for access in self._words(op, "write", active, view, index):
            self.unwritten[id(access.buffer)][access.places] = True
        self.copies[-1].append((op, active, view, index, words))

    def run_copy_commit(self, op: Op, active: Any) -> None:
        self.copies.append([])

    def run_copy_wait(self, op: Op, active: Any, *views: Any) -> None:
        while len(self.copies) > 1 + op.attrs["pending"]:
            for copy, *operands, words in self.copies.pop(0):
                for at, access in enumerate(self._words(copy, "write", *operands)):
                    access.buffer[access.places] = words[access.units, at]
