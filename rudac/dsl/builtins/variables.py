"""The builtin variables: positions in the grid, and facts about the machine."""

import math
from collections.abc import Callable
from functools import partial

from rudac.dsl.declare.annotations import as_declared
from rudac.dsl.state.trace import builder, current, kernel_builder, require_unit_kernel
from rudac.dsl.values.kinds import BuiltinVariable, Number
from rudac.dsl.values.operators import apply, product
from rudac.ir.core import INDEX, Value
from rudac.targets.capabilities import Capability

# In these functions, an axis of None stands for all three axes together.


def _cube_pos(axis: int | None) -> Value:
    attrs = {} if axis is None else {"axis": axis}
    return kernel_builder("a cube's position").shared("cube_pos", [], INDEX, **attrs)


def _cube_count(axis: int | None) -> Value:
    if axis is None:
        return product(_cube_count(axis) for axis in range(3))
    return kernel_builder("a cube's position").shared("cube_count", [], INDEX, axis=axis)


def _unit_pos(axis: int | None) -> Value:
    shape = require_unit_kernel("a unit's position")
    flat = builder().shared("unit_pos", [], INDEX)
    if axis is None:
        return flat
    along = apply("floordiv", flat, math.prod(shape[:axis]))
    is_outermost = math.prod(shape[axis + 1 :]) == 1
    return along if is_outermost else apply("mod", along, shape[axis])


def _cube_dim(axis: int | None) -> int:
    shape = require_unit_kernel("CUBE_DIM")
    return math.prod(shape) if axis is None else shape[axis]


def _absolute_pos(axis: int | None) -> Value:
    within_cube = _unit_pos(axis)
    return apply("add", apply("mul", _cube_pos(axis), _cube_dim(axis)), within_cube)


def plane_dim() -> int:
    return current().machine.plane_dim


def own_lane() -> Value:
    """This unit's position in its plane."""
    return _unit_pos(None) if _cube_dim(None) <= plane_dim() else apply("mod", _unit_pos(None), plane_dim())


def _variable(name: str, read: Callable[[], Number]) -> int:
    return as_declared(BuiltinVariable(name, read))


def _by_axis(name: str, read: Callable[[int | None], Number]) -> list[int]:
    """The variable for all axes together, and those for x, y and z."""
    axes = {"": None, "_X": 0, "_Y": 1, "_Z": 2}
    return [_variable(name + suffix, partial(read, axis)) for suffix, axis in axes.items()]


CUBE_POS, CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z = _by_axis("CUBE_POS", _cube_pos)
CUBE_COUNT, CUBE_COUNT_X, CUBE_COUNT_Y, CUBE_COUNT_Z = _by_axis("CUBE_COUNT", _cube_count)
UNIT_POS, UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z = _by_axis("UNIT_POS", _unit_pos)
CUBE_DIM, CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z = _by_axis("CUBE_DIM", _cube_dim)
ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z = _by_axis("ABSOLUTE_POS", _absolute_pos)
PLANE_DIM = _variable("PLANE_DIM", plane_dim)
PLANE_POS = _variable("PLANE_POS", lambda: apply("floordiv", _unit_pos(None), plane_dim()))
UNIT_POS_PLANE = _variable("UNIT_POS_PLANE", own_lane)

ON_GPU = _variable("ON_GPU", lambda: current().machine.is_gpu)
MATRIX_UNITS = _variable("MATRIX_UNITS", lambda: current().machine.has(Capability.MMA))
SHARED_BYTES = _variable("SHARED_BYTES", lambda: current().machine.shared_budget)
