"""Plane operations. Each is made of shuffles, so its result has the same bits on all devices of one plane width."""

from rudac.dsl.builtins.units import sync_plane
from rudac.dsl.builtins.variables import own_lane, plane_dim
from rudac.dsl.declare.annotations import Dynamic, as_declared
from rudac.dsl.state.trace import builder
from rudac.dsl.values.conversion import as_index, as_value, convert
from rudac.dsl.values.operators import apply, select
from rudac.errors import CompileError
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import BOOL, I64, U32, U64, accumulator


def _operand(value: object) -> Value:
    """The operand of a plane operation, once the plane is together."""
    sync_plane()
    return as_value(value)


def _shuffle(value: Value, lane: object) -> Value:
    return builder().value("shuffle", [value, as_index(lane, "a lane")], value.type)


def _distances() -> list[int]:
    """The powers of two below the width of a plane."""
    return [1 << power for power in range(plane_dim().bit_length() - 1)]


def _widened(value: Value) -> Value:
    """Sums of booleans count, and sums of 16-bit floats round once."""
    return convert(value, I64 if value.dtype is BOOL else accumulator(value.dtype))


def _reduce(name: str, value: object) -> Value:
    """A butterfly reduction."""
    given = _operand(value)
    wide = _widened(given) if name in ("add", "mul") else given
    total = wide
    for distance in reversed(_distances()):
        total = apply(name, total, _shuffle(total, apply("xor", own_lane(), distance)))
    # Every lane has the total by now. Taking it from one tells the compiler that it is uniform.
    return convert(_shuffle(total, 0), given.dtype if given.dtype.is_float else wide.dtype)


def _shift_up(value: Value, distance: int) -> Value:
    """The value of the lane that is so much lower, or zero if there is none."""
    source = apply("mod", apply("sub", own_lane(), distance), plane_dim())
    return select(apply("lt", own_lane(), distance), constant(0, value.dtype), _shuffle(value, source))


def _prefix_sum(value: object, inclusive: bool) -> Value:
    """A Hillis-Steele scan."""
    given = _operand(value)
    total = _widened(given)
    for distance in _distances():
        total = apply("add", total, _shift_up(total, distance))
    dtype = given.dtype if given.dtype.is_float else total.dtype
    return convert(total if inclusive else _shift_up(total, 1), dtype)


def plane_sum(value: object) -> Dynamic:
    """The sum over the plane."""
    return _reduce("add", value)


def plane_prod(value: object) -> Dynamic:
    """The product over the plane."""
    return _reduce("mul", value)


def plane_min(value: object) -> Dynamic:
    """The least value in the plane; NaN if any is NaN."""
    return _reduce("min", value)


def plane_max(value: object) -> Dynamic:
    """The greatest value in the plane; NaN if any is NaN."""
    return _reduce("max", value)


def plane_all(condition: object) -> bool:
    """Whether the condition holds in every unit of the plane."""
    return as_declared(_reduce("and", convert(condition, BOOL)))


def plane_any(condition: object) -> bool:
    """Whether the condition holds in some unit of the plane."""
    return as_declared(_reduce("or", convert(condition, BOOL)))


def plane_ballot(condition: object) -> Dynamic:
    """A `u64` with the bit of each lane in which the condition holds, in every unit."""
    if plane_dim() > U64.bits:
        raise CompileError(f"rd.plane_ballot has {U64.bits} bits, and a plane here has {plane_dim()} units")
    dtype = U32 if plane_dim() <= U32.bits else U64
    own_bit = apply("shl", convert(convert(condition, BOOL), dtype), convert(own_lane(), dtype))
    return convert(_reduce("or", own_bit), U64)


def plane_broadcast(value: object, lane: int) -> Dynamic:
    """The value of one lane, in every unit."""
    return _shuffle(_operand(value), lane)


def plane_shuffle(value: object, lane: int) -> Dynamic:
    """The value of the lane that each unit names."""
    return _shuffle(_operand(value), lane)


def plane_shuffle_xor(value: object, mask: int) -> Dynamic:
    """The value of the lane `UNIT_POS_PLANE ^ mask`."""
    return _shuffle(_operand(value), apply("xor", own_lane(), as_index(mask, "a mask")))


def plane_inclusive_sum(value: object) -> Dynamic:
    """The sum over this lane and the lower ones."""
    return _prefix_sum(value, inclusive=True)


def plane_exclusive_sum(value: object) -> Dynamic:
    """The sum over the lower lanes."""
    return _prefix_sum(value, inclusive=False)
