"""Whether a launch writes every element of a buffer. That depends on sizes, so the answer is a test for the host.

The analysis understands a write whose indices are affine in *counters*, as `16 * cube + row` is. A counter is a cube's
position, a unit's, the number of a loop's trip, or an element's position in a tile. Each takes all values from 0 up to
its count, whatever the others are.
"""

from collections.abc import Iterator, Set
from contextlib import suppress
from functools import partial, reduce
from typing import NamedTuple

from rudac.ir.accessors import Access, Branch, Launch, Loop
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Value, constant
from rudac.ir.dtypes import BOOL, I64
from rudac.ir.ops import COMPARISONS
from rudac.lower.passes.bounds import implied_operands, inequality

_ZERO = constant(0)
_ONE = constant(1)
#: What the host may compute again from its own values. None of these can fault.
_ON_HOST = COMPARISONS | {"add", "sub", "mul", "min", "max", "and", "or", "not", "select"}

#: A sum of counters, each with a factor that the host knows. The key `_ONE` has the constant term.
Affine = dict[Value, Value]


class _Bound(NamedTuple):
    """A write happens only where the index `form` is below `limit`, or with no limit, only where it is not negative."""

    form: Affine
    limit: Value | None


class _Trips(NamedTuple):
    """A loop makes `number` trips if it starts from 0. If it may start later, it makes those within `bound`."""

    number: Value
    bound: _Bound | None


class _Context(NamedTuple):
    """What surrounds a write: conditions, each with the value that it has there, and loops."""

    conditions: tuple[tuple[Value, bool], ...] = ()
    loops: tuple[_Trips, ...] = ()


class _Axis(NamedTuple):
    """An index takes `extent` values from 0 up, and each step moves `stride` elements in the buffer."""

    extent: Value
    stride: Value


class _NotUnderstood(Exception):
    """The value or the write is beyond this analysis."""


class _Indices:
    """A kernel's integers as affine forms. The factors, and the counters' `counts`, are computed on the host."""

    def __init__(self, host: Builder, launch: Launch) -> None:
        self.apply = host.apply
        self.counts: dict[Value, Value] = {}
        self._launch = launch
        self._in_kernel = launch.body.definitions()
        self._forms: dict[Value, Affine] = {}
        #: The counter of each position, by the op's name and its axis.
        self._positions: dict[tuple[str, int | None], Value] = {}

    def new_counter(self, count: Value) -> Value:
        counter = Value(INDEX)
        self.counts[counter] = count
        return counter

    def form(self, value: Value) -> Affine:
        if value not in self._in_kernel:
            return {_ONE: value}
        if value not in self._forms:
            raise _NotUnderstood
        return self._forms[value]

    def is_on_host(self, value: Value) -> bool:
        return value not in self._in_kernel or self._forms.get(value, {}).keys() == {_ONE}

    def on_host(self, value: Value) -> Value:
        if not self.is_on_host(value):
            raise _NotUnderstood
        return self.form(value)[_ONE]

    def add(self, left: Affine, right: Affine) -> Affine:
        return {key: self.apply("add", left.get(key, _ZERO), right.get(key, _ZERO)) for key in left | right}

    def scale(self, form: Affine, factor: Value) -> Affine:
        return {key: self.apply("mul", old, factor) for key, old in form.items()}

    def _position_count(self, op: Op, axis: int | None) -> Value:
        if op.name == "unit_pos":
            return constant(self._launch.units)
        # A cube's number and its place on an axis depend on each other, so only the kind that comes first counts.
        if any(name == "cube_pos" and (other is None) != (axis is None) for name, other in self._positions):
            raise _NotUnderstood
        cubes = self._launch.cubes
        return reduce(partial(self.apply, "mul"), cubes) if axis is None else cubes[axis]

    def _position(self, op: Op) -> Value:
        axis = op.attrs.get("axis")
        if (op.name, axis) not in self._positions:
            self._positions[op.name, axis] = self.new_counter(self._position_count(op, axis))
        return self._positions[op.name, axis]

    def _result(self, op: Op) -> Affine:
        if op.name in ("cube_pos", "unit_pos"):
            return {self._position(op): _ONE}
        if op.name not in _ON_HOST or not all(arg.type.is_scalar and arg.dtype in (I64, BOOL) for arg in op.args):
            raise _NotUnderstood
        if all(map(self.is_on_host, op.args)):
            return {_ONE: self.apply(op.name, *map(self.on_host, op.args))}
        if op.name == "add":
            return self.add(*map(self.form, op.args))
        if op.name == "mul":
            left, right = op.args
            varying, factor = (right, left) if self.is_on_host(left) else (left, right)
            return self.scale(self.form(varying), self.on_host(factor))
        raise _NotUnderstood

    def _enter(self, loop: Loop) -> _Trips:
        may_break = not loop.condition.const
        if may_break:
            raise _NotUnderstood
        stop = self.on_host(loop.stop)
        last = self.apply("sub", self.apply("max", stop, _ZERO), _ONE)
        count = self.apply("add", self.apply("floordiv", last, loop.step), _ONE)
        index = self.add(self.form(loop.start), {self.new_counter(count): loop.step})
        self._forms[loop.index] = index
        return _Trips(count, None if loop.start.const == 0 else _Bound(index, stop))

    def visit(self, block: Block, context: _Context) -> Iterator[tuple[Op, _Context]]:
        """Find the forms of a block's values. On the way, yield each write outside the loops that may break."""
        for op in block.ops:
            if op.name in ("store", "write"):
                yield op, context
            elif op.name == "if":
                branch = Branch(op)
                for arm, holds in branch.arms:
                    conditions = (*context.conditions, (branch.condition, holds))
                    yield from self.visit(arm, context._replace(conditions=conditions))
            elif op.name == "for":
                with suppress(_NotUnderstood):
                    loops = (*context.loops, self._enter(Loop(op)))
                    yield from self.visit(Loop(op).body, context._replace(loops=loops))
            else:
                with suppress(_NotUnderstood):
                    form = self._result(op)
                    self._forms[op.result] = form


class _Footprint:
    """The elements that one write reaches.

    They are at `place` in the buffer, for the counters' values that are within `bounds`, provided that `tests` hold.
    """

    def __init__(self, indices: _Indices, write: Access, context: _Context) -> None:
        self.indices = indices
        self.apply = indices.apply
        self.tests = [self.apply("lt", _ZERO, trips.number) for trips in context.loops]
        self.bounds = [trips.bound for trips in context.loops if trips.bound]
        view = write.view
        self._assume([*context.conditions, (view.valid, True)])
        is_tile = write.op.name == "store"
        if is_tile and not write.mask.const:
            raise _NotUnderstood
        self.place = indices.form(view.offset)
        for axis, start in enumerate(write.indices):
            index = indices.form(start)
            if is_tile:
                index = indices.add(index, {indices.new_counter(constant(write.tile.shape[axis])): _ONE})
            self.bounds.append(_Bound(index, indices.on_host(view.sizes[axis])))
            self.place = indices.add(self.place, indices.scale(index, indices.on_host(view.strides[axis])))
        self._require_equal(self.place.get(_ONE, _ZERO), _ZERO)

    def _require_equal(self, left: Value, right: Value) -> None:
        self.tests.append(self.apply("eq", left, right))

    def _assume(self, pending: list[tuple[Value, bool]]) -> None:
        """Turn each condition into tests and bounds."""
        indices = self.indices
        while pending:
            condition, holds = pending.pop()
            op = condition.op
            if indices.is_on_host(condition):
                self._require_equal(indices.on_host(condition), constant(holds, BOOL))
            elif op and (implied := implied_operands(op, holds)):
                pending += implied
            elif op and op.name in ("lt", "le"):
                less, more, is_strict = inequality(op, holds)
                if is_strict:
                    self.bounds.append(_Bound(indices.form(less), indices.on_host(more)))
                elif less.const == 0:
                    self.bounds.append(_Bound(indices.form(more), None))
                else:
                    raise _NotUnderstood
            else:
                raise _NotUnderstood

    def _axis(self, index: Affine) -> _Axis:
        """The index's counters have to be the digits of one number, in a mixed radix."""
        if any(factor.const is None for factor in index.values()):
            raise _NotUnderstood
        counts = self.indices.counts
        # Of two digits with one factor, the lower has to be the one that takes a single value.
        digits = sorted(index, key=lambda counter: (index[counter].const, counts[counter].const != 1))
        stride = self.place.get(digits[0], _ZERO) if digits else _ZERO
        extent = _ONE
        for counter in digits:
            step = self.apply("mul", stride, extent)
            self._require_equal(index[counter], extent)
            self._require_equal(self.place.get(counter, _ZERO), step)
            extent = self.apply("mul", extent, counts[counter])
        return _Axis(extent, stride)

    def _axes(self) -> list[_Axis]:
        """One for each index that has a bound. Indices that share a counter have to be equal."""
        axes: dict[frozenset[Value], _Axis] = {}
        for index, limit in self.bounds:
            self._require_equal(index.get(_ONE, _ZERO), _ZERO)
            counters = frozenset(index) - {_ONE}
            if any(counters & others and counters != others for others in axes):
                raise _NotUnderstood
            extent, stride = self._axis({counter: index[counter] for counter in index if counter in counters})
            if counters in axes:
                extent = axes[counters].extent
            if limit is not None:
                extent = self.apply("min", extent, limit)
            axes[counters] = _Axis(extent, stride)
        if not self.place.keys() <= {_ONE}.union(*axes):
            raise _NotUnderstood
        return list(axes.values())

    def covers(self, count: Value) -> Value:
        """Whether it reaches the first `count` elements: each axis in turn has to step over all that is reached."""
        axes = self._axes()
        reach = _ONE
        # Only the host knows the order of the axes, so there is a round for each, which tries them all.
        for _ in axes:
            for extent, stride in axes:
                is_next = self.apply("eq", stride, reach)
                reach = self.apply("select", is_next, self.apply("mul", reach, extent), reach)
        none_is_empty = [self.apply("lt", _ZERO, axis.extent) for axis in axes]
        return reduce(partial(self.apply, "and"), [*self.tests, *none_is_empty, self.apply("le", count, reach)])


def writes_all(host: Builder, launch: Launch, writes: Set[Op], count: Value) -> Value:
    """Build the test that the first of `writes` that is understood reaches the first `count` elements of its buffer."""
    indices = _Indices(host, launch)
    has_cubes = host.apply("lt", _ZERO, reduce(partial(host.apply, "min"), launch.cubes))
    for op, context in indices.visit(launch.body, _Context()):
        if op in writes:
            with suppress(_NotUnderstood):
                return host.apply("and", has_cubes, _Footprint(indices, Access(op), context).covers(count))
    return constant(False, BOOL)
