"""Evaluating a tile at a point: reading it if it is materialised, and otherwise computing it from its operands."""

import math
from collections.abc import Iterator, Sequence

from rudac.ir.accessors import axis_map, interleaves
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import I64, U64, accumulator
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.cpu import loops
from rudac.lower.cpu.memory import Index, Number, Point, Ramp, StridedPointer, start_of
from rudac.lower.cpu.passes.nests import count_elementwise
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.rounding import ceil_div
from rudac.targets.cpus import Cpu

#: What the body of a loop nest has evaluated so far.
Memo = dict[tuple[Value, Point], Register]

#: How many vectors a trip of a short loop nest takes.
UNROLL = 4
#: A nest with more ops than this is long enough to hide its loop's cost without unrolling.
_MAX_UNROLLED_OPS = 6


def unroll_factor(nest: Op) -> int:
    return UNROLL if count_elementwise(nest) <= _MAX_UNROLLED_OPS else 1


class TileEmitter(KernelEmitter):
    def __init__(self, code: Code, cpu: Cpu) -> None:
        super().__init__(code)
        self.cpu = cpu
        self.width = cpu.lanes
        #: Where each materialised tile is.
        self.storage: dict[Value, StridedPointer] = {}
        #: How far along each axis the current nest has to go, if that is known to be less than all the way.
        self.trimmed: list[Number] | None = None

    def limits(self, shape: tuple[int, ...]) -> Sequence[Number]:
        """Where the current nest's loops over a tile of that shape may stop."""
        return self.trimmed or shape

    def points(self, tile: Value, unroll: int = 1) -> Iterator[Point]:
        return loops.points(self.code, tile.shape, self.limits(tile.shape), tile.type.lanes, self.width, unroll)

    def copy(self, tile: Value, destination: StridedPointer, unroll: int = UNROLL) -> None:
        if self.storage.get(tile) != destination:
            for point in self.points(tile, unroll):
                destination.write(point, self.value_at(tile, point))

    def vector_at(self, value: Value, point: Point) -> Register:
        """Like `value_at`, but always a vector."""
        return self.value_at(value, point).broadcast(point.width)

    def value_at(self, value: Value, point: Point, memo: Memo | None = None) -> Register:
        """A scalar if all lanes are certain to be equal, and otherwise a vector."""
        if not value.shape:
            return self.scalar(value)
        memo = {} if memo is None else memo
        if (value, point) not in memo:
            if value in self.storage:
                memo[value, point] = self.storage[value].read(point)
            else:
                assert value.op
                memo[value, point] = self.evaluate(value.op, point, memo)
        return memo[value, point]

    def evaluate(self, op: Op, point: Point, memo: Memo) -> Register:
        """The result of a fused op at a point."""
        if op.name in ELEMENTWISE:
            return compute(op, [self.value_at(arg, point, memo) for arg in op.args])
        if op.name == "iota":
            return point.register(self.code, point.indices[0])
        if op.name == "extract":
            return self._extract(op, point, memo)
        source = op.args[0]
        if interleaves(op) and point.is_row_vector:
            return self._interleave(source, point, memo)
        return self.value_at(source, point.with_indices(*self._source_indices(op, point)), memo)

    def _extract(self, op: Op, point: Point, memo: Memo) -> Register:
        """An index that is out of range gives 0."""
        source, index = op.args
        axis = op.attrs["axis"]
        position = self.scalar(index)
        inside = position.in_range(source.shape[axis])
        element = self.value_at(source, point.insert_axis(axis, select(inside, position, 0)), memo)
        return select(inside, element, 0)

    def _interleave(self, source: Value, point: Point, memo: Memo) -> Register:
        """A short vector for each position on the source's last axis, shuffled into one."""
        *outer, last = point.indices
        ways, width = source.shape[-1], point.width
        ramp = Ramp(start_of(last) // ways, aligned=False)
        result = self.code.constant(0, accumulator(source.dtype), width)
        for way in range(ways):
            part = self.value_at(source, Point((*outer, ramp, way), ceil_div(point.count, ways), width), memo)
            picks = [width + lane // ways if lane % ways == way else lane for lane in range(width)]
            result = result.shuffle(picks, part)
        return result

    def _source_indices(self, op: Op, point: Point) -> list[Index]:
        """Where a reindexing op finds the elements at a point."""
        source = op.args[0]
        if op.name == "slice":
            axes = zip(point.indices, op.attrs["starts"], op.attrs["steps"], strict=True)
            return [index * step + start for index, start, step in axes]
        source_axes = axis_map(op)
        if source_axes is None:
            return self._reshaped_indices(source.shape, op.result.shape, point)
        moved = dict(zip(source_axes, point.indices, strict=True))
        return [moved.get(axis, 0) for axis in range(len(source.shape))]

    def _reshaped_indices(self, source_shape: tuple[int, ...], shape: tuple[int, ...], point: Point) -> list[Index]:
        """Linearise the point in one shape, and delinearise it in the other. Equal leading axes are left out."""
        if min(len(shape), len(source_shape)) > 1 and shape[0] == source_shape[0]:
            rest = self._reshaped_indices(source_shape[1:], shape[1:], point.drop_axis(0))
            return [point.indices[0], *rest]
        *outer, last = point.indices
        # An unsliced vector of the last axis stays within one row of the source, if both rows are whole vectors.
        rows_are_whole = source_shape[-1] % point.width == 0 and shape[-1] % point.width == 0
        stays_in_row = isinstance(last, Ramp) and last.aligned and rows_are_whole
        flat = self.code.integer(0)
        for axis, index in enumerate([*outer, start_of(last) if stays_in_row else last]):
            flat += point.register(self.code, index) * math.prod(shape[axis + 1 :])
        flat = flat.bitcast(U64)  # Unsigned division is cheaper.
        *source_outer, source_last = (
            (flat // math.prod(source_shape[axis + 1 :]) % size).bitcast(I64) for axis, size in enumerate(source_shape)
        )
        return [*source_outer, Ramp(source_last) if stays_in_row else source_last]
