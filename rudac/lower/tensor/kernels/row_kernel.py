"""What the kernels of reductions and scans share: the launch, a team's walk over its row, and partial results.

If rows are whole, one launch makes all the passes. If they are in pieces, the host launches the same kernel once for
each phase. A phase makes one pass, and leaves a partial result for each piece, which the later phases combine.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rudac.ir.core import Value
from rudac.ir.dtypes import DType
from rudac.lower.tensor.groups import Member
from rudac.lower.tensor.kernels.axes import cube_offsets, grid, offsets
from rudac.lower.tensor.kernels.elements import Operand
from rudac.lower.tensor.kernels.reducers import Reducer, Total
from rudac.lower.tensor.kernels.rows import Pass, Rows, Schedule, lane_position, read_lanes
from rudac.lower.tensor.writer import Expr, Writer, ceil_div


class Partials:
    """The results of the pieces. Those of one type share a buffer."""

    def __init__(self, rows: Rows, pieces: Expr) -> None:
        w = self._w = rows.w
        count = rows.rows.size * w.product(axis.size for axis in rows.outer)
        self._size = w.on_host(w.select(pieces > 1, count * pieces, 0))
        self._slots: dict[Member, list[tuple[DType, int]]] = {}
        used: dict[DType, int] = {}
        for member in rows.group.members:
            for dtype in [] if member.is_map else Reducer(w, member).dtypes:
                self._slots.setdefault(member, []).append((dtype, used.setdefault(dtype, 0)))
                used[dtype] += 1
        is_needed = (pieces > 1).const is not False
        self._buffers = {dtype: w.alloc(self._size * slots, dtype) for dtype, slots in used.items() if is_needed}

    def _places(self, member: Member, position: Expr) -> list[tuple[Value, Expr]]:
        return [(self._buffers[dtype], self._size * slot + position) for dtype, slot in self._slots[member]]

    def read(self, member: Member, position: Expr) -> Total:
        return [self._w.read(buffer, place) for buffer, place in self._places(member, position)]

    def write(self, member: Member, position: Expr, total: Total) -> None:
        for (buffer, place), part in zip(self._places(member, position), total, strict=True):
            self._w.write(buffer, place, part)


class Block(NamedTuple):
    """A stretch of a line, and where each operand is at the start of that line in row 0."""

    starts: dict[Operand, Expr]
    start: Expr
    stop: Expr


class RowKernel(ABC):
    """A subclass writes what a team does for one row, in `take_row`."""

    def __init__(self, rows: Rows, schedule: Schedule, partials: Partials, last_phase: int) -> None:
        self.w: Writer = rows.w
        self.rows = rows
        self.schedule = schedule
        self._partials = partials
        self._last_phase = last_phase
        self.is_split = schedule.pieces > 1
        #: Whether a plane's lanes take neighbouring rows. Otherwise they take neighbouring elements of one.
        self._lanes_take_rows = schedule.team.const == 1

    #: These are set as the kernel is written: the launch's phase, the cube's piece, and whether the team has a row.
    phase: Expr
    piece: Expr
    has_row: Expr

    @abstractmethod
    def take_row(self) -> None: ...

    def declare_arrays(self) -> None:  # noqa: B027 - most kernels have none
        """Called at the top of the kernel."""

    def launch(self, ends_in_pieces: bool = True) -> None:
        """Unless it `ends_in_pieces`, the last phase has only one cube for each row."""
        w, rows, schedule = self.w, self.rows, self.schedule
        with self._each_phase() as self.phase:
            pieces = schedule.pieces if ends_in_pieces else w.select(self.phase < self._last_phase, schedule.pieces, 1)
            cubes = grid(w, schedule.cubes_for(rows.rows.size), pieces, rows.outer)
            with w.launch(rows.group.name, cubes, schedule.units, schedule.plane_dim):
                self.declare_arrays()
                self.piece = w(0) if self.is_split.const is False else w.cube_pos(1)
                self._starts = cube_offsets(w, rows.outer, rows.everything)
                with schedule.each_row(w, rows.rows.size) as self._row:
                    exists = w(True) if schedule.teams.const == 1 else self._row < rows.rows.size
                    # Teams that meet at barriers all have to go on, with or without a row.
                    self.has_row = w(True) if self._lanes_take_rows else exists
                    with w.when(exists if self._lanes_take_rows else True):
                        self.take_row()

    @contextmanager
    def _each_phase(self) -> Iterator[Expr]:
        w = self.w
        if self.is_split.const is False:
            yield w(self._last_phase)
            return
        with w.loop(w.select(self.is_split, 0, self._last_phase), self._last_phase + 1) as phase:
            yield phase

    # Operands

    def read_for_row(self, operand: Operand, start: Expr | None = None) -> Expr:
        start, stride = self._starts[operand] if start is None else start, self.rows.rows.strides[operand]
        if self._lanes_take_rows and self.schedule.units > 1:
            return read_lanes(self.w, operand, start, self._row, stride, self.rows.number)
        return operand.read(self.w, start + self._row * stride)

    def write_for_row(self, operand: Operand, value: Expr, start: Expr | None = None) -> None:
        start, stride = self._starts[operand] if start is None else start, self.rows.rows.strides[operand]
        if self._lanes_take_rows and self.schedule.units > 1:
            operand.write(self.w, lane_position(self.w, start, self._row, stride), value)
        else:
            operand.write(self.w, start + self._row * stride, value)

    def read(self, walk: Pass, block: Block, at: Expr, operand: Operand) -> Expr:
        stride = walk.columns.strides[operand]
        if self._lanes_take_rows:
            return self.read_for_row(operand, block.starts[operand] + at * stride)
        start = block.starts[operand] + self._row * self.rows.rows.strides[operand]
        return read_lanes(self.w, operand, start, at, stride, walk.number)

    def write(self, walk: Pass, block: Block, at: Expr, member: Member, value: Expr) -> None:
        operand = self.rows.operands.outputs[member]
        stride = walk.columns.strides[operand]
        if self._lanes_take_rows:
            self.write_for_row(operand, value, block.starts[operand] + at * stride)
        else:
            start = block.starts[operand] + self._row * self.rows.rows.strides[operand]
            operand.write(self.w, lane_position(self.w, start, at, stride), value)

    # Passes

    @contextmanager
    def each_block(self, walk: Pass, is_made: Expr, state: list[Expr]) -> Iterator[Block]:
        """The blocks of this cube's piece of the row. There are none unless the pass `is_made`."""
        w, schedule = self.w, self.schedule
        in_line = schedule.blocks_in_line(walk)
        count = walk.lines * in_line
        (share,) = w.branch(self.is_split, lambda: [ceil_div(count, schedule.pieces)], lambda: [count])
        first = self.piece * share
        with w.loop(first, w.select(is_made, count.min(first + share), 0), state=state) as number:
            starts = {operand: self._starts[operand] for operand in walk.columns.strides}
            if walk.outer:
                starts = offsets(w, number // in_line, walk.outer, starts)
                number %= in_line
            start = number * schedule.span
            yield Block(starts, start, walk.columns.size.min(start + schedule.span))

    def _partial_position(self, piece: Expr) -> Expr:
        """Neighbouring units reach neighbouring results."""
        w, rows, pieces = self.w, self.rows.rows.size, self.schedule.pieces
        first = w.cube_pos(2) * rows * pieces
        return first + w.select(self.schedule.team.equals(1), piece * rows + self._row, self._row * pieces + piece)

    def combine_pieces(self, reducer: Reducer, total: Total, count: Expr) -> Total:
        """Add this unit's share of the results of the first pieces."""
        w, total = self.w, list(total)
        if self.is_split.const is not False:
            with self.schedule.shared_loop(w, w(0), w.select(self.is_split & self.has_row, count, 0), total) as piece:
                total[:] = reducer.combine(total, self._partials.read(reducer.member, self._partial_position(piece)))
        return total

    def over_team(self, reducer: Reducer, total: Total) -> Total:
        return reducer.over_team(total, self.schedule.team, self.schedule.units, self.schedule.plane_dim)

    @contextmanager
    def in_first_unit(self, condition: Expr) -> Iterator[None]:
        with self.w.when(condition & self.has_row), self.w.when(self.schedule.place_in_team(self.w).equals(0)):
            yield

    def leave_partial(self, reducer: Reducer, total: Total, phase: int) -> None:
        if self.is_split.const is not False:
            with self.in_first_unit(self.phase.equals(phase)):
                self._partials.write(reducer.member, self._partial_position(self.piece), total)
