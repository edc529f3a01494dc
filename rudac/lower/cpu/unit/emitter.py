"""A plane of units as the lanes of a vector: its arithmetic, and its divergent control flow, by masks.

A value whose lanes lie at known offsets from lane 0, such as a uniform one or a run of indices, is held as the scalar
of lane 0. Any other is held as a vector.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from rudac.ir.accessors import Branch, Loop
from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import I64, U64, accumulator
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.cpu.code import any_lane, every_lane, first_lane
from rudac.lower.cpu.unit.tails import first_lanes
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Code, Register, likely, select
from rudac.lower.passes.uniformity import Scope, Uniformity
from rudac.targets.cpus import Cpu

#: A divergent branch or loop gets a second copy, without masks, for when all lanes agree. Only so many may nest,
#: because each doubles the code.
_MAX_DIVERGENCE_DEPTH = 3
#: With a step up to this, a lane whose first index has wrapped would make more trips than anyone can wait for.
_MAX_RUN_STEP = 1 << 16


class _MaskedLoopState(NamedTuple):
    """What a loop carries when its lanes may leave it at different trips."""

    #: The lanes that make this trip.
    mask: Register
    #: The index and the loop's parameters.
    params: list[Register]
    #: For each lane, the results after the last trip that it made.
    results: list[Register]

    @classmethod
    def unflatten(cls, registers: list[Register], loop: Loop) -> "_MaskedLoopState":
        """From the state of a `Code.while_loop`, which has whether to go on in front."""
        _, mask, *rest = registers
        count = len(loop.body.params)
        return cls(mask, rest[:count], rest[count:])


class PlaneEmitter(KernelEmitter):
    def __init__(self, code: Code, uniformity: Uniformity, cpu: Cpu) -> None:
        super().__init__(code)
        self.cpu = cpu
        self.uniformity = uniformity
        self.width = uniformity.plane_dim
        #: The lanes that are active, of which there is always at least one. None if all are.
        self.mask: Register | None = None
        #: The number of active lanes, if they are known to be the first few.
        self.tail: Register | None = None
        self._divergence_depth = 0

    # Values

    def is_vector(self, value: Value) -> bool:
        return self.uniformity.lane_offsets(value) is None

    def is_uniform(self, *values: Value) -> bool:
        """Whether all lanes of the plane hold the same."""
        return self.uniformity.scope(*values) < Scope.UNIT

    def lanes(self, value: Value) -> Register:
        """What each lane holds: a vector, or a scalar if they all hold the same."""
        register = self.scalar(value)
        offsets = self.uniformity.lane_offsets(value)
        return register + self.code.constant(offsets, I64) if offsets and any(offsets) else register

    def define(self, value: Value, lanes: Register) -> None:
        """The inverse of `lanes`."""
        if self.is_vector(value):
            self.scalars[value] = lanes.broadcast(self.width)
        else:
            self.scalars[value] = lanes.lane(0) if lanes.lanes else lanes

    def visit(self, op: Op) -> None:
        if op.name in ELEMENTWISE and any(map(self.is_vector, (op.result, *op.args))):
            self.define(op.result, compute(op, [self.lanes(arg) for arg in op.args]))
        else:
            super().visit(op)

    def pass_values(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        return [
            self.lanes(value).broadcast(self.width) if self.is_vector(receiver) else self.scalar(value)
            for value, receiver in zip(values, receivers, strict=True)
        ]

    def emit_shuffle(self, op: Op) -> None:
        value, lane = op.args
        source, picks = self.lanes(value), self.lanes(lane)
        if not source.lanes:
            result = source
        elif not picks.lanes:
            result = source.lane(picks & (self.width - 1))
        elif constant_picks := self.uniformity.lane_values(lane):
            result = source.shuffle([int(pick) % self.width for pick in constant_picks])
        else:
            picks &= self.width - 1
            result = source
            for position in range(self.width):
                result = result.with_lane(position, source.lane(picks.lane(position)))
        self.define(op.result, result)

    # Masks

    def active(self, flags: Register) -> Register:
        """The active lanes in which the flag holds."""
        return flags.broadcast(self.width) if self.mask is None else self.mask & flags

    @contextmanager
    def _diverged(self, mask: Register | None, tail: Register | None = None) -> Iterator[None]:
        """Emit one copy of a divergent branch or loop, under this mask."""
        outer = self.mask, self.tail
        self.mask, self.tail = mask, tail
        self._divergence_depth += 1
        yield
        self._divergence_depth -= 1
        self.mask, self.tail = outer

    def _may_add_unmasked_copy(self) -> bool:
        return self.mask is None and self._divergence_depth < _MAX_DIVERGENCE_DEPTH

    def check_lanes(self, op: Op, is_fine: Register) -> None:
        """Note a fault unless every active lane is fine."""
        if "site" in op.attrs:
            self.note_fault(op, any_lane(self.active(~is_fine)) if is_fine.lanes else ~is_fine)

    def emit_check(self, op: Op) -> None:
        condition, *values = op.args
        if not (values and "site" in op.attrs):
            self.check_lanes(op, self.lanes(condition))
            return
        faulty = self.active(~self.lanes(condition))

        def show_first() -> None:
            lane = first_lane(faulty)
            self.show_values(op, [self.lanes(value).broadcast(self.width).lane(lane) for value in values])

        self.code.if_else(likely(~any_lane(faulty)), lambda: None, show_first)

    # Branches

    def emit_if(self, op: Op) -> None:
        branch = Branch(op)
        if self.is_uniform(branch.condition):
            super().emit_if(op)
            return
        unmasked = []
        # If each lane's condition is a known constant, the lanes never agree.
        if self._may_add_unmasked_copy() and not self.uniformity.lane_values(branch.condition):
            unmasked = [(arm, truth) for arm, truth in branch.arms if arm.statements]
        self.bind(op.results, self._divergent_branch(branch, unmasked))

    def _divergent_branch(self, branch: Branch, unmasked: list[tuple[Block, bool]]) -> list[Register]:
        """Try each of the `unmasked` arms, in case all lanes take it. Failing that, run both arms under masks."""
        if unmasked:
            (arm, truth), *others = unmasked
            with self._diverged(None):
                all_take_it = likely(self._holds_in_all_lanes(branch.condition, truth))
                otherwise = partial(self._divergent_branch, branch, others)
                return self.code.if_else(all_take_it, partial(self.visit_arm, branch.op, arm), otherwise)
        condition = self.lanes(branch.condition)
        then_mask, otherwise_mask = self.active(condition), self.active(~condition)
        then_results = self._masked_arm(branch, branch.then, then_mask)
        otherwise_results = self._masked_arm(branch, branch.otherwise, otherwise_mask)
        return [select(condition, yes, no) for yes, no in zip(then_results, otherwise_results, strict=True)]

    def _masked_arm(self, branch: Branch, arm: Block, mask: Register) -> list[Register]:
        """An arm that no lane takes is skipped."""
        with self._diverged(mask):
            if not arm.statements:
                return self.visit_arm(branch.op, arm)
            unused = [self.code.constant(0, accumulator(result.dtype), self.width) for result in branch.results]
            return self.code.if_else(any_lane(mask), partial(self.visit_arm, branch.op, arm), lambda: unused)

    def _holds_in_all_lanes(self, condition: Value, truth: bool) -> Register:
        """A scalar that is true only if the condition has that truth in every lane."""
        negation = condition.defined_by("not")
        if negation and negation.args[0] in self.scalars:
            return self._holds_in_all_lanes(negation.args[0], not truth)
        # `index < limit`, which is also `not (limit <= index)`, needs only lane 0 if the others' offsets are known.
        comparison = condition.defined_by("lt" if truth else "le")
        if comparison and all(arg in self.scalars for arg in comparison.args if arg.op):
            index, limit = comparison.args if truth else reversed(comparison.args)
            offsets = self.uniformity.lane_offsets(index)
            if index.dtype is I64 and offsets and min(offsets) == 0 and self.is_uniform(limit):
                first, end = self.scalar(index), self.scalar(limit)
                return (first < end) & self.code.integer(max(offsets)).in_range(end - first)
        return every_lane(self.lanes(condition) if truth else ~self.lanes(condition))

    # Loops

    def emit_for(self, op: Op) -> None:
        if self.uniformity.exit_scope(op) < Scope.UNIT:
            super().emit_for(op)
            return
        loop = Loop(op)
        params = [self.scalar(loop.start), *self.pass_values(loop.inits, loop.params)]
        if self._takes_runs(loop):
            self.bind(op.results, self._runs(loop, params))
        else:
            self.bind(op.results, self._masked_trips(loop, self._unmasked_trips(loop, params)))

    def _is_counted(self, loop: Loop) -> bool:
        return loop.condition.const is True and self.is_uniform(loop.stop) and self._may_add_unmasked_copy()

    def _takes_runs(self, loop: Loop) -> bool:
        """Whether each trip takes consecutive indices that no other does, so that only the last can be partial."""
        is_run = self.uniformity.lane_offsets(loop.start) == list(range(self.width))
        return is_run and self._is_counted(loop) and 1 < self.width <= loop.step.const <= _MAX_RUN_STEP

    def _runs(self, loop: Loop, params: list[Register]) -> list[Register]:
        """The whole trips, and then one for the tail. Returns the loop's results."""
        code, step = self.code, loop.step.const
        start, *state = params
        stop = self.scalar(loop.stop)
        length = select(start < stop, stop - start, 0).bitcast(U64)
        trips = select(length >= self.width, (length - self.width) // step + 1, 0).bitcast(I64)
        with self._diverged(None), code.for_loop(0, trips, state=state) as trip:
            _, *state[:] = self.visit_iteration(loop.op, [start + trip * step, *state])
        self.bind(loop.params, state)
        before = self.pass_values(loop.params, loop.results)
        tail = length.bitcast(I64) - trips * step

        def last_trip() -> list[Register]:
            mask = first_lanes(tail, self.width)
            with self._diverged(mask, tail):
                self.visit_iteration(loop.op, [start + trips * step, *state])
            after = self.pass_values(loop.updates, loop.results)
            return [select(mask, new, old) for new, old in zip(after, before, strict=True)]

        return code.if_else(tail > 0, last_trip, lambda: before)

    def _unmasked_trips(self, loop: Loop, params: list[Register]) -> list[Register]:
        """Until the last lane reaches the end, or its next index would wrap, a loop with no `break` needs no mask.

        Takes and returns the index and the loop's parameters.
        """
        offsets = self.uniformity.lane_offsets(loop.start)
        if not (self._is_counted(loop) and offsets and min(offsets) == 0):
            return params
        last_lane, highest = max(offsets), I64.max - loop.step.const
        stop = self.scalar(loop.stop)
        stop = select(stop < highest, stop, highest)
        first_lane_stop = select(stop < I64.min + last_lane, I64.min, stop - last_lane)
        with self._diverged(None):
            return self.iterate_until(loop.op, first_lane_stop, params)

    def _masked_trips(self, loop: Loop, params: list[Register]) -> list[Register]:
        """Go on while any lane does. Returns the loop's results."""
        self.bind(loop.body.params, params)
        mask = self.active(self.lanes(loop.index) < self.lanes(loop.stop))
        state = [any_lane(mask), mask, *params, *self.pass_values(loop.params, loop.results)]
        with self.code.while_loop(state):
            mask, params, results = _MaskedLoopState.unflatten(state, loop)
            with self._diverged(mask):
                params = self.visit_iteration(loop.op, params)
            latest = self.pass_values(loop.updates, loop.results)
            results = [select(mask, new, old) for new, old in zip(latest, results, strict=True)]
            remaining = self.lanes(loop.stop) - self.lanes(loop.index)
            mask &= self.lanes(loop.condition) & self.code.integer(loop.step.const).in_range(remaining)
            state[:] = any_lane(mask), mask, *params, *results
        return _MaskedLoopState.unflatten(state, loop).results
