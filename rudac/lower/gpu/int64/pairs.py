"""Exact arithmetic on 64-bit integers, each of which is a pair of 32-bit words."""

from collections.abc import Callable
from typing import NamedTuple

from rudac.ir.dtypes import BOOL, F32, I32, U32
from rudac.lower.mlir.code import Register, select


class Pair(NamedTuple):
    """Both words are u32."""

    low: Register
    high: Register


def constant(like: Register, number: int) -> Pair:
    return Pair(like.code.constant(number % 2**32, U32), like.code.constant((number >> 32) % 2**32, U32))


def choose(condition: Register, yes: Pair, no: Pair) -> Pair:
    return Pair(select(condition, yes.low, no.low), select(condition, yes.high, no.high))


def _sign(word: Register) -> Register:
    """All ones if the word's top bit is set, and otherwise 0."""
    return (word.bitcast(I32) >> 31).bitcast(U32)


def extend(x: Register, is_signed: bool) -> Pair:
    word = x.resize(U32)
    return Pair(word, _sign(word) if is_signed else x.code.constant(0, U32))


def is_negative(a: Pair) -> Register:
    return a.high.bitcast(I32) < 0


def equal(a: Pair, b: Pair) -> Register:
    return a.low.equals(b.low) & a.high.equals(b.high)


def less_unsigned(a: Pair, b: Pair) -> Register:
    return select(a.high.equals(b.high), a.low < b.low, a.high < b.high)


def less_signed(a: Pair, b: Pair) -> Register:
    return select(a.high.equals(b.high), a.low < b.low, a.high.bitcast(I32) < b.high.bitcast(I32))


def add(a: Pair, b: Pair) -> Pair:
    low = a.low + b.low
    return Pair(low, a.high + b.high + (low < a.low).resize(U32))


def subtract(a: Pair, b: Pair) -> Pair:
    return Pair(a.low - b.low, a.high - b.high - (a.low < b.low).resize(U32))


def _negate_if(condition: Register, a: Pair) -> Pair:
    return choose(condition, subtract(constant(condition, 0), a), a)


def multiply(a: Pair, b: Pair) -> Pair:
    code = a.low.code
    low, carried = code.fresh(U32), code.fresh(U32)
    code.emit(f"arith.mului_extended {a.low}, {b.low} : i32", [low, carried])
    return Pair(low, carried + a.low * b.high + a.high * b.low)


def shift_left(a: Pair, count: Pair) -> Pair:
    """Counts are below 64, here and in `_shift_right`."""
    within = count.low & 31
    low = a.low << within
    # In two steps, since a word cannot be shifted by 32.
    high = a.high << within | (a.low >> 1) >> (31 - within)
    return choose(count.low < 32, Pair(low, high), Pair(low.code.constant(0, U32), low))


def _shift_right(a: Pair, count: Pair, is_signed: bool) -> Pair:
    within = count.low & 31
    high = (a.high.bitcast(I32) >> within).bitcast(U32) if is_signed else a.high >> within
    low = a.low >> within | (a.high << 1) << (31 - within)
    return choose(count.low < 32, Pair(low, high), extend(high, is_signed))


def _long_division(a: Pair, b: Pair) -> list[Register]:
    """A bit of the quotient moves into the dividend as each of its own moves into the remainder."""
    code = a.low.code
    state = [code.constant(True, BOOL), code.constant(0, U32), *a, *constant(a.low, 0)]
    with code.while_loop(state):
        _, step, low, high, rest_low, rest_high = state
        rest = Pair(rest_low << 1 | high >> 31, rest_high << 1 | rest_low >> 31)
        fits = (rest_high >> 31).differs(0) | ~less_unsigned(rest, b)
        quotient = Pair(low << 1 | fits.resize(U32), high << 1 | low >> 31)
        state[:] = step < 63, step + 1, *quotient, *choose(fits, subtract(rest, b), rest)
    return state[2:4]


def divide_unsigned(a: Pair, b: Pair) -> Pair:
    is_narrow = (a.high | b.high).equals(0)
    return Pair(*a.low.code.if_else(is_narrow, lambda: extend(a.low // b.low, False), lambda: _long_division(a, b)))


def divide_signed(a: Pair, b: Pair) -> Pair:
    quotient = divide_unsigned(_negate_if(is_negative(a), a), _negate_if(is_negative(b), b))
    return _negate_if(is_negative(a) ^ is_negative(b), quotient)


def to_f32(a: Pair, is_signed: bool) -> Register:
    """It is cut down to one word whose last bit says whether anything was lost, so that it is rounded once."""
    if is_signed:
        magnitude = to_f32(_negate_if(is_negative(a), a), is_signed=False)
        return select(is_negative(a), -magnitude, magnitude)
    scale = a.low.code.constant(1, F32)
    for bits in 16, 16, 8, 4:
        has_room = ~less_unsigned(a, constant(a.low, 1 << (26 + bits)))
        lost = (a.low & ((1 << bits) - 1)).differs(0).resize(U32)
        a = choose(has_room, Pair(a.low >> bits | a.high << (32 - bits) | lost, a.high >> bits), a)
        scale = select(has_room, scale * 2.0**bits, scale)
    return a.low.convert("arith.uitofp", F32) * scale


def from_f32(x: Register) -> Pair:
    """It truncates a number that is in range."""
    high = (abs(x) * 2.0**-32).convert("arith.fptoui", U32)
    low = (abs(x) - high.convert("arith.uitofp", F32) * 2.0**32).convert("arith.fptoui", U32)
    return _negate_if(x < 0, Pair(low, high))


#: By MLIR's names for the instructions.
ARITHMETIC: dict[str, Callable[[Pair, Pair], Pair]] = {
    "arith.addi": add,
    "arith.subi": subtract,
    "arith.muli": multiply,
    "arith.divui": divide_unsigned,
    "arith.divsi": divide_signed,
    "arith.remui": lambda a, b: subtract(a, multiply(divide_unsigned(a, b), b)),
    "arith.remsi": lambda a, b: subtract(a, multiply(divide_signed(a, b), b)),
    "arith.andi": lambda a, b: Pair(a.low & b.low, a.high & b.high),
    "arith.ori": lambda a, b: Pair(a.low | b.low, a.high | b.high),
    "arith.xori": lambda a, b: Pair(a.low ^ b.low, a.high ^ b.high),
    "arith.shli": shift_left,
    "arith.shrui": lambda a, b: _shift_right(a, b, is_signed=False),
    "arith.shrsi": lambda a, b: _shift_right(a, b, is_signed=True),
}
COMPARISONS: dict[str, Callable[[Pair, Pair], Register]] = {
    "arith.cmpi eq,": equal,
    "arith.cmpi ne,": lambda a, b: ~equal(a, b),
    "arith.cmpi ult,": less_unsigned,
    "arith.cmpi slt,": less_signed,
    "arith.cmpi ule,": lambda a, b: ~less_unsigned(b, a),
    "arith.cmpi sle,": lambda a, b: ~less_signed(b, a),
}
