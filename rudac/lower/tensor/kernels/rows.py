"""How a group that reduces or scans goes over its rows: in passes, by teams of units, and perhaps in pieces."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rudac.lower.tensor.groups import Group, Member
from rudac.lower.tensor.kernels.axes import Axis, contiguous_axis, group_axis, merge, with_last
from rudac.lower.tensor.kernels.elements import Operand, Operands, cone
from rudac.lower.tensor.writer import Expr, Writer, ceil_div


class Pass(NamedTuple):
    """One walk along a row. The row is a line along `columns` for each place along the `outer` axes."""

    #: The members that it reduces, scans or stores.
    sinks: list[Member]
    outer: list[Axis]
    columns: Axis
    #: The group's axis that `columns` started from.
    number: int

    @property
    def lines(self) -> Expr:
        return self.columns.size.writer.product(axis.size for axis in self.outer)


class Rows:
    """A group's rows and passes. The last passes store, and each of the others reduces."""

    def __init__(self, w: Writer, group: Group) -> None:
        self.w = w
        self.group = group
        self.operands = Operands(w, group)
        self.per_row = [member for member in group.members if group.is_per_row(member)]
        self.passes = [self._make_pass(sinks) for sinks in self._sinks_by_pass()]
        self.everything = [*self.operands.sources(group.members), *self.operands.outputs.values()]

        first = self.passes[0]
        tensors = [x for x in first.columns.strides if x.buffer is not None]
        widest = sorted(tensors, key=lambda operand: -len(operand.layout))
        numbers = with_last(group.rows, contiguous_axis(widest, group.rows))
        axes = [group_axis(w, number, group.last.sizes[number], self.everything) for number in numbers]
        rows, outer = merge(w, axes, self.everything)
        self.rows, self.outer = rows.on_host(), [axis.on_host() for axis in outer]
        #: The group's axis that `rows` started from.
        self.number = numbers[-1] if numbers else None
        #: Whether the elements of a column lie side by side in the main input, and not those of a row.
        self.is_column_major = any(x.is_contiguous(self.number) and first.number in x.layout for x in widest[:1])

        self.longest, self.most = w(0), w(0)
        for walk in self.passes:
            self.longest = self.longest.max(walk.columns.size)
            self.most = self.most.max(walk.lines * walk.columns.size)

    def _sinks_by_pass(self) -> list[list[Member]]:
        """Members share a pass if they have the same sizes, and wait for as many reductions in a row."""
        depths: dict[Member, int] = {}
        passes: list[tuple[int, list[Member]]] = []
        for member in self.group.members:
            depths[member] = max((depths[x] + x.is_reduction for x in member.producers.values()), default=0)
            if member.is_reduction or (member.is_stored and member not in self.per_row):
                depth = depths[member] if member.is_reduction else len(self.group.members)
                sinks = next((x for at, x in passes if at == depth and x[0].shape == member.shape), None)
                if sinks is None:
                    passes.append((depth, [member]))
                else:
                    sinks.append(member)
        return [sinks for _, sinks in sorted(passes, key=lambda item: item[0])]

    def _make_pass(self, sinks: list[Member]) -> Pass:
        operands = self.operands.sources(self.elements_of(sinks))
        operands += [self.operands.outputs[member] for member in sinks if not member.is_reduction]
        tensors = [operand for operand in operands if operand.buffer is not None]
        numbers = with_last(self.group.columns, contiguous_axis(tensors, self.group.columns))
        axes = [group_axis(self.w, number, sinks[0].sizes[number], operands) for number in numbers]
        columns, outer = merge(self.w, axes, operands)
        return Pass(sinks, [axis.on_host() for axis in outer], columns.on_host(), numbers[-1])

    def elements_of(self, sinks: list[Member]) -> list[Member]:
        """The members that a pass computes for each element."""
        return cone(sinks, known={member for member in self.per_row if member not in sinks})


class Schedule(NamedTuple):
    """A cube's units form teams, and each team takes a row. Its units take the row's elements in turn."""

    units: int
    plane_dim: int
    #: The logarithm of the units in a team.
    team_bits: Expr
    #: The elements that a unit takes from a block. A block's total is formed first, and then joins that of the row.
    trips: int
    #: A row is cut into so many pieces, each for another cube.
    pieces: Expr
    #: The rows that each team takes, one after the other.
    steps: Expr

    @property
    def team(self) -> Expr:
        return self.team_bits.writer(1) << self.team_bits

    @property
    def teams(self) -> Expr:
        return self.team_bits.writer(self.units) >> self.team_bits

    @property
    def span(self) -> Expr:
        """The elements in a block."""
        return self.team * self.trips

    def blocks_in_line(self, walk: Pass) -> Expr:
        return (walk.columns.size + (self.span - 1)) >> (self.team_bits + (self.trips.bit_length() - 1))

    def cubes_for(self, rows: Expr) -> Expr:
        return ceil_div(rows, self.teams * self.steps)

    def place_in_team(self, w: Writer) -> Expr:
        if self.team.const == self.units:
            return w.unit_pos()
        return w.unit_pos() & (self.team - 1)

    @contextmanager
    def each_row(self, w: Writer, count: Expr) -> Iterator[Expr]:
        """Gives this team's row. Past the last, a team may have none."""
        own = w(0) if self.team.const == self.units else w.unit_pos() >> self.team_bits
        if self.steps.const == 1:
            yield w.cube_pos(0) * self.teams + own
            return
        first = w.cube_pos(0) * self.steps
        with w.loop(first, ceil_div(count, self.teams).min(first + self.steps)) as step:
            yield step * self.teams + own

    @contextmanager
    def shared_loop(self, w: Writer, start: Expr, stop: Expr, state: list[Expr]) -> Iterator[Expr]:
        """A loop whose trips go to the units of a team in turn."""
        first = start + self.place_in_team(w)
        if self.team.const is not None:
            with w.loop(first, stop, int(self.team.const), state) as index:
                yield index
        else:
            with w.loop(0, (stop - first + (self.team - 1)) >> self.team_bits, state=state) as trip:
                yield first + (trip << self.team_bits)


def read_lanes(w: Writer, operand: Operand, start: Expr, index: Expr, stride: Expr, axis: int | None) -> Expr:
    """The element at `start + index * stride`, where the index rises by one from each lane of a plane to the next."""
    if stride.const is None and operand.is_contiguous(axis) and not w.machine.is_gpu:
        # The stride is 0 or 1. Unless each case has its own read, a CPU would gather.
        return w.branch(stride.equals(1), lambda: [operand.read(w, start + index)], lambda: [operand.read(w, start)])[0]
    return operand.read(w, lane_position(w, start, index, stride))


def lane_position(w: Writer, start: Expr, index: Expr, stride: Expr) -> Expr:
    """On a CPU, only scalars are multiplied in a loop. The lanes' own offsets are the same in every trip."""
    if stride.const is not None or w.machine.is_gpu:
        return start + index * stride
    lane = w.unit_pos()
    return start + (index - lane) * stride + lane * stride
