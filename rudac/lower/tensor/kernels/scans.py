"""The kernel of a scan. If rows are in pieces, a first phase reduces each piece, and the second starts from those."""

from functools import partial

from rudac.lower.tensor.groups import Group
from rudac.lower.tensor.kernels import row_schedules
from rudac.lower.tensor.kernels.elements import Elements
from rudac.lower.tensor.kernels.reducers import Reducer, Total
from rudac.lower.tensor.kernels.row_kernel import Block, Partials, RowKernel
from rudac.lower.tensor.kernels.rows import Rows
from rudac.lower.tensor.writer import Expr, Writer


class _ScanKernel(RowKernel):
    def take_row(self) -> None:
        w, schedule = self.w, self.schedule
        (walk,) = self.rows.passes
        reducer = Reducer(w, self.rows.group.last)
        carry = reducer.empty()
        if self.is_split.const is not False:
            carry = self.over_team(reducer, self.combine_pieces(reducer, carry, self.piece * self.phase))
        with (
            self.each_block(walk, w(True), carry) as block,
            w.loop(0, (block.stop - block.start + (schedule.team - 1)) >> schedule.team_bits, state=carry) as trip,
        ):
            at = block.start + (trip << schedule.team_bits) + schedule.place_in_team(w)
            carry[:] = self._step(reducer, carry, block, at)
        self.leave_partial(reducer, carry, phase=0)

    def _step(self, reducer: Reducer, carry: Total, block: Block, at: Expr) -> Total:
        """Take an element in each unit of the team, and return the total up to the last of them."""
        w, (walk,) = self.w, self.rows.passes
        exists = w(True) if self.schedule.team.const == 1 else self.has_row & (at < block.stop)
        elements = Elements(w, self.rows.operands, partial(self.read, walk, block, at))
        own = w.branch(exists, lambda: [elements.compute(reducer.member)], reducer.empty)
        (total,) = reducer.combine(carry, self._scan_team(reducer, own))
        with w.when(exists & self.phase.equals(1)):
            self.write(walk, block, at, reducer.member, total)
        if self.schedule.team.const == 1:
            return [total]
        return [w.shuffle(total, w.unit_pos() | (self.schedule.team - 1))]

    def _scan_team(self, reducer: Reducer, total: Total) -> Total:
        """A Hillis-Steele scan."""
        w, plane_dim = self.w, self.schedule.plane_dim
        if self.schedule.team.const == 1:
            return total
        w.do("sync_plane")
        for power in range(plane_dim.bit_length() - 1):
            lower = [w.shuffle(total[0], (w.unit_pos() - (1 << power)) & (plane_dim - 1))]
            total = reducer.choose(self.schedule.place_in_team(w) >= 1 << power, reducer.combine(lower, total), total)
        return total


def launch_scan(w: Writer, group: Group) -> None:
    rows = Rows(w, group)
    schedule = row_schedules.for_scan(rows)
    _ScanKernel(rows, schedule, Partials(rows, schedule.pieces), last_phase=1).launch()
