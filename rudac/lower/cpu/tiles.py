"""Evaluating a tile at a point: reading it if it is stored, and otherwise computing it from its operands."""

import math
from collections.abc import Iterator
from typing import Any

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import accumulator
from rudac.ir.ops import ELEMENTWISE, axis_map, interleaves
from rudac.lower.cpu import loops
from rudac.lower.cpu.memory import Index, Point, Ramp, Window
from rudac.lower.cpu.passes.nests import expression
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.text import Code, Register, select
from rudac.targets.cpus import Target

Known = dict[tuple[Value, Point], Register]

#: Nests with more ops than this are long enough to hide their loop's cost.
_SHORT_NEST = 6


class Tiles(KernelEmitter):
    def __init__(self, code: Code, target: Target) -> None:
        super().__init__(code)
        self.target = target
        self.width = target.lanes
        self.windows: dict[Value, Window] = {}
        #: How far along each axis the current nest has to go, if that is known to be less than all the way.
        self.needed: list[int | Register] = []

    def points(self, tile: Value, unroll: int = 1) -> Iterator[Point]:
        return loops.points(self.code, tile.shape, self.needed or tile.shape, tile.type.lanes, self.width, unroll)

    def unrolling(self, op: Op) -> int:
        computed = sum(value.op is not None and value.op.name in ELEMENTWISE for value in expression(op))
        return 4 if computed <= _SHORT_NEST else 1

    def read(self, value: Value, point: Point) -> Register:
        """Like `at`, but always a vector."""
        return self.at(value, point).spread(point.width)

    def copy(self, tile: Value, window: Window, unroll: int = 4) -> None:
        if self.windows.get(tile) != window:
            for point in self.points(tile, unroll):
                window.write(point, self.at(tile, point))

    def at(self, value: Value, point: Point, known: Known | None = None) -> Register:
        """A scalar if all lanes are certain to be equal, and otherwise a vector."""
        if not value.shape:
            return self.scalar(value)
        known = {} if known is None else known
        if (value, point) not in known:
            window = self.windows.get(value)
            assert window or value.op
            known[value, point] = window.read(point) if window else self.evaluate(value.op, point, known)
        return known[value, point]

    def evaluate(self, op: Any, point: Point, known: Known) -> Register:
        if op.name in ELEMENTWISE:
            return compute(op, [self.at(arg, point, known) for arg in op.args])
        if op.name == "iota":
            return point.register(self.code, point.indices[0])
        if op.name == "extract":
            axis, index = op.attrs["axis"], self.scalar(op.args[1])
            inside = index.indexes(op.args[0].shape[axis])
            return select(inside, self.at(op.args[0], point.with_axis(axis, select(inside, index, 0)), known), 0)
        if interleaves(op) and point.is_in_row:
            return self._interleave(op.args[0], point, known)
        return self.at(op.args[0], point.at(*self._source(op, point)), known)

    def _interleave(self, source: Value, point: Point, known: Known) -> Register:
        """A short vector for each position on the source's last axis, shuffled into one."""
        (*outer, last), ways, width = point.indices, source.shape[-1], point.width
        assert isinstance(last, Ramp)
        run, mixed = Ramp(last.start // ways, aligned=False), self.code.constant(0, accumulator(source.dtype), width)
        for way in range(ways):
            part = self.at(source, Point((*outer, run, way), -(-point.count // ways), width), known)
            mixed = mixed.shuffle([width + lane // ways if lane % ways == way else lane for lane in range(width)], part)
        return mixed

    def _source(self, op: Op, point: Point) -> list[Index]:
        """Where a reindexing op finds the elements at a point."""
        if op.name == "slice":
            axes = zip(point.indices, op.attrs["starts"], op.attrs["steps"], strict=True)
            return [index * step + start for index, start, step in axes]
        if (moves := axis_map(op)) is None:
            return self._unravel(op.args[0].shape, op.result.shape, point)
        source = dict(zip(moves, point.indices, strict=True))
        return [source.get(axis, 0) for axis in range(len(op.args[0].shape))]

    def _unravel(self, source: tuple[int, ...], shape: tuple[int, ...], point: Point) -> list[Index]:
        *outer, last = point.indices
        start = getattr(last, "start", None)
        # An unsliced vector of the last axis stays within one row of the source, if both rows are whole vectors.
        stays = isinstance(last, Ramp) and last.aligned and source[-1] % point.width == shape[-1] % point.width == 0
        flat: Any = 0
        for axis, index in enumerate([*outer, start] if stays else point.indices):
            flat += point.register(self.code, index) * math.prod(shape[axis + 1 :])  # type: ignore[arg-type]
        indices = [flat // math.prod(source[axis + 1 :]) % size for axis, size in enumerate(source)]
        return [*indices[:-1], Ramp(indices[-1])] if stays else indices
