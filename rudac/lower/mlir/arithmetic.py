"""One rule for each element-wise op. A 16-bit float is held in an f32 register, and rounded after every op."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

from rudac.ir.core import Op
from rudac.ir.dtypes import BF16, BOOL, F16, F32, F64, I64, U16, U32, UNSIGNED, DType, accumulator, by_name
from rudac.lower import budget
from rudac.lower.mlir import maths
from rudac.lower.mlir.code import Register, align, fma, likely, select

# Between registers and memory


def encode(value: Register, dtype: DType, stored: DType) -> Register:
    """A value of `dtype` as memory holds it, in the type `stored`, which has the same size."""
    if dtype is BOOL:
        return value.resize(stored)
    if value.dtype is dtype:
        return value.bitcast(stored)
    bits = value.resize(F16).bitcast(U16) if dtype is F16 else (value.bitcast(U32) >> 16).resize(U16)
    return bits.bitcast(stored)


def decode(raw: Register, dtype: DType) -> Register:
    """The inverse of `encode`."""
    if dtype is BOOL:
        return raw.differs(0)
    if dtype is F16:
        return raw.bitcast(F16).resize(F32)
    if dtype is BF16:
        return (raw.bitcast(U16).resize(U32) << 16).bitcast(F32)
    return raw.bitcast(dtype)


# Casts


def _round_to(x: Register, dtype: DType) -> Register:
    """An f32 as the nearest value of a 16-bit float type, with ties to even. Other types need no rounding."""
    if dtype is F16:
        return x.resize(F16).resize(F32)
    if dtype is not BF16:
        return x
    bits = x.bitcast(U32)
    is_nan = x.differs(x)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000
    return select(is_nan, math.nan, rounded.bitcast(F32))


def _round_to_odd(x: Register) -> Register:
    """f64 to f32, with the last bit set if anything was lost, so that a second rounding is still the nearest."""
    narrow = x.resize(F32)
    back = narrow.resize(F64)
    bits = narrow.bitcast(U32)
    is_inexact = back.differs(x)
    truncated = select(abs(back) > abs(x), bits - 1, bits)
    return select(is_inexact, truncated | 1, bits).bitcast(F32)


def _float_to_integer(x: Register, dtype: DType) -> Register:
    """It saturates, and a NaN gives 0."""
    low, high = float(dtype.min), float(dtype.max + 1)
    conversion = "arith.fptosi" if dtype.kind == "i" else "arith.fptoui"
    inside = select((x > low) & (x < high), x, 0).convert(conversion, dtype)
    return select(x >= high, dtype.max, select(x <= low, dtype.min, inside))


def _cast(x: Register, dtype: DType) -> Register:
    if dtype is BOOL:
        return x.differs(0)
    if not dtype.is_float:
        return _float_to_integer(x, dtype) if x.dtype.is_float else x.resize(dtype)
    if x.dtype is F64 and dtype is F16:
        return _round_to_odd(x)
    if x.dtype.is_float:
        return x.resize(accumulator(dtype))
    if x.dtype is BOOL:
        x = x.resize(U32)
    return x.convert("arith.sitofp" if x.dtype.kind == "i" else "arith.uitofp", accumulator(dtype))


# Division

_SHORT = 1 << 49


class _Division(NamedTuple):
    quotient: Register
    remainder: Register


def _divide(a: Register, b: Register) -> _Division:
    """`//` and `%` as in Python and NumPy. An integer divided by zero gives 0."""
    if a.dtype.is_float:
        return _divide_floats(a, b)
    exactly = _divide_signed if a.dtype.kind == "i" else _divide_unsigned
    if not a.lanes:
        return exactly(a, b)
    a.code.charge(budget.BY_LANE)
    if a.code.is_constant(b):
        return exactly(a, b)
    is_rare = b.equals(0)
    if a.dtype.bits == 64:
        is_rare |= ~(_is_short(a) & _is_short(b))
    is_usual = likely(~is_rare.reduce(operator.or_))
    return _Division(*a.code.if_else(is_usual, lambda: _divide_through_f64(a, b), lambda: exactly(a, b)))


def _is_short(x: Register) -> Register:
    """Whether a 64-bit integer is small enough for `_divide_through_f64`."""
    return (x + _SHORT).in_range(2 * _SHORT) if x.dtype.kind == "i" else x < _SHORT


def _divide_through_f64(a: Register, b: Register) -> _Division:
    """No CPU divides vectors of integers. The reciprocal of a divisor that does not change leaves the loop.

    With half a unit added, the true quotient is further from an integer than the product is from it.
    """
    # In the neighbourhood of this float, its bits count as it does.
    pivot = a.code.constant(1.5 * 2**52, F64)
    dividend, divisor = ((x.resize(I64) + pivot.bitcast(I64)).bitcast(F64) - pivot for x in (a, b))
    reciprocal = 1 / divisor
    quotient = maths.floor(fma(dividend, reciprocal, abs(reciprocal) * 0.5))
    rest = fma(-quotient, divisor, dividend)
    return _Division(*(((x + pivot).bitcast(I64) - pivot.bitcast(I64)).resize(a.dtype) for x in (quotient, rest)))


def _divide_unsigned(a: Register, b: Register) -> _Division:
    divisor = select(b.equals(0), 1, b)
    by_zero = b.equals(0)
    quotient = a // divisor
    # With `%` on a GPU, IREE would take x * 7 % 7 to be 0, although the product may wrap.
    return _Division(select(by_zero, 0, quotient), a - quotient * divisor)


def _divide_signed(a: Register, b: Register) -> _Division:
    # The lowest integer divided by -1 traps, as a division by zero does. For both divisors, a * b is the quotient.
    may_trap = b.equals(0) | b.equals(-1)
    divisor = select(may_trap, 1, b)
    product = a * b
    truncated = a // divisor
    quotient = select(may_trap, product, truncated)
    # Vulkan has no remainder of negative numbers.
    rest = a - truncated * divisor
    has_wrong_sign = rest.differs(0) & ((rest ^ b) < 0)
    return _Division(select(has_wrong_sign, quotient - 1, quotient), select(has_wrong_sign, rest + b, rest))


def _divide_floats(a: Register, b: Register) -> _Division:
    """The steps of NumPy's `divmod`."""
    rest = maths.remainder(a, b)
    zero = a.code.constant(0, a.dtype, a.lanes)
    has_wrong_sign = rest.differs(0) & ((rest < 0) ^ (b < 0))
    quotient = (a - rest) / b
    quotient = select(has_wrong_sign, quotient - 1, quotient)
    floored = maths.floor(quotient)
    nearest = select(
        quotient.equals(0), maths.with_sign(zero, a / b), select(quotient - floored > 0.5, floored + 1, floored)
    )
    rest = select(rest.equals(0), maths.with_sign(zero, b), select(has_wrong_sign, rest + b, rest))
    return _Division(select(b.equals(0), a / b, nearest), rest)


# Other ops that take more than one instruction


def _extremum(beats: Callable[[Register, Register], Register], a: Register, b: Register) -> Register:
    """The minimum or the maximum. It is NaN if either operand is."""
    chosen = select(beats(a, b), a, b)
    if not a.dtype.is_float:
        return chosen
    # All ones is a NaN, and an OR is cheaper than a second blend.
    bits = chosen.bitcast(UNSIGNED[a.dtype.bits])
    ones_if_nan = select(a.unordered(b), bits.dtype.max, a.code.constant(0, bits.dtype))
    return (bits | ones_if_nan).bitcast(a.dtype)


def _shift_left(x: Register, count: Register) -> Register:
    """A count that is negative or too large shifts every bit out, here and in `_shift_right`."""
    return select(count.in_range(x.dtype.bits), x << (count & (x.dtype.bits - 1)), 0)


def _shift_right(x: Register, count: Register) -> Register:
    fits = count.in_range(x.dtype.bits)
    shifted = x >> select(fits, count, x.dtype.bits - 1)
    return shifted if x.dtype.kind == "i" else select(fits, shifted, 0)


def _mul_hi(a: Register, b: Register) -> Register:
    if a.dtype.bits < 64:
        wide = by_name(f"{a.dtype.kind}{2 * a.dtype.bits}")
        return ((a.resize(wide) * b.resize(wide)) >> a.dtype.bits).resize(a.dtype)
    low, high = a.code.fresh_like([a, a])
    name = "arith.mulsi_extended" if a.dtype.kind == "i" else "arith.mului_extended"
    a.code.emit(f"{name} {a}, {b} : {a.type}", [low, high])
    return high


def _words(x: Register) -> list[Register]:
    """The bits as u32, the lowest first. Vulkan counts bits in no other type."""
    bits = x.bitcast(UNSIGNED[x.dtype.bits])
    return [bits.resize(U32), (bits >> 32).resize(U32)] if x.dtype.bits == 64 else [bits.resize(U32)]


def _count_ones(x: Register) -> Register:
    return reduce(operator.add, [word.apply("math.ctpop") for word in _words(x)]).resize(x.dtype)


def _leading_zeros(x: Register) -> Register:
    counts = [word.apply("math.ctlz") for word in _words(x)]
    if x.dtype.bits < 64:
        return (counts[0] - (32 - x.dtype.bits)).resize(x.dtype)
    low, high = counts
    return select(high.equals(32), low + 32, high).resize(x.dtype)


#: Every element-wise op but the casts, and those that `rudac.lower.derived_maths` replaces.
RULES: dict[str, Callable[..., Register]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floordiv": lambda a, b: _divide(a, b).quotient,
    "mod": lambda a, b: _divide(a, b).remainder,
    "neg": operator.neg,
    "abs": operator.abs,
    "min": partial(_extremum, operator.lt),
    "max": partial(_extremum, operator.gt),
    "mul_hi": _mul_hi,
    "fma": fma,
    "eq": Register.equals,
    "ne": Register.differs,
    "lt": operator.lt,
    "le": operator.le,
    "select": select,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "shl": _shift_left,
    "shr": _shift_right,
    "count_ones": _count_ones,
    "leading_zeros": _leading_zeros,
    "copysign": lambda a, b: maths.with_sign(abs(a), b),
    "floor": maths.floor,
    "ceil": lambda x: x.apply("math.ceil"),
    "sqrt": lambda x: x.apply("math.sqrt"),
    "exp": maths.exp,
    "exp2": maths.exp2,
    "log": maths.log,
    "log2": maths.log2,
    "log1p": maths.log1p,
    "pow": maths.power,
    "tanh": maths.tanh,
    "erf": maths.erf,
    "sin": maths.sin,
    "cos": maths.cos,
    "expm1": maths.expm1,
    "log10": maths.log10,
    "atan2": maths.atan2,
}

#: Ops whose result needs no rounding, because it is one of the type's own values already.
_EXACT = frozenset({"neg", "abs", "copysign", "min", "max", "select", "floor", "ceil"})


def compute(op: Op, operands: list[Register]) -> Register:
    """Emit an element-wise op, on scalars, vectors or both."""
    dtype = op.result.dtype
    if op.name == "bitcast":
        return decode(encode(operands[0], op.args[0].dtype, UNSIGNED[dtype.bits]), dtype)
    result = _cast(operands[0], dtype) if op.name == "cast" else RULES[op.name](*align(*operands))
    return result if op.name in _EXACT else _round_to(result, dtype)
