"""Runs a unit kernel, one cube after another.

A cube's units go in lockstep. Each scalar is an array with an item for each unit, and the mask `active` says which
units have taken the way to the op that is running.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rudac.errors import KernelFault
from rudac.ir import arithmetic
from rudac.ir.accessors import Branch, Launch, Loop, view_of
from rudac.ir.arithmetic import Array
from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import I64, by_name
from rudac.ir.effects import written_buffers
from rudac.ir.faults import TRIPS_AFTER_FAULT, with_values
from rudac.ir.interpret import matrices
from rudac.ir.interpret.cube_races import VERBS
from rudac.ir.interpret.state import Datum, Grid, State
from rudac.ir.interpret.unit_races import UnitRaceDetector
from rudac.ir.ops import COPY_BYTES, DIVISION_BY_ZERO, DIVISIONS, ELEMENTWISE

_COPY_WORDS = COPY_BYTES // 4

#: From a unit's number, what has gone wrong in it.
Problem = Callable[[int], str]


class _View(NamedTuple):
    """A view that each unit has its own layout of. `source` is the IR's value for the buffer."""

    source: Value
    buffer: Array
    valid: Array
    offset: Array
    sizes: list[Array]
    strides: list[Array]


class _Reached(NamedTuple):
    """The units that reach an element, and where in the buffer each one's is."""

    units: Array
    places: Array


class _Copy(NamedTuple):
    """A `copy_async` in flight. `words` has a row for each unit."""

    op: Op
    active: Array
    target: _View
    start: Array
    words: Array


def _of_unit(values: Sequence[Array], unit: int) -> tuple[int, ...]:
    return tuple(int(value[unit]) for value in values)


class UnitLaunch:
    """An op that is not element-wise is run by the method `run_<name>`, which takes the op, the mask and the operands.

    That returns the op's result, or a list of results if the op has regions or more than one.
    """

    def __init__(self, launch: Launch, grid: Grid, state: State) -> None:
        assert launch.units is not None
        self.launch = launch
        self.grid = grid
        self.state = state
        self.units = np.arange(launch.units)
        self.plane_dim = launch.plane_dim
        ops = list(launch.body.walk())
        self.own_views = {op.result for op in ops if op.name == "view"}
        shared = {op.result for op in ops if op.name == "shared"}
        self.watched = written_buffers(launch) | shared if state.strict else set()
        self.races = UnitRaceDetector(-(-launch.units // self.plane_dim), self.plane_dim)
        self.cube = 0
        self.shared: dict[Op, Array] = {}
        #: The copies in flight, in the groups that were committed and then the open one.
        self.copies: list[list[_Copy]] = []

    def run(self) -> None:
        for cube in range(self.grid.cubes):
            self.cube = cube
            self.shared = {}
            self.copies = [[]]
            self.races.start_cube(cube)
            self.block(self.launch.body, [], np.ones(len(self.units), bool))

    def get(self, value: Value) -> Datum:
        if value.type.is_scalar:
            datum = self.state.get(value)
            return datum if np.ndim(datum) else np.full(self.units.shape, datum)
        if value.type.is_view and value not in self.own_views:
            # The host holds its views as arrays, so this one is made again from its operands.
            assert value.op is not None
            return self._view(value, *map(self.get, value.op.args))
        return self.state.get(value)

    def block(self, block: Block, params: Sequence[Datum], active: Array) -> list[Datum]:
        """Run a block, and return what it yields."""
        values = self.state.values
        values.update(zip(block.params, params, strict=True))
        for op in block.statements:
            result = self.execute(op, active, [self.get(arg) for arg in op.args])
            if op.regions or len(op.results) > 1:
                values.update(zip(op.results, result, strict=True))
            elif op.results:
                values[op.result] = result
        return [self.get(value) for value in block.yields]

    def execute(self, op: Op, active: Array, args: list[Datum]) -> Datum:
        if op.name not in ELEMENTWISE:
            return getattr(self, f"run_{op.name}")(op, active, *args)
        # A kernel that was made from tiles divides their padding too. Its real divisors have a `check`.
        if op.name in DIVISIONS and op.result.dtype.is_integer and not self.launch.is_from_tiles:
            self._check_as_device(op, active & (args[1] == 0), lambda unit: DIVISION_BY_ZERO)
        return arithmetic.evaluate(op.name, args, op.result.dtype)

    # Faults

    def _fault(self, op: Op, unit: int, problem: str, remedy: str | None = None) -> KernelFault:
        cube = self.grid.coordinates(self.cube)
        return KernelFault(f"{problem}, in unit {unit} of cube {cube}", remedy, op.location)

    def _first_fault(self, op: Op, faulty: Array, problem: Problem) -> KernelFault:
        unit = int(faulty.argmax())
        return self._fault(op, unit, problem(unit))

    def _check(self, op: Op, faulty: Array, problem: Problem) -> None:
        """A check that only the strict interpreter makes."""
        if self.state.strict and faulty.any():
            raise self._first_fault(op, faulty, problem)

    def _check_as_device(self, op: Op, faulty: Array, problem: Problem) -> None:
        """A check that devices make too."""
        if self.state.strict:
            self._check(op, faulty, problem)
            return
        is_checked = op.name in ELEMENTWISE or op.name == "check" or self.launch.is_checked
        if is_checked and op.location not in self.state.faults and faulty.any():
            self.state.faults[op.location] = self._first_fault(op, faulty, problem).message

    def run_check(self, op: Op, active: Array, condition: Array, *values: Array) -> None:
        def problem(unit: int) -> str:
            return with_values(op.attrs["problem"], _of_unit(values, unit))

        self._check_as_device(op, active & ~condition, problem)

    def run_faulted(self, op: Op, active: Array) -> np.bool_:
        return np.bool_(bool(self.state.faults))

    # Control flow and positions

    def run_if(self, op: Op, active: Array, condition: Array) -> list[Array]:
        branch = Branch(op)
        arms = (branch.then, active & condition), (branch.otherwise, active & ~condition)
        yields = [self.block(arm, [], mask) for arm, mask in arms if mask.any()]
        # If only one arm ran, it is both the first and the last.
        return [np.where(condition, yes, no) for yes, no in zip(yields[0], yields[-1], strict=True)]

    def run_for(self, op: Op, active: Array, index: Array, stop: Array, step: Array, *inits: Array) -> list[Array]:
        values = list(inits)
        active = active & (index < stop)
        while active.any():
            goes_on, *updates = self.block(Loop(op).body, [index, *values], active)
            values = [np.where(active, new, old) for new, old in zip(updates, values, strict=True)]
            if self.state.faults:
                active = active & ((stop != I64.max) | (index < TRIPS_AFTER_FAULT))
            # The next index may wrap, but the distance to the end cannot if it is unsigned.
            active = active & goes_on & ((stop - index).view(np.uint64) > step)
            index = index + step
        return values

    def run_cube_pos(self, op: Op, active: Array) -> np.int64:
        return np.int64(self.grid.position(self.cube, op.attrs.get("axis")))

    def run_cube_count(self, op: Op, active: Array) -> np.int64:
        return np.int64(self.grid.sizes[op.attrs["axis"]])

    def run_unit_pos(self, op: Op, active: Array) -> Array:
        return self.units

    def run_print(self, op: Op, active: Array, *args: Array) -> None:
        for unit in self.units[active]:
            print(op.attrs["text"].format(*(arg[unit] for arg in args)), end="")

    # Barriers and shuffles

    def run_sync_cube(self, op: Op, active: Array) -> None:
        if not active.all():
            problem = "a divergent barrier: other units reach it, and this one does not"
            raise self._fault(op, int(active.argmin()), problem, "move rd.sync_cube() out of the branch or loop")
        self.races.sync_cube()

    def _left_behind(self, active: Array) -> Array:
        """The units that are not active, although another of their plane is."""
        planes = active.reshape(-1, self.plane_dim)
        return (planes.any(axis=1, keepdims=True) & ~planes).ravel()

    def run_sync_plane(self, op: Op, active: Array) -> None:
        missing = self._left_behind(active)
        if missing.any():
            problem = "a divergent plane operation: other units of the plane reach it, and this one does not"
            raise self._fault(op, int(missing.argmax()), problem, "let every unit take part, with a neutral value")
        self.races.sync_planes(active[:: self.plane_dim])

    def run_prefetch_element(self, op: Op, active: Array, *operands: object) -> None:
        """It changes nothing, and cannot fault."""

    def run_shuffle(self, op: Op, active: Array, value: Array, lane: Array) -> Array:
        own_lane = self.units % self.plane_dim
        if op.attrs.get("xor"):
            lane = own_lane ^ lane
        outside = active & ((lane < 0) | (lane >= self.plane_dim))
        self._check_as_device(
            op, outside, lambda unit: f"lane {lane[unit]} is out of range for a plane of {self.plane_dim}"
        )
        return value[self.units - own_lane + lane % self.plane_dim]

    # Memory

    def _allocate(self, op: Op, size: int) -> Array:
        buffer = np.zeros(size, op.result.dtype.numpy)
        self.state.unwritten[id(buffer)] = np.ones(size, bool)
        self.races.forget(op.result)
        return buffer

    def run_local(self, op: Op, active: Array) -> Array:
        """The units' arrays lie end to end in one buffer."""
        return self._allocate(op, op.attrs["size"] * len(self.units))

    def run_shared(self, op: Op, active: Array) -> Array:
        if op not in self.shared:
            self.shared[op] = self._allocate(op, op.attrs["size"])
        return self.shared[op]

    def _view(self, view: Value, buffer: Array, valid: Array, offset: Array, *layout: Array) -> _View:
        rank = len(view.shape)
        return _View(view_of(view).buffer, buffer, valid, offset, list(layout[:rank]), list(layout[rank:]))

    def run_view(self, op: Op, active: Array, *operands: Array) -> _View:
        return self._view(op.result, *operands)

    def _clips(self, op: Op) -> bool:
        """Whether an access may be out of range without a fault, as the loads and stores of tiles may."""
        is_proven = op.attrs.get("in_bounds") or op.name == "cooperative_product"
        return self.launch.is_from_tiles and not is_proven and "site" not in op.attrs

    def _locate(self, op: Op, active: Array, view: _View, indices: Sequence[Array], clips: bool) -> _Reached:
        inside, places = view.valid, view.offset
        for index, size, stride in zip(indices, view.sizes, view.strides, strict=True):
            inside = inside & (index >= 0) & (index < size)
            places = places + index * stride
        if not clips:
            self._check_as_device(
                op, active & ~view.valid, lambda unit: "access through a view whose index is out of range"
            )
            self._check_as_device(
                op,
                active & ~inside,
                lambda unit: f"index {_of_unit(indices, unit)} is out of range for shape {_of_unit(view.sizes, unit)}",
            )
        units = self.units[active & inside]
        if local := view.source.defined_by("local"):
            return _Reached(units, places[units] + units * local.attrs["size"])
        return _Reached(units, places[units])

    def _check_race(self, op: Op, kind: str, view: _View, indices: Sequence[Array], reached: _Reached) -> None:
        if view.source not in self.watched or view.source.defined_by("local"):
            return
        if race := self.races.access(view.source, len(view.buffer), kind, reached.places, reached.units):
            other = f"unit {race.other}" if race.cube == self.cube else f"unit {race.other} of cube number {race.cube}"
            position = _of_unit(indices, race.unit)
            problem = f"a race: it {VERBS[kind]} index {position}, which {other} {VERBS[race.kind]}"
            raise self._fault(op, race.unit, problem, "put rd.sync_cube() between them, or use an atomic")

    def _check_written(self, op: Op, kind: str, view: _View, indices: Sequence[Array], reached: _Reached) -> None:
        unwritten = self.state.unwritten.get(id(view.buffer))
        if unwritten is None:
            return
        if kind != "write" and self.state.strict and unwritten[reached.places].any():
            unit = int(reached.units[unwritten[reached.places].argmax()])
            raise self._fault(op, unit, f"index {_of_unit(indices, unit)} is uninitialised: nothing has written it")
        unwritten[reached.places] = False

    def _reach(self, op: Op, kind: str, active: Array, view: _View, indices: Sequence[Array], clips: bool) -> _Reached:
        """Make every check on an access of the kind "read", "write" or "atomic", and find its elements."""
        reached = self._locate(op, active, view, indices, clips)
        self._check_race(op, kind, view, indices, reached)
        self._check_written(op, kind, view, indices, reached)
        return reached

    def run_read(self, op: Op, active: Array, view: _View, *indices: Array) -> Array:
        units, places = self._reach(op, "read", active, view, indices, self._clips(op))
        result = np.zeros(len(self.units), view.buffer.dtype)
        result[units] = view.buffer[places]
        return result

    def run_write(self, op: Op, active: Array, view: _View, *operands: Array) -> None:
        *indices, value = operands
        units, places = self._reach(op, "write", active, view, indices, self._clips(op))
        view.buffer[places] = value[units]

    def run_read_line(self, op: Op, active: Array, view: _View, *indices: Array) -> list[Array]:
        *outer, first = indices
        return [self.run_read(op, active, view, *outer, first + step) for step in range(len(op.results))]

    def run_write_line(self, op: Op, active: Array, view: _View, *operands: Array) -> None:
        *outer, first = operands[: len(view.sizes)]
        for step, value in enumerate(operands[len(view.sizes) :]):
            self.run_write(op, active, view, *outer, first + step, value)

    def run_atomic(self, op: Op, active: Array, view: _View, *operands: Array) -> Array:
        """The units take turns, from the lowest up."""
        kind, rank = op.attrs["kind"], len(view.sizes)
        indices, values = operands[:rank], operands[rank:]
        units, places = self._reach(op, "atomic", active, view, indices, self._clips(op))
        olds = np.zeros(len(self.units), view.buffer.dtype)
        for unit, place in zip(units, places, strict=True):
            olds[unit] = view.buffer[place]
            view.buffer[place] = arithmetic.updated(kind, olds[unit], *(value[unit] for value in values))
        return olds

    # Matrix units

    def _check_whole_planes(self, op: Op, active: Array) -> None:
        self._check(op, self._left_behind(active), lambda unit: f"a divergent {op.name}")

    def _reach_words(self, op: Op, kind: str, active: Array, shared: _View, start: Array) -> list[_Reached]:
        """Each word of a wide access to shared memory."""
        misaligned = (shared.offset + start) % _COPY_WORDS != 0
        self._check(op, active & misaligned, lambda unit: f"word {start[unit]} is not aligned")
        return [self._reach(op, kind, active, shared, [start + word], clips=False) for word in range(_COPY_WORDS)]

    def _read_words(self, op: Op, active: Array, shared: _View, start: Array) -> Array:
        """A row of words for each unit."""
        rows = np.zeros((len(self.units), _COPY_WORDS), np.uint32)
        for word, (units, places) in enumerate(self._reach_words(op, "read", active, shared, start)):
            rows[units, word] = shared.buffer[places]
        return rows

    def _copied_elements(self, op: Op, active: Array, tensor: _View) -> Array:
        """The elements of a tensor that a copy moves, counted from the view's offset."""
        count, first = COPY_BYTES // tensor.buffer.itemsize, tensor.offset
        is_wrong = (first % count != 0) | (first < 0) | (first + count > len(tensor.buffer))
        self._check(
            op,
            active & tensor.valid & is_wrong,
            lambda unit: f"a copy at element {first[unit]} is out of range or not aligned",
        )
        return np.arange(count)

    def run_pack(self, op: Op, active: Array, low: Array, high: Array) -> Array:
        return matrices.pack(low, high, by_name(op.attrs["dtype"]))

    def run_dp4a(self, op: Op, active: Array, left: Array, right: Array, total: Array) -> Array:
        return matrices.dp4a(left, right, total, by_name(op.attrs["dtype"]))

    def run_mma(self, op: Op, active: Array, *operands: Array) -> list[Array]:
        self._check_whole_planes(op, active)
        return matrices.mma(operands, op.attrs["dtype"], op.attrs.get("right_dtype"))

    def run_cooperative_product(self, op: Op, active: Array, *operands: Datum) -> None:
        self._check_whole_planes(op, active)
        product = matrices.CooperativeProduct(op, self.plane_dim, starts=operands[1::2])
        out, left, right = operands[::2]
        self._check(op, active & product.is_misplaced(), lambda unit: "a matrix is not aligned, or not the plane's")
        lefts = [self.run_read(op, active, left, word) for word in product.words(1)]
        rights = [self.run_read(op, active, right, word) for word in product.words(2)]
        for word, sums in zip(product.words(0), product.multiply(lefts, rights), strict=True):
            self.run_write(op, active, out, word, sums)

    def run_ldmatrix(self, op: Op, active: Array, shared: _View, start: Array) -> list[Array]:
        self._check_whole_planes(op, active)
        return matrices.ldmatrix(self._read_words(op, active, shared, start), op.attrs["transposed"])

    def run_copy_out(self, op: Op, active: Array, target: _View, shared: _View, start: Array) -> None:
        elements = self._read_words(op, active, shared, start).view(target.buffer.dtype)
        for at in self._copied_elements(op, active, target):
            self.run_write(op, active, target._replace(offset=target.offset + at), elements[:, at])

    def run_copy_async(self, op: Op, active: Array, shared: _View, start: Array, source: _View) -> None:
        """A copy may land at any time up to its wait. So until then its words count as written, and hold nothing."""
        elements = self._copied_elements(op, active, source)
        reads = active & source.valid
        words = np.zeros((len(self.units), _COPY_WORDS), np.uint32)
        words[reads] = source.buffer[source.offset[reads, None] + elements].view(np.uint32)
        for reached in self._reach_words(op, "write", active, shared, start):
            self.state.unwritten[id(shared.buffer)][reached.places] = True
        self.copies[-1].append(_Copy(op, active, shared, start, words))

    def run_copy_commit(self, op: Op, active: Array) -> None:
        self.copies.append([])

    def run_copy_wait(self, op: Op, active: Array, *views: _View) -> None:
        while len(self.copies) > 1 + op.attrs["pending"]:
            for copy in self.copies.pop(0):
                words = self._reach_words(copy.op, "write", copy.active, copy.target, copy.start)
                for word, (units, places) in enumerate(words):
                    copy.target.buffer[places] = copy.words[units, word]
