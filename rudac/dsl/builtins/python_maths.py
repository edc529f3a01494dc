"""The rules for the functions of Python's `math` module, on run-time scalars.

Where Python would raise a `ValueError` or an `OverflowError`, they give a NaN or an infinity, as the language's do.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial, reduce

from rudac.dsl.builtins import floats
from rudac.dsl.builtins.python import float_
from rudac.dsl.tracer.language import Rule
from rudac.dsl.tracer.python_calls import call_python
from rudac.dsl.values.comptime import is_run_time
from rudac.dsl.values.conversion import cast
from rudac.dsl.values.kinds import Number, TensorView, as_number, describe, is_tile
from rudac.dsl.values.operators import apply
from rudac.dsl.values.promotion import dtype_of
from rudac.errors import CompileError
from rudac.ir.dtypes import BOOL, I64, WEAK


def _as_float(value: object) -> Number:
    """What Python would hold as its own int or float stays as weak as a literal."""
    return cast(value, WEAK) if dtype_of(value) in (BOOL, I64, WEAK) else as_number(float_(value))


def _unary(op: str, x: object, /) -> Number:
    return apply(op, _as_float(x))


def _log(x: object, base: object = None, /) -> Number:
    return _unary("log", x) if base is None else apply("div", _unary("log", x), _unary("log", base))


def _binary(op: str, x: object, y: object, /) -> Number:
    return apply(op, _as_float(x), _as_float(y))


def _hypot(first: object, /, *others: object) -> Number:
    return reduce(partial(_binary, "hypot"), others, _unary("abs", first))


def _fmod(x: object, y: object, /) -> Number:
    return _binary("copysign", apply("mod", _unary("abs", x), _unary("abs", y)), x)


def _frexp(x: object, /) -> tuple[object, Number]:
    mantissa, exponent = floats.frexp(_as_float(x))
    return mantissa, cast(exponent, I64)


def _scaled(factor: float, x: object, /) -> Number:
    return apply("mul", _as_float(x), factor)


def _rounded(op: str | None, x: object, /) -> Number:
    """The cast itself rounds towards zero."""
    dtype = dtype_of(x)
    if dtype.is_integer:
        return as_number(x)
    return cast(apply(op, x) if op and dtype.is_float else x, I64)


def _isnan(x: object, /) -> Number:
    return apply("ne", x, x)


def _compare_with_infinity(op: str, x: object, /) -> Number:
    return apply(op, _unary("abs", x), math.inf)


def _rule(function: Callable[..., object], at_run_time: Rule) -> Rule:
    signature = inspect.signature(at_run_time)

    def rule(*args: object) -> object:
        if not is_run_time(args):
            return call_python(function, args, {})
        name = f"math.{function.__name__}"
        for arg in args:
            if is_tile(arg) or isinstance(arg, TensorView):
                raise CompileError(f"{name} takes scalars, not {describe(arg)}", "use rudac's maths, such as rd.sqrt")
        try:
            signature.bind(*args)
        except TypeError as error:
            raise CompileError(f"in the call to '{name}': {error}") from None
        return at_run_time(*args)

    return rule


_UNARY = (
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "erf", "erfc", "gamma", "lgamma"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

_AT_RUN_TIME: dict[Callable[..., object], Rule] = {
    **{getattr(math, name): partial(_unary, name) for name in _UNARY},
    math.fabs: partial(_unary, "abs"),
    math.log: _log,
    **{getattr(math, name): partial(_binary, name) for name in ("pow", "atan2", "copysign")},
    math.hypot: _hypot,
    math.fmod: _fmod,
    math.frexp: _frexp,
    math.ldexp: lambda x, exponent, /: floats.ldexp(_as_float(x), exponent),
    math.nextafter: floats.nextafter,
    math.modf: lambda x, /: floats.modf(_as_float(x)),
    math.degrees: partial(_scaled, 180 / math.pi),
    math.radians: partial(_scaled, math.pi / 180),
    math.floor: partial(_rounded, "floor"),
    math.ceil: partial(_rounded, "ceil"),
    math.trunc: partial(_rounded, None),
    math.isnan: _isnan,
    math.isinf: partial(_compare_with_infinity, "eq"),
    math.isfinite: partial(_compare_with_infinity, "lt"),
}

RULES: dict[object, Rule] = {function: _rule(function, rule) for function, rule in _AT_RUN_TIME.items()}
