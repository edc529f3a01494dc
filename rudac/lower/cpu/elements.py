"""A plane's accesses to elements: one scalar if its units agree, a vector if they are adjacent, and else a gather."""

from collections.abc import Callable
from functools import partial, reduce

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import BOOL, I64, accumulator
from rudac.ir.ops import view_of
from rudac.lower.cpu.code import every_lane, first_lane
from rudac.lower.cpu.lanes import Lanes
from rudac.lower.cpu.memory import Point, Ramp, Window, advance
from rudac.lower.mlir.atomics import atomic, through_pointer
from rudac.lower.mlir.text import Register, likely, select


class Access:
    def __init__(self, plane: Lanes, op: Op) -> None:
        self.plane, self.op, self.code, self.view = plane, op, plane.code, view_of(op.args[0])
        view, width = self.view, plane.width
        self.indices, self.dtype = op.args[1 : 1 + len(view.sizes)], view.buffer.dtype
        self.window = Window(plane.scalars[view.buffer], self.dtype, (1,))
        self.is_local = view.buffer.op is not None and view.buffer.op.name == "local"
        pattern = self._pattern()
        self.is_uniform = pattern == [0] * width and not self.inside().lanes
        # The lanes' copies of an element of a local array lie side by side.
        self.is_adjacent = self.is_uniform if self.is_local else pattern == list(range(width))
        of = plane.scalar if self.is_uniform or self.is_adjacent else plane.lanes
        terms = (of(index) * of(stride) for index, stride in zip(self.indices, view.strides, strict=True))
        self.place = sum(terms, of(view.offset)) * (width if self.is_local else 1)
        if not self.is_uniform and not self.is_adjacent:
            self.place += self.code.constant([lane * self.is_local for lane in range(width)], I64)
        self.point = Point((Ramp(self.place) if self.is_adjacent else self.place,), width, width)

    def _pattern(self) -> list[int] | None:
        of = self.plane.spreads.pattern
        total = of(self.view.offset)
        for index, stride in zip(self.indices, self.view.strides, strict=True):
            steps = of(index)
            if not total or not steps or any(of(stride) or [1]) or (any(steps) and stride.const is None):
                return None
            total = [before + step * (stride.const or 0) for before, step in zip(total, steps, strict=True)]
        return total

    def _all(self, test: Callable[[Value, Value], Register], valid: Register) -> Register:
        if self.op.attrs.get("safe"):
            return self.code.constant(True, BOOL)
        return reduce(Register.__and__, map(test, self.indices, self.view.sizes), valid)

    def inside(self) -> Register:
        """Whether each lane's element exists."""
        lanes = self.plane.lanes
        return self._all(lambda index, size: lanes(index).indexes(lanes(size)), lanes(self.view.valid))

    def _wholly_inside(self) -> Register:
        """One comparison for each axis, since lane 0 decides for all."""

        def test(index: Value, size: Value) -> Register:
            pattern, limit = self.plane.spreads.pattern(index), self.plane.lanes(size)
            assert pattern
            room = limit - (max(pattern) - min(pattern))
            return (self.plane.scalar(index) + min(pattern)).indexes(select(room > 0, room, 0))

        return likely(every_lane(self._all(test, self.plane.lanes(self.view.valid))))

    def read(self) -> Register:
        zero = self.code.constant(0, accumulator(self.dtype), self.plane.width * self.is_adjacent)

        def plain() -> list[Register]:
            return [self.window.read(self.point)]

        def masked() -> list[Register]:
            return [self.window.read(self.point, self._enabled())]

        def outside() -> list[Register]:
            self.plane.note_fault(self.op)
            return [zero]

        if self.is_uniform:
            return self.code.branch(likely(self.inside()), plain, outside)[0]
        if self.is_adjacent and self.plane.mask is None:
            return self.code.branch(self._wholly_inside(), plain, masked)[0]
        return masked()[0]

    def write(self) -> None:
        value, mask, store = self.plane.lanes(self.op.args[-1]), self.plane.mask, partial(self.window.write, self.point)

        def uniform() -> None:
            if self.is_local:
                store(select(mask, value, self.window.read(self.point)) if mask else value)
            else:
                store(value.lane(first_lane(mask)) if value.lanes else value)

        if self.is_uniform:
            self.code.branch(likely(self.inside()), uniform, partial(self.plane.note_fault, self.op))
        elif self.is_adjacent and mask is None:
            self.code.branch(self._wholly_inside(), lambda: store(value), lambda: store(value, self._enabled()))
        else:
            store(value, self._enabled())

    def _enabled(self) -> Register:
        """The lanes that take part. One that is active but out of range is a fault."""
        inside = self.inside()
        self.plane.note_lanes(self.op, inside)
        return self.plane.active(inside)

    def update(self) -> Register:
        """An atomic, for one lane after another."""
        code, width, enabled = self.code, self.plane.width, self._enabled()
        places = self.point.register(code, self.point.indices[0]).spread(width)
        operands = [self.plane.lanes(value).spread(width) for value in self.op.args[1 + len(self.indices) :]]
        olds = [code.constant(0, self.dtype, width)]
        with code.loop(0, width, 1, olds) as lane:

            def perform() -> list[Register]:
                primitive = partial(through_pointer, advance(self.window.pointer, places.lane(lane), self.dtype))
                old = atomic(primitive, self.op.attrs["kind"], *(operand.lane(lane) for operand in operands))
                return [olds[0].with_lane(lane, old)]

            olds[:] = code.branch(enabled.lane(lane), perform, lambda: olds)
        return olds[0]
