"""Clears each `rd.empty` just before its first use, unless that is a launch which writes all of it.

Whether a launch does depends on sizes, so the pass gives the host a test. It understands a write whose indices count
through cubes, units, the trips of loops and the elements of a tile, as `16 * cube + row` does.
"""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce

from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Program, Value, constant
from rudac.ir.dtypes import BOOL, I64
from rudac.ir.ops import view_of

_ZERO, _ONE = constant(0), constant(1)
#: What the host may compute again from its own values. None of these can fault.
_ON_HOST = frozenset({"add", "sub", "mul", "min", "max", "lt", "le", "eq", "ne", "and", "or", "not", "select"})

#: A sum of counters, each with a factor that the host knows. `_ONE` stands for the constant term.
Linear = dict[Value, Value]
#: Conditions, each with whether it holds.
Path = list[tuple[Value, bool]]
#: For each loop: its count of trips, and if that is only a bound, its index and the end that this stays below.
Loops = list[tuple[Value, tuple[Linear, Value] | None]]


class _Unknown(Exception):
    """The write is not one that this pass understands."""


class _Kernel:
    """A kernel's indices as linear forms. Each counter takes `counts` values from 0 up, whatever the others are."""

    def __init__(self, host: Builder, launch: Op) -> None:
        self.apply, self._launch = host.apply, launch
        self.counts: dict[Value, Value] = {}
        self._positions: dict[tuple[str, int | None], Value] = {}
        self._inner = {value for block in launch.regions[0].blocks() for value in block.params}
        self._inner |= {value for op in launch.regions[0].walk() for value in op.results}
        self._forms: dict[Value, Linear] = {}

    def counter(self, count: Value) -> Value:
        self.counts[counter := Value(INDEX)] = count
        return counter

    def form(self, value: Value) -> Linear:
        if value not in self._inner:
            return {_ONE: value}
        if value not in self._forms:
            raise _Unknown
        return self._forms[value]

    def is_on_host(self, value: Value) -> bool:
        return value not in self._inner or self._forms.get(value, {}).keys() == {_ONE}

    def on_host(self, value: Value) -> Value:
        if not self.is_on_host(value):
            raise _Unknown
        return self.form(value)[_ONE]

    def add(self, left: Linear, right: Linear) -> Linear:
        return {key: self.apply("add", left.get(key, _ZERO), right.get(key, _ZERO)) for key in left | right}

    def scale(self, form: Linear, factor: Value) -> Linear:
        return {key: self.apply("mul", old, factor) for key, old in form.items()}

    def _position(self, op: Op) -> Value:
        """A cube's number and its place on an axis depend on each other, so only the kind that comes first counts."""
        axis, cubes = op.attrs.get("axis"), self._launch.args
        if op.name == "unit_pos":
            count = constant(self._launch.attrs["units"])
        elif any(name == op.name and (other is None) != (axis is None) for name, other in self._positions):
            raise _Unknown
        else:
            count = reduce(partial(self.apply, "mul"), cubes) if axis is None else cubes[axis]
        if (op.name, axis) not in self._positions:
            self._positions[op.name, axis] = self.counter(count)
        return self._positions[op.name, axis]

    def _linear(self, op: Op) -> Linear:
        if op.name in ("cube_pos", "unit_pos"):
            return {self._position(op): _ONE}
        if op.name not in _ON_HOST or not all(arg.type.is_scalar and arg.dtype in (I64, BOOL) for arg in op.args):
            raise _Unknown
        if all(map(self.is_on_host, op.args)):
            return {_ONE: self.apply(op.name, *map(self.on_host, op.args))}
        if op.name == "add":
            return self.add(*map(self.form, op.args))
        if op.name == "mul":
            varying, factor = sorted(op.args, key=self.is_on_host)
            return self.scale(self.form(varying), self.on_host(factor))
        raise _Unknown

    def _enter(self, loop: Op) -> tuple[Value, tuple[Linear, Value] | None]:
        """A loop has as many trips as if it started from 0, less those past its end."""
        (start, stop, step), (body,) = loop.args[:3], loop.regions
        if not body.yields[0].const:
            raise _Unknown
        last = self.apply("sub", self.apply("max", end := self.on_host(stop), _ZERO), _ONE)
        trip = self.counter(self.apply("add", self.apply("floordiv", last, step), _ONE))
        index = self._forms[body.params[0]] = self.add(self.form(start), {trip: step})
        return self.counts[trip], None if start.const == 0 else (index, end)

    def writes(self, block: Block, path: Path, loops: Loops) -> Iterator[tuple[Op, Path, Loops]]:
        """The writes outside loops that may break, with the branches and the loops around them."""
        for op in block.ops:
            if op.name in ("store", "write"):
                yield op, path, loops
            elif op.name == "if":
                for region, holds in zip(op.regions, (True, False), strict=True):
                    yield from self.writes(region, [*path, (op.args[0], holds)], loops)
            elif op.name == "for":
                with suppress(_Unknown):
                    yield from self.writes(op.regions[0], path, [*loops, self._enter(op)])
            else:
                with suppress(_Unknown):
                    form = self._linear(op)
                    self._forms[op.result] = form


class _Write:
    """The places that one write reaches. `limits` has each index that is tested, and what it has to stay below."""

    def __init__(self, kernel: _Kernel, op: Op, path: Path, loops: Loops) -> None:
        self.kernel, self.apply, view = kernel, kernel.apply, view_of(op.args[0])
        self.tests = [self.apply("lt", _ZERO, trips) for trips, _ in loops]
        self.limits: list[tuple[Linear, Value | None]] = [limit for _, limit in loops if limit]
        self._assume([*path, (view.valid, True)])
        if op.name == "store" and not op.args[-1].const:
            raise _Unknown
        self.place = kernel.form(view.offset)
        for axis, (size, stride) in enumerate(zip(view.sizes, view.strides, strict=True)):
            index = kernel.form(op.args[1 + axis])
            if op.name == "store":
                index = kernel.add(index, {kernel.counter(constant(op.args[-2].shape[axis])): _ONE})
            self.limits.append((index, kernel.on_host(size)))
            self.place = kernel.add(self.place, kernel.scale(index, kernel.on_host(stride)))
        self.tests.append(self.apply("eq", self.place.get(_ONE, _ZERO), _ZERO))

    def _assume(self, path: Path) -> None:
        while path:
            condition, holds = path.pop()
            op = condition.op
            if self.kernel.is_on_host(condition):
                self.tests.append(self.apply("eq", self.kernel.on_host(condition), constant(holds, BOOL)))
            elif op and op.name in ("not", "and" if holds else "or"):
                path += [(arg, holds != (op.name == "not")) for arg in op.args]
            elif op and op.name in ("lt", "le"):
                (less, more), is_strict = op.args if holds else op.args[::-1], (op.name == "lt") == holds
                if is_strict:
                    self.limits.append((self.kernel.form(less), self.kernel.on_host(more)))
                elif less.const == 0:
                    self.limits.append((self.kernel.form(more), None))
                else:
                    raise _Unknown
            else:
                raise _Unknown

    def _axis(self, index: Linear) -> tuple[Value, Value]:
        """How many values from 0 up an index takes, and how far each step moves in the buffer.

        Its counters have to be the digits of one number.
        """
        if any(factor.const is None for factor in index.values()):
            raise _Unknown
        digits = sorted(index, key=lambda counter: (index[counter].const, self.kernel.counts[counter].const != 1))
        extent, stride = _ONE, self.place.get(digits[0], _ZERO) if digits else _ZERO
        for counter in digits:
            moved = self.apply("mul", stride, extent)
            self.tests.append(self.apply("eq", index[counter], extent))
            self.tests.append(self.apply("eq", self.place.get(counter, _ZERO), moved))
            extent = self.apply("mul", extent, self.kernel.counts[counter])
        return extent, stride

    def _axes(self) -> list[tuple[Value, Value]]:
        """An extent and a stride for each index. Indices that share a counter have to be equal."""
        axes: dict[frozenset[Value], tuple[Value, Value]] = {}
        for index, limit in self.limits:
            self.tests.append(self.apply("eq", index.get(_ONE, _ZERO), _ZERO))
            counters = frozenset(index) - {_ONE}
            if any(counters & others and counters != others for others in axes):
                raise _Unknown
            extent, stride = self._axis({counter: index[counter] for counter in index if counter in counters})
            extent = axes.get(counters, (extent,))[0]
            axes[counters] = extent if limit is None else self.apply("min", extent, limit), stride
        if not self.place.keys() <= {_ONE}.union(*axes):
            raise _Unknown
        return list(axes.values())

    def fills(self, count: Value) -> Value:
        """Whether it reaches the first `count` elements: each axis in turn has to step over all that is reached."""
        axes, reach = self._axes(), _ONE
        for _ in axes:
            for extent, stride in axes:
                reach = self.apply("select", self.apply("eq", stride, reach), self.apply("mul", reach, extent), reach)
        tests = [*self.tests, *(self.apply("lt", _ZERO, extent) for extent, _ in axes), self.apply("le", count, reach)]
        return reduce(partial(self.apply, "and"), tests)


def _uses(op: Op) -> Iterator[tuple[Op, Value]]:
    """Each op in or at this one that takes a buffer, or a view of one, with that buffer."""
    for user in (op, *(inner for region in op.regions for inner in region.walk())):
        for arg in user.args if user.name != "view" else ():
            if arg.type.memory:
                yield user, view_of(arg).buffer if arg.type.memory == "view" else arg


def _overwrites(host: Builder, launch: Op, alloc: Op) -> Value:
    """The test is of the launch's first write to the buffer that is understood."""
    users = {user for user, buffer in _uses(launch) if buffer is alloc.result}
    if all(user.name in ("store", "write") for user in users):
        kernel = _Kernel(host, launch)
        runs = host.apply("lt", _ZERO, reduce(partial(host.apply, "min"), launch.args))
        for op, path, loops in kernel.writes(launch.regions[0], [], []):
            with suppress(_Unknown):
                if op in users:
                    return host.apply("and", runs, _Write(kernel, op, path, loops).fills(alloc.args[0]))
    return constant(False, BOOL)


def clear_tensors(program: Program) -> None:
    for block in [block for block in program.body.blocks() if any(op.attrs.get("clear") for op in block.ops)]:
        ops, block.ops = block.ops, []
        host, waiting = Builder(block), dict[Value, Op]()
        for op in ops:
            for _, buffer in _uses(op) if waiting else ():
                if alloc := waiting.pop(buffer, None):
                    is_full = _overwrites(host, op, alloc) if op.name == "launch" else constant(False, BOOL)
                    host.emit("clear", [buffer, host.apply("select", is_full, _ZERO, alloc.args[0])])
            if op.attrs.pop("clear", False):
                waiting[op.result] = op
            block.ops.append(op)
