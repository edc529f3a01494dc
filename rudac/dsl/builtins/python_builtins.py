"""The Python builtins that take run-time values."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from rudac.dsl.state.context import current, kernel_builder
from rudac.dsl.tracer import objects
from rudac.dsl.tracer.calls import BUILTINS
from rudac.dsl.values import totals
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.comptime import Range, Text, consult, is_run_time, run, to_python
from rudac.dsl.values.merging import Struct
from rudac.dsl.values.operators import apply, ceil_div, select, working_dtype
from rudac.dsl.values.typing_rules import known
from rudac.errors import CompileError
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL, F32, I64, WEAK32, DType


def _range(first: Any, stop: Any = None, step: Any = 1, /) -> Any:
    bounds = [rules.index(bound, "a range's bound") for bound in ((0, first) if stop is None else (first, stop))]
    bounds.append(rules.index(step, "a range's step"))
    if bounds[2].const == 0:
        raise CompileError("a range's step cannot be zero")
    return Range(*bounds) if is_run_time(tuple(bounds)) else range(*(bound.const for bound in bounds))


def _reversed(sequence: Any, /) -> Any:
    if not isinstance(sequence, Range):
        return sequence[::-1] if isinstance(sequence, range) else objects.items(sequence)[::-1]
    start, step = sequence.start, sequence.step
    trips, before = ceil_div(apply("sub", sequence.stop, start), step), apply("sub", start, step)
    return Range(apply("add", before, apply("mul", trips, step)), before, apply("neg", step))


def _extreme(comparison: str, first: Any, /, *others: Any) -> Any:
    """As in Python, a later value wins only if it compares as better, so the place of a NaN matters."""
    values = (first, *others) if others else objects.items(first)
    if not values or any(map(rules.is_tile, values)):
        raise CompileError("min and max take one or more scalars", "for tiles use rd.minimum, rd.maximum or .max()")

    def better(best: Any, value: Any) -> Any:
        name, dtype = "min" if comparison == "lt" else "max", None
        if rules.is_number(best) and rules.is_number(value) and is_run_time((best, value)):
            dtype = rules.common_dtype(best, value)
        if dtype and dtype.is_weak:
            # Comparing weak floats would take f64, and finding a NaN does not.
            rounded = rules.cast(value, F32)
            return select(apply("ne", rounded, rounded), best, apply(name, best, value))
        wins = objects.operate(comparison, value, best)
        if isinstance(wins, bool):
            return value if wins else best
        if (dtype := rules.common_dtype(best, value)).is_float:
            working = working_dtype(name, (best, value), dtype)
            return rules.cast(select(wins, rules.cast(value, working), rules.cast(best, working)), dtype)
        return apply(name, best, value)

    return reduce(better, values)


def _convert(kind: type, dtype: DType, value: Any = 0, /) -> Any:
    if isinstance(value, Value):
        # `float` of what an f32 cannot hold stays exact until it meets a typed float.
        is_long = kind is float and value.dtype.bits >= 32 and value.dtype is not F32
        return rules.cast(value, WEAK32 if is_long else dtype)
    if kind is bool:
        return objects.truth(value)
    return rules.cast(value, dtype) if is_run_time(value) else consult(kind, value)


def _isinstance(value: Any, classes: Any, /) -> Any:
    if isinstance(value, Struct):
        return run(lambda: issubclass(value.cls, classes))
    if isinstance(value, tuple):
        return run(lambda: isinstance([] if isinstance(value, rules.List) else value, classes))
    return run(lambda: isinstance(to_python(value, "the subject of isinstance", "compare its .dtype"), classes))


def _zip(*sequences: Any, strict: bool = False) -> Any:
    return run(lambda: tuple(zip(*map(objects.items, sequences), strict=strict)))


def _fold(name: str, sequence: Any, start: Any) -> Any:
    return totals.unmarked(reduce(partial(objects.operate, name), objects.items(sequence), totals.marked(start)))


def _truths(sequence: Any) -> tuple[Any, ...]:
    return tuple(map(objects.truth, objects.items(sequence)))


def _shown(value: Any) -> str | Text:
    if isinstance(value, tuple) and is_run_time(value):
        return Text.join(["(", *[part for item in value for part in (", ", _shown(item))][1:], ")"])
    if isinstance(known(value), Value):
        return Text("{!s}", (value,))
    return value if isinstance(value, Text) else str(value if is_run_time(value) else to_python(value, "this"))


def _print(*values: Any, sep: str | None = None, end: str | None = None) -> None:
    sep, end = " " if sep is None else sep, "\n" if end is None else end
    text = Text.join([*[part for value in values for part in (_shown(sep), _shown(value))][1:], _shown(end)])
    builder = kernel_builder("print")
    if current().machine.driver != "interpret":
        raise CompileError("print works only in the interpreter", 'launch with device="interpret", or remove it')
    builder.emit("print", text.values, text=text.template)


def _super(*arguments: Any) -> None:
    raise CompileError("super is not supported in a kernel or program", "name the class, as in Base.method(self)")


_RULES: dict[Any, Callable[..., Any]] = {
    range: _range,
    len: objects.length,
    abs: lambda value, /: objects.operate("abs", value),
    pow: lambda base, exp: objects.operate("pow", base, exp),
    divmod: lambda a, b, /: (objects.operate("floordiv", a, b), objects.operate("mod", a, b)),
    min: partial(_extreme, "lt"),
    max: partial(_extreme, "gt"),
    sum: lambda sequence, /, start=0: _fold("add", sequence, start),
    math.prod: lambda sequence, /, *, start=1: _fold("mul", sequence, start),
    any: lambda sequence, /: _fold("or", _truths(sequence), False),
    all: lambda sequence, /: _fold("and", _truths(sequence), True),
    bool: partial(_convert, bool, BOOL),
    int: partial(_convert, int, I64),
    float: partial(_convert, float, F32),
    tuple: lambda sequence=(), /: objects.items(sequence),
    list: lambda sequence=(), /: rules.List(objects.items(sequence)),
    reversed: _reversed,
    enumerate: lambda sequence, start=0: tuple(enumerate(objects.items(sequence), rules.comptime_int(start, "start"))),
    zip: _zip,
    isinstance: _isinstance,
    print: _print,
    super: _super,
}

BUILTINS.update({id(function): rule for function, rule in _RULES.items()})
