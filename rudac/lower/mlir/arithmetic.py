"""One rule for each element-wise op. A 16-bit float is held in an f32 register, rounded after every op."""

import math
import operator
from collections.abc import Callable
from functools import partial

from rudac.ir.core import Op
from rudac.ir.dtypes import BF16, BOOL, F16, F32, F64, U16, U32, UNSIGNED, DType, accumulator, by_name
from rudac.lower import budget
from rudac.lower.mlir import maths
from rudac.lower.mlir.code import Register, align, fma, select


def _to_bits(x: Register, dtype: DType) -> Register:
    """The 16 bits of a half that is held in `x`."""
    return x.resize(F16).bitcast(U16) if dtype is F16 else (x.bitcast(U32) >> 16).resize(U16)


def _from_bits(bits: Register, dtype: DType) -> Register:
    return bits.bitcast(F16).resize(F32) if dtype is F16 else (bits.bitcast(U16).resize(U32) << 16).bitcast(F32)


def encode(value: Register, dtype: DType, stored: DType) -> Register:
    """A value of `dtype` as memory holds it, in a type of the same size."""
    if dtype is BOOL:
        return value.resize(stored)
    return (value if value.dtype is dtype else _to_bits(value, dtype)).bitcast(stored)


def decode(raw: Register, dtype: DType) -> Register:
    if dtype is BOOL:
        return raw.differs(0)
    return raw.bitcast(dtype) if dtype is accumulator(dtype) else _from_bits(raw, dtype)


def _rounded(x: Register, dtype: DType) -> Register:
    if dtype is not BF16:
        return x.resize(F16).resize(F32) if dtype is F16 else x
    bits = x.bitcast(U32)
    return select(x.differs(x), math.nan, ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).bitcast(F32))


def _narrow_to_odd(x: Register) -> Register:
    """f64 to f32, with the last bit set if anything was lost, so that a second rounding is still the nearest."""
    narrow = x.resize(F32)
    back, bits = narrow.resize(F64), narrow.bitcast(U32)
    return select(back.differs(x), select(abs(back) > abs(x), bits - 1, bits) | 1, bits).bitcast(F32)


def _saturate(x: Register, dtype: DType) -> Register:
    low, high = float(dtype.min), float(dtype.max + 1)
    inside = select((x > low) & (x < high), x, 0).convert(f"arith.fpto{'s' if dtype.min else 'u'}i", dtype)
    return select(x >= high, dtype.max, select(x <= low, dtype.min, inside))


def _cast(x: Register, dtype: DType) -> Register:
    if dtype is BOOL:
        return x.differs(0)
    if not dtype.is_float:
        return _saturate(x, dtype) if x.dtype.is_float else x.resize(dtype)
    if not x.dtype.is_float:
        x = x.resize(U32) if x.dtype is BOOL else x
        return x.convert(f"arith.{'s' if x.dtype.min else 'u'}itofp", accumulator(dtype))
    return _narrow_to_odd(x) if (x.dtype, dtype) == (F64, F16) else x.resize(accumulator(dtype))


def _extreme(beats: Callable[[Register, Register], Register], a: Register, b: Register) -> Register:
    chosen = select(beats(a, b), a, b)
    if not a.dtype.is_float:
        return chosen
    # All ones is a NaN, and an OR is cheaper than a second blend.
    bits = chosen.bitcast(UNSIGNED[a.dtype.bits])
    return (bits | select(a.unordered(b), bits.dtype.max, a.code.constant(0, bits.dtype))).bitcast(a.dtype)


def _divmod(a: Register, b: Register) -> tuple[Register, Register]:
    """As in Python and NumPy. An integer divided by zero gives 0."""
    if a.dtype.is_float:
        return _float_divmod(a, b)
    if a.lanes or b.lanes:
        a.code.charge(budget.BY_LANE)
    if a.dtype.kind == "u":
        safe = select(b.equals(0), 1, b)
        # On a GPU, IREE takes a remainder such as x * 7 % 7 to be 0, although the product may wrap.
        return select(b.equals(0), 0, whole := a // safe), a - whole * safe
    # The lowest integer divided by -1 traps, as a division by zero does.
    traps = b.equals(0) | b.equals(-1)
    safe = select(traps, 1, b)
    # Vulkan has no remainder of negative numbers.
    quotient, rest = select(traps, a * b, whole := a // safe), a - whole * safe
    below = rest.differs(0) & ((rest ^ b) < 0)
    return select(below, quotient - 1, quotient), select(below, rest + b, rest)


def _float_divmod(a: Register, b: Register) -> tuple[Register, Register]:
    rest, zero = maths.remainder(a, b), a.code.constant(0, a.dtype, a.lanes)
    below, quotient = rest.differs(0) & ((rest < 0) ^ (b < 0)), (a - rest) / b
    quotient = select(below, quotient - 1, quotient)
    whole = maths.floor(quotient)
    whole = select(quotient.equals(0), maths.with_sign(zero, a / b), select(quotient - whole > 0.5, whole + 1, whole))
    rest = select(rest.equals(0), maths.with_sign(zero, b), select(below, rest + b, rest))
    return select(b.equals(0), a / b, whole), rest


def _shift_left(x: Register, count: Register) -> Register:
    return select(count.in_range(x.dtype.bits), x << (count & x.dtype.bits - 1), 0)


def _shift_right(x: Register, count: Register) -> Register:
    fits = count.in_range(x.dtype.bits)
    shifted = x >> select(fits, count, x.dtype.bits - 1)
    return shifted if x.dtype.min else select(fits, shifted, 0)


def _mul_hi(a: Register, b: Register) -> Register:
    if a.dtype.bits < 64:
        wide = by_name(f"{a.dtype.kind}{2 * a.dtype.bits}")
        return (a.resize(wide) * b.resize(wide) >> a.dtype.bits).resize(a.dtype)
    low, high = (a.code.fresh(a.dtype, a.lanes) for _ in range(2))
    a.code.emit(f"arith.mul{'s' if a.dtype.min else 'u'}i_extended {a}, {b} : {a.type}", [low, high])
    return high


RULES: dict[str, Callable[..., Register]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "xor")},
    **{name: getattr(maths, name) for name in ("floor", "exp", "exp2", "log", "log2", "log1p", "tanh", "erf")},
    "div": operator.truediv,
    "floordiv": lambda a, b: _divmod(a, b)[0],
    "mod": lambda a, b: _divmod(a, b)[1],
    "min": partial(_extreme, operator.lt),
    "max": partial(_extreme, operator.gt),
    "eq": Register.equals,
    "ne": Register.differs,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": _shift_left,
    "shr": _shift_right,
    "mul_hi": _mul_hi,
    "fma": fma,
    "select": select,
    "sqrt": lambda x: x.apply("math.sqrt"),
    "ceil": lambda x: x.apply("math.ceil"),
    "pow": maths.power,
    "sin": maths.sin,
    "cos": maths.cos,
}

#: Ops whose result is one of the type's own values already.
_EXACT = frozenset({"neg", "abs", "min", "max", "select", "floor", "ceil"})


def compute(op: Op, operands: list[Register]) -> Register:
    dtype = op.result.dtype
    if op.name == "bitcast":
        return decode(encode(operands[0], op.args[0].dtype, UNSIGNED[dtype.bits]), dtype)
    result = _cast(operands[0], dtype) if op.name == "cast" else RULES[op.name](*align(*operands))
    return result if op.name in _EXACT else _rounded(result, dtype)
