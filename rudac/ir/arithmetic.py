"""What each element-wise op computes, in NumPy. The interpreter and the constant folder both use it."""

import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from rudac.ir.dtypes import BF16, F64, DType, Number, accumulator

#: An array whose dtype is known only as the program runs. A NumPy scalar may stand for one with no axes.
Array = np.ndarray[tuple[int, ...], np.dtype[Any]]

#: The Bernoulli numbers of the asymptotic series of `lgamma` and `digamma`, by their index.
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_DECIMALS = Context(prec=40)
#: Beyond this, an exponent takes every float to zero or infinity.
EXPONENT_LIMIT = 4096


def _mul_hi(a: Array, b: Array) -> Array:
    exact = a.astype(object) * b.astype(object)
    return np.asarray(exact >> (8 * a.itemsize)).astype(a.dtype)


def _exact_fma(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        # A fraction has no sign of zero.
        return float(exact) if exact else a * b + c
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == F64.numpy:
        return np.vectorize(_exact_fma, otypes=[float])(a, b, c)
    return a.astype(float) * b + c


def _of_bits(count: Callable[[int], int], a: Array) -> Array:
    return np.vectorize(lambda bits: count(int(bits)), otypes=[int])(a.view(f"u{a.itemsize}"))


@lru_cache(maxsize=16)
def _unscaled_lgamma(a: float) -> Decimal:
    """lgamma(a) plus a constant, from Stirling's series at 40 or beyond."""
    # All positive numbers get one shift, so that the series' error cancels in a difference.
    shift = 40 - min(math.floor(a), 0)
    near = Decimal(a)
    far = near + shift
    tail = sum(Decimal(number) / (n * (n - 1) * far ** (n - 1)) for n, number in _BERNOULLI.items())
    product = math.prod((near + step for step in range(shift)), start=Decimal(1))
    return (far - Decimal("0.5")) * far.ln() - far + tail - abs(product).ln()


def _gamma(a: float, is_f64: bool) -> float:
    """Python's is several ulp off, which only an f64 shows."""
    try:
        result = math.gamma(a)
    except (OverflowError, ValueError):
        return math.nan if a <= -1 else math.copysign(math.inf, a)
    if not (is_f64 and abs(a) < 200):
        return result
    with localcontext(_DECIMALS):
        return math.copysign((_unscaled_lgamma(a) - _unscaled_lgamma(1)).exp(), result)


def _lgamma(a: float, is_f64: bool) -> float:
    """Python's has too few digits for an f64 where the result is small. There it is measured from the nearer zero."""
    try:
        result = math.lgamma(a)
    except (OverflowError, ValueError):
        return math.inf
    if not (is_f64 and abs(a) < 20):
        return result
    with localcontext(_DECIMALS):
        return float(_unscaled_lgamma(a) - _unscaled_lgamma(1 if a < 1.5 else 2))


def _digamma(a: Array) -> Array:
    near = np.where(a < 0, 1 - a, a)
    far = near + 10
    tail = sum(number / (n * far**n) for n, number in _BERNOULLI.items())
    positive = np.log(far) - 0.5 / far - tail - sum(1 / (near + step) for step in range(9, 0, -1)) - 1 / near
    offset = a - np.rint(a)
    return np.where(a < 0, np.where(offset == 0, np.nan, positive - np.pi / np.tan(np.pi * offset)), positive)


def _nextafter(a: Array, b: Array) -> Array:
    """For f16, NumPy's own keeps the sign of the first of two zeros."""
    return np.where(a == b, b, np.nextafter(a, b))


def _in_f64(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args: function(*(arg.astype(float) for arg in args))


#: Each but `nextafter` takes widened operands. The result is converted to the op's dtype. The casts are in `evaluate`.
RULES: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "mul_hi": _mul_hi,
    "count_ones": lambda a: _of_bits(int.bit_count, a),
    "leading_zeros": lambda a: 8 * a.itemsize - _of_bits(int.bit_length, a),
    "copysign": np.copysign,
    "fma": _fma,
    "select": np.where,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "pow": _in_f64(np.float_power),
    "exp": _in_f64(np.exp),
    "exp2": _in_f64(np.exp2),
    "log": _in_f64(np.log),
    "log2": _in_f64(np.log2),
    "log1p": _in_f64(np.log1p),
    "tanh": _in_f64(np.tanh),
    "erf": _in_f64(np.vectorize(math.erf, otypes=[float])),
    "sin": _in_f64(np.sin),
    "cos": _in_f64(np.cos),
    "expm1": _in_f64(np.expm1),
    "log10": _in_f64(np.log10),
    "atan2": _in_f64(np.arctan2),
    "tan": _in_f64(np.tan),
    "asin": _in_f64(np.arcsin),
    "acos": _in_f64(np.arccos),
    "atan": _in_f64(np.arctan),
    "sinh": _in_f64(np.sinh),
    "cosh": _in_f64(np.cosh),
    "asinh": _in_f64(np.arcsinh),
    "acosh": _in_f64(np.arccosh),
    "atanh": _in_f64(np.arctanh),
    "erfc": _in_f64(np.vectorize(math.erfc, otypes=[float])),
    "cbrt": _in_f64(np.cbrt),
    "hypot": _in_f64(np.hypot),
    "gamma": lambda a: np.vectorize(_gamma, otypes=[float])(a.astype(float), a.dtype == F64.numpy),
    "lgamma": lambda a: np.vectorize(_lgamma, otypes=[float])(a.astype(float), a.dtype == F64.numpy),
    "digamma": _in_f64(_digamma),
    "mantissa": lambda a: np.frexp(a)[0],
    "exponent": lambda a: np.frexp(a)[1] * np.isfinite(a),
    "ldexp": lambda a, b: np.ldexp(a, np.clip(b, -EXPONENT_LIMIT, EXPONENT_LIMIT).astype(np.int32)),
    "nextafter": _nextafter,
}


#: The ops that a reduction, a scan or an `atomic` can combine elements with.
COMBINERS: dict[str, np.ufunc] = {
    **{"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
}


def updated(kind: str, old: Array, *operands: Array) -> Array:
    """What an `atomic` leaves in an element."""
    if kind in COMBINERS:
        return np.asarray(COMBINERS[kind](old, *operands))
    return operands[-1] if kind == "exchange" or old.tobytes() == operands[0].tobytes() else old


def identity(kind: str, dtype: DType) -> Number:
    """What combining no elements gives."""
    return {"add": 0, "mul": 1, "min": dtype.max, "max": dtype.min}[kind]


def neutral(kind: str, dtype: DType) -> Number:
    """What leaves every bit of any element as it is. A sum with 0.0 would lose the sign of -0.0."""
    if kind == "and":
        return -1 if dtype.kind == "i" else dtype.max
    if kind == "add" and dtype.is_float:
        return -0.0
    return 0 if kind in ("or", "xor") else identity(kind, dtype)


def widen(array: Array) -> Array:
    """The array in the type that arithmetic on it is carried out in."""
    is_half = array.itemsize == 2 and array.dtype.kind not in "iu"
    return array.astype(np.float32) if is_half else array


def cast(array: Array, dtype: DType) -> Array:
    """Convert. A float goes to an integer by truncation and saturates, with NaN giving 0."""
    array = widen(np.asarray(array))
    if array.dtype.kind == "f" and dtype.is_integer:
        wide = array.astype(float)
        high = wide >= float(dtype.max + 1)
        low = wide <= dtype.min
        inside = np.where(high | low | np.isnan(wide), 0, wide).astype(dtype.numpy)
        return np.where(high, dtype(dtype.max), np.where(low, dtype(dtype.min), inside))
    if dtype is BF16 or array.dtype.kind != "f":
        array = array.astype(accumulator(dtype).numpy)
    return array.astype(dtype.numpy)


def evaluate(name: str, args: Sequence[Array], dtype: DType) -> Array:
    """Apply an element-wise op to arrays, giving an array of `dtype`."""
    with np.errstate(all="ignore"):
        if name == "cast":
            return cast(args[0], dtype)
        if name == "bitcast":
            return np.asarray(args[0]).view(dtype.numpy)
        operands = [np.asarray(arg) if name == "nextafter" else widen(np.asarray(arg)) for arg in args]
        return np.asarray(RULES[name](*operands)).astype(dtype.numpy)
