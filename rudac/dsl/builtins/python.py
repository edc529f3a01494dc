"""The rules for those of Python's own builtins that take run-time values.

Each has the parameters of the builtin that it stands for, so that a wrong call reads as it would in Python.
"""

from collections.abc import Iterable
from functools import partial, reduce

from rudac.dsl.declare.hints import is_struct_class
from rudac.dsl.state.trace import builder, current
from rudac.dsl.tracer.containers import items
from rudac.dsl.tracer.operations import operate, truth
from rudac.dsl.tracer.tensor_dispatch import is_program_tensor
from rudac.dsl.values import accesses, totals
from rudac.dsl.values.comptime import comptime_int, evaluate, evaluate_operator, is_run_time, to_python
from rudac.dsl.values.conversion import as_index, cast
from rudac.dsl.values.kinds import (
    List,
    RunTimeRange,
    RunTimeText,
    StructValue,
    TensorView,
    as_number,
    is_number,
    is_tile,
)
from rudac.dsl.values.operators import apply, ceil_div, select
from rudac.dsl.values.promotion import common_dtype, working_dtype
from rudac.errors import CompileError
from rudac.ir.core import Value
from rudac.ir.dtypes import BOOL, F32, I64, WEAK32

# Numbers


def abs_(value: object, /) -> object:
    return operate("abs", value)


def pow_(base: object, exp: object) -> object:
    return operate("pow", base, exp)


def divmod_(a: object, b: object, /) -> tuple[object, object]:
    return operate("floordiv", a, b), operate("mod", a, b)


def bool_(value: object = 0, /) -> object:
    return cast(value, BOOL) if isinstance(value, Value) else truth(value)


def int_(value: object = 0, /) -> object:
    return cast(value, I64) if isinstance(value, Value) or is_run_time(value) else evaluate_operator(int, value)


def float_(value: object = 0, /) -> object:
    if isinstance(value, Value) and value.dtype.bits >= 32 and value.dtype is not F32:
        # What an f32 cannot hold stays exact until it meets a typed float.
        return cast(value, WEAK32)
    return cast(value, F32) if isinstance(value, Value) or is_run_time(value) else evaluate_operator(float, value)


def _better(name: str, best: object, value: object) -> object:
    """One step of `min` or `max`. As in Python, a later value wins only if it compares as better. A NaN doesn't."""
    if is_number(best) and is_number(value) and is_run_time((best, value)) and common_dtype(best, value).is_weak:
        # Comparing weak floats would take f64, and finding a NaN does not.
        rounded = cast(value, F32)
        return select(apply("ne", rounded, rounded), best, apply(name, best, value))
    wins = operate("lt" if name == "min" else "gt", value, best)
    if isinstance(wins, bool):
        return value if wins else best
    dtype = common_dtype(best, value)
    if not dtype.is_float:
        return apply(name, best, value)
    working = working_dtype(name, (as_number(best), as_number(value)), dtype)
    return cast(select(wins, cast(value, working), cast(best, working)), dtype)


def _extreme(name: str, first: object, others: tuple[object, ...]) -> object:
    values = (first, *others) if others else items(first)
    if not values or any(map(is_tile, values)):
        raise CompileError("min and max take one or more scalars", "for tiles use rd.minimum, rd.maximum or .max()")
    return reduce(partial(_better, name), values)


def min_(first: object, /, *others: object) -> object:
    return _extreme("min", first, others)


def max_(first: object, /, *others: object) -> object:
    return _extreme("max", first, others)


# Folds


def _fold(name: str, values: Iterable[object], start: object) -> object:
    return totals.unmark(reduce(partial(operate, name), values, totals.mark(start)))


def sum_(sequence: object, /, start: object = 0) -> object:
    return _fold("add", items(sequence), start)


def prod(sequence: object, /, *, start: object = 1) -> object:
    return _fold("mul", items(sequence), start)


def any_(sequence: object, /) -> object:
    return _fold("or", [truth(item) for item in items(sequence)], False)


def all_(sequence: object, /) -> object:
    return _fold("and", [truth(item) for item in items(sequence)], True)


# Sequences


def range_(first: object, stop: object = None, step: object = 1, /) -> RunTimeRange | range:
    if stop is None:
        first, stop = 0, first
    span = RunTimeRange(
        as_index(first, "a range's bound"), as_index(stop, "a range's bound"), as_index(step, "a range's step")
    )
    if span.step.const == 0:
        raise CompileError("a range's step cannot be zero")
    return span if is_run_time(span) else range(span.start.const, span.stop.const, span.step.const)


def reversed_(sequence: object, /) -> object:
    if isinstance(sequence, range):
        return sequence[::-1]
    if not isinstance(sequence, RunTimeRange):
        return items(sequence)[::-1]
    start, step = sequence.start, sequence.step
    trips = ceil_div(apply("sub", sequence.stop, start), step)
    before_first = apply("sub", start, step)
    last = apply("add", before_first, apply("mul", trips, step))
    return RunTimeRange(last, before_first, apply("neg", step))


def tuple_(sequence: object = (), /) -> tuple[object, ...]:
    return items(sequence)


def list_(sequence: object = (), /) -> List:
    return List(items(sequence))


def enumerate_(sequence: object, start: object = 0) -> tuple[object, ...]:
    return tuple(enumerate(items(sequence), comptime_int(start, "start")))


def zip_(*sequences: object, strict: bool = False) -> object:
    return evaluate(lambda: tuple(zip(*map(items, sequences), strict=strict)))


# Classes


def isinstance_(value: object, classes: object, /) -> object:
    if isinstance(value, StructValue):
        return evaluate(issubclass, value.cls, classes)
    if isinstance(value, TensorView) and isinstance(classes, type) and is_struct_class(classes):
        return False
    if isinstance(value, List):
        value = []
    elif not isinstance(value, tuple):
        value = to_python(value, "the subject of isinstance", "compare its .dtype")
    return evaluate(isinstance, value, classes)


def super_(*arguments: object) -> None:
    raise CompileError("super is not supported in a kernel or program", "name the class, as in Base.method(self)")


# Printing


def _joined(values: Iterable[object], separator: str | RunTimeText) -> RunTimeText:
    parts: list[str | RunTimeText] = []
    for value in values:
        if parts:
            parts.append(separator)
        parts.append(_shown(value))
    return RunTimeText.join(parts)


def _shown(value: object) -> str | RunTimeText:
    if not is_run_time(value):
        return str(to_python(value, "this"))
    if isinstance(value, tuple):
        return RunTimeText.join(["(", _joined(value, ", "), ")"])
    if isinstance(value, Value):
        return RunTimeText("{!s}", (value,))
    if is_program_tensor(value):
        return RunTimeText("{!s}", (accesses.readable(value),))
    return value if isinstance(value, RunTimeText) else str(value)


def print_(*values: object, sep: str | None = None, end: str | None = None) -> None:
    line = _joined(values, " " if sep is None else _shown(sep))
    text = RunTimeText.join([line, "\n" if end is None else _shown(end)])
    if current().machine.driver != "interpret":
        raise CompileError("print works only in the interpreter", 'launch with device="interpret", or remove it')
    builder().emit("print", text.values, text=text.template)


def breakpoint_(*args: object, **kwargs: object) -> None:
    raise CompileError(
        "breakpoint() cannot stop here: Python never runs this function, which rudac reads and compiles",
        'print the values, and call with device="interpret"; an @rd.func that is called from Python does stop',
    )
