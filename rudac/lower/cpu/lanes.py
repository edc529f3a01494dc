"""A plane of units as the lanes of a vector: arithmetic, and control flow by masks.

A value whose lanes follow a known pattern, such as a uniform one or a run of indices, is held as the scalar of lane 0.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import I64, accumulator
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.cpu.code import any_lane, every_lane
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.text import Code, Register, likely, select
from rudac.lower.passes.spread import Level, Spreads

#: A divergent branch or loop gets a second copy, without masks, for when all lanes agree. Only so many nest.
_MAX_COPIES = 3


class Lanes(KernelEmitter):
    """`mask` has the lanes that are active, of which there is always one. It is None if all are."""

    def __init__(self, code: Code, spreads: Spreads) -> None:
        super().__init__(code)
        self.spreads, self.width = spreads, spreads.width
        self.mask: Register | None = None
        self._copies = 0

    def lanes(self, value: Value) -> Register:
        """What each lane holds: a vector, or a scalar if they all hold the same."""
        held, pattern = self.scalar(value), self.spreads.pattern(value)
        return held + self.code.constant(pattern, I64) if pattern and any(pattern) else held

    def define(self, value: Value, lanes: Register) -> None:
        is_scalar = self.spreads.pattern(value) is not None
        self.scalars[value] = lanes.spread(self.width) if not is_scalar else lanes.lane(0) if lanes.lanes else lanes

    def active(self, flags: Register) -> Register:
        return flags.spread(self.width) if self.mask is None else self.mask & flags

    @contextmanager
    def under(self, mask: Register | None) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        self._copies += 1
        yield
        self.mask = outer
        self._copies -= 1

    def op(self, op: Op) -> None:
        if op.name in ELEMENTWISE and None in map(self.spreads.pattern, (op.result, *op.args)):
            self.define(op.result, compute(op, [self.lanes(arg) for arg in op.args]))
        else:
            super().op(op)

    def hand_over(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        return [
            self.lanes(value).spread(self.width) if self.spreads.pattern(receiver) is None else self.scalar(value)
            for value, receiver in zip(values, receivers, strict=True)
        ]

    def note_lanes(self, op: Op, fine: Register) -> None:
        """Note a fault unless every active lane is fine."""
        if "site" in op.attrs:
            self.note_fault(op, any_lane(self.active(~fine) if fine.lanes else ~fine))

    def emit_check(self, op: Op) -> None:
        self.note_lanes(op, self.lanes(op.args[0]))

    def emit_shuffle(self, op: Op) -> None:
        (held, lane), known = map(self.lanes, op.args), self.spreads.lanes(op.args[1])
        if held.lanes and not lane.lanes:
            held = held.lane(lane & self.width - 1)
        elif held.lanes and known:
            held = held.shuffle([pick % self.width for pick in known])
        elif held.lanes:
            source, picks = held, lane & self.width - 1
            for at in range(self.width):
                held = held.with_lane(at, source.lane(picks.lane(at)))
        self.define(op.result, held)

    def _surely(self, condition: Value, truth: bool) -> Register:
        """A scalar that is true only if the condition has that truth in every lane."""
        op = condition.op
        if op and op.name == "not" and op.args[0] in self.scalars:
            return self._surely(op.args[0], not truth)
        if op and op.name == ("lt" if truth else "le") and all(arg in self.scalars for arg in op.args if arg.op):
            less, more = op.args if truth else op.args[::-1]
            pattern = self.spreads.pattern(less)
            if less.dtype is I64 and pattern and min(pattern) == 0 and self.spreads.level(more) < Level.UNIT:
                first, limit = self.scalar(less), self.scalar(more)
                return (first < limit) & self.code.integer(max(pattern)).indexes(limit - first)
        return every_lane(self.lanes(condition) if truth else ~self.lanes(condition))

    def _masked_arm(self, op: Op, region: Block, mask: Register) -> list[Register]:
        with self.under(mask):
            if len(region.ops) == 1:
                return self.arm(op, region)
            unused = [self.code.constant(0, accumulator(result.dtype), self.width) for result in op.results]
            return self.code.branch(any_lane(mask), partial(self.arm, op, region), lambda: unused)

    def _diverge(self, op: Op, copied: list[bool]) -> list[Register]:
        """`copied` lists the arms, by their truth, that get a copy without masks."""
        if copied:
            with self.under(None):
                whole, rest = partial(self.arm, op, op.regions[not copied[0]]), partial(self._diverge, op, copied[1:])
                return self.code.branch(likely(self._surely(op.args[0], copied[0])), whole, rest)
        condition = self.lanes(op.args[0])
        masks = self.active(condition), self.active(~condition)
        arms = [self._masked_arm(op, region, mask) for region, mask in zip(op.regions, masks, strict=True)]
        return [select(condition, yes, no) for yes, no in zip(*arms, strict=True)]

    def emit_if(self, op: Op) -> None:
        if self.spreads.level(op.args[0]) < Level.UNIT:
            return super().emit_if(op)
        may_agree = self.mask is None and self._copies < _MAX_COPIES and not self.spreads.lanes(op.args[0])
        copied = [truth for truth in (True, False) if may_agree and len(op.regions[not truth].ops) > 1]
        self.receive(op.results, self._diverge(op, copied))

    def emit_for(self, op: Op) -> None:
        if self.spreads.exit_level(op) < Level.UNIT:
            return super().emit_for(op)
        (body,), code, (start, stop, step) = op.regions, self.code, op.args[:3]
        state = [self.scalar(start), *self.hand_over(op.args[3:], body.params[1:])]
        pattern, together = self.spreads.pattern(start), self.spreads.level(stop, body.yields[0]) < Level.UNIT
        may_copy = self.mask is None and self._copies < _MAX_COPIES
        if may_copy and pattern and min(pattern) == 0 and together and body.yields[0].const:
            # Until the last lane reaches the end, or its next index would wrap, no mask is needed.
            limit, reach, highest = self.scalar(stop), max(pattern), I64.max - step.const
            limit = select(limit < highest, limit, highest)
            with self.under(None):
                state = self.count(op, select(limit < I64.min + reach, I64.min, limit - reach), state)
        self.receive(body.params, state)
        going = self.active(self.lanes(body.params[0]) < self.lanes(stop))
        count, state = len(state), [any_lane(going), going, *state, *self.hand_over(body.params[1:], op.results)]
        with code.repeat(state), self.under(going := state[1]):
            carried = self.trip(op, state[2 : 2 + count])
            latest = self.hand_over(body.yields[1:], op.results)
            results = [select(going, new, old) for new, old in zip(latest, state[2 + count :], strict=True)]
            left = self.lanes(stop) - self.lanes(body.params[0])
            going &= self.lanes(body.yields[0]) & code.integer(step.const).indexes(left)
            state[:] = any_lane(going), going, *carried, *results
        self.receive(op.results, state[2 + count :])
