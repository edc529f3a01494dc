"""The builtins of unit kernels: positions, local and shared arrays, barriers, plane operations and atomics.

Every plane operation is made of shuffles, so its result has the same bits on all devices of one plane width.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from rudac.dsl.builtins.intrinsics import cube_axis, position
from rudac.dsl.state.context import cube_shape, current
from rudac.dsl.tracer.calls import builtin
from rudac.dsl.values import tensors
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.operators import apply, select
from rudac.dsl.values.tensors import Array, Memory
from rudac.errors import CompileError
from rudac.ir.core import INDEX, Type, Value, buffer_type, constant
from rudac.ir.dtypes import BOOL, F32, I64, accumulator

# Positions


def _unit(axis: int | None = None) -> Any:
    shape, flat = cube_shape("a unit's position"), current().builder.shared("unit_pos", [], INDEX)
    if axis is None:
        return flat
    along = apply("floordiv", flat, math.prod(shape[:axis]))
    return apply("mod", along, shape[axis]) if math.prod(shape[axis + 1 :]) > 1 else along


def _units(axis: int | None = None) -> int:
    shape = cube_shape("CUBE_DIM")
    return math.prod(shape) if axis is None else shape[axis]


def _absolute(axis: int | None = None) -> Any:
    within = _unit(axis)
    return apply("add", apply("mul", cube_axis("cube_pos", axis), _units(axis)), within)


def _family(name: str, read: Callable[[int | None], Any]) -> list[int]:
    axes = {"": None, "_X": 0, "_Y": 1, "_Z": 2}
    return [position(name + suffix, partial(read, axis)) for suffix, axis in axes.items()]


def _plane_dim() -> int:
    return current().machine.plane_dim


def _lane() -> Any:
    return _unit() if _units() <= _plane_dim() else apply("mod", _unit(), _plane_dim())


UNIT_POS, UNIT_POS_X, UNIT_POS_Y, UNIT_POS_Z = _family("UNIT_POS", _unit)
CUBE_DIM, CUBE_DIM_X, CUBE_DIM_Y, CUBE_DIM_Z = _family("CUBE_DIM", _units)
ABSOLUTE_POS, ABSOLUTE_POS_X, ABSOLUTE_POS_Y, ABSOLUTE_POS_Z = _family("ABSOLUTE_POS", _absolute)
PLANE_DIM = position("PLANE_DIM", _plane_dim)
PLANE_POS = position("PLANE_POS", lambda: apply("floordiv", _unit(), _plane_dim()))
UNIT_POS_PLANE = position("UNIT_POS_PLANE", _lane)

# Memory


def _array(space: str, shape: Any, dtype: Any) -> Any:
    cube_shape(f"rd.{space}")
    sizes = [rules.comptime_int(size, f"the size of rd.{space}") for size in rules.as_tuple(shape)]
    if min(sizes, default=1) < 1 or math.prod(sizes) > 1 << 24:
        raise CompileError(
            f"rd.{space} needs between 1 and 2**24 elements, not the shape {rules.describe(tuple(sizes))}",
            "use smaller arrays, or a Mut argument" if min(sizes) > 0 else "make every size at least 1",
        )
    buffer = current().builder.value(space, [], buffer_type(rules.as_dtype(dtype)), size=math.prod(sizes))
    return tensors.dense(f"rd.{space}", buffer, tuple(map(constant, sizes)))


@builtin
def local(shape: Any, dtype: Any = F32) -> Array[Any]:
    """An array of this unit's own, of a comptime size or shape. Its elements are not set."""
    return _array("local", shape, dtype)


@builtin
def shared(shape: Any, dtype: Any = F32) -> Array[Any]:
    """An array that a cube's units share, of a comptime size or shape. Its elements are not set."""
    return _array("shared", shape, dtype)


@builtin
def sync_cube() -> None:
    """Wait for every unit of the cube. What each wrote before is seen by all after."""
    cube_shape("rd.sync_cube")
    current().builder.emit("sync_cube", [])


@builtin
def sync_plane() -> None:
    """Wait for every unit of the plane. What each wrote before is seen by all after."""
    if (units := math.prod(cube_shape("a plane operation"))) % _plane_dim():
        raise CompileError(
            f"a plane operation needs whole planes of {_plane_dim()} units, and this cube has {units}",
            "launch with a multiple of rd.PLANE_DIM, or of rd.device(...).plane_dim",
        )
    current().builder.emit("sync_plane", [])


# Planes


def _gathered(value: Any) -> Value:
    """The operand of a plane operation, once the plane is together."""
    sync_plane()
    return rules.convert(value, rules.dtype_of(value))


def _shuffle(value: Value, lane: Any) -> Value:
    return current().builder.value("shuffle", [value, rules.index(lane, "a lane")], value.type)


def _distances() -> list[int]:
    return [1 << power for power in range(_plane_dim().bit_length() - 1)]


def _widened(value: Value) -> Value:
    """Sums of booleans count, and sums of halves round once."""
    return rules.convert(value, I64 if value.dtype is BOOL else accumulator(value.dtype))


def _reduce(name: str, value: Any) -> Any:
    given = _gathered(value)
    total = wide = _widened(given) if name in ("add", "mul") else given
    for distance in reversed(_distances()):
        total = apply(name, total, _shuffle(total, apply("xor", _lane(), distance)))
    # Every lane has the total by now. Taking it from one tells the compiler so.
    return rules.convert(_shuffle(total, 0), given.dtype if given.dtype.is_float else wide.dtype)


def _scan(value: Any, skipped: int) -> Any:
    given = _gathered(value)
    total = _widened(given)

    def behind(distance: int) -> Any:
        source = apply("mod", apply("sub", _lane(), distance), _plane_dim())
        return select(apply("lt", _lane(), distance), constant(0, total.dtype), _shuffle(total, source))

    for distance in _distances():
        total = apply("add", total, behind(distance))
    return rules.convert(behind(1) if skipped else total, given.dtype if given.dtype.is_float else total.dtype)


@builtin
def plane_sum(value: Any) -> Any:
    """The sum over the plane."""
    return _reduce("add", value)


@builtin
def plane_prod(value: Any) -> Any:
    """The product over the plane."""
    return _reduce("mul", value)


@builtin
def plane_min(value: Any) -> Any:
    """The least value in the plane; NaN if any is NaN."""
    return _reduce("min", value)


@builtin
def plane_max(value: Any) -> Any:
    """The greatest value in the plane; NaN if any is NaN."""
    return _reduce("max", value)


@builtin
def plane_all(condition: Any) -> bool:
    """Whether the condition holds in every unit of the plane."""
    return _reduce("and", rules.convert(condition, BOOL))


@builtin
def plane_any(condition: Any) -> bool:
    """Whether the condition holds in some unit of the plane."""
    return _reduce("or", rules.convert(condition, BOOL))


@builtin
def plane_broadcast(value: Any, lane: int) -> Any:
    """The value of one lane, in every unit."""
    return _shuffle(_gathered(value), lane)


@builtin
def plane_shuffle(value: Any, lane: int) -> Any:
    """The value of the lane that each unit names."""
    return _shuffle(_gathered(value), lane)


@builtin
def plane_shuffle_xor(value: Any, mask: int) -> Any:
    """The value of the lane `UNIT_POS_PLANE ^ mask`."""
    return _shuffle(_gathered(value), apply("xor", _lane(), rules.index(mask, "a mask")))


@builtin
def plane_inclusive_sum(value: Any) -> Any:
    """The sum over this lane and the lower ones."""
    return _scan(value, 0)


@builtin
def plane_exclusive_sum(value: Any) -> Any:
    """The sum over the lower lanes."""
    return _scan(value, 1)


# Atomics


def _atomic(kind: str, array: Any, index: Any, *values: Any) -> Any:
    cube_shape(f"rd.atomic_{kind}")
    if not isinstance(array, Memory) or (array.buffer.op and array.buffer.op.name == "local"):
        raise CompileError(f"rd.atomic_{kind} needs a Mut tensor or a shared array, not {rules.describe(array)}")
    dtype, indices = array.buffer.dtype, tensors.element_indices(array, index)
    if dtype.bits < 32:
        raise CompileError(f"there are no atomics on {dtype}", "accumulate in an array of 32 or 64 bits")
    if indices is None or any(map(rules.is_tile, values)):
        raise tensors.rank_error(array, "this index, which must pick out one element,")
    operands = [rules.assign(value, dtype, f"'{array.name}'") for value in values]
    return current().builder.value("atomic", [array.writable_view(), *indices, *operands], Type(dtype), kind=kind)


@builtin
def atomic_add(array: Any, index: Any, value: Any) -> Any:
    """Add to an element, and return what it held."""
    return _atomic("add", array, index, value)


@builtin
def atomic_min(array: Any, index: Any, value: Any) -> Any:
    """Lower an element to `value` if it is greater, and return what it held."""
    return _atomic("min", array, index, value)


@builtin
def atomic_max(array: Any, index: Any, value: Any) -> Any:
    """Raise an element to `value` if it is less, and return what it held."""
    return _atomic("max", array, index, value)


@builtin
def atomic_exchange(array: Any, index: Any, value: Any) -> Any:
    """Set an element, and return what it held."""
    return _atomic("exchange", array, index, value)


@builtin
def atomic_cas(array: Any, index: Any, expected: Any, value: Any) -> Any:
    """Set an element if it has the bits of `expected`, and return what it held."""
    return _atomic("cas", array, index, expected, value)
