"""Writes the maths functions that no back end has in terms of those that all have.

It is a pass on the IR, so one formula serves kernels, host code and linalg. None uses `fma`, which the host lacks.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from rudac.ir.core import Program, Value
from rudac.ir.dtypes import F32, F64, DType, accumulator
from rudac.ir.ops import DERIVED
from rudac.ir.rewriter import rewrite
from rudac.ir.transforms.broadcasting import Arithmetic
from rudac.lower.mlir import coefficients

_Operand: TypeAlias = "_Term | float"

#: Beyond this, exp(x) is close to overflowing, and exp(-x) is lost beside it.
_LARGE_EXPONENT = 40.0
#: Beyond this, 1 is lost beside x, and the square of x still fits.
_HUGE = 2.0**54
#: The least side that `hypot` scales down, and the factor. Below the reciprocal of the first, it scales up.
_HYPOT_SCALES = {F32: (2.0**50, 2.0**90), F64: (2.0**500, 2.0**600)}


def _operator(name: str, swap: bool = False) -> Callable[["_Term", _Operand], "_Term"]:
    return lambda self, other: _apply(name, other, self) if swap else _apply(name, self, other)


@dataclass(frozen=True, eq=False)
class _Term:
    """A scalar or a tile, whose operators append ops."""

    emit: Arithmetic
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swap=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swap=True)
    __lt__ = _operator("lt")
    __gt__ = _operator("lt", swap=True)
    __and__ = _operator("and")
    __or__ = _operator("or")

    def __neg__(self) -> "_Term":
        return _apply("neg", self)

    def __abs__(self) -> "_Term":
        return _apply("abs", self)


def _apply(name: str, *operands: _Operand) -> _Term:
    """Python numbers take the type of the last term."""
    emit = next(operand.emit for operand in operands if isinstance(operand, _Term))
    return _Term(emit, emit(name, *(x.value if isinstance(x, _Term) else x for x in operands)))


def _select(condition: _Term, yes: _Operand, no: _Operand) -> _Term:
    return _apply("select", condition, yes, no)


def _other_side(x: _Term) -> _Term:
    """sqrt(1 - x * x), which keeps its digits near 1."""
    return _apply("sqrt", (1 - x) * (1 + x))


def _sinh(x: _Term) -> _Term:
    is_large = abs(x) > _LARGE_EXPONENT
    growth = _apply("expm1", _select(is_large, abs(x) * 0.5, abs(x)))
    power = growth + 1
    return _apply("copysign", _select(is_large, power * 0.5 * power, (growth + growth / power) * 0.5), x)


def _cosh(x: _Term) -> _Term:
    is_large = abs(x) > _LARGE_EXPONENT
    power = _apply("exp", _select(is_large, abs(x) * 0.5, abs(x)))
    return _select(is_large, power * 0.5 * power, (power + 1 / power) * 0.5)


def _log_of_sum(x: _Term, excess: _Term) -> _Term:
    """log(1 + excess), for an excess that comes to 2 x where x is huge, and may have overflowed there."""
    logarithm = _apply("log1p", _select(x > _HUGE, x, excess))
    return _select(x > _HUGE, logarithm + math.log(2), logarithm)


def _asinh(x: _Term) -> _Term:
    square = x * x
    return _apply("copysign", _log_of_sum(abs(x), abs(x) + square / (1 + _apply("sqrt", 1 + square))), x)


def _acosh(x: _Term) -> _Term:
    excess = x - 1
    return _select(x < 1, math.nan, _log_of_sum(x, excess + _apply("sqrt", excess * excess + excess * 2)))


def _atanh(x: _Term) -> _Term:
    return _apply("copysign", _apply("log1p", 2 * abs(x) / (1 - abs(x))) * 0.5, x)


def _erfc(x: _Term) -> _Term:
    far = _apply("min", x, coefficients.TAIL_LIMIT[x.dtype])
    ratio = (far - 2) / (far + 2)
    first, second, *others = coefficients.TAIL[x.dtype]
    tail = ratio * first + second
    for coefficient in others:
        tail = tail * ratio + coefficient
    tail = tail / (4 * far)
    # The exponential would magnify the rounding of x * x. The square of so few bits is exact.
    coarse = _apply("floor", far * 256) * (1 / 256)
    tail = tail + tail * _apply("expm1", (coarse - far) * (coarse + far))
    return _select(x < 0.5, 1 - _apply("erf", x), tail * _apply("exp", -(coarse * coarse)))


def _cbrt(x: _Term) -> _Term:
    """A step of Newton's method makes up for the logarithm's rounding."""
    guess = _apply("exp2", _apply("log2", abs(x)) * (1 / 3))
    root = guess - (guess - abs(x) / (guess * guess)) * (1 / 3)
    return _select((guess > 0) & (guess < math.inf), _apply("copysign", root, x), x)


def _hypot(a: _Term, b: _Term) -> _Term:
    large, factor = _HYPOT_SCALES[a.dtype]
    longer = _apply("max", abs(a), abs(b))

    def scaled(x: _Term, if_large: float) -> _Term:
        return _select(longer > large, x * if_large, _select(longer < 1 / large, x * (1 / if_large), x))

    first, second = scaled(a, 1 / factor), scaled(b, 1 / factor)
    length = scaled(_apply("sqrt", first * first + second * second), factor)
    # As in C, an infinite side wins over a NaN.
    return _select(_apply("eq", abs(a), math.inf) | _apply("eq", abs(b), math.inf), math.inf, length)


FORMULAS: dict[str, Callable[..., _Term]] = {
    "tan": lambda x: _apply("sin", x) / _apply("cos", x),
    "asin": lambda x: _apply("atan2", x, _other_side(x)),
    "acos": lambda x: _apply("atan2", _other_side(x), x),
    "atan": lambda x: _apply("atan2", x, 1),
    "sinh": _sinh,
    "cosh": _cosh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "erfc": _erfc,
    "cbrt": _cbrt,
    "hypot": _hypot,
}


def expand_derived_maths(program: Program) -> None:
    """A 16-bit float goes through the formula as an f32, and is rounded once."""
    results: dict[Value, Value] = {}
    for op, rewriter in rewrite(program.body):
        op.args = [results.get(arg, arg) for arg in op.args]
        if op.name in DERIVED:
            emit, dtype = Arithmetic(rewriter), op.result.dtype
            terms = [_Term(emit, rewriter.apply("cast", arg, dtype=accumulator(dtype))) for arg in op.args]
            results[op.result] = rewriter.apply("cast", FORMULAS[op.name](*terms).value, dtype=dtype)
            rewriter.erase()
