"""The cost model behind `layout`: about how many vector instructions each op takes, given its tiles' lane axes."""

import math
from dataclasses import dataclass

from rudac.ir.accessors import Access, Dot, axis_map, interleaves
from rudac.ir.core import Op, Value
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.rounding import ceil_div

#: The instructions for each vector of a transpose, and for each sum across the lanes of a vector.
_TRANSPOSE_COST = 4
_HORIZONTAL_COST = 6
#: So many columns are enough for inner products, even where a vector has more lanes.
_MIN_INNER_COLUMNS = 8


def candidate_axes(shape: tuple[int, ...]) -> list[int]:
    """The axes that could have the lanes, the last first."""
    return [axis for axis in reversed(range(len(shape))) if shape[axis] > 1] or [len(shape) - 1]


@dataclass(frozen=True)
class CostModel:
    """`width` is the number of lanes in a vector. Parameters called `lanes` are lane axes."""

    width: int

    # What ops ask of their tiles

    def memory_axis(self, op: Op, tile: Value) -> int | None:
        """The axis along which a memory op moves whole vectors, unless it is so short that gathering is as good."""
        access = Access(op)
        unit_axis = access.view.unit_axis
        if unit_axis is None or (op.name in ("gather", "scatter") and unit_axis == 0):
            return None
        # A gather's or a scatter's tile may have more leading axes than its view.
        axis = unit_axis + len(tile.shape) - len(access.view.sizes)
        return axis if 2 * tile.shape[axis] >= self.width else None

    def required_lanes(self, op: Op, position: int, result_lanes: int | None) -> int | None:
        """The lane axis that an operand has to have, given that of the result. None if any will do."""
        operand = op.args[position]
        if op.name == "store" or (op.name == "scatter" and operand.shape == Access(op).tile.shape):
            return self.memory_axis(op, operand)
        if op.name == "dot":
            if op.attrs.get("inner_product"):
                return 1 - position  # The depth.
            return position if position == result_lanes and operand.shape[position] > 1 else None
        if op.name not in ("transpose", "broadcast", "reshape", "slice") or result_lanes is None:
            return None
        if interleaves(op):
            return len(operand.shape) - 2
        source_axes = axis_map(op)
        axis = candidate_axes(operand.shape)[0] if source_axes is None else source_axes[result_lanes]
        return axis if axis is not None and operand.shape[axis] > 1 else None

    # Costs

    def _vectors(self, shape: tuple[int, ...], lanes: int) -> int:
        return math.prod(shape) // shape[lanes] * ceil_div(shape[lanes], self.width)

    def _relayout(self, tile: Value, lanes: int, required: int | None) -> float:
        if required is None or required == lanes:
            return 0
        return _TRANSPOSE_COST * self._vectors(tile.shape, lanes) * max(1, self.width / tile.shape[required])

    def result(self, op: Op, lanes: int) -> float:
        """The cost of computing an op's result."""
        shape = op.result.shape
        vectors = self._vectors(shape, lanes)
        if op.name == "dot":
            depth = Dot(op).left.shape[1]
            # With one vector to a row, every multiplication needs a load of its own.
            return vectors * depth * (1.5 if shape[lanes] <= self.width else 1)
        if op.name in ("load", "gather"):
            return vectors + self._relayout(op.result, lanes, self.memory_axis(op, op.result))
        if op.name == "reshape" and axis_map(op) is None and lanes != candidate_axes(shape)[0]:
            return vectors * self.width
        if op.name == "cumsum" and op.attrs["axis"] == lanes:
            return vectors * _HORIZONTAL_COST
        if op.name == "take":
            return vectors * (self.width if op.attrs["axis"] == lanes else 1)
        if op.name == "sort":
            stages = shape[op.attrs["axis"]].bit_length() ** 2 / 2
            return vectors * stages * (2 if op.attrs["axis"] == lanes else 1)
        return vectors if op.name in ELEMENTWISE else 0

    def operand(self, op: Op, position: int, lanes: int, result_lanes: int | None = None) -> float:
        """The cost of bringing an operand into the layout that the op requires."""
        return self._relayout(op.args[position], lanes, self.required_lanes(op, position, result_lanes))

    def along_axis(self, op: Op, lanes: int, part_lanes: int | None = None) -> float:
        """The cost of a `reduce`, an `extract` or an `insert`, between a tile and a part that lacks one of its axes."""
        shape, axis = op.args[0].shape, op.attrs["axis"]
        reading = self._vectors(shape, lanes) if op.name == "reduce" else 0
        if lanes == axis:
            per_element = _HORIZONTAL_COST if op.name == "reduce" else 1
        else:
            same_axis_in_part = lanes - 1 if lanes > axis else lanes
            per_element = 0 if part_lanes == same_axis_in_part else 1
        return reading + per_element * math.prod(shape) // shape[axis]

    def inner_product(self, dot: Op, position: int, lanes: int, result_lanes: int) -> float:
        """The cost of adding up across lanes, where the operand that gives vectors has them along the depth."""
        has_lanes_along_depth = position == result_lanes and lanes != result_lanes
        depth, columns = Dot(dot).left.shape[1], dot.result.shape[position]
        fills_vectors = depth >= self.width and columns >= min(self.width, _MIN_INNER_COLUMNS)
        is_possible = has_lanes_along_depth and fills_vectors and dot.result.dtype.itemsize == 4
        return math.prod(dot.result.shape) if is_possible else math.inf

    def dot_operand(self, dot: Op, position: int, share: float, lanes: int, result_lanes: int) -> float:
        """The cheaper of a transpose and inner products. A transpose outside a loop costs each trip only a `share`."""
        transposing = share * self.operand(dot, position, lanes, result_lanes)
        return min(transposing, self.inner_product(dot, position, lanes, result_lanes))
