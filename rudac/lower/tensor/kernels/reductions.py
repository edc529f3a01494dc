"""The kernel of a group that reduces: a pass for each round of reductions, and then those that store."""

from contextlib import ExitStack
from functools import partial

from rudac.ir.core import Value
from rudac.lower.tensor.groups import Group, Member
from rudac.lower.tensor.kernels import row_schedules
from rudac.lower.tensor.kernels.elements import Elements, cone
from rudac.lower.tensor.kernels.reducers import Reducer, Total
from rudac.lower.tensor.kernels.row_kernel import Block, Partials, RowKernel
from rudac.lower.tensor.kernels.rows import Pass, Rows, Schedule
from rudac.lower.tensor.writer import Expr, Writer

#: A CPU keeps expensive values for later passes: so many of them, each for so many elements.
_MAX_KEPT_MEMBERS = 3
_KEPT_ELEMENTS = 1 << 17


def _producers(members: list[Member]) -> list[Member]:
    return list(dict.fromkeys(producer for member in members for producer in member.producers.values()))


def _kept_members(rows: Rows) -> dict[Member, int]:
    """The expensive members that a later pass needs again, each with the pass that first computes it.

    A GPU keeps none. It has arithmetic to spare, and rows in its shared memory would leave room for few cubes.
    """
    if rows.w.machine.is_gpu or len(rows.group.columns) > 1:
        return {}
    computed: dict[Member, int] = {}
    kept: dict[Member, int] = {}
    for number, walk in enumerate(rows.passes):
        members = rows.elements_of(walk.sinks)
        fresh = [member for member in members if member not in computed]
        for member in [*walk.sinks, *_producers(fresh)]:
            is_again = member.is_map and member in computed and len(kept) < _MAX_KEPT_MEMBERS
            if is_again and any(needed.is_expensive for needed in rows.elements_of([member])):
                kept[member] = computed[member]
        computed.update(dict.fromkeys(fresh, number))
    return kept


def _split_like(values: list[Expr], totals: list[Total]) -> list[Total]:
    remaining = iter(values)
    return [[next(remaining) for _ in total] for total in totals]


def _joined(totals: list[Total]) -> list[Expr]:
    return [part for total in totals for part in total]


class _ReductionKernel(RowKernel):
    def __init__(self, rows: Rows, schedule: Schedule, partials: Partials) -> None:
        self._reducing = [walk for walk in rows.passes if walk.sinks[0].is_reduction]
        super().__init__(rows, schedule, partials, last_phase=len(self._reducing))
        w = rows.w
        self._kept = _kept_members(rows)
        self._arrays: dict[Member, Value] = {}
        has_one_length = w.all(walk.columns.size.equals(rows.longest) for walk in rows.passes)
        self._keeps = w.on_host(~self.is_split & has_one_length & (rows.longest * schedule.teams <= _KEPT_ELEMENTS))

    def declare_arrays(self) -> None:
        for member in self._kept:
            self._arrays[member] = self.w.array("shared", _KEPT_ELEMENTS, member.out.buffer.dtype, uninitialised=True)

    def take_row(self) -> None:
        w, rows = self.w, self.rows
        per_row = Elements(w, rows.operands, self.read_for_row)
        with ExitStack() as later_phases:
            for phase, walk in enumerate(self._reducing):
                self._compute_per_row(walk, per_row)
                results = self._reduce(phase, per_row)
                later_phases.enter_context(w.when(self.phase > phase))
                per_row.known.update(zip(walk.sinks, results, strict=True))
            for number in range(len(self._reducing), len(rows.passes)):
                self._compute_per_row(rows.passes[number], per_row)
                self._store(number, per_row)
            if stored := [member for member in rows.per_row if member.is_stored]:
                with self.in_first_unit(self.piece.equals(0)):
                    per_row.fetch_for(stored)
                    for member in stored:
                        self.write_for_row(rows.operands.outputs[member], per_row.get(member))

    def _compute_per_row(self, walk: Pass, per_row: Elements) -> None:
        """Compute what a pass needs once for the row. A team without a row must not, since that could fault."""
        w = self.w
        producers = _producers(self.rows.elements_of(walk.sinks))
        needed = [x for x in producers if x in self.rows.per_row and x not in per_row.known]
        if needed:
            zeros = [w(0, member.out.buffer.dtype) for member in needed]
            values = w.branch(self.has_row, lambda: list(map(per_row.copy().get, needed)), lambda: zeros)
            per_row.known.update(zip(needed, values, strict=True))

    def _elements(self, number: int, block: Block, at: Expr, per_row: Elements) -> Elements:
        """The values at one place in a pass. What is kept is read from an earlier pass, or left for a later one."""
        w, walk = self.w, self.rows.passes[number]
        known = {source: value for source, value in per_row.known.items() if isinstance(source, Member)}
        elements = Elements(w, self.rows.operands, partial(self.read, walk, block, at), known.items())
        slot = at * self.schedule.teams + w.unit_pos() if self.schedule.team.const == 1 else at
        earlier = {member for member, first in self._kept.items() if first < number}
        members = cone(walk.sinks, known={*known, *earlier})
        needed = [*walk.sinks, *_producers(members)]
        if again := [member for member in dict.fromkeys(needed) if member in earlier]:
            values = w.branch(
                self._keeps,
                lambda: [w.read(self._arrays[member], slot) for member in again],
                lambda: list(map(elements.copy().get, again)),
            )
            elements.known.update(zip(again, values, strict=True))
        elements.fetch_for(walk.sinks)
        for member, first in self._kept.items():
            if first == number:
                value = elements.get(member)
                with w.when(self._keeps):
                    w.write(self._arrays[member], slot, value)
        return elements

    def _reduce(self, phase: int, per_row: Elements) -> list[Expr]:
        """Make a pass that reduces. The results are only those of the whole row in the later phases."""
        w, walk = self.w, self.rows.passes[phase]
        reducers = [Reducer(w, member) for member in walk.sinks]
        row_totals = [reducer.empty_compensated() for reducer in reducers]
        block_totals = [reducer.empty() for reducer in reducers]
        row_state, block_state = _joined(row_totals), _joined(block_totals)
        with self.each_block(walk, self.has_row & (~self.is_split | self.phase.equals(phase)), row_state) as block:
            with self.schedule.shared_loop(w, block.start, block.stop, block_state) as at:
                elements = self._elements(phase, block, at, per_row)
                totals = zip(reducers, _split_like(block_state, block_totals), strict=True)
                block_state[:] = _joined(
                    [x.combine(total, x.single(elements.compute(x.member), at)) for x, total in totals]
                )
            pairs = zip(_split_like(row_state, row_totals), _split_like(block_state, block_totals), strict=True)
            row_state[:] = _joined([x.add_block(*pair) for x, pair in zip(reducers, pairs, strict=True)])

        results = []
        finished = w.select(self.phase > phase, self.schedule.pieces, 0)
        for reducer, compensated in zip(reducers, _split_like(row_state, row_totals), strict=True):
            total = self.combine_pieces(reducer, reducer.without_compensation(compensated), finished)
            total = self.over_team(reducer, total)
            self.leave_partial(reducer, total, phase)
            results.append(reducer.result(total))
        return results

    def _store(self, number: int, per_row: Elements) -> None:
        walk = self.rows.passes[number]
        with (
            self.each_block(walk, self.has_row, []) as block,
            self.schedule.shared_loop(self.w, block.start, block.stop, []) as at,
        ):
            elements = self._elements(number, block, at, per_row)
            for member in walk.sinks:
                self.write(walk, block, at, member, elements.get(member))


def launch_reductions(w: Writer, group: Group) -> None:
    rows = Rows(w, group)
    choices = row_schedules.for_reductions(rows)
    pieces = w(1)
    for is_taken, schedule in choices:
        pieces = w.select(is_taken, schedule.pieces, pieces)
    partials = Partials(rows, pieces)
    for is_taken, schedule in choices:
        if is_taken.const is not False:
            with w.when(is_taken):
                kernel = _ReductionKernel(rows, schedule, partials)
                kernel.launch(ends_in_pieces=not rows.passes[-1].sinks[0].is_reduction)
