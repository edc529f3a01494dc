"""The host's scalars. None depends on a tensor's elements, so the backward pass finds them by computing them again."""

from collections.abc import Iterable, Sequence

from rudac.ir.accessors import Loop, View, carried, host_ops
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Value, constant
from rudac.ir.ops import CONTROL_FLOW, ELEMENTWISE


class Scalars:
    """The copy of each of the forward pass's scalars. One that has none is still in scope, and stands for itself."""

    def __init__(self, builder: Builder, keeps_checks: bool = False) -> None:
        self._builder = builder
        self._keeps_checks = keeps_checks
        self.copies: dict[Value, Value] = {}

    def __call__(self, value: Value) -> Value:
        return self.copies.get(value, value)

    def view(self, view: View) -> View:
        """The same layout in the same buffer."""
        sizes, strides = [*map(self, view.sizes)], [*map(self, view.strides)]
        return View(view.buffer, self(view.valid), self(view.offset), sizes, strides)

    def repeat(self, ops: Iterable[Op]) -> None:
        """Emit the ops' arithmetic again, with its loops and branches, and without any tensor."""
        for op in ops:
            if op.name in ELEMENTWISE:
                self.copies[op.result] = self._builder.apply(op.name, *map(self, op.args), dtype=op.result.dtype)
            elif op.name in CONTROL_FLOW:
                self._repeat_control_flow(op)
            elif op.name == "require" and self._keeps_checks:
                self._builder.clone(op, self.copies)

    def _repeat_control_flow(self, op: Op) -> None:
        results = _scalars(op.results)
        if not results and not self._keeps_checks:
            return
        regions = []
        for region in op.regions:
            params = _scalars(region.params)
            with self._builder.inside(Block([Value(param.type) for param in params])) as copy:
                self.copies.update(zip(params, copy.params, strict=True))
                self.repeat(region.statements)
                self._builder.emit("yield", [*map(self, _scalars(region.yields))])
            regions.append(copy)
        args, types = [*map(self, _scalars(op.args))], [result.type for result in results]
        self.copies.update(zip(results, self._builder.emit(op.name, args, types, regions).results, strict=True))


def _scalars(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.type.is_scalar]


def carry_index(op: Op) -> tuple[Value, Value | None]:
    """Give a loop or a branch one more result, and a loop a parameter for it. The caller adds what flows into them."""
    op.results.append(Value(INDEX, op))
    if op.name != "for":
        return op.results[-1], None
    Loop(op).body.params.append(Value(INDEX))
    return op.results[-1], Loop(op).params[-1]


class RunningTotal:
    """A host variable. Its additions are emitted first, and `thread` then carries it through loops and branches."""

    def __init__(self) -> None:
        self._additions: set[Op] = set()

    def add(self, builder: Builder, amount: Value) -> Value:
        """Returns the new total."""
        op = builder.emit("add", [constant(0), amount], [INDEX])
        self._additions.add(op)
        return op.result

    def thread(self, ops: Sequence[Op], total: Value) -> Value:
        """Start at `total` before the ops. Returns the total after them."""
        for op in ops:
            if op in self._additions:
                op.args[0], total = total, op.result
            elif op.name in CONTROL_FLOW and not self._additions.isdisjoint(host_ops(Block(ops=[op]))):
                result, param = carry_index(op)
                if param:
                    op.args.append(total)
                for region in op.regions:
                    region.yields.append(self.thread(region.statements, param or total))
                total = result
        return total


def count_trips(loop: Loop) -> Value:
    """Make a loop count its trips, since it may end early."""
    trips = RunningTotal()
    step = Builder(Block())
    trips.add(step, constant(1))
    loop.body.ops[:0] = step.block.ops
    return trips.thread([loop.op], constant(0))


class TripState:
    """Finds the scalars that a loop carries into each trip, for a backward pass that meets the trips from the last.

    The host has no memory to record them in, and starting again for each of n trips would take n * n / 2 steps. So
    the backward loop carries a checkpoint, which it moves back by about sqrt(n) trips whenever it has passed it.
    """

    def __init__(
        self, builder: Builder, scalars: Scalars, loop: Loop, results: Sequence[Value], spacing: Value
    ) -> None:
        """`results` stand for the carried scalars that are wanted."""
        self._builder = builder
        self._scalars = scalars
        self._loop = loop
        self._spacing = spacing
        items = [item for item in carried(loop.op) if item.result in results]
        self._params = [item.param for item in items if item.param]
        self._inits = [scalars(item.sources[0]) for item in items]
        self._updates = [item.sources[1] for item in items]
        #: What the backward loop starts with: the number of a trip, and the scalars before that trip.
        self.first_checkpoint = [constant(-1), *self._inits] if items else []

    def _begin(self, trip: Value, state: Sequence[Value]) -> None:
        apply, loop = self._builder.apply, self._loop
        self._scalars.copies[loop.index] = apply("add", self._scalars(loop.start), apply("mul", trip, loop.step))
        self._scalars.copies.update(zip(self._params, state, strict=True))
        self._scalars.repeat(loop.body.statements)

    def _advance(self, state: Sequence[Value], start: Value, stop: Value) -> list[Value]:
        types = [value.type for value in state]
        with self._builder.inside(Block([Value(INDEX), *map(Value, types)])) as body:
            self._begin(body.params[0], body.params[1:])
            self._builder.emit(
                "yield", [constant(True, self._loop.condition.dtype), *map(self._scalars, self._updates)]
            )
        return self._builder.emit("for", [start, stop, constant(1), *state], types, [body]).results

    def enter(self, trip: Value, checkpoint: Sequence[Value]) -> list[Value]:
        """Emit all the scalars of one trip. Returns the next checkpoint."""
        if not checkpoint:
            self._begin(trip, [])
            return []
        apply = self._builder.apply
        kept_trip, *kept = checkpoint
        wanted_trip = apply("sub", trip, apply("mod", trip, self._spacing))
        is_current = apply("eq", kept_trip, wanted_trip)
        state = [apply("select", is_current, old, init) for old, init in zip(kept, self._inits, strict=True)]
        state = self._advance(state, apply("select", is_current, wanted_trip, constant(0)), wanted_trip)
        self._begin(trip, self._advance(state, wanted_trip, trip))
        return [wanted_trip, *state]
