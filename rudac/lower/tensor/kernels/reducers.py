"""The arithmetic of reductions, and how the units of a team put theirs together."""

from dataclasses import dataclass

from rudac.ir.arithmetic import identity
from rudac.ir.dtypes import I64, DType
from rudac.lower.tensor.groups import Member
from rudac.lower.tensor.writer import Expr, Writer

#: A running result. That of an argmin or an argmax is the extreme and its index.
Total = list[Expr]


@dataclass(frozen=True)
class Reducer:
    w: Writer
    member: Member

    @property
    def _kind(self) -> str:
        return self.member.op.attrs["kind"].removeprefix("arg")

    @property
    def _gives_index(self) -> bool:
        return self._kind != self.member.op.attrs["kind"]

    @property
    def dtypes(self) -> list[DType]:
        dtype = self.member.inputs[0].buffer.dtype
        return [dtype, I64] if self._gives_index else [dtype]

    @property
    def is_rounded_sum(self) -> bool:
        return self._kind == "add" and self.dtypes[0].is_float

    def empty(self) -> Total:
        total = [self.w(identity(self._kind, self.dtypes[0]), self.dtypes[0])]
        return [*total, self.w(I64.max)] if self._gives_index else total

    def single(self, element: Expr, index: Expr) -> Total:
        return [element, index] if self._gives_index else [element]

    def result(self, total: Total) -> Expr:
        return total[-1]

    def combine(self, first: Total, second: Total) -> Total:
        """In any order, an argmin or an argmax keeps the first NaN, or else the first extreme."""
        w = self.w
        if not self._gives_index:
            return [w.apply(self._kind, first[0], second[0])]
        (old, old_index), (new, new_index) = first, second
        is_better = new < old if self._kind == "min" else new > old
        is_tie = new.equals(old)
        if new.dtype.is_float:
            is_better |= new.differs(new) & old.equals(old)
            is_tie |= new.differs(new) & old.differs(old)
        return self.choose(is_better | (is_tie & (new_index < old_index)), second, first)

    def choose(self, condition: Expr, yes: Total, no: Total) -> Total:
        return [self.w.select(condition, a, b) for a, b in zip(yes, no, strict=True)]

    # Totals of many blocks

    def empty_compensated(self) -> Total:
        """A sum of floats also carries what its roundings have lost, so its error does not grow with the length."""
        return self.empty() * 2 if self.is_rounded_sum else self.empty()

    def add_block(self, compensated: Total, block: Total) -> Total:
        if not self.is_rounded_sum:
            return self.combine(compensated, block)
        before, lost = compensated
        term = block[0] + lost
        total = before + term
        lost = term - (total - before)
        # What an infinite sum has lost is infinite or NaN, and must not reach it.
        return [total, self.w.select((lost - lost).equals(0), lost, 0)]

    def without_compensation(self, compensated: Total) -> Total:
        return compensated[: len(self.dtypes)]

    # Teams

    def over_team(self, total: Total, team: Expr, units: int, plane_dim: int) -> Total:
        """The result of all the units of this one's team, whose size is a power of two. The whole cube takes part."""
        w = self.w
        if team.const == 1:
            return total
        lane = w.unit_pos() & (plane_dim - 1)
        w.do("sync_plane")
        for power in reversed(range(plane_dim.bit_length() - 1)):
            others = [w.shuffle(part, lane ^ (1 << power)) for part in total]
            total = self.choose(team > 1 << power, self.combine(total, others), total)
        if team.const == plane_dim:
            # Taking it from one lane shows that it is uniform.
            return [w.shuffle(part, 0) for part in total]
        if units == plane_dim:
            return total
        return w.branch(team > plane_dim, lambda: self._over_planes(total, team, units, plane_dim), lambda: total)

    def _over_planes(self, total: Total, team: Expr, units: int, plane_dim: int) -> Total:
        w, unit, bits = self.w, self.w.unit_pos(), plane_dim.bit_length() - 1
        arrays = [w.array("shared", units // plane_dim, dtype) for dtype in self.dtypes]
        with w.when((unit & (plane_dim - 1)).equals(0)):
            for array, part in zip(arrays, total, strict=True):
                w.write(array, unit >> bits, part)
        w.do("sync_cube")
        first = (unit - (unit & (team - 1))) >> bits
        total = self.empty()
        with w.loop(first, first + (team >> bits), state=total) as plane:
            total[:] = self.combine(total, [w.read(array, plane) for array in arrays])
        return total
